"""Matrix products for every weight type. A panel gives `isa.panel` columns of y."""

from deltaloom.backends.cpu.kernels.products import Tiling, float_product, quantised_product
from deltaloom.backends.cpu.kernels.records import FLOAT_ELEMENTS, unpack_scales, unpack_span
from deltaloom.backends.cpu.panels import FloatPanels, FloatTiling, Panels, float_tiling
from deltaloom.backends.cpu.tiling import SLAB_PANELS
from deltaloom.backends.cpu.vector.bridge import inline, routine
from deltaloom.backends.cpu.vector.maths import silu
from deltaloom.backends.cpu.vector.tiles import full, specialise
from deltaloom.backends.cpu.vector.values import F32, Index, Tile, View
from deltaloom.backends.cpu.vector.views import (
    LINE,
    Bytes,
    Bytes2,
    Floats2,
    every,
    load,
    load_below,
    prefetch,
    present,
    rows_from,
    rows_of,
    store,
    store_below,
    typed,
)

FLOAT_COLUMNS = 32  # Of one float stream, before the other has its turn.


@routine
def matmul(
    panels: Panels | FloatPanels,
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
    """Reads each panel as it is stored: the way for a few rows, where memory is the limit.

    An item is a panel or, with two streams, one in each half of the matrix. One with no fellow is read twice.
    """
    lanes, abreast = panels.isa.panel, panels.isa.streaming.streams
    sums, half = rows_of(typed(scratch, F32), abreast * lanes), (width + abreast * lanes - 1) // (abreast * lanes)
    for panel in range(start, stop):
        gap = half if (panel + half) * lanes < width else 0
        streams = every(rows_from(weight, panel), gap)
        for first in range(0, rows, panels.isa.tile_rows):
            count = min(panels.isa.tile_rows, rows - first)
            _multiply(panels, count, sums, rows_from(x, first), streams, depth // panels.dtype.block)
            for stream in range(abreast):
                column = (panel + stream * gap) * lanes
                finish(panels, sums + stream * lanes, first, count, column, residual, gate, y, width)


@routine
def slab_matmul(
    panels: Panels,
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
    """Unpacks a slab of a panel once for all rows: the way for many, where arithmetic is the limit.

    An item is a panel. It reads x up to a whole number of tiles.
    """
    lanes, tile_rows = panels.isa.panel, panels.isa.tile_rows
    blocks, slab_blocks = depth // panels.dtype.block, panels.slab_blocks
    tiles = (rows + tile_rows - 1) // tile_rows
    all_sums = rows_of(typed(scratch + panels.slab_bytes, F32), lanes)
    share = slab_blocks * panels.record_bytes // (tiles * LINE) * LINE + LINE
    for group in range(start, stop, SLAB_PANELS):
        last = min(group + SLAB_PANELS, stop) - 1
        for block in range(0, blocks, slab_blocks):
            count = min(slab_blocks, blocks - block)
            columns = x + block * panels.activations.block_bytes
            for panel in range(group, last + 1):
                slab = weight[panel] + block * panels.record_bytes
                _unpack(panels, slab, scratch, count)
                if panel < last:
                    upcoming = weight[panel + 1] + block * panels.record_bytes
                elif block + count < blocks:
                    upcoming = weight[group] + (block + count) * panels.record_bytes
                else:
                    upcoming = weight[panel + 1]
                for tile in range(tiles):
                    first = tile * tile_rows
                    for line in range(tile * share, tile * share + share, LINE):
                        prefetch(upcoming, line)
                    sums = rows_from(all_sums, (panel - group) * tiles * tile_rows + first)
                    before = load(sums, 0, lanes, tile_rows) if block else full(0, lanes, tile_rows)
                    if block + count == blocks:
                        prefetch_ends(panels, first, panel * lanes, residual, gate, y)
                    store(sums, 0, _multiply_slab(panels, before, rows_from(columns, first), scratch, count))
                    if block + count == blocks:
                        real_rows = min(tile_rows, rows - first)
                        finish(panels, sums, first, real_rows, panel * lanes, residual, gate, y, width)


@inline
def _multiply(panels: Panels | FloatPanels, count: Index, sums: View, x: View, streams: View, blocks: int) -> None:
    def tile(rows: int) -> None:
        wanted = panels.isa.streaming.streams
        if isinstance(panels, Panels):
            abreast = wanted if wanted * rows <= panels.isa.tile_rows else 1  # As the registers allow.
            _multiply_records(Tiling(panels, abreast * panels.isa.panel, rows), sums, x, streams, blocks)
        else:
            floats = typed(streams, FLOAT_ELEMENTS[panels.dtype])
            _multiply_floats(float_tiling(panels.isa, rows), sums, typed(x, F32), floats, wanted, blocks)

    specialise(count, panels.isa.tile_rows, tile)


@routine
def _multiply_records(tiling: Tiling, sums: View, x: View, streams: View, blocks: int) -> None:
    lanes = tiling.panels.isa.panel
    for at in range(0, tiling.panels.isa.streaming.streams * lanes, tiling.lanes):
        zero = full(0, tiling.lanes, tiling.rows)
        store(sums, at, quantised_product(tiling, zero, x, rows_from(streams, at // lanes), blocks))


@routine
def _multiply_floats(tiling: FloatTiling, sums: View, x: View, streams: View, abreast: int, depth: int) -> None:
    for column in range(0, depth, FLOAT_COLUMNS):
        for stream in range(abreast):
            at, count = stream * tiling.lanes, min(FLOAT_COLUMNS, depth - column)
            before = load(sums, at, tiling.lanes, tiling.rows) if column else full(0, tiling.lanes, tiling.rows)
            store(sums, at, float_product(tiling, before, x + column, streams[stream] + column * tiling.lanes, count))


@inline
def _multiply_slab(panels: Panels, sums: Tile, x: View, slab: View, blocks: int) -> Tile:
    return quantised_product(Tiling(panels.roomy, sums.lanes, len(sums.rows)), sums, x, rows_of(slab, 0), blocks)


@routine
def _unpack(panels: Panels, packed: View, slab: View, blocks: int) -> None:
    for block in range(blocks):
        record, roomy = packed + block * panels.record_bytes, slab + block * panels.roomy.record_bytes
        for span in range(panels.spans):
            unpack_span(panels, record, roomy, span)
        unpack_scales(panels, record, roomy)


@routine
def prefetch_ends(panels: Panels | FloatPanels, first: int, column: int, residual: View, gate: View, y: View) -> None:
    other = residual if present(residual) else gate
    for row in range(first, first + panels.isa.tile_rows):
        prefetch(y[row], column, panels.isa.panel, True)
        if present(other):
            prefetch(other[row], column, panels.isa.panel)


@routine
def finish(
    panels: Panels | FloatPanels,
    sums: View,
    first: int,
    count: int,
    column: int,
    residual: View,
    gate: View,
    y: View,
    width: int,
) -> None:
    for row in range(first, first + count):
        finish_row(panels, sums[row - first], row, column, residual, gate, y, width)


@routine
def finish_row(
    panels: Panels | FloatPanels, sums: View, row: int, column: int, residual: View, gate: View, y: View, width: int
) -> None:
    """Writes one panel's columns of y, but none from `width` on."""
    value = load(sums, 0, panels.isa.panel)
    if present(gate):
        value *= silu(load_below(gate[row], column, panels.isa.panel, width))
    if present(residual):
        value += load_below(residual[row], column, panels.isa.panel, width)
    store_below(y[row], column, value, width)
