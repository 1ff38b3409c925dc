"""Reads and writes the records of a panel, whose layout is in `panels`."""

from collections.abc import Iterator
from itertools import pairwise

from deltaloom.backends.cpu.kernels.stored import read_bits, read_unit, read_values
from deltaloom.backends.cpu.panels import FloatPanels, Panels
from deltaloom.backends.cpu.vector.bridge import inline
from deltaloom.backends.cpu.vector.dot import as_factor, look_up, partial_element
from deltaloom.backends.cpu.vector.tiles import fma, full, merged
from deltaloom.backends.cpu.vector.values import (
    BF16,
    F16,
    F32,
    I8,
    I16,
    I32,
    PAIR,
    U8,
    U16,
    U32,
    Element,
    Index,
    Tile,
    View,
)
from deltaloom.backends.cpu.vector.views import load, load_in_order, rows_of, scatter, store, typed
from deltaloom.formats import dtypes
from deltaloom.formats.block_layout import SPAN

STEPS = 8  # Words of four codes in a span.
EACH_BYTE = 0x01010101
FLOAT_ELEMENTS = {dtypes.F32: F32, dtypes.F16: F16, dtypes.BF16: BF16}


def _part(panels: Panels, record: View, at: Index, element: Element) -> View:
    return rows_of(typed(record + at, element), panels.isa.panel)


def _words(panels: Panels, record: View, span: Index) -> View:
    return _part(panels, record, span * panels.span_bytes + panels.codes_at, U32)


def codes(panels: Panels, record: View, span: Index, *, streamed: bool = False) -> Iterator[Tile]:
    """For each step, four columns of every row, a byte each. A word is loaded when its first step is asked for.

    Those of a `streamed` record are loaded strictly in order, which the processor's own prefetching needs.
    """
    words, lanes, held = _words(panels, record, span), panels.isa.panel, {}
    element, each = (U8, 1) if panels.isa.dot == "sdot" else (U32, EACH_BYTE)  # NEON shifts bytes, which saves masks.
    for step in range(STEPS):
        for at, (first, width) in enumerate(panels.words):
            if first == step:
                held[width] = (
                    load_in_order(words[at], lanes, panels.isa.lanes) if streamed else load(words[at], 0, lanes)
                )
        low, fields = 0, []
        for width in panels.planes:
            word, shift = held[width].bits(element), step * width % 8
            moved = word >> shift - low if shift >= low else word << low - shift
            fields.append((moved & (2**width - 1 << low) * each).bits(U32))
            low += width
        if panels.indexed:
            table = [level + panels.coding.zero for level in panels.layout.codes.levels]
            fields = [look_up(panels.isa, table, merged(fields))]
        yield merged(fields)


def factor(panels: Panels, record: View, group: Index) -> Tile:
    """A group's scales, ready for `add_scaled`."""
    partial, lanes = partial_element(panels.isa, panels.coding.bits), panels.isa.panel
    if panels.groups == 1:
        return as_factor(full(1, lanes, 1, I8), partial)
    scales = load(_part(panels, record, 0, partial if panels.unpacked else I8)[group], 0, lanes)
    return scales if panels.unpacked else as_factor(scales & 15 if panels.coding.shared else scales, partial)


def min_pairs(panels: Panels, record: View, pair: Index) -> Tile:
    """The mins of two neighbouring groups."""
    if not panels.min_groups:
        even, odd = (load(_part(panels, record, 0, U8)[2 * pair + at], 0, panels.isa.panel).to(U32) for at in (0, 1))
        return ((even | odd << 16) >> 4 & 0x000F000F).bits(PAIR)
    mins = load(_part(panels, record, panels.mins_at, PAIR if panels.unpacked else U16)[pair], 0, panels.isa.panel)
    return mins if panels.unpacked else mins.bits(U8).to(I16).bits(PAIR)


def units(panels: Panels, record: View, of_mins: bool = False) -> Tile:
    unit = panels.layout.units[of_mins]
    element = F32 if panels.unpacked else BF16 if unit.exponent else F16
    stored = load(_part(panels, record, panels.units_at, element)[of_mins], 0, panels.isa.panel)
    return stored if panels.unpacked or abs(unit.factor) == 1 else stored * abs(unit.factor)


@inline
def unpack_span(panels: Panels, record: View, roomy: View, span: Index) -> None:
    for step, four in enumerate(codes(panels, record, span)):
        store(_words(panels.roomy, roomy, span)[step], 0, four)


@inline
def unpack_scales(panels: Panels, record: View, roomy: View) -> None:
    for group in range(panels.groups if panels.groups > 1 else 0):
        scales = factor(panels, record, group)
        store(_part(panels, roomy, 0, scales.element)[group], 0, scales)
    for pair in range(panels.roomy.min_groups // 2):
        store(_part(panels, roomy, panels.roomy.mins_at, PAIR)[pair], 0, min_pairs(panels, record, pair))
    for of_mins in _kinds_of_unit(panels):
        store(_part(panels, roomy, panels.roomy.units_at, F32)[of_mins], 0, units(panels, record, of_mins))


@inline
def write_lane(panels: Panels | FloatPanels, stored: View, record: View, lane: Index) -> None:
    """Moves one block of one row from the file's form into its record, losing nothing."""
    if isinstance(panels, FloatPanels):
        element = Element("unsigned", 8 * panels.dtype.block_bytes)
        typed(record, element)[lane] = typed(stored, element)[0]
        return
    layout = panels.layout
    # Everything is read first, since LLVM must assume that a store changes the block.
    spans = [_span_codes(panels, stored, span) for span in range(panels.spans)]
    groups = [column // layout.group for column in range(0, panels.dtype.block, panels.coding.group)]
    scales, mins = (read_values(stored, numbers, groups) for numbers in (layout.scales, layout.mins))
    halves = [read_unit(stored, unit) for unit in layout.units]
    for span, span_codes in enumerate(spans):
        steps, low = span_codes.bits(U32), 0
        for width in panels.planes:
            plane, sharing = steps >> low & (2**width - 1) * EACH_BYTE, 8 // width
            words = merged([plane.pick(range(index, STEPS, sharing)) << index * width for index in range(sharing)])
            for index in range(width):
                _words(panels, record, span)[panels.words.index((index * sharing, width)), lane] = words.pick([index])
            low += width
    if panels.groups > 1:
        scatter(_part(panels, record, 0, U8), lane, scales | mins << 4 if panels.coding.shared else scales)
    if panels.min_groups:
        scatter(_part(panels, record, panels.mins_at, U16), lane, mins.bits(U16))
    for row, half in enumerate(halves):
        _part(panels, record, panels.units_at, U16)[row, lane] = half


@inline
def read_lane(panels: Panels | FloatPanels, record: View, lane: Index, span: Index, y: View) -> None:
    """Decodes one span of one row. A float record is a single column."""
    if isinstance(panels, FloatPanels):
        y[0] = typed(record, FLOAT_ELEMENTS[panels.dtype])[lane]
        return
    # Reading from `lane` elements further on puts that row in lane 0; the lanes after it are never used.
    unit, *min_unit = (units(panels, record + 2 * lane, of_mins).pick([0]) for of_mins in _kinds_of_unit(panels))
    for step, word in enumerate(codes(panels, record + 4 * lane, span)):
        group = span * (panels.groups // panels.spans) + 4 * step // panels.coding.group
        scale, minimum = _scale_and_min(panels, record, lane, group)
        four = word.pick([0]).bits(I8 if _signed(panels) else U8)
        values = (four.to(I32) - panels.coding.zero).to(F32) * (unit * scale)
        if min_unit:
            values -= min_unit[0] * minimum
        store(y + span * SPAN, 4 * step, values)


@inline
def read_span(panels: Panels | FloatPanels, record: View, span: Index, y: View) -> None:
    """Decodes one span of every row, as [columns, lanes]. A float record is a single column."""
    lanes = panels.isa.panel
    if isinstance(panels, FloatPanels):
        store(y, 0, load(typed(record, FLOAT_ELEMENTS[panels.dtype]), 0, lanes))
        return
    for step, word in enumerate(codes(panels, record, span)):
        if 4 * step % panels.coding.group == 0:
            group = span * (panels.groups // panels.spans) + 4 * step // panels.coding.group
            scale, offset = _scales_and_offsets(panels, record, group)
        four = word.bits(I32)
        for byte in range(4):
            code = four << 24 - 8 * byte >> 24 if _signed(panels) else four >> 8 * byte & 255
            store(y[4 * step + byte], 0, fma((code - panels.coding.zero).to(F32), scale, offset))


@inline
def copy_lane(panels: Panels | FloatPanels, source: View, lane: Index, target: View, target_lane: Index) -> None:
    """Copies one row's share of a record."""
    if isinstance(panels, FloatPanels):
        parts = [(0, panels.dtype.block_bytes)]
    else:
        parts = [(0, 1), (panels.codes_at, 4), (panels.mins_at, 2)]
    for (first, size), (end, _) in pairwise([*parts, (panels.record_bytes, 0)]):
        element = Element("unsigned", 8 * size)
        for at in range(first, end, size * panels.isa.panel):
            typed(target + at, element)[target_lane] = typed(source + at, element)[lane]


def _span_codes(panels: Panels, stored: View, span: int) -> Tile:
    """A byte for each column, as the planes hold it."""
    numbers, columns = panels.layout.codes, range(span * SPAN, (span + 1) * SPAN)
    if panels.indexed:
        return read_bits(stored, numbers, columns)
    return read_values(stored, numbers, columns) + panels.coding.zero


def _kinds_of_unit(panels: Panels) -> tuple[bool, ...]:
    return (False, True)[: 1 + panels.coding.mins]


def _scales_and_offsets(panels: Panels, record: View, group: Index) -> tuple[Tile, Tile]:
    """Of one group in every row, so that a weight is scale * (code - zero) + offset."""
    scale, lanes = units(panels, record), panels.isa.panel
    offset = -units(panels, record, True) if panels.coding.mins else full(0, lanes)
    if panels.groups > 1:
        steps = load(_part(panels, record, 0, I8)[group], 0, lanes)
        scale *= (steps & 15 if panels.coding.shared else steps).to(F32)
        if panels.coding.mins:
            offset *= (min_pairs(panels, record, group >> 1).bits(I32) >> 16 * (group & 1) & 0xFFFF).to(F32)
    return scale, offset


def _scale_and_min(panels: Panels, record: View, lane: Index, group: Index) -> tuple[Index, Index]:
    if panels.groups == 1:
        return 1, 1
    scale = _part(panels, record, 0, I8)[group, lane]
    if panels.min_groups:
        return scale, (record + panels.mins_at)[(group & -2) * panels.isa.panel + 2 * lane + (group & 1)]
    return (scale & 15, scale >> 4 & 15) if panels.coding.shared else (scale, 0)


def _signed(panels: Panels) -> bool:
    return panels.coding.bits == 8 and panels.isa.signed_bytes
