"""LoRA's two products. Neighbouring rows that have one adapter go through a tile together, which changes no bit."""

from deltaloom.backends.cpu.isa import Isa
from deltaloom.backends.cpu.kernels.experts import multiply
from deltaloom.backends.cpu.kernels.matmul import finish, prefetch_ends
from deltaloom.backends.cpu.kernels.rows import rms_norm_row
from deltaloom.backends.cpu.panels import FloatPanels
from deltaloom.backends.cpu.tiling import DOWN_ROWS, SLAB_PANELS
from deltaloom.backends.cpu.vector.bridge import inline, routine
from deltaloom.backends.cpu.vector.tiles import fma, full, stack, total
from deltaloom.backends.cpu.vector.values import F32, I64, Index, Number, Tile, View
from deltaloom.backends.cpu.vector.views import (
    Bytes,
    Bytes2,
    Floats,
    Floats2,
    Halves2,
    Ints,
    Ints2,
    absent,
    load,
    load_below,
    prefetch,
    present,
    rows_from,
    rows_of,
    store,
    typed,
)
from deltaloom.plan.inputs import LORA_COLUMN, LORA_RANK, LORA_START, RANK_STEP

UP_AHEAD = 256  # Columns. Each row of `up` is a short stream, too short for the processor to notice.


@routine
def lora_down(
    isa: Isa,
    start: int,
    stop: int,
    scratch: Bytes,
    x: Floats2,
    norm: Floats,
    adapters: Ints,
    places: Ints2,
    down: Halves2,
    gains: Floats,
    y: Floats2,
    rows: int,
    depth: int,
    low_width: int,
    eps: float,
) -> None:
    """An item is RANK_STEP columns of DOWN_ROWS rows. With `norm`, the rows pass an RMS norm first."""
    groups = low_width // RANK_STEP
    for tile in range(start // groups, (stop - 1) // groups + 1):
        row, last = tile * DOWN_ROWS, min(tile * DOWN_ROWS + DOWN_ROWS, rows)
        while row < last:
            count, place, inputs = _run(adapters, row, last, DOWN_ROWS), places[adapters[row]], rows_from(x, row)
            begin = max(start - tile * groups, 0) * RANK_STEP
            end = min((stop - tile * groups) * RANK_STEP, place[LORA_RANK])
            if present(norm) and begin < end:
                inputs = rows_of(typed(scratch, F32), depth)
                for index in range(count):
                    rms_norm_row(x[row + index], norm, inputs[index], depth, eps)
            for column in range(begin, end, RANK_STEP):
                at, results = place[LORA_START] + column, rows_from(y, row) + column
                if count > 1:
                    _store_totals(
                        _dots(_zeros(isa, DOWN_ROWS), inputs, rows_from(down, at), depth), gains + at, results
                    )
                else:
                    _store_totals(_dots(_zeros(isa, 1), inputs, rows_from(down, at), depth), gains + at, results)
            row += count


@routine
def _run(adapters: View, row: int, end: int, tile_rows: int) -> Number:
    """A whole tile, if as many rows from this one on have one adapter, or else 1."""
    count = 1
    while count < tile_rows and row + count < end and adapters[row + count] == adapters[row]:
        count += 1
    return count if count == tile_rows else 1


@inline
def _zeros(isa: Isa, rows: int) -> Tile:
    """A register for each row of x and each of RANK_STEP rows of `down`."""
    return full(0, isa.lanes, rows * RANK_STEP)


@routine
def _dots(sums: Tile, x: View, down: View, depth: int) -> Tile:
    for at in range(0, depth, _lanes(sums)):
        sums = _add_products(sums, x, down, at)
    return sums


@inline
def _lanes(tile: Tile) -> int:
    return tile.lanes


@inline
def _add_products(sums: Tile, x: View, down: View, at: Index) -> Tile:
    rows = len(sums.rows) // RANK_STEP
    if rows == 1:
        prefetch(down[RANK_STEP], at * RANK_STEP, sums.lanes * RANK_STEP)
    inputs, factors = load(x, at, sums.lanes, rows), load(down, at, sums.lanes, RANK_STEP)
    return fma(stack([inputs[row] for row in range(rows) for _ in range(RANK_STEP)]), stack([factors] * rows), sums)


@inline
def _store_totals(sums: Tile, gains: View, y: View) -> None:
    for index in range(len(sums.rows)):
        y[divmod(index, RANK_STEP)] = total(sums[index]) * gains[index % RANK_STEP]


@routine
def adapted_matmul(
    panels: FloatPanels,
    start: int,
    stop: int,
    scratch: Bytes,
    x: Bytes2,
    weight: Bytes2,
    residual: Floats2,
    gate: Floats2,
    low: Floats2,
    adapters: Ints,
    places: Ints2,
    up: Halves2,
    y: Floats2,
    rows: int,
    width: int,
    depth: int,
    block_rows: int,
    few: int,
    many: int,
) -> None:
    """Calls the plain product by address, as an expert's does, and finishes its columns while they are in the cache.

    An item is a strip of columns in a block of rows.
    """
    isa = panels.isa
    strip, sums = isa.panel * isa.streaming.streams, rows_of(typed(scratch, F32), isa.panel)
    strips = (width + strip - 1) // strip
    at_once = width if rows <= isa.streaming.most_rows else SLAB_PANELS * isa.panel
    while start < stop:
        row, first = start // strips * block_rows, start % strips * strip
        end, last = min(row + block_rows, rows), min(first + min(at_once, (stop - start) * strip), width)
        start += (last - first + strip - 1) // strip
        matrix, results = rows_from(weight, first // isa.panel), rows_from(y, row)
        shape = end - row, last - first, depth
        multiply(isa, few, many, typed(scratch, I64), rows_from(x, row), matrix, absent(), results + first, shape)
        while row < end:
            count, place = _run(adapters, row, end, isa.tile_rows), places[adapters[row]]
            inputs, factors = rows_from(low, row) + place[LORA_COLUMN], rows_from(up, place[LORA_START])
            for column in range(first, last, isa.panel):
                if count > 1:
                    prefetch_ends(panels, row + count, column, residual, gate, y)
                    tile = _load_rows(rows_from(y, row), column, isa.panel, isa.tile_rows, width)
                    store(sums, 0, _add_up(tile, inputs, factors + column, place[LORA_RANK]))
                else:
                    single = _load_rows(rows_from(y, row), column, isa.panel, 1, width)
                    store(sums, 0, _add_up(single, inputs, factors + column, place[LORA_RANK]))
                finish(panels, sums, row, count, column, residual, gate, y, width)
            row += count


@inline
def _load_rows(y: View, column: Index, lanes: int, rows: int, width: Index) -> Tile:
    return stack([load_below(y[row], column, lanes, width) for row in range(rows)])


@routine
def _add_up(sums: Tile, low: View, up: View, rank: int) -> Tile:
    """In a matrix's last panel, it reads past the end of a row of `up`, into lanes that are never stored."""
    for index in range(rank):
        sums = _add_outer(sums, low + index, up[index])
    return sums


@inline
def _add_outer(sums: Tile, low: View, up: View) -> Tile:
    if len(sums.rows) == 1:
        prefetch(up, UP_AHEAD)
    return fma(load(low, 0, 1, len(sums.rows)), load(up, 0, sums.lanes), sums)
