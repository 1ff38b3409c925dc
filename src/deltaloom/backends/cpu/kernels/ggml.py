"""Reads one block of each quantised type, as its tensor stores it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from deltaloom.backends.cpu.panels import SPAN
from deltaloom.backends.cpu.vector.tiles import iota, join, maximum, where
from deltaloom.backends.cpu.vector.values import U8, U16, Tile, View
from deltaloom.backends.cpu.vector.views import load, typed
from deltaloom.formats import dtypes
from deltaloom.formats.dtypes import DType


@dataclass(frozen=True)
class Block:
    """Unsigned codes for each span, the bits of the 16-bit units, and a byte for each group's scale and min."""

    codes: list[Tile]
    units: Tile
    scales: Tile | None = None
    mins: Tile | None = None


def _units(block: View, at: int, count: int = 1) -> Tile:
    return load(typed(block + at, U16), 0, count)


def _nibbles(block: View, at: int) -> Tile:
    packed = load(block, at, SPAN // 2)
    return join([packed & 15, packed >> 4])


def _q8_0(block: View) -> Block:
    return Block([load(block, 2, SPAN) ^ 128], _units(block, 0))


def _q4_0(block: View) -> Block:
    return Block([_nibbles(block, 2)], _units(block, 0))


def _bits_in_order(block: View, at: int) -> Tile:
    return load(block, at, 4).pick([column // 8 for column in range(SPAN)]) >> (iota(SPAN, U8) & 7) & 1


def _five_bits(block: View, at: int) -> Tile:
    return _nibbles(block, at + 4) | _bits_in_order(block, at) << 4


def _q5_0(block: View) -> Block:
    return Block([_five_bits(block, 2)], _units(block, 0))


def _unit_and_offset(block: View) -> Tile:
    """The file adds its offset and a record subtracts its min, so the sign changes."""
    return _units(block, 0, 2) ^ iota(2, U16) << 15


def _q4_1(block: View) -> Block:
    return Block([_nibbles(block, 4)], _unit_and_offset(block))


def _q5_1(block: View) -> Block:
    return Block([_five_bits(block, 4)], _unit_and_offset(block))


def _mxfp4(block: View) -> Block:
    """The unit is 2 ** (exponent - 128), as a bfloat16. Kernels take subnormals, the two smallest, as zero."""
    return Block([_nibbles(block, 1)], maximum(block[0].to(U16), 1) - 1 << 7)


def _signed_scales(low: Tile, high: Tile) -> Tile:
    return (low & 15 | (high & 3) << 4) - 32


def _iq4_xs(block: View) -> Block:
    spans = iota(8, U8)
    low = load(block, 4, 4).pick([span // 2 for span in range(8)]) >> (spans & 1) * 4
    high = load(block, 2, 2).pick([span // 4 for span in range(8)]) >> (spans & 3) * 2
    return Block([_nibbles(block, 8 + 16 * span) for span in range(8)], _units(block, 0), _signed_scales(low, high))


def _two_bits(block: View, at: int, span: int) -> Tile:
    return load(block, at + span // 4 * SPAN, SPAN) >> span % 4 * 2 & 3


def _one_bit(block: View, at: int, span: int) -> Tile:
    return load(block, at, SPAN) >> span & 1


def _q2_k(block: View) -> Block:
    return Block([_two_bits(block, 16, span) for span in range(8)], _units(block, 80, 2), load(block, 0, 16))


def _q3_k(block: View) -> Block:
    codes = [_two_bits(block, 32, span) | _one_bit(block, 0, span) << 2 for span in range(8)]
    low, high = load(block, 96, 8), load(block, 104, 4)
    scales = _signed_scales(join([low, low >> 4]), join([high >> shift for shift in range(0, 8, 2)]))
    return Block(codes, _units(block, 108), scales)


def _flat(bits: int, block: View) -> Block:
    def codes(span: int) -> Tile:
        lowest, *others = (_bits_in_order(block, 32 * bit + 4 * span) << bit for bit in range(bits))
        return sum(others, lowest)

    return Block([codes(span) for span in range(8)], _units(block, 32 * bits + 16), load(block, 32 * bits, 16))


def _with_mins(block: View, codes: list[Tile]) -> Block:
    """Eight 6-bit scales and mins in 12 bytes: four of each whole, and the others' bits in the gaps."""
    tail = load(block, 12, 4)
    whole = load(block, 4, 8)
    pieced = where(iota(8) < 4, join([tail, tail]) & 15, join([tail, tail]) >> 4) | whole >> 6 << 4
    scales, mins = ((whole & 63).pick([*range(at, at + 4), *range(8 + at, 12 + at)], pieced) for at in (0, 4))
    return Block(codes, _units(block, 0, 2), scales, mins)


def _paired_nibbles(block: View, at: int, span: int) -> Tile:
    return load(block, at + span // 2 * SPAN, SPAN) >> span % 2 * 4 & 15


def _q4_k(block: View) -> Block:
    return _with_mins(block, [_paired_nibbles(block, 16, span) for span in range(8)])


def _q5_k(block: View) -> Block:
    return _with_mins(block, [_paired_nibbles(block, 48, span) | _one_bit(block, 16, span) << 4 for span in range(8)])


def _q6_k(block: View) -> Block:
    def codes(half: int, quarter: int) -> Tile:
        low = load(block, (2 * half + quarter % 2) * SPAN, SPAN) >> quarter // 2 * 4 & 15
        return low | (load(block, 128 + half * SPAN, SPAN) >> 2 * quarter & 3) << 4

    return Block([codes(*divmod(span, 4)) for span in range(8)], _units(block, 208), load(block, 192, 16))


READERS: dict[DType, Callable[[View], Block]] = {
    dtypes.Q8_0: _q8_0,
    dtypes.Q4_0: _q4_0,
    dtypes.Q5_0: _q5_0,
    dtypes.Q4_K: _q4_k,
    dtypes.Q5_K: _q5_k,
    dtypes.Q6_K: _q6_k,
    dtypes.Q4_1: _q4_1,
    dtypes.Q5_1: _q5_1,
    dtypes.Q2_K: _q2_k,
    dtypes.Q3_K: _q3_k,
    dtypes.IQ4_NL: _q4_0,
    dtypes.IQ4_XS: _iq4_xs,
    dtypes.MXFP4: _mxfp4,
    **{dtype: partial(_flat, dtypes.index_bits(dtype)) for dtype in dtypes.FLAT_TYPES},
}
