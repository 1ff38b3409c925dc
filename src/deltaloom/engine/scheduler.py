"""Decides which sequences run, and which of their rows each step computes. It holds only integers and lists."""

import math
from collections import deque
from typing import NamedTuple

from deltaloom.engine.lanes import Lane, Lanes
from deltaloom.engine.policy import LIKELY, TAIL
from deltaloom.engine.radix import common_length
from deltaloom.plan.inputs import Capacity

# The prompt rows in a step that also decodes, counted at an empty context. They take about as long as ten decode steps
# on two AVX2 cores, and less wherever arithmetic is cheaper beside memory.
ROWS_BESIDE_STREAMS = 44


class Share(NamedTuple):
    """A lane's next `rows` tokens, of which the last `outputs` get an output."""

    lane: Lane
    rows: int
    outputs: int


class Scheduler:
    """First come, first served. `horizon` is the position at which attention doubles the cost of a row.

    The prompts of any one step cost about `most_effort` rows at an empty context, or less.
    """

    def __init__(
        self, capacity: Capacity, lanes: Lanes, horizon: float = math.inf, most_effort: float = math.inf
    ) -> None:
        self.capacity = capacity
        self.lanes = lanes
        self.waiting: deque[Lane] = deque()
        self._horizon, self._most_effort = horizon, most_effort
        self._leaders: dict[Lane, tuple[Lane, int]] = {}  # Whom a lane waits for, and until what position.

    def add(self, lane: Lane) -> None:
        self.waiting.append(lane)

    def schedule(self) -> list[Share]:
        """The next step. Lanes that decode come first, and prompts fill the rest."""
        self._grow()
        self._admit()
        ordered = sorted(self.lanes.running, key=_is_prefilling)
        shares = []
        rows_left, outputs_left = self.capacity.rows, self.capacity.outputs
        streaming = bool(ordered) and not _is_prefilling(ordered[0])
        effort_left = min(self._most_effort, ROWS_BESIDE_STREAMS if streaming else math.inf)
        for lane in ordered:
            pending = len(lane.tokens) - lane.computed
            rows = min(pending, rows_left)
            if pending > 1:
                effort = 1 + lane.computed / self._horizon
                to_marks = (at - lane.computed for at in lane.marks if at > lane.computed)
                rows = math.ceil(min(rows, max(effort_left, 0) / effort, *to_marks))
                effort_left -= rows * effort
            if lane.every_output:
                rows = outputs = min(rows, outputs_left)
            else:
                rows -= rows == pending and not outputs_left
                outputs = int(rows == pending)
            if rows:
                shares.append(Share(lane, rows, outputs))
                rows_left -= rows
                outputs_left -= outputs
        return shares

    def release(self, lane: Lane, *, intact: bool = True) -> None:
        """`intact` says that the lane's state is as its last commit left it, so the cache may keep it."""
        self._leaders.pop(lane, None)
        if lane.slot < 0:
            self.waiting.remove(lane)
        else:
            self.lanes.stop(lane, intact=intact)

    def _grow(self) -> None:
        """When pages run out, the youngest lane is set aside. It resumes from whatever of it the cache still has."""
        for lane in list(self.lanes.running):
            while lane.slot >= 0 and not self.lanes.grow(lane):
                self.lanes.stop(youngest := self.lanes.running[-1], intact=True)
                self.waiting.appendleft(youngest)

    def _admit(self) -> None:
        """A lane that waits for a leader keeps its claim on a slot, but lets later ones start."""
        index = 0
        while index < len(self.waiting) and len(self.lanes.running) + index < self.capacity.slots:
            if self._follows(self.waiting[index]):
                index += 1
            elif self.lanes.start(self.waiting[index]):
                del self.waiting[index]
            else:
                return
        if index < len(self.waiting):  # The next in line has no slot yet, but can ask for a snapshot where it parts.
            self._follows(self.waiting[index])

    def _follows(self, lane: Lane) -> bool:
        """Whether a running lane is yet to compute a long prefix of this one, which is then worth waiting for."""
        if not self.capacity.snapshots:
            return False
        if lane in self._leaders:
            leader, until = self._leaders[lane]
            if leader.slot >= 0 and leader.computed < until:
                return True
            del self._leaders[lane]
        prefix = lane.restorable
        for leader in self.lanes.running:
            if _is_prefilling(leader) and not leader.every_output and leader.adapter == lane.adapter:
                until = common_length(prefix, leader.tokens)
                hit, _ = self.lanes.cache.find(prefix, lane.adapter.digest)
                if until > leader.computed and until >= (hit.place.length if hit else 0) + TAIL:
                    leader.marks[until] = LIKELY
                    self._leaders[lane] = leader, until
                    return True
        return False


def _is_prefilling(lane: Lane) -> bool:
    return len(lane.tokens) - lane.computed > 1
