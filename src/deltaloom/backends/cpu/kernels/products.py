"""The innermost loops: a few rows of activations times one panel, with the sums in registers.

Every sum runs over the columns in order, whatever the number of rows and the form of the panel. That is why a row's
result does not depend on its batch.
"""

from dataclasses import dataclass

from deltaloom.backends.cpu.kernels import records
from deltaloom.backends.cpu.panels import FloatTiling, Panels
from deltaloom.backends.cpu.vector.bridge import inline, routine
from deltaloom.backends.cpu.vector.dot import add_scaled, dot2, dot4, fours, longest_run, partial_element
from deltaloom.backends.cpu.vector.tiles import fma, full, join, split, stack
from deltaloom.backends.cpu.vector.values import F32, I32, PAIR, Element, Index, Tile, View
from deltaloom.backends.cpu.vector.views import LINE, load, prefetch, typed
from deltaloom.formats.block_layout import SPAN

FLOAT_STEPS = 4  # Columns in one turn of the float loop.


@dataclass(frozen=True)
class Tiling:
    panels: Panels
    lanes: int  # Of one panel, or of several side by side.
    rows: int


@routine
def quantised_product(tiling: Tiling, sums: Tile, x: View, streams: View, blocks: int) -> Tile:
    """sums + x @ [streams[0] | streams[1] ...], where x is a matrix of activation records and each stream a panel."""
    panels = tiling.panels
    for block in range(blocks):
        weights, activations = streams + block * panels.record_bytes, x + block * panels.activations.block_bytes
        whole = full(0, tiling.lanes, tiling.rows, I32)
        for span in range(panels.spans):
            whole = _add_spans(tiling, whole, activations, weights, span)
        sums = _add_blocks(tiling, sums, whole, activations, weights)
    return sums


@inline
def _add_spans(tiling: Tiling, whole: Tile, x: View, streams: View, span: Index) -> Tile:
    parts = enumerate(split(whole, tiling.panels.isa.panel))
    return join([_add_span(tiling, part, x, streams[stream], span) for stream, part in parts])


@inline
def _add_blocks(tiling: Tiling, sums: Tile, whole: Tile, x: View, streams: View) -> Tile:
    parts = enumerate(zip(*(split(tile, tiling.panels.isa.panel) for tile in (sums, whole)), strict=True))
    return join([_add_block(tiling, before, part, x, streams[stream]) for stream, (before, part) in parts])


def _column(tiling: Tiling, x: View, at: Index, element: Element) -> Tile:
    return load(typed(x + at, element), 0, 1, tiling.rows)


def _add_span(tiling: Tiling, whole: Tile, x: View, record: View, span: Index) -> Tile:
    panels, isa, coding = tiling.panels, tiling.panels.isa, tiling.panels.coding
    for row in range(tiling.rows if panels.unpacked else 0):
        prefetch(x[row + tiling.rows], span * (panels.activations.block_bytes // panels.spans))
    codes = records.codes(panels, record, span, streamed=not panels.unpacked)
    element, run = partial_element(isa, coding.bits), min(coding.group // 4, longest_run(isa, coding.bits, coding.zero))
    for first in range(0, records.STEPS, run):
        group = span * (SPAN // coding.group) + 4 * first // coding.group
        if coding.zero:
            assert 4 * run == coding.group
            partial = _column(tiling, x, panels.starts_at + 4 * group, element)
        else:
            partial = full(0, 1, 1, element)
        for step in range(first, first + run):
            if not panels.unpacked:
                _fetch_ahead(panels, record, span, step)
            activations = fours(isa, x + SPAN * span, step, tiling.rows)
            partial = dot4(isa, coding.bits, partial, next(codes), activations)
        whole = add_scaled(isa, whole, partial, records.factor(panels, record, group))
    return whole


def _fetch_ahead(panels: Panels, record: View, span: Index, step: int) -> None:
    """Each step asks for its share of a later record, since a burst of requests would wait for room."""
    share = -(-panels.record_bytes // panels.spans)
    for line in range(0, share, LINE):
        if line * records.STEPS // share == step:
            prefetch(record, span * share + panels.isa.streaming.prefetch_bytes + line)


def _add_block(tiling: Tiling, sums: Tile, whole: Tile, x: View, record: View) -> Tile:
    panels = tiling.panels
    value = whole.to(F32) * records.units(panels, record)
    if panels.coding.mins and panels.groups == 1:
        value = fma(_column(tiling, x, panels.sums_at, F32), -records.units(panels, record, True), value)
    elif panels.coding.mins:
        offset = full(0, 1, 1, I32)
        for pair in range(panels.groups // 2):
            group_sums = _column(tiling, x, panels.sums_at + 4 * pair, PAIR)
            offset = dot2(panels.isa, offset, records.min_pairs(panels, record, pair), group_sums)
        value = fma(offset.to(F32), -records.units(panels, record, True), value)
    return fma(value, _column(tiling, x, panels.dtype.block, F32), sums)


@routine
def float_product(tiling: FloatTiling, sums: Tile, x: View, panel: View, depth: int) -> Tile:
    """sums + x[:, :depth] @ panel[:depth], where the panel is [depth, lanes]."""
    whole = depth & -FLOAT_STEPS
    for column in range(0, whole, FLOAT_STEPS):
        sums = _add_columns(tiling, sums, x + column, panel + column * tiling.lanes, FLOAT_STEPS)
    for column in range(whole, depth):
        sums = _add_columns(tiling, sums, x + column, panel + column * tiling.lanes, 1)
    return sums


@inline
def _add_columns(tiling: FloatTiling, sums: Tile, x: View, panel: View, count: int) -> Tile:
    prefetch(panel, 8 * tiling.prefetch_bytes // panel.element.bits, count * tiling.lanes)
    for column in range(count):
        weights = load(panel, column * tiling.lanes, tiling.lanes).to(F32)
        # Row by row, or LLVM would load every row's x first, and run out of registers.
        sums = stack([fma(x[row, column], weights, sums[row]) for row in range(tiling.rows)])
    return sums
