"""Searches for the context, slots, snapshots and KV pages that fit in memory, or says what would."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

from deltaloom.engine.budget import MemoryPlan, Room
from deltaloom.options.text import size_text
from deltaloom.plan.inputs import PAGE_TOKENS, Capacity, pages_for

MOST_SLOTS = 8
USEFUL_CONTEXT = 16_384  # Default slots never cut the default context below this.
SMALL_CONTEXT = 2048  # Defaults may go past the safe share to reach this.
LEAST_CONTEXT = 256  # A default context is refused rather than cut further.
FEW_SNAPSHOTS = 3  # Enough for one conversation: its system prompt, its last prompt and its last reply.
SNAPSHOTS_A_SLOT, SPARE_SNAPSHOTS = 4, 28  # The spare ones serve edits, and conversations that are not running.
SNAPSHOT_SHARE = 1 / 3  # Of what is left after the slots and a small context, for default snapshots.
LEAST_OUTPUTS = 8  # Rows of logits in a step. Each takes 16 bytes for every token of the vocabulary.


def full_capacity(context: int, slots: int) -> Capacity:
    """A capacity in which every slot can fill its context, so that pages never run out."""
    return Capacity(context, slots, slots * pages_for(context), outputs=max(LEAST_OUTPUTS, slots))


def least_capacity(context: int, slots: int, snapshots: int) -> Capacity:
    """With the fewest pages that the scheduler needs: one context's, and one to copy a shared page to."""
    return replace(full_capacity(context, slots), pages=pages_for(context) + 1, snapshots=snapshots)


@dataclass(frozen=True)
class Wanted:
    """None leaves the choice to the fitter."""

    context: int | None
    slots: int | None
    snapshots: int | None


@dataclass(frozen=True)
class Fitter:
    """Choices aim at `target` bytes. What is given may take up to `limit`."""

    memory_at: Callable[[Capacity], MemoryPlan]
    max_context: int
    target: Room
    limit: Room
    available: int

    def is_ample(self, wanted: Wanted) -> bool:
        """Whether there is room for a small context and a working prefix cache."""
        context = wanted.context or min(SMALL_CONTEXT, self.max_context)
        return self.allows(
            Wanted(context, wanted.slots, FEW_SNAPSHOTS if wanted.snapshots is None else wanted.snapshots)
        )

    def allows(self, wanted: Wanted) -> bool:
        return self._fits(self._least(wanted), self.limit)

    def choose(self, wanted: Wanted) -> Capacity:
        slots = wanted.slots or self._slots(wanted)
        snapshots = self._snapshots(wanted, slots) if wanted.snapshots is None else wanted.snapshots
        context = wanted.context or self._context(slots, snapshots)
        least = least_capacity(context, slots, snapshots)
        most = max(slots, 2) * pages_for(context) if slots > 1 or snapshots else least.pages
        pages = self._most(least.pages, most, self.target, lambda pages: replace(least, pages=pages))
        return replace(least, pages=pages)

    def refusal(self, wanted: Wanted, *, fits_undrafted: bool) -> str:
        needed, on_card = Room.of(self.memory_at(self._least(wanted)))
        given = [f"--{name} {value}" for name, value in vars(wanted).items() if value]
        remedies = self._remedies(wanted) + ["--draft off"] * fits_undrafted
        if on_card > self.limit.card:
            size, room = f"{size_text(on_card)} of GPU", f"the card has {size_text(self.limit.card, up=False)} to spare"
        else:
            size, limit = f"{size_text(needed)} of", size_text(self.limit.host, up=False)
            room = f"--memory allows {limit}" if self.limit.host < self.available else f"this machine has {limit} free"
            remedies += [f"--memory {size_text(needed)}"] * (needed < self.available)
        problem = f"the model needs {size} memory{' with ' * bool(given)}{' '.join(given)}, but {room}"
        if not remedies:
            return f"{problem}; use a smaller model, or a smaller quantisation of it"
        return f"{problem}; it would fit with {', or with '.join(remedies)}"

    def _remedies(self, wanted: Wanted) -> list[str]:
        """The most of each given option that fits beside the others or, if none does, a choice of them all."""
        remedies = []
        for name, low in ("context", min(LEAST_CONTEXT, self.max_context)), ("slots", 1), ("snapshots", 0):

            def lowered(value: int, name: str = name) -> Capacity:
                return self._least(replace(wanted, **{name: value}))

            if (given := getattr(wanted, name)) and self._fits(lowered(low), self.limit):
                remedies.append(f"--{name} {self._most(low, given, self.limit, lowered)}")
        if not remedies and self.allows(free := Wanted(None, None, None)):
            chosen = self.choose(free)
            remedies.append(f"--context {chosen.context} --slots {chosen.slots} --snapshots {chosen.snapshots}")
        return remedies

    def _slots(self, wanted: Wanted) -> int:
        context = wanted.context or min(USEFUL_CONTEXT, self.max_context)
        snapshots = FEW_SNAPSHOTS if wanted.snapshots is None else wanted.snapshots
        return self._most(1, MOST_SLOTS, self.target, lambda slots: least_capacity(context, slots, snapshots))

    def _snapshots(self, wanted: Wanted, slots: int) -> int:
        def keeping(snapshots: int) -> Capacity:
            return least_capacity(wanted.context or min(SMALL_CONTEXT, self.max_context), slots, snapshots)

        room = Room.of(self.memory_at(keeping(0))).towards(self.target, SNAPSHOT_SHARE)
        generous = self._most(0, SNAPSHOTS_A_SLOT * slots + SPARE_SNAPSHOTS, room, keeping)
        return generous if generous >= FEW_SNAPSHOTS else self._most(0, FEW_SNAPSHOTS, self.limit, keeping)

    def _context(self, slots: int, snapshots: int) -> int:
        def longest(tokens: int, budget: Room) -> int:
            pages = self._most(
                1, pages_for(tokens), budget, lambda n: least_capacity(n * PAGE_TOKENS, slots, snapshots)
            )
            return min(pages * PAGE_TOKENS, self.max_context)

        return max(longest(self.max_context, self.target), longest(SMALL_CONTEXT, self.limit))

    def _least(self, wanted: Wanted) -> Capacity:
        context = wanted.context or min(LEAST_CONTEXT, self.max_context)
        return least_capacity(context, wanted.slots or 1, wanted.snapshots or 0)

    def _most(self, low: int, high: int, budget: Room, capacity: Callable[[int], Capacity]) -> int:
        """The largest number up to `high` whose capacity is within the budget, or else `low`."""
        if self._fits(capacity(high), budget):
            return high
        return low + bisect_left(range(low + 1, high), True, key=lambda n: not self._fits(capacity(n), budget))

    def _fits(self, capacity: Capacity, budget: Room) -> bool:
        return budget.holds(self.memory_at(capacity))
