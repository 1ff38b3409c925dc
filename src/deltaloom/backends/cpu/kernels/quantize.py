"""Turns rows of floats into the int8 records that a quantised matrix multiplies."""

from deltaloom.backends.cpu.kernels.records import EACH_BYTE
from deltaloom.backends.cpu.kernels.rows import piece_of, rms_norm_row
from deltaloom.backends.cpu.panels import Panels
from deltaloom.backends.cpu.vector.bridge import inline, routine
from deltaloom.backends.cpu.vector.dot import dot4, partial_element
from deltaloom.backends.cpu.vector.maths import ROUNDER
from deltaloom.backends.cpu.vector.tiles import fma, full, largest, maximum, split, total, where
from deltaloom.backends.cpu.vector.values import F32, I8, I16, I32, U32, Index, Tile, View
from deltaloom.backends.cpu.vector.views import Bytes, Bytes2, Floats, Floats2, load, present, store, typed
from deltaloom.formats.block_layout import SPAN

MAGNITUDE = 0x7FFFFFFF  # As integers, magnitudes keep their order and NaN is the largest, so it reaches the product.
TINY = 1e-30  # A block this small is taken as zero, since its inverse would overflow.


@routine
def quantize(
    panels: Panels,
    start: int,
    stop: int,
    scratch: Bytes,
    x: Floats2,
    norm: Floats,
    y: Bytes2,
    width: int,
    eps: float,
    pieces: int,
) -> None:
    """An item is one of the `pieces` of a row. With `norm`, the whole row passes an RMS norm first."""
    for item in range(start, stop):
        row, first, end = piece_of(item, pieces, width // panels.dtype.block)
        values = x[row]
        if present(norm):
            values = typed(scratch, F32)
            rms_norm_row(x[row], norm, values, width, eps)
        for block in range(first, end):
            floats, record = values + block * panels.dtype.block, y[row] + block * panels.activations.block_bytes
            peaks = full(0, SPAN, 1, I32)
            for span in range(panels.spans):
                peaks = maximum(peaks, load(typed(floats, I32), span * SPAN, SPAN) & MAGNITUDE)
            inverse = _write_unit(panels, peaks, record)
            for span in range(panels.spans):
                _write_span(panels, load(floats, span * SPAN, SPAN), inverse, record, span)


@inline
def _write_unit(panels: Panels, peaks: Tile, record: View) -> Tile:
    peak = largest(peaks).bits(F32)
    typed(record + panels.dtype.block, F32)[0] = peak / 127
    return where(peak > TINY, 127 / peak, 0)


@inline
def _write_span(panels: Panels, values: Tile, inverse: Tile, record: View, span: Index) -> None:
    isa, coding = panels.isa, panels.coding
    rounded = fma(values, inverse, ROUNDER).bits(I32)
    codes = rounded.to(I8)
    store(typed(record, I8), span * SPAN, codes)
    per_span = SPAN // coding.group
    if coding.mins:
        sums = typed(record + panels.sums_at, I16 if panels.groups > 1 else F32)
        for index, group in enumerate(split(rounded, coding.group)):
            sums[span * per_span + index] = total(group).to(I16)
    if coding.zero:
        element, words = partial_element(isa, coding.bits), codes.bits(U32)
        words = words.pick([lane % words.lanes for lane in range(max(isa.lanes, words.lanes))])
        products = dot4(isa, coding.bits, full(0, 1, 1, element), full(coding.zero * EACH_BYTE, 1, 1, U32), words)
        for index, group in enumerate(split(products, coding.group // 4)[:per_span]):
            typed(record + panels.starts_at, element)[span * per_span + index] = -total(group)
