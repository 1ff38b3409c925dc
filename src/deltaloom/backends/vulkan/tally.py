"""A `Tally` on the GPU. Its work goes with the next run's submission, and its leaders come back a piece at a step."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from deltaloom.backends.tally import MEAN_STRIDE, MEMORY, ROUND_ROWS
from deltaloom.backends.vulkan import shaders
from deltaloom.backends.vulkan.device import Dispatch, Gpu, Range
from deltaloom.backends.vulkan.footprint import LEADERS_PIECE_BYTES
from deltaloom.backends.vulkan.memory import Memory

GROUP_TOKENS = 4096  # Each workgroup finds a row's mean for itself, so there are few of them.


class VulkanTally:
    def __init__(self, gpu: Gpu, memory: Memory, vocab: int, leaders: int) -> None:
        self._gpu, self._blocks, self._vocab, self._count = gpu, memory.scratch, vocab, leaders
        ports = {**memory.scratch, "logits": memory.blocks["logits"]}
        settings = {"vocab": vocab, "threads": gpu.tuning.sampler_threads, "leaders": leaders, "memory": MEMORY}
        settings |= {"mean_stride": MEAN_STRIDE, "group_tokens": GROUP_TOKENS}
        self._score = shaders.bind(gpu, "tally", settings, ports, memory.counts).over(-(-vocab // GROUP_TOKENS))
        self._elect = shaders.bind(gpu, "leaders", settings, ports, memory.counts).over(1)
        self._bits = np.zeros(4 * -(-vocab // 32), np.uint8)
        self._arrived: int | None = None  # Bytes of them, while a round's leaders are on their way.
        self._asked = False
        self._waiting, self._rows = range(0), 0

    def add(self, rows: range) -> None:
        self._waiting = rows or self._waiting

    def leaders(self) -> NDArray[np.bool_] | None:
        self._asked = True
        if self._arrived != len(self._bits):
            return None
        self._arrived = None
        leaders = np.unpackbits(self._bits, count=self._vocab, bitorder="little").view(np.bool_)
        leaders[np.flatnonzero(~leaders)[: self._count - leaders.sum()]] = True  # Places that a tie has left open.
        return leaders

    def errands(self) -> tuple[list[Dispatch], list[Range]]:
        """What must come before the next run, and what it is to read back for `receive`."""
        dispatches: list[Dispatch] = []
        if rows := self._waiting:
            self._gpu.send(self._blocks["tallied_rows"], 0, np.array([rows.start, rows.stop], np.uint32))
            dispatches.append(self._score)
        self._rows += len(rows)
        if self._rows >= ROUND_ROWS and self._arrived is None:
            dispatches.append(self._elect)
            self._rows = self._arrived = 0
        asked, self._asked, self._waiting = self._asked, False, range(0)
        if self._arrived is None or not asked:
            return dispatches, []
        stop = min(self._arrived + LEADERS_PIECE_BYTES, len(self._bits))
        return dispatches, list(self._blocks["leader_bits"].ranges(self._arrived, stop))

    def receive(self, piece: NDArray[Any]) -> None:
        if self._arrived is not None:
            self._bits[self._arrived : self._arrived + len(piece)] = piece
            self._arrived += len(piece)
