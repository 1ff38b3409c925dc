"""Fits the context, the slots, the snapshots and the KV pages to the model, to each other and to memory."""

import logging
import math
import sys
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache

from deltaloom.backends.auto import has_real_gpu
from deltaloom.backends.backend import Card, backend
from deltaloom.engine.adapters import AdapterFolder, open_adapters
from deltaloom.engine.budget import MemoryPlan, Room, plan_memory
from deltaloom.engine.drafting.shortlist import shortlist_size
from deltaloom.engine.drafting.speculator import Drafting
from deltaloom.errors import DeviceError, OptionError
from deltaloom.formats.architectures import from_gguf
from deltaloom.formats.spec import ModelSpec
from deltaloom.formats.tensor import Tensor
from deltaloom.machine import free_memory, resident_memory, usable_cores
from deltaloom.models.decoder import build_plan
from deltaloom.options import Device, EngineOptions, size_text
from deltaloom.plan.adapters import adapter_bytes, with_adapters
from deltaloom.plan.inputs import PAGE_TOKENS, Capacity
from deltaloom.plan.plan import Plan

SAFE_SHARE = 0.8  # Of free memory, without a budget. The rest is for other programs.
CARD_RESERVE_BYTES = 512 << 20  # For a GPU's shaders, and for the large blocks in which wgpu takes its memory.
MOST_SLOTS = 8
USEFUL_CONTEXT = 16_384  # Default slots never cut the default context below this.
SMALL_CONTEXT = 2048  # Defaults may go past the safe share to reach this.
LEAST_CONTEXT = 256  # A default context is refused rather than cut further.
FEW_SNAPSHOTS = 3  # Enough for one conversation: its system prompt, its last prompt and its last reply.
SNAPSHOTS_A_SLOT, SPARE_SNAPSHOTS = 4, 28  # The spare ones serve edits, and conversations that are not running.
SNAPSHOT_SHARE = 1 / 3  # Of what is left after the slots and a small context, for default snapshots.
LEAST_OUTPUTS = 8  # Rows of logits in a step. Each takes 16 bytes for every token of the vocabulary.
AUTO_DEPTH = 7
EXPERT_STEP_ROWS = 512  # A step of a prompt reads nearly every expert, for a few of its rows each.
_LESS_DRAFTING: tuple[EngineOptions, ...] = {"drafter": "lookup"}, {"draft": "off"}


@dataclass(frozen=True)
class Fit:
    """What to load. `plan` is unfused, and `memory` is within `limit_bytes`.

    `base` is the plan without the `adapters`, whose weights `engine.adapters.load_adapters` adds to the model's.
    """

    plan: Plan
    base: Plan
    adapters: list[AdapterFolder]
    capacity: Capacity
    device: Device
    threads: int
    memory: MemoryPlan
    limit_bytes: int
    drafting: Drafting
    card: Card | None
    memory_at: Callable[[Capacity], MemoryPlan]  # With another context, or other slots, pages or snapshots.

    @property
    def compiler_bytes(self) -> int:
        """What is left for the processes that compile kernels, which end before weights are loaded."""
        return self.limit_bytes - self.memory.idle_bytes

    @property
    def most_effort(self) -> float:
        """A system resets a GPU that is busy for too long, so a step there must not grow with the context."""
        return self.capacity.rows if self.card else math.inf


def full_capacity(context: int, slots: int) -> Capacity:
    """A capacity in which every slot can fill its context, so that pages never run out."""
    return Capacity(context, slots, slots * _pages(context), outputs=max(LEAST_OUTPUTS, slots))


def fit(spec: ModelSpec, tensors: Mapping[str, Tensor], options: EngineOptions, available: int | None = None) -> Fit:
    """Keeps the checked `options` that are given, and chooses the rest. `available` is this machine's unless given."""
    if (device := options.get("device") or "auto") != "auto":
        return _fit(spec, tensors, options, available, device)
    if not has_real_gpu():
        return _fit(spec, tensors, options, available, "cpu")
    try:
        return _fit(spec, tensors, options, available, "vulkan")
    except (DeviceError, OptionError) as refusal:
        return fit_cpu_instead(spec, tensors, options, str(refusal), available)


def fit_cpu_instead(
    spec: ModelSpec, tensors: Mapping[str, Tensor], options: EngineOptions, reason: str, available: int | None = None
) -> Fit:
    """For `auto`, when the GPU will not do. It tells the user why."""
    fitted = _fit(spec, tensors, options, available, "cpu")
    logging.getLogger(__name__).warning("using the CPU, since %s", reason)
    return fitted


def _fit(
    spec: ModelSpec, tensors: Mapping[str, Tensor], options: EngineOptions, available: int | None, device: Device
) -> Fit:
    wanted = _Wanted(options.get("context"), options.get("slots"), options.get("snapshots"))
    if wanted.context and wanted.context > spec.max_context:
        raise OptionError(f"a context of {wanted.context} is more than the model's maximum of {spec.max_context}")
    card = backend(device).open_card(insist=options.get("device") == device)
    threads, gpu_apart = options.get("threads") or usable_cores(), bool(card and card.is_discrete)
    card_limit = max(card.free_bytes - CARD_RESERVE_BYTES, 0) if card and card.free_bytes is not None else sys.maxsize
    free = free_memory() if available is None else available
    adapters = open_adapters(options.get("adapter"), spec, tensors)

    def fitter_for(changes: EngineOptions) -> _Fitter:
        drafting, add_drafts = _drafting(spec, options | changes)

        def completed(capacity: Capacity) -> Capacity:
            return add_drafts(replace(capacity, rows=EXPERT_STEP_ROWS) if spec.moe else capacity)

        base = build_plan(spec, tensors, completed(full_capacity(PAGE_TOKENS, 1)), kv=options.get("kv") or "f16")
        plan = with_adapters(base, [adapter.ranks for adapter in adapters])
        footprint, adapted = backend(device).footprint(plan, threads), adapter_bytes(plan)

        @cache
        def memory_at(capacity: Capacity) -> MemoryPlan:
            sizes = {**plan.sizes, **completed(capacity).sizes()}
            return plan_memory(
                footprint, sizes, options, gguf=from_gguf(tensors), gpu_apart=gpu_apart, adapter_bytes=adapted
            )

        usable = free
        if available is None:  # The figure includes the interpreter, which has taken its share already.
            usable += min(resident_memory(), memory_at(_capacity(PAGE_TOKENS, 1, 0)).idle_bytes)
        target, limit = memory_bounds(options, usable)
        rooms = Room(target, int(card_limit * SAFE_SHARE)), Room(limit, card_limit)
        return _Fitter(plan, base, drafting, completed, memory_at, spec.max_context, *rooms, usable)

    fitter = fitter_for({})
    if (options.get("draft") or "auto") == (options.get("drafter") or "auto") == "auto":
        for less in _LESS_DRAFTING:  # Drafting gives way to a small context and a working prefix cache.
            fitter = fitter if fitter.is_ample(wanted) else fitter_for(less)
    if not fitter.allows(wanted):
        raise OptionError(fitter.refusal(wanted, fits_undrafted=fitter_for({"draft": "off"}).allows(wanted)))
    capacity = fitter.completed(fitter.choose(wanted))
    plan, base = (each.resized(capacity.sizes()) for each in (fitter.plan, fitter.base))
    memory, limit = fitter.memory_at(capacity), fitter.limit.host
    return Fit(plan, base, adapters, capacity, device, threads, memory, limit, fitter.drafting, card, fitter.memory_at)


def memory_bounds(options: EngineOptions, usable: int) -> tuple[int, int]:
    """The bytes that choices aim at, and the most that what is given may take. A budget that can be had is both."""
    budget = int(options.get("memory") or 0)
    return (budget, budget) if 0 < budget <= usable else (int(usable * SAFE_SHARE), usable)


def _drafting(spec: ModelSpec, options: EngineOptions) -> tuple[Drafting, Callable[[Capacity], Capacity]]:
    """How to draft, and what that adds to a capacity."""
    draft, drafter = options.get("draft") or "auto", options.get("drafter") or "auto"
    depth = draft if isinstance(draft, int) else AUTO_DEPTH * (draft == "auto")
    if depth and drafter == "mtp" and not spec.mtp:
        raise OptionError("this model has no MTP head; give it one with --mtp, or leave --drafter out")
    shortlist = shortlist_size(spec.vocab) if depth and spec.mtp and drafter != "lookup" else 0

    def with_drafts(capacity: Capacity) -> Capacity:
        # Deep drafts pay only in a small batch.
        rows = max(capacity.slots + depth, 2 * capacity.slots) if draft == "auto" else capacity.slots * (depth + 1)
        outputs = min(max(capacity.outputs, rows), capacity.rows)
        return replace(capacity, outputs=outputs, depth=depth, shortlist=shortlist)

    return Drafting(adaptive=draft == "auto", lookup=drafter != "mtp"), with_drafts


@dataclass(frozen=True)
class _Wanted:
    """None leaves the choice to the fitter."""

    context: int | None
    slots: int | None
    snapshots: int | None


@dataclass(frozen=True)
class _Fitter:
    """Choices aim at `target` bytes. What is given may take up to `limit`."""

    plan: Plan
    base: Plan
    drafting: Drafting
    completed: Callable[[Capacity], Capacity]  # With the rows of a step, and the room for drafts.
    memory_at: Callable[[Capacity], MemoryPlan]
    max_context: int
    target: Room
    limit: Room
    available: int

    def is_ample(self, wanted: _Wanted) -> bool:
        context = wanted.context or min(SMALL_CONTEXT, self.max_context)
        return self.allows(
            _Wanted(context, wanted.slots, FEW_SNAPSHOTS if wanted.snapshots is None else wanted.snapshots)
        )

    def allows(self, wanted: _Wanted) -> bool:
        return self._fits(self._least(wanted), self.limit)

    def choose(self, wanted: _Wanted) -> Capacity:
        slots = wanted.slots or self._slots(wanted)
        snapshots = self._snapshots(wanted, slots) if wanted.snapshots is None else wanted.snapshots
        context = wanted.context or self._context(slots, snapshots)
        least = _capacity(context, slots, snapshots)
        most = max(slots, 2) * _pages(context) if slots > 1 or snapshots else least.pages
        pages = self._most(least.pages, most, self.target, lambda pages: replace(least, pages=pages))
        return replace(least, pages=pages)

    def refusal(self, wanted: _Wanted, *, fits_undrafted: bool) -> str:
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

    def _remedies(self, wanted: _Wanted) -> list[str]:
        """The most of each given option that fits beside the others or, if none does, a choice of them all."""
        remedies = []
        for name, low in ("context", min(LEAST_CONTEXT, self.max_context)), ("slots", 1), ("snapshots", 0):

            def lowered(value: int, name: str = name) -> Capacity:
                return self._least(replace(wanted, **{name: value}))

            if (given := getattr(wanted, name)) and self._fits(lowered(low), self.limit):
                remedies.append(f"--{name} {self._most(low, given, self.limit, lowered)}")
        if not remedies and self.allows(free := _Wanted(None, None, None)):
            chosen = self.choose(free)
            remedies.append(f"--context {chosen.context} --slots {chosen.slots} --snapshots {chosen.snapshots}")
        return remedies

    def _slots(self, wanted: _Wanted) -> int:
        context = wanted.context or min(USEFUL_CONTEXT, self.max_context)
        snapshots = FEW_SNAPSHOTS if wanted.snapshots is None else wanted.snapshots
        return self._most(1, MOST_SLOTS, self.target, lambda slots: _capacity(context, slots, snapshots))

    def _snapshots(self, wanted: _Wanted, slots: int) -> int:
        def keeping(snapshots: int) -> Capacity:
            return _capacity(wanted.context or min(SMALL_CONTEXT, self.max_context), slots, snapshots)

        room = Room.of(self.memory_at(keeping(0))).towards(self.target, SNAPSHOT_SHARE)
        generous = self._most(0, SNAPSHOTS_A_SLOT * slots + SPARE_SNAPSHOTS, room, keeping)
        return generous if generous >= FEW_SNAPSHOTS else self._most(0, FEW_SNAPSHOTS, self.limit, keeping)

    def _context(self, slots: int, snapshots: int) -> int:
        def longest(tokens: int, budget: Room) -> int:
            pages = self._most(1, _pages(tokens), budget, lambda n: _capacity(n * PAGE_TOKENS, slots, snapshots))
            return min(pages * PAGE_TOKENS, self.max_context)

        return max(longest(self.max_context, self.target), longest(SMALL_CONTEXT, self.limit))

    def _least(self, wanted: _Wanted) -> Capacity:
        context = wanted.context or min(LEAST_CONTEXT, self.max_context)
        return _capacity(context, wanted.slots or 1, wanted.snapshots or 0)

    def _most(self, low: int, high: int, budget: Room, capacity: Callable[[int], Capacity]) -> int:
        """The largest number up to `high` whose capacity is within the budget, or else `low`."""
        if self._fits(capacity(high), budget):
            return high
        return low + bisect_left(range(low + 1, high), True, key=lambda n: not self._fits(capacity(n), budget))

    def _fits(self, capacity: Capacity, budget: Room) -> bool:
        return budget.holds(self.memory_at(capacity))


def _capacity(context: int, slots: int, snapshots: int) -> Capacity:
    """With the fewest pages that the scheduler needs: one context's, and one to copy a shared page to."""
    return replace(full_capacity(context, slots), pages=_pages(context) + 1, snapshots=snapshots)


def _pages(context: int) -> int:
    return -(-context // PAGE_TOKENS)
