"""Gives sequences their slots and pages, starting each from the longest prefix that is already computed."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from deltaloom.engine.adapters import UNADAPTED, Adaptation
from deltaloom.engine.cache import PrefixCache, Snapshot
from deltaloom.engine.checkpoint import Checkpoint
from deltaloom.engine.disk import DiskTier, Stored
from deltaloom.engine.policy import LIKELY, Outline, choose_marks
from deltaloom.engine.pool import Pool
from deltaloom.engine.radix import Tokens
from deltaloom.engine.store import Place, StateStore
from deltaloom.errors import CheckpointError
from deltaloom.plan.inputs import PAGE_TOKENS, Capacity, pages_for

# Reading a token's state from disk costs about a hundredth of computing it, and a restore reads all of them.
DISK_GAIN = 1.02


@dataclass(eq=False)
class Lane:
    """A sequence as the scheduler sees it. Its slot and pages hold the first `computed` of its tokens."""

    tokens: Tokens
    every_output: bool = False  # Each row needs its logits, not only the last, so nothing is restored.
    outline: Outline = field(default_factory=Outline)
    checkpoint: Checkpoint | None = None  # Of a prefix of its tokens, from its caller.
    adapter: Adaptation = UNADAPTED
    computed: int = 0
    cached: int | None = None  # The tokens that were restored when it first started.
    slot: int = -1
    pages: list[int] = field(default_factory=list)
    marks: dict[int, float] = field(default_factory=dict)  # Where to take snapshots, with each one's chance.

    @property
    def place(self) -> Place:
        return Place(self.slot, tuple(self.pages[: pages_for(self.computed)]), self.computed)

    @property
    def restorable(self) -> Tokens:
        """The last token is always computed, since its logits are needed."""
        return self.tokens[: 0 if self.every_output else -1]


class Lanes:
    """The running lanes, oldest first. They come before the cache: it gives up whatever pages they need."""

    def __init__(self, capacity: Capacity, store: StateStore, disk: DiskTier | None = None) -> None:
        self.running: list[Lane] = []
        self.slots, self.pages = Pool(capacity.slots + capacity.snapshots), Pool(capacity.pages)
        self.cache = PrefixCache(capacity.snapshots, self.slots, self.pages)
        self._store, self._disk = store, disk

    def start(self, lane: Lane) -> bool:
        """Gives the lane a slot and pages for all its tokens, or returns False if the running lanes hold too many."""
        prefix, adapter, in_use = lane.restorable, lane.adapter.digest, self._in_use()

        def fits(hit: Snapshot | None) -> bool:
            borrowed, whole = (hit.place.pages, hit.place.length // PAGE_TOKENS) if hit else ((), 0)
            return len(in_use.union(borrowed)) + pages_for(len(lane.tokens)) - whole <= self.pages.size

        hit, shared = self.cache.find(prefix, adapter)
        brings_more = lane.checkpoint and lane.checkpoint.length > (hit.place.length if hit else 0)
        if self.running and not fits(None if brings_more else hit):
            return False
        lane.slot = self.slots.take()
        self.running.append(lane)
        if fits(None) and self._load(lane, hit.place.length if hit else 0):
            hit = None
        else:
            hit = hit if hit and hit.alive and fits(hit) else None  # A load that failed may have displaced it.
            self._fork(lane, hit)
        if lane.cached is None:
            lane.cached = lane.computed
            if self.cache.room and not lane.every_output:
                lane.marks = choose_marks(lane.outline, len(lane.tokens), lane.computed, shared)
            for snapshot in self.cache.visit(prefix, adapter, lane.marks):
                if snapshot.record.chance == LIKELY:  # Renews its files, or writes those that are missing.
                    self._offer(prefix, adapter, snapshot)
        if lane.computed and not hit:
            self._snapshot(lane, LIKELY)
        return True

    def grow(self, lane: Lane) -> bool:
        """Gives the lane pages for all its tokens, or returns False if the running lanes hold them all."""
        needed = pages_for(len(lane.tokens)) - len(lane.pages)
        if needed > self.pages.free:
            self.cache.free_pages(needed, self._in_use())
        if needed > self.pages.free:
            return False
        lane.pages += (self.pages.take() for _ in range(needed))
        return True

    def reserve(self, lane: Lane, drafts: int) -> int:
        """How many drafts the lane has pages for. A guess may take a free page, but none from the cache."""
        if pages_for(len(lane.tokens) + drafts) > len(lane.pages) and self.pages.free:
            lane.pages.append(self.pages.take())
        return len(lane.pages) * PAGE_TOKENS - len(lane.tokens)

    def advance(self, lane: Lane, rows: int) -> None:
        lane.computed += rows
        if chance := lane.marks.get(lane.computed):
            self._snapshot(lane, chance)

    def stop(self, lane: Lane, *, intact: bool) -> None:
        """Frees what the lane holds. If its state is intact, the cache takes its slot over, with no copy."""

        def hand_over() -> int:
            self._store.stashes.flush([lane.slot])
            self.slots.share([lane.slot])
            return lane.slot

        if intact and lane.computed and not lane.every_output and (snapshot := self._keep(lane, LIKELY, hand_over)):
            snapshot.record.ending = True
        self.running.remove(lane)
        self._store.stashes.discard(lane.slot)
        self.slots.drop([lane.slot])
        self._clear(lane)
        lane.slot = -1

    def _snapshot(self, lane: Lane, chance: float) -> None:
        def copy() -> int:
            self._store.copy_slot(lane.slot, slot := self.slots.take())
            return slot

        self._keep(lane, chance, copy)

    def _keep(self, lane: Lane, chance: float, state: Callable[[], int]) -> Snapshot | None:
        tokens, adapter = lane.tokens[: lane.computed], lane.adapter.digest
        snapshot = self.cache.keep(tokens, adapter, lane.place.pages, chance, state)
        if chance == LIKELY and (kept := snapshot or self.cache.find(tokens, adapter)[0]):
            self._offer(tokens, adapter, kept)
        return snapshot

    def _offer(self, tokens: Tokens, adapter: str, snapshot: Snapshot) -> None:
        if self._disk:
            self._disk.offer(tokens[: snapshot.place.length], snapshot.place, lambda: snapshot.alive, adapter)

    def _fork(self, lane: Lane, hit: Snapshot | None) -> None:
        """Shares a snapshot's whole pages, and copies its state and its last, partial page."""
        place = hit.place if hit else Place(lane.slot, (), 0)
        whole, rest = divmod(place.length, PAGE_TOKENS)
        if hit:
            self._store.copy_slot(place.slot, lane.slot)
        self.pages.share(place.pages)
        lane.pages, lane.computed = list(place.pages[:whole]), place.length
        needed = pages_for(len(lane.tokens)) - whole
        self.cache.free_pages(needed, self._in_use().union(place.pages))
        lane.pages += (self.pages.take() for _ in range(needed))
        if rest:
            self._store.copy_page(place.pages[whole], lane.pages[whole], rest)
        self.pages.drop(place.pages[whole:])

    def _load(self, lane: Lane, longer_than: int) -> bool:
        """Restores a checkpoint from outside the cache, into pages that nobody else reads until it is whole."""
        while saved := self._saved(lane, longer_than):
            self.grow(lane)
            lane.computed = saved.length
            with suppress(CheckpointError):  # The disk tier has logged it, and offers the next best.
                saved.restore(self._store, lane.place)
                return True
            self._clear(lane)
        return False

    def _saved(self, lane: Lane, longer_than: int) -> Checkpoint | Stored | None:
        given, lane.checkpoint = lane.checkpoint, None
        if given and given.length > longer_than:
            return given
        return (
            self._disk.find(lane.restorable, int(longer_than * DISK_GAIN), lane.adapter.digest) if self._disk else None
        )

    def _clear(self, lane: Lane) -> None:
        self.pages.drop(lane.pages)
        lane.pages, lane.computed = [], 0

    def _in_use(self) -> set[int]:
        return {page for lane in self.running for page in lane.pages}
