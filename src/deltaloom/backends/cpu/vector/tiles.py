"""Operations on tiles, beyond their operators."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

from llvmlite import ir

from deltaloom.backends.cpu.vector.bridge import inline
from deltaloom.backends.cpu.vector.values import (
    F32,
    I32,
    I64,
    Element,
    Index,
    Operand,
    Tile,
    alike,
    as_tile,
    builder,
    call,
    each_row,
    spread,
)


def llvm_suffix(tile: Tile) -> str:
    """How an overloaded LLVM intrinsic names the tile's rows."""
    vector = f"v{tile.lanes}" if tile.lanes > 1 else ""
    return f"{vector}{'f' if tile.element.kind == 'float' else 'i'}{tile.element.bits}"


def lanewise(intrinsic: str, *operands: Operand) -> Tile:
    tiles = alike(*operands)
    return each_row(lambda *rows: call(f"llvm.{intrinsic}.{llvm_suffix(tiles[0])}", rows[0].type, *rows), *tiles)


@inline
def full(value: Operand, lanes: int, rows: int = 1, element: Element = F32) -> Tile:
    row = as_tile(value, element)
    return stack([row.pick([0] * lanes) if lanes > 1 else row] * rows)


def constants(values: Sequence[int], element: Element) -> Tile:
    """One row."""
    row = element.llvm(len(values))(list(values) if len(values) > 1 else values[0])
    return Tile(element, len(values), (row,))


@inline
def iota(lanes: int, element: Element = I32) -> Tile:
    return constants(range(lanes), element)


@inline
def convert(value: Operand, element: Element) -> Tile:
    return as_tile(value, element)


@inline
def fma(a: Operand, b: Operand, c: Operand) -> Tile:
    """a * b + c, rounded once."""
    return lanewise("fma", a, b, c)


@inline
def sqrt(x: Tile) -> Tile:
    return lanewise("sqrt", x)


@inline
def magnitude(x: Tile) -> Tile:
    return lanewise("fabs", x)


@inline
def where(condition: Tile, a: Operand, b: Operand) -> Tile:
    return each_row(builder().select, *spread(condition, *alike(a, b)))


@inline
def maximum(a: Tile, b: Operand) -> Tile:
    """The larger of each pair, and `a` where either is NaN."""
    return where(a < b, b, a)


@inline
def minimum(a: Tile, b: Operand) -> Tile:
    return where(a > b, b, a)


@inline
def clip(x: Tile, limit: float) -> Tile:
    return maximum(minimum(x, limit), -limit)


def _fold(combine: Callable[[Tile, Tile], Tile], x: Tile) -> Tile:
    while x.lanes > 1:
        x = combine(*split(x, x.lanes // 2))
    return x


@inline
def total(x: Tile) -> Tile:
    """Each row's sum, halves first."""
    return _fold(Tile.__add__, x)


@inline
def largest(x: Tile) -> Tile:
    return _fold(maximum, x)


@inline
def any_lane(condition: Tile) -> Tile:
    return condition.bits(Element("unsigned", condition.lanes)) > 0


def merged(fields: Sequence[Tile]) -> Tile:
    """The bits of all."""
    return reduce(lambda bits, more: bits | more, fields)


def stack(tiles: Sequence[Tile]) -> Tile:
    """One tile with the rows of all."""
    return replace(tiles[0], rows=tuple(row for tile in tiles for row in tile.rows))


def split(x: Tile, lanes: int) -> list[Tile]:
    """The tile in strips of `lanes` lanes."""
    return [x] if lanes == x.lanes else [x.pick(range(at, at + lanes)) for at in range(0, x.lanes, lanes)]


def join(strips: Sequence[Tile]) -> Tile:
    """The reverse of `split`, for a power of two of strips."""
    if len(strips) == 1:
        return strips[0]
    left, right = join(strips[: len(strips) // 2]), join(strips[len(strips) // 2 :])
    return left.pick(range(2 * left.lanes), right)


def transpose(rows: Sequence[Tile]) -> Tile:
    """Of a square. Each round interleaves the upper rows with the lower, as in riffling cards."""
    side, half = len(rows), len(rows) // 2
    riffles = [[start + lane // 2 + lane % 2 * side for lane in range(side)] for start in (0, half)]
    for _ in range(side.bit_length() - 1):
        rows = [upper.pick(lanes, lower) for upper, lower in zip(rows, rows[half:], strict=False) for lanes in riffles]
    return stack(rows)


def specialise(count: Index, limit: int, emit: Callable[[int], None]) -> None:
    """Emits code for each count from 1 to `limit`, and runs the one that matches."""
    done = builder().append_basic_block()
    switch: ir.SwitchInstr = builder().switch(as_tile(count, I64).rows[0], done)
    for case in range(1, limit + 1):
        switch.add_case(case, block := builder().append_basic_block())
        builder().position_at_end(block)
        emit(case)
        builder().branch(done)
    builder().position_at_end(done)
