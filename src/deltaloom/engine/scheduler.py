"""Decides which rows each step computes, and hands out slots and KV pages. It holds only integers and lists."""

from collections import deque
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import NamedTuple

from deltaloom.plan.inputs import PAGE_TOKENS, Capacity


@dataclass(eq=False)
class Lane:
    """A sequence as the scheduler sees it. Its state and pages cover the first `computed` of its tokens."""

    tokens: list[int]
    every_output: bool = False  # Each row needs its logits, not only the last.
    computed: int = 0
    slot: int = -1
    pages: list[int] = field(default_factory=list)


class Share(NamedTuple):
    """A lane's next `rows` tokens, of which the last `outputs` get an output."""

    lane: Lane
    rows: int
    outputs: int


class Scheduler:
    """First come, first served. The capacity must have pages for a full context in every slot.

    Low slots and pages go first, so that memory which is not needed is never touched.
    """

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.waiting: deque[Lane] = deque()
        self.running: list[Lane] = []
        self.free_slots = list(range(capacity.slots))
        self.free_pages = list(range(capacity.pages))

    def add(self, lane: Lane) -> None:
        self.waiting.append(lane)

    def schedule(self) -> list[Share]:
        """The next step, with its pages assigned. Lanes that decode come first, and prompts fill the rest."""
        while self.waiting and self.free_slots:
            lane = self.waiting.popleft()
            lane.slot = heappop(self.free_slots)
            self.running.append(lane)
        shares = []
        rows_left, outputs_left = self.capacity.rows, self.capacity.outputs
        for lane in sorted(self.running, key=_is_prefilling):
            pending = len(lane.tokens) - lane.computed
            if lane.every_output:
                rows = outputs = min(pending, rows_left, outputs_left)
            else:
                rows = min(pending if outputs_left else pending - 1, rows_left)
                outputs = int(rows == pending)
            if rows:
                while len(lane.pages) * PAGE_TOKENS < lane.computed + rows:
                    lane.pages.append(heappop(self.free_pages))
                shares.append(Share(lane, rows, outputs))
                rows_left -= rows
                outputs_left -= outputs
        return shares

    def commit(self, share: Share) -> None:
        share.lane.computed += share.rows

    def release(self, lane: Lane) -> None:
        if lane.slot < 0:
            self.waiting.remove(lane)
            return
        self.running.remove(lane)
        heappush(self.free_slots, lane.slot)
        for page in lane.pages:
            heappush(self.free_pages, page)


def _is_prefilling(lane: Lane) -> bool:
    return len(lane.tokens) - lane.computed > 1
