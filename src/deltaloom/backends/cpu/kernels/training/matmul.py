"""The gradients of a product with one matrix or with stacked experts, of any type."""

from deltaloom.backends.cpu.kernels.dense import tiling_of, times_slab, write_block
from deltaloom.backends.cpu.kernels.records import read_span
from deltaloom.backends.cpu.kernels.rows import copy_row, fill_row
from deltaloom.backends.cpu.kernels.training.products import Work, transposed_times, turn, workspace
from deltaloom.backends.cpu.panels import FloatPanels, FloatTiling, Panels
from deltaloom.backends.cpu.tiling import DENSE_COLUMNS, DENSE_DEPTH, DENSE_ROWS, TURNED_ROWS
from deltaloom.backends.cpu.vector.bridge import routine
from deltaloom.backends.cpu.vector.values import F32, View
from deltaloom.backends.cpu.vector.views import (
    LINE,
    Bytes,
    Bytes2,
    Floats2,
    Ints2,
    absent,
    load,
    prefetch,
    rows_from,
    rows_of,
    store,
    typed,
)
from deltaloom.formats.block_layout import SPAN
from deltaloom.plan.kernels import END, EXPERT, ROW


@routine
def _block(item: int, block_rows: int, rows: int, columns: int) -> tuple[int, int, int, int]:
    """An item's first row and first column, and how many of each it has."""
    across = (columns + DENSE_COLUMNS - 1) // DENSE_COLUMNS
    first, column = item // across * block_rows, item % across * DENSE_COLUMNS
    return first, column, min(block_rows, rows - first), min(DENSE_COLUMNS, columns - column)


@routine
def matmul_dx(
    panels: Panels | FloatPanels,
    start: int,
    stop: int,
    scratch: Bytes,
    weight: Bytes2,
    dy: Floats2,
    residual: Floats2,
    dx: Floats2,
    rows: int,
    width: int,
    depth: int,
    block_rows: int,
) -> None:
    """An item is a block of dx."""
    work, rest = workspace(tiling_of(panels), scratch)
    sums = rows_of(rest, DENSE_COLUMNS)
    for item in range(start, stop):
        first, column, count, columns = _block(item, block_rows, rows, depth)
        _times_weight(panels, work, rows_from(dy, first), weight, column, sums, (count, columns, width))
        write_block(panels, sums, first, count, column, columns, residual, absent(), dx)


@routine
def expert_matmul_dx(
    panels: Panels | FloatPanels,
    start: int,
    stop: int,
    scratch: Bytes,
    weight: Bytes2,
    routes: Ints2,
    dy: Floats2,
    dx: Floats2,
    rows: int,
    route_count: int,
    width: int,
    depth: int,
    routed: int,
) -> None:
    """An item is some columns of dx. A row's experts add to them in their order."""
    work, rest = workspace(tiling_of(panels), scratch)
    sums = rows_of(rest, DENSE_COLUMNS)
    for item in range(start, stop):
        _, column, _, columns = _block(item, rows, rows, depth)
        for row in range(rows):
            fill_row(dx[row] + column, columns, 0.0)
        first = 0
        while first < route_count:
            count = min(DENSE_ROWS, routes[first, END] - first)
            own = rows_from(weight, routes[first, EXPERT] * width // panels.isa.panel)
            _times_weight(panels, work, rows_from(dy, first), own, column, sums, (count, columns, width))
            for route in range(first, first + count):
                row = route if routed else routes[route, ROW]
                write_block(panels, rows_from(sums, route - first), row, 1, column, columns, dx, absent(), dx)
            first += count


@routine
def matmul_dweight(
    tiling: FloatTiling,
    start: int,
    stop: int,
    scratch: Bytes,
    x: Floats2,
    dy: Floats2,
    dweight: Bytes2,
    rows: int,
    width: int,
    depth: int,
) -> None:
    """An item is a block of the gradient's transpose, which is how panels lie."""
    work, rest = workspace(tiling, scratch)
    for item in range(start, stop):
        block = _block(item, TURNED_ROWS, depth, width)
        _add_outer_products(tiling, work, rows_of(rest, DENSE_COLUMNS), x + block[0], dy, dweight, block, rows)


@routine
def expert_matmul_dweight(
    tiling: FloatTiling,
    start: int,
    stop: int,
    scratch: Bytes,
    x: Floats2,
    routes: Ints2,
    dy: Floats2,
    dweight: Bytes2,
    route_count: int,
    width: int,
    depth: int,
    routed: int,
) -> None:
    """An item is the same block for every expert."""
    work, rest = workspace(tiling, scratch)
    sums = rows_of(rest, DENSE_COLUMNS)
    inputs = rows_of(sums[TURNED_ROWS], TURNED_ROWS)
    for item in range(start, stop):
        block, first = _block(item, TURNED_ROWS, depth, width), 0
        while first < route_count:
            count = min(DENSE_DEPTH, routes[first, END] - first)
            for route in range(first, first + count):
                copy_row(x[route if routed else routes[route, ROW]] + block[0], inputs[route - first], block[2])
            own = rows_from(dweight, routes[first, EXPERT] * width // tiling.lanes)
            _add_outer_products(tiling, work, sums, inputs, rows_from(dy, first), own, block, count)
            first += count


@routine
def _times_weight(
    panels: Panels | FloatPanels,
    work: Work,
    dy: View,
    weight: View,
    column: int,
    sums: View,
    shape: tuple[int, int, int],
) -> None:
    """sums = dy @ weight[:, column:]. A panel's lanes run along this product's depth, so it is decoded and turned."""
    tiling = tiling_of(panels)
    rows, columns, width = shape
    decoded = rows_of(work[2][0], tiling.lanes)
    for at in range(0, width, DENSE_DEPTH):
        count = min(DENSE_DEPTH, width - at)
        for lane in range(0, count, tiling.lanes):
            _decode(panels, rows_from(weight, (at + lane) // tiling.lanes), column, columns, decoded)
            for first in range(0, columns, tiling.lanes):
                panel = rows_of(work[1][first // tiling.lanes], tiling.lanes)
                turn(tiling, rows_from(decoded, first), rows_from(panel, lane), tiling.lanes, tiling.lanes)
        times_slab(tiling, work[0], dy + at, work[1], sums, (rows, columns, count), at == 0)


@routine
def _decode(panels: Panels | FloatPanels, weight: View, column: int, columns: int, y: View) -> None:
    """Some columns of the first panel, as [columns, lanes], while the same of the next panel arrive."""
    block, step = panels.dtype.block, min(SPAN, panels.dtype.block)
    first, end = column // block, (column + columns + block - 1) // block
    for at in range(first * panels.record_bytes, end * panels.record_bytes, LINE):
        prefetch(weight[1], at)
    for at in range(column, column + columns, step):
        read_span(panels, weight[0] + at // block * panels.record_bytes, at % block // SPAN, rows_from(y, at - column))


@routine
def _add_outer_products(
    tiling: FloatTiling,
    work: Work,
    sums: View,
    x: View,
    dy: View,
    dweight: View,
    block: tuple[int, int, int, int],
    rows: int,
) -> None:
    """`x` starts at the block's first column of the depth."""
    first, column, count, columns = block
    transposed_times(tiling, work, x, dy + column, sums, (count, columns, rows), True)
    for lane in range(0, columns, tiling.lanes):
        panel = rows_of(typed(dweight[(column + lane) // tiling.lanes], F32), tiling.lanes)
        for row in range(count):
            cells = panel[first + row]
            store(cells, 0, load(cells, 0, tiling.lanes) + load(sums[row], lane, tiling.lanes))
