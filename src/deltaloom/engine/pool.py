"""Numbered things that several holders can share: KV pages, and state slots."""

from collections.abc import Iterable
from heapq import heappop, heappush


class Pool:
    """Low numbers go first, so that memory which is not needed is never touched."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders = [0] * size
        self._free = list(range(size))

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self) -> int:
        number = heappop(self._free)
        self.holders[number] = 1
        return number

    def share(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self.holders[number] += 1

    def drop(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self.holders[number] -= 1
            if not self.holders[number]:
                heappush(self._free, number)
