"""How matrices lie in GPU memory: the file's own bytes, in an order that makes loads coalesce.

A panel interleaves PANEL rows, one for each of as many neighbouring threads. It has a record for each block of columns:

    vectors  [vectors, PANEL] of 16 bytes
    halves   [halves, PANEL] of 2 bytes: what a block has besides, such as its f16 unit. An odd byte is padded.

A block of a float matrix is 8 columns. `wgsl/spans.wgsl` reads them all, with the help of `spans.py`.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from deltaloom.formats.block_layout import SPAN
from deltaloom.formats.dtypes import DType

PANEL = 16


@dataclass(frozen=True)
class Panels:
    dtype: DType

    @property
    def quantised(self) -> bool:
        return self.dtype.layout is not None

    @property
    def span(self) -> int:
        """The columns that a thread takes at a time."""
        return SPAN if self.quantised else 8

    @property
    def block(self) -> int:
        return max(self.dtype.block, self.span)

    @property
    def spans(self) -> int:
        return self.block // self.span

    @property
    def lead(self) -> int:
        """The bytes of a block before its vectors, which start in step with the codes."""
        return self.dtype.layout.codes.fields[0].at % 16 if self.dtype.layout else 0

    @property
    def vectors(self) -> int:
        return (self.dtype.size(self.block) - self.lead) // 16

    @property
    def minimums(self) -> int:
        """In each span."""
        layout = self.dtype.layout
        return max(SPAN // layout.group, 1) if layout and layout.min_unit else 0

    @property
    def record_bytes(self) -> int:
        return PANEL * (self.dtype.size(self.block) + 1 & -2)

    def place(self, bit: int) -> int:
        """Where a bit of the file's block is, counting through a row's vectors and then its halves."""
        if bit < 8 * self.lead:
            return 128 * self.vectors + bit
        return bit - 8 * self.lead if bit < 8 * self.lead + 128 * self.vectors else bit

    def nbytes(self, rows: int, depth: int) -> int:
        return -(-rows // PANEL) * -(-depth // self.block) * self.record_bytes

    def repack(self, stored: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Rows as their file has them, from the start of a panel on."""
        block_bytes = self.dtype.size(self.block)
        if any(padding := [-len(stored) % PANEL, -stored.shape[1] % block_bytes]):
            stored = np.pad(stored, [(0, count) for count in padding])
        blocks = stored.reshape(len(stored) // PANEL, PANEL, -1, block_bytes)
        before, vectors, after = np.split(blocks, [self.lead, self.lead + 16 * self.vectors], axis=-1)
        parts = [vectors.view("V16")]
        if others := [part for part in (before, after, np.zeros_like(blocks[..., : block_bytes % 2])) if part.size]:
            halves = others[0] if len(others) == 1 else np.concatenate(others, axis=-1)
            parts.append(halves.view("V2"))
        return np.concatenate([_lanes_last(part) for part in parts], axis=-1)


def _lanes_last(items: NDArray[np.void]) -> NDArray[np.uint8]:
    """[panels, PANEL, blocks, items] to the bytes of each panel and block."""
    moved = np.ascontiguousarray(np.moveaxis(items, 1, -1))
    return moved.reshape(*moved.shape[:2], -1).view(np.uint8)
