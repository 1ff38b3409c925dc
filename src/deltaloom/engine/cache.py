"""The prefix cache: snapshots of sequences in a radix tree, each holding a state slot and a share in its KV pages."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from deltaloom.engine.policy import SPENT, Record, prospects
from deltaloom.engine.pool import Pool
from deltaloom.engine.radix import Node, RadixTree, Tokens
from deltaloom.engine.store import Place


@dataclass(eq=False)
class Snapshot:
    """Its place does not change while it is `alive`. A running sequence may append to its last page."""

    place: Place
    record: Record
    alive: bool = True


class PrefixCache:
    """Each `adapter`, named by its digest, has a tree of its own. All compete for the same room."""

    def __init__(self, room: int, slots: Pool, pages: Pool) -> None:
        """`room` is the most snapshots that it keeps."""
        self.room = room
        self._slots, self._pages = slots, pages
        self._trees: dict[str, RadixTree[Snapshot]] = defaultdict(RadixTree)
        self._nodes: dict[Snapshot, tuple[str, Node[Snapshot]]] = {}
        self._now = 0

    def __iter__(self) -> Iterator[Snapshot]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)

    def find(self, tokens: Tokens, adapter: str) -> tuple[Snapshot | None, int]:
        """The longest snapshot of a prefix of `tokens`, and how many of them some cached sequence shares."""
        snapshots, shared = self._trees[adapter].match(tokens)
        return snapshots[-1] if snapshots else None, shared

    def visit(self, tokens: Tokens, adapter: str, wanted: dict[int, float]) -> list[Snapshot]:
        """Notes a request for `tokens`, which has a use for snapshots at the `wanted` lengths. Gives those it has."""
        self._now += 1
        path, _ = self._trees[adapter].match(tokens)
        for above, snapshot in self._trees[adapter].links():
            if path and above is path[-1] and snapshot.record.ending:  # A reply that was retried, or rewritten.
                snapshot.record.chance = SPENT
        for snapshot in path:
            snapshot.record.meet(self._now, hit=snapshot is path[-1], wanted=wanted.get(snapshot.place.length, 0))
        return path

    def keep(
        self, tokens: Tokens, adapter: str, pages: tuple[int, ...], chance: float, state: Callable[[], int]
    ) -> Snapshot | None:
        """Adds a snapshot of `tokens`, unless there is one. `state` gives a slot that holds it, once there is room."""
        found, _ = self.find(tokens, adapter)
        if not self.room or (found and found.place.length == len(tokens)):
            return None
        if len(self._nodes) == self.room:
            odds = self._appraise()  # States are all one size, so the tokens that one should save decide.
            self._evict(min(odds, key=lambda each: math.prod(odds[each])))
        self._pages.share(pages)
        snapshot = Snapshot(Place(state(), pages, len(tokens)), Record(len(tokens), chance, self._now, self._now))
        self._nodes[snapshot] = adapter, self._trees[adapter].insert(tokens, snapshot)
        return snapshot

    def free_pages(self, count: int, in_use: set[int]) -> None:
        """Gives up snapshots until `count` pages are free, or all that are not `in_use` are."""
        while self._pages.free < count:
            # Pages hold as many bytes as they save tokens, so the chance of use alone decides.
            chances = {each: odds[0] for each, odds in self._appraise().items() if each.place.pages[-1] not in in_use}
            ends = Counter(each.place.pages[-1] for each in chances)
            # Whoever holds a page holds those before it, so only a snapshot at the end of a branch can free any.
            tips = [each for each in chances if self._pages.holders[last := each.place.pages[-1]] == ends[last]]
            if not tips:
                return
            self._evict(min(tips, key=chances.__getitem__))

    def _appraise(self) -> dict[Snapshot, tuple[float, int]]:
        parents = {snapshot: above for tree in self._trees.values() for above, snapshot in tree.links()}
        after: dict[Snapshot | None, list[Record]] = defaultdict(list)
        for snapshot, above in parents.items():
            after[above].append(snapshot.record)

        def before(snapshot: Snapshot) -> Iterator[Record]:
            while above := parents[snapshot]:
                yield above.record
                snapshot = above

        return {each: prospects(each.record, before(each), after[each], self._now) for each in parents}

    def _evict(self, snapshot: Snapshot) -> None:
        snapshot.alive = False
        adapter, node = self._nodes.pop(snapshot)
        self._trees[adapter].remove(node)
        self._slots.drop([snapshot.place.slot])
        self._pages.drop(snapshot.place.pages)
