"""Reads one block of each of ggml's quantised types, as the file stores it."""

from collections.abc import Callable
from dataclasses import dataclass

from deltaloom.backends.cpu.panels import SPAN
from deltaloom.backends.cpu.vector.tiles import iota, join, where
from deltaloom.backends.cpu.vector.values import U8, U16, Tile, View
from deltaloom.backends.cpu.vector.views import load, typed
from deltaloom.formats import dtypes
from deltaloom.formats.dtypes import DType


@dataclass(frozen=True)
class Block:
    """Unsigned codes for each span, the bits of the f16 units, and a byte for each group's scale and min."""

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


def _q5_0(block: View) -> Block:
    fifths = load(block, 2, 4).pick([column // 8 for column in range(SPAN)]) >> (iota(SPAN, U8) & 7) & 1
    return Block([_nibbles(block, 6) | fifths << 4], _units(block, 0))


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
    fifths = load(block, 16, SPAN)
    return _with_mins(block, [_paired_nibbles(block, 48, span) | (fifths >> span & 1) << 4 for span in range(8)])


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
}
