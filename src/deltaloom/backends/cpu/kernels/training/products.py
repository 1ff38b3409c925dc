"""Products of float matrices that lie by rows, either of which may be transposed. Each fills the slabs of `dense`."""

from deltaloom.backends.cpu.kernels.dense import ROWS_AHEAD, slab_space, times_slab
from deltaloom.backends.cpu.panels import FloatTiling
from deltaloom.backends.cpu.tiling import DENSE_COLUMNS, DENSE_DEPTH, TURNED_ROWS, WIDTH
from deltaloom.backends.cpu.vector.bridge import inline, routine
from deltaloom.backends.cpu.vector.tiles import minimum, transpose
from deltaloom.backends.cpu.vector.values import Index, Number, View
from deltaloom.backends.cpu.vector.views import load_below, prefetch, rows_from, rows_of, store

Work = tuple[View, View, View]  # A tile of the left matrix, a slab of the right, and a transposed block.


@inline
def workspace(tiling: FloatTiling, scratch: View) -> tuple[Work, View]:
    """And the scratch that is left, as floats."""
    tile, slab, rest = slab_space(tiling, scratch)
    turned = rows_of(rest, DENSE_DEPTH + WIDTH)
    return (tile, slab, turned), turned[TURNED_ROWS]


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
            times_slab(tiling, work[0], left + at, work[1], sums + column, part, fresh and at == 0)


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
            times_slab(tiling, work[0], left + at, work[1], sums + column, part, at == 0)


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
