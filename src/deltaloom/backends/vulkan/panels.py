"""How matrices lie in GPU memory: the file's own bytes, in an order that makes loads coalesce.

A panel interleaves PANEL rows, one for each of as many neighbouring threads. It has a record for each block of columns:

    vectors  [vectors, PANEL] of 16 bytes
    halves   [halves, PANEL] of 2 bytes: what a block has besides, such as its f16 unit. An odd byte is padded.

A block of a float matrix is 8 columns. `wgsl/spans.wgsl` reads them all.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from deltaloom.formats import dtypes
from deltaloom.formats.dtypes import DType

PANEL = 16
_UNIT_LAST = (dtypes.Q2_K, dtypes.Q3_K, dtypes.Q6_K, *dtypes.FLAT_TYPES)
_MINIMUMS = {dtypes.Q4_1: 1, dtypes.Q5_1: 1, dtypes.Q4_K: 1, dtypes.Q5_K: 1, dtypes.Q2_K: 2}


@dataclass(frozen=True)
class Panels:
    dtype: DType

    @property
    def quantised(self) -> bool:
        return self.dtype not in dtypes.FLOAT_TYPES

    @property
    def span(self) -> int:
        """The columns that a thread takes at a time."""
        return 32 if self.quantised else 8

    @property
    def block(self) -> int:
        return max(self.dtype.block, self.span)

    @property
    def spans(self) -> int:
        return self.block // self.span

    @property
    def vectors(self) -> int:
        return self.dtype.size(self.block) // 16

    @property
    def minimums(self) -> int:
        """In each span."""
        return _MINIMUMS.get(self.dtype, 0)

    @property
    def levels(self) -> tuple[int, ...]:
        """What each code stands for, where they are not evenly spaced."""
        return dtypes.LEVELS.get(self.dtype, ())

    @property
    def record_bytes(self) -> int:
        return PANEL * (self.dtype.size(self.block) + 1 & -2)

    def nbytes(self, rows: int, depth: int) -> int:
        return -(-rows // PANEL) * -(-depth // self.block) * self.record_bytes

    def repack(self, stored: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Rows as their file has them, from the start of a panel on."""
        block_bytes = self.dtype.size(self.block)
        if any(padding := [-len(stored) % PANEL, -stored.shape[1] % block_bytes]):
            stored = np.pad(stored, [(0, count) for count in padding])
        blocks = stored.reshape(len(stored) // PANEL, PANEL, -1, block_bytes)
        if self.dtype in _UNIT_LAST:
            vectors, halves = np.split(blocks, [16 * self.vectors], axis=-1)
        else:
            halves, vectors = np.split(blocks, [block_bytes % 16], axis=-1)
        if block_bytes % 2:
            halves = halves.astype("<u2")
        parts = [vectors.view("V16"), *([halves.view("V2")] if halves.size else [])]
        return np.concatenate([_lanes_last(part) for part in parts], axis=-1)


def _lanes_last(items: NDArray[np.void]) -> NDArray[np.uint8]:
    """[panels, PANEL, blocks, items] to the bytes of each panel and block."""
    moved = np.ascontiguousarray(np.moveaxis(items, 1, -1))
    return moved.reshape(*moved.shape[:2], -1).view(np.uint8)
