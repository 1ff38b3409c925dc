"""Products of float matrices, blocked for the caches. Every other product in training is made of these.

A slab is DENSE_DEPTH rows of the right matrix, by DENSE_COLUMNS, as float panels. It stays in L2 while each tile of
the left matrix's rows passes over it from L1. Results go to `sums` in scratch, which has room for whole tiles. Each
sum runs over the depth in order, so no blocking changes a bit.
"""

from deltaloom.backends.cpu.kernels.products import float_product
from deltaloom.backends.cpu.panels import FloatTiling
from deltaloom.backends.cpu.tiling import DENSE_COLUMNS, DENSE_DEPTH, DENSE_TILE_ROWS, TURNED_ROWS, WIDTH
from deltaloom.backends.cpu.vector.bridge import inline, routine
from deltaloom.backends.cpu.vector.tiles import full, minimum, transpose
from deltaloom.backends.cpu.vector.values import F32, Index, Number, View
from deltaloom.backends.cpu.vector.views import load, load_below, prefetch, rows_from, rows_of, store, typed

ROWS_AHEAD = 8  # Rows lie too far apart for the processor to foresee them.

Work = tuple[View, View, View]  # A tile of the left matrix, a slab of the right, and a transposed block.


@inline
def workspace(tiling: FloatTiling, scratch: View) -> tuple[Work, View]:
    """And the scratch that is left, as floats."""
    tile = rows_of(typed(scratch, F32), DENSE_DEPTH)
    slab = rows_of(tile[DENSE_TILE_ROWS], DENSE_DEPTH * tiling.lanes)
    turned = rows_of(slab[DENSE_COLUMNS // tiling.lanes], DENSE_DEPTH + WIDTH)
    return (tile, slab, turned), turned[TURNED_ROWS]


@routine
def times_slab(
    tiling: FloatTiling, work: Work, left: View, slab: View, sums: View, shape: tuple[int, int, int], fresh: bool
) -> None:
    """sums += left @ slab, or = if `fresh`. `shape` is the rows, the columns and the depth."""
    rows, columns, depth = shape
    tile, strips = work[0], (columns + tiling.lanes - 1) // tiling.lanes
    for first in range(0, rows, tiling.rows):
        for row in range(tiling.rows):
            source = left[min(first + row, rows - 1)]
            for at in range(0, depth, WIDTH):
                store(tile[row], at, load_below(source, at, WIDTH, depth))
        for strip in range(strips):
            for row in range(strip, tiling.rows, strips):
                for at in range(0, depth, WIDTH):
                    prefetch(left[first + tiling.rows + row], at)
            own = rows_from(sums, first) + strip * tiling.lanes
            before = full(0, tiling.lanes, tiling.rows) if fresh else load(own, 0, tiling.lanes, tiling.rows)
            store(own, 0, float_product(tiling, before, tile, slab[strip], depth))


@routine
def times(
    tiling: FloatTiling, work: Work, left: View, right: View, sums: View, shape: tuple[int, int, int], fresh: bool
) -> None:
    """sums += left @ right"""
    rows, columns, depth = shape
    for column in range(0, columns, DENSE_COLUMNS):
        for at in range(0, depth, DENSE_DEPTH):
            part = rows, min(DENSE_COLUMNS, columns - column), min(DENSE_DEPTH, depth - at)
            for row in range(part[2]):
                for lane in range(0, part[1], tiling.lanes):
                    prefetch(right[at + row + ROWS_AHEAD], column + lane, tiling.lanes)
                    values = load_below(right[at + row], column + lane, tiling.lanes, columns)
                    store(work[1][lane // tiling.lanes], row * tiling.lanes, values)
            times_slab(tiling, work, left + at, work[1], sums + column, part, fresh and at == 0)


@routine
def times_transposed(
    tiling: FloatTiling, work: Work, left: View, right: View, sums: View, shape: tuple[int, int, int]
) -> None:
    """sums = left @ right.T"""
    rows, columns, depth = shape
    for column in range(0, columns, DENSE_COLUMNS):
        for at in range(0, depth, DENSE_DEPTH):
            part = rows, min(DENSE_COLUMNS, columns - column), min(DENSE_DEPTH, depth - at)
            for lane in range(0, part[1], tiling.lanes):
                panel, source = rows_of(work[1][lane // tiling.lanes], tiling.lanes), rows_from(right, column + lane)
                turn(tiling, source + at, panel, min(tiling.lanes, part[1] - lane), part[2])
            times_slab(tiling, work, left + at, work[1], sums + column, part, at == 0)


@routine
def transposed_times(
    tiling: FloatTiling, work: Work, left: View, right: View, sums: View, shape: tuple[int, int, int], fresh: bool
) -> None:
    """sums += left.T @ right, for up to TURNED_ROWS rows."""
    rows, columns, depth = shape
    for at in range(0, depth, DENSE_DEPTH):
        count = min(DENSE_DEPTH, depth - at)
        turn(tiling, rows_from(left, at), work[2], count, rows)
        times(tiling, work, work[2], rows_from(right, at), sums, (rows, columns, count), fresh and at == 0)


@routine
def turn(tiling: FloatTiling, source: View, target: View, rows: int, columns: int) -> None:
    """target = source[:rows, :columns].T, in whole squares of a register's width."""
    side = tiling.lanes // 2
    for row in range(0, rows, side):
        for column in range(0, columns, side):
            _turn_square(tiling, rows_from(source, row), rows_from(target, column) + row, rows - row, column, columns)


@inline
def _turn_square(tiling: FloatTiling, source: View, target: View, rows: Number, column: Index, end: Index) -> None:
    side = tiling.lanes // 2
    for row in range(side):
        prefetch(source[side + row], column)
    square = [load_below(source[minimum(rows - 1, row)], column, side, end) for row in range(side)]
    store(target, 0, transpose(square))
