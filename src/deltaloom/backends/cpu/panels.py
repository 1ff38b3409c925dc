"""How matrices and their int8 activations lie in memory.

A panel interleaves `isa.panel` rows of a matrix, so that a vector's lanes are rows and no product ends in a sum
across lanes. A float panel is [depth, panel]. A quantised panel has a record for each block of columns, in
the order that a product reads it:

    scales   [groups, panel], where a block has several groups
    codes    for each span of 32 columns, its bit planes; a plane of p bits is [p, panel] words of four columns
    mins     [groups / 2, panel, 2], where groups have them
    units    [panel] for the scales, then [panel] for the mins

A weight is `unit * scale * (code - zero) - min_unit * min`. A record of activations, for one row and block, is:

    codes    [block] int8
    unit     f32
    starts   [groups] words: where partial sums start, so that the zero point costs nothing
    sums     [groups] int16, for the mins
"""

from dataclasses import dataclass, replace
from typing import Self

from deltaloom.backends.cpu.isa import Isa
from deltaloom.backends.cpu.tiling import SLAB_COLUMNS
from deltaloom.formats import dtypes
from deltaloom.formats.dtypes import DType

SPAN = 32


@dataclass(frozen=True)
class Coding:
    bits: int
    zero: int = 0
    group: int = SPAN  # Columns that share a scale.
    mins: bool = False


CODINGS = {
    dtypes.Q8_0: Coding(8, zero=128),
    dtypes.Q4_0: Coding(4, zero=8),
    dtypes.Q5_0: Coding(5, zero=16),
    dtypes.Q4_K: Coding(4, mins=True),
    dtypes.Q5_K: Coding(5, mins=True),
    dtypes.Q6_K: Coding(6, zero=32, group=16),
}


@dataclass(frozen=True)
class FloatTiling:
    """The sums that a product with a float panel keeps in registers."""

    lanes: int
    rows: int
    prefetch_bytes: int


def float_tiling(isa: Isa, rows: int) -> FloatTiling:
    return FloatTiling(isa.panel, rows, isa.streaming.prefetch_bytes)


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
    def roomy(self) -> Self:
        return replace(self, unpacked=True)

    @property
    def spans(self) -> int:
        return self.dtype.block // SPAN

    @property
    def groups(self) -> int:
        return self.dtype.block // self.coding.group

    @property
    def planes(self) -> tuple[int, ...]:
        """The widths of the bit planes, lowest bits first."""
        return (8,) if self.unpacked else tuple(width for width in (8, 4, 2, 1) if self.coding.bits & width)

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
        return self.mins_at + self.coding.mins * self.groups * self.isa.panel * (2 if self.unpacked else 1)

    @property
    def record_bytes(self) -> int:
        return self.units_at + (1 + self.coding.mins) * self.isa.panel * (4 if self.unpacked else 2)

    @property
    def slab_bytes(self) -> int:
        return SLAB_COLUMNS // self.dtype.block * self.roomy.record_bytes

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
        return DType(name, self.dtype.block, self.sums_at + coding.mins * 2 * self.groups)


def panels_of(isa: Isa, dtype: DType) -> Panels | FloatPanels:
    if not (coding := CODINGS.get(dtype)):
        return FloatPanels(isa, dtype)
    return Panels(isa, dtype, replace(coding, zero=0) if coding.bits == 8 and isa.signed_bytes else coding)
