"""How matrices lie in GPU memory: the file's own bytes, in an order that makes loads coalesce.

A panel interleaves PANEL rows, one for each of as many neighbouring threads. It has a record for each block of columns:

    vectors  [vectors, PANEL] of 16 bytes
    halves   [halves, PANEL] of 2 bytes: what a block has besides, such as its f16 unit

A block of a float matrix is 8 columns. `wgsl/spans.wgsl` reads them all.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from deltaloom.formats.dtypes import FLOAT_TYPES, Q6_K, DType

PANEL = 16


@dataclass(frozen=True)
class Panels:
    dtype: DType

    @property
    def quantised(self) -> bool:
        return self.dtype not in FLOAT_TYPES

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
    def record_bytes(self) -> int:
        return PANEL * self.dtype.size(self.block)

    def nbytes(self, rows: int, depth: int) -> int:
        return -(-rows // PANEL) * -(-depth // self.block) * self.record_bytes

    def repack(self, stored: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Rows as their file has them, from the start of a panel on."""
        block_bytes = self.dtype.size(self.block)
        if any(padding := [-len(stored) % PANEL, -stored.shape[1] % block_bytes]):
            stored = np.pad(stored, [(0, count) for count in padding])
        blocks = stored.reshape(len(stored) // PANEL, PANEL, -1, block_bytes)
        if self.dtype == Q6_K:  # The one type with its unit last.
            vectors, halves = np.split(blocks, [16 * self.vectors], axis=-1)
        else:
            halves, vectors = np.split(blocks, [block_bytes % 16], axis=-1)
        parts = [vectors.view("V16"), *([halves.view("V2")] if halves.size else [])]
        return np.concatenate([_lanes_last(part) for part in parts], axis=-1)


def _lanes_last(items: NDArray[np.void]) -> NDArray[np.uint8]:
    """[panels, PANEL, blocks, items] to the bytes of each panel and block."""
    moved = np.ascontiguousarray(np.moveaxis(items, 1, -1))
    return moved.reshape(*moved.shape[:2], -1).view(np.uint8)
