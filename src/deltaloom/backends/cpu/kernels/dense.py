"""Products of many rows with a float matrix, blocked for the caches.

A slab is DENSE_DEPTH rows of the right matrix, by DENSE_COLUMNS, as float panels. It stays in L2 while each tile of
the left matrix's rows passes over it from L1. Results go to `sums` in scratch, which has room for whole tiles. Each
sum runs over the depth in order, so no blocking changes a bit.
"""

from deltaloom.backends.cpu.kernels.matmul import finish_row
from deltaloom.backends.cpu.kernels.products import float_product
from deltaloom.backends.cpu.kernels.records import FLOAT_ELEMENTS
from deltaloom.backends.cpu.panels import FloatPanels, FloatTiling, Panels, dense_tiling
from deltaloom.backends.cpu.tiling import DENSE_COLUMNS, DENSE_DEPTH, DENSE_ROWS, DENSE_TILE_ROWS, WIDTH
from deltaloom.backends.cpu.vector.bridge import inline, routine
from deltaloom.backends.cpu.vector.tiles import full
from deltaloom.backends.cpu.vector.values import F32, View
from deltaloom.backends.cpu.vector.views import (
    LINE,
    Bytes,
    Bytes2,
    Floats2,
    load,
    load_below,
    prefetch,
    present,
    rows_from,
    rows_of,
    store,
    typed,
)

ROWS_AHEAD = 8  # How far to prefetch in a loop that does little with each row.


@inline
def tiling_of(panels: Panels | FloatPanels) -> FloatTiling:
    return dense_tiling(panels.isa)


@inline
def slab_space(tiling: FloatTiling, scratch: View) -> tuple[View, View, View]:
    """Room for a tile of the left matrix and for a slab, and the scratch that is left, as floats."""
    tile = rows_of(typed(scratch, F32), DENSE_DEPTH)
    slab = rows_of(tile[DENSE_TILE_ROWS], DENSE_DEPTH * tiling.lanes)
    return tile, slab, slab[DENSE_COLUMNS // tiling.lanes]


@routine
def dense_matmul(
    panels: FloatPanels,
    start: int,
    stop: int,
    scratch: Bytes,
    x: Bytes2,
    weight: Bytes2,
    residual: Floats2,
    gate: Floats2,
    y: Floats2,
    rows: int,
    width: int,
    depth: int,
) -> None:
    """As `slab_matmul` is for a quantised matrix. An item is a panel."""
    tiling = tiling_of(panels)
    tile, slab, rest = slab_space(tiling, scratch)
    sums, end = rows_of(rest, DENSE_COLUMNS), min(stop * tiling.lanes, width)
    for column in range(start * tiling.lanes, end, DENSE_COLUMNS):
        columns, own = min(DENSE_COLUMNS, end - column), rows_from(weight, column // tiling.lanes)
        strips = (columns + tiling.lanes - 1) // tiling.lanes
        for first in range(0, rows, DENSE_ROWS):
            count = min(DENSE_ROWS, rows - first)
            share = DENSE_DEPTH * panels.record_bytes * DENSE_TILE_ROWS // (count * LINE) * LINE + LINE
            for at in range(0, depth, DENSE_DEPTH):
                part = min(DENSE_DEPTH, depth - at)
                _widen(panels, own + at * panels.record_bytes, slab, strips, part)
                upcoming = own + (at + part) * panels.record_bytes if at + part < depth else rows_from(own, strips)
                for row in range(0, count, DENSE_TILE_ROWS):
                    fetched = row // DENSE_TILE_ROWS * share
                    for strip in range(strips):
                        for line in range(fetched, min(fetched + share, part * panels.record_bytes), LINE):
                            prefetch(upcoming[strip], line)
                    left = rows_from(typed(x, F32), first + row) + at
                    shape = min(DENSE_TILE_ROWS, count - row), columns, part
                    times_slab(tiling, tile, left, slab, rows_from(sums, row), shape, at == 0)
            write_block(panels, sums, first, count, column, columns, residual, gate, y)


@routine
def times_slab(
    tiling: FloatTiling, tile: View, left: View, slab: View, sums: View, shape: tuple[int, int, int], fresh: bool
) -> None:
    """sums += left @ slab, or = if `fresh`. `shape` is the rows, the columns and the depth."""
    rows, columns, depth = shape
    strips = (columns + tiling.lanes - 1) // tiling.lanes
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
def write_block(
    panels: Panels | FloatPanels,
    sums: View,
    first: int,
    count: int,
    column: int,
    columns: int,
    residual: View,
    gate: View,
    y: View,
) -> None:
    for row in range(first, first + count):
        for lane in range(0, columns, panels.isa.panel):
            prefetch(y[row + ROWS_AHEAD], column + lane, panels.isa.panel, True)
            if present(residual):
                prefetch(residual[row + ROWS_AHEAD], column + lane, panels.isa.panel)
            finish_row(panels, sums[row - first] + lane, row, column + lane, residual, gate, y, column + columns)


@routine
def _widen(panels: FloatPanels, weight: View, slab: View, strips: int, depth: int) -> None:
    for strip in range(strips):
        for at in range(0, depth * panels.isa.panel, panels.isa.panel):
            store(slab[strip], at, load(_stored(panels, weight[strip]), at, panels.isa.panel))


@inline
def _stored(panels: FloatPanels, weight: View) -> View:
    return typed(weight, FLOAT_ELEMENTS[panels.dtype])
