"""How matrices and their int8 activations lie in memory.

A panel interleaves `isa.panel` rows of a matrix, so that a vector's lanes are rows and no product ends in a sum
across lanes. A float panel is [depth, panel]. A quantised panel has a record for each block of columns, in
the order that a product reads it:

    scales   [groups, panel], where a block has several groups
    codes    for each span of 32 columns, [bits, panel] words of four columns. A word has one bit plane of the next
             few steps of four columns, and the words come in the order of their first use
    mins     [groups / 2, panel, 2], where groups have bytes for them
    units    [panel] for the scales, then [panel] for the mins

A weight is `unit * scale * (code - zero) - min_unit * min`. A type with levels stores an index in the code's place,
and its code is that level plus `zero`. A record of activations, for one row and block, is:

    codes    [block] int8
    unit     f32
    starts   [groups] words: where partial sums start, so that the zero point costs nothing
    sums     for the mins: [groups] int16, or an f32 where the block is one group
"""

from dataclasses import dataclass, replace
from typing import Self

from deltaloom.backends.cpu.isa import Isa
from deltaloom.backends.cpu.tiling import DENSE_TILE_ROWS, SLAB_WEIGHTS
from deltaloom.formats.block_layout import SPAN, BlockLayout
from deltaloom.formats.dtypes import DType


@dataclass(frozen=True)
class Coding:
    """How a type's weights are multiplied."""

    bits: int  # Of the codes that are multiplied.
    zero: int
    group: int  # Columns that share a scale.
    mins: bool
    shared: bool  # Whether a group's min is the high nibble of its scale's byte.


def _coding(layout: BlockLayout) -> Coding:
    """Codes with a zero point take a whole byte if AVX2's 16-bit sums could not hold a group's products."""
    codes, group = layout.codes, min(layout.group, SPAN)
    reach = 2**15 // (group // 2 * 128)  # The largest code that those can hold: 16, or 32 in a group of 16.
    if not codes.levels and (not codes.least or max(-codes.least, codes.most) <= reach):
        bits, zero = codes.bits, -codes.least
    elif -reach <= codes.least and codes.most < reach:
        bits, zero = reach.bit_length(), reach
    else:
        bits, zero = 8, 128
    nibbles = all(numbers and numbers.least >= 0 and numbers.most < 16 for numbers in (layout.scales, layout.mins))
    return Coding(bits, zero, group, mins=bool(layout.min_unit), shared=nibbles)


@dataclass(frozen=True)
class FloatTiling:
    """The sums that a product with a float panel keeps in registers."""

    lanes: int
    rows: int
    prefetch_bytes: int


def float_tiling(isa: Isa, rows: int) -> FloatTiling:
    return FloatTiling(isa.panel, rows, isa.streaming.prefetch_bytes)


def dense_tiling(isa: Isa) -> FloatTiling:
    """For many rows and a panel that is in L2. Twelve registers of sums keep two multipliers busy."""
    return FloatTiling(isa.panel, DENSE_TILE_ROWS, 8 * 4 * isa.panel)


@dataclass(frozen=True)
class FloatPanels:
    isa: Isa
    dtype: DType
    spans = 1

    @property
    def record_bytes(self) -> int:
        return self.isa.panel * self.dtype.block_bytes


@dataclass(frozen=True)
class Panels:
    """One quantised type's layout. `unpacked` is the roomier form that a product of many rows keeps in L1."""

    isa: Isa
    dtype: DType
    coding: Coding
    unpacked: bool = False

    @property
    def layout(self) -> BlockLayout:
        assert self.dtype.layout
        return self.dtype.layout

    @property
    def roomy(self) -> Self:
        return replace(self, unpacked=True)

    @property
    def spans(self) -> int:
        return self.dtype.block // SPAN

    @property
    def groups(self) -> int:
        return self.dtype.block // self.coding.group

    @property
    def indexed(self) -> bool:
        """Whether the planes hold indices of levels."""
        return bool(self.layout.codes.levels) and not self.unpacked

    @property
    def min_groups(self) -> int:
        """How many mins a record has room for."""
        return self.groups if self.coding.mins and self.groups > 1 and (self.unpacked or not self.coding.shared) else 0

    @property
    def planes(self) -> tuple[int, ...]:
        """The widths of the bit planes, lowest bits first."""
        bits = 8 if self.unpacked else self.layout.codes.bits if self.indexed else self.coding.bits
        return tuple(width for width in (8, 4, 2, 1) if bits & width)

    @property
    def words(self) -> list[tuple[int, int]]:
        """Each word of a span: the first step that it serves, and the width of its plane."""
        return sorted((first, width) for width in self.planes for first in range(0, 8, 8 // width))

    @property
    def span_bytes(self) -> int:
        return 4 * sum(self.planes) * self.isa.panel

    @property
    def codes_at(self) -> int:
        return (self.groups > 1) * self.groups * self.isa.panel * (4 if self.unpacked else 1)

    @property
    def mins_at(self) -> int:
        return self.codes_at + self.spans * self.span_bytes

    @property
    def units_at(self) -> int:
        return self.mins_at + self.min_groups * self.isa.panel * (2 if self.unpacked else 1)

    @property
    def record_bytes(self) -> int:
        return self.units_at + (1 + self.coding.mins) * self.isa.panel * (4 if self.unpacked else 2)

    @property
    def slab_blocks(self) -> int:
        return SLAB_WEIGHTS // (self.isa.panel * self.dtype.block)

    @property
    def slab_bytes(self) -> int:
        return self.slab_blocks * self.roomy.record_bytes

    @property
    def starts_at(self) -> int:
        return self.dtype.block + 4

    @property
    def sums_at(self) -> int:
        return self.starts_at + bool(self.coding.zero) * 4 * self.groups

    @property
    def activations(self) -> DType:
        """The type of this matrix's input. Types that agree on it share one quantised copy."""
        coding = self.coding
        name = f"I8(block={self.dtype.block}, group={coding.group}, zero={coding.zero}, sums={coding.mins})"
        return DType(name, self.dtype.block, self.sums_at + coding.mins * max(2 * self.groups, 4))


def panels_of(isa: Isa, dtype: DType) -> Panels | FloatPanels:
    if not dtype.layout:
        return FloatPanels(isa, dtype)
    coding = _coding(dtype.layout)
    return Panels(isa, dtype, replace(coding, zero=0) if coding.bits == 8 and isa.signed_bytes else coding)
