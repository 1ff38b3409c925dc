"""Paged attention.

A page of one head is a few float panels, so both products are the matmul's inner loop:

    keys     [kv_heads, pages, PAGE_TOKENS / panel, dim, panel]
    values   [kv_heads, pages, dim / panel, PAGE_TOKENS, panel]

A row takes its softmax over each segment of absolute positions alone, and merges the segments in order. So its
result depends neither on the batch nor on which thread takes which segment.
"""

import math

from deltaloom.backends.cpu.isa import Isa
from deltaloom.backends.cpu.kernels.products import float_product
from deltaloom.backends.cpu.kernels.rows import copy_row
from deltaloom.backends.cpu.panels import FloatTiling
from deltaloom.backends.cpu.tiling import SEGMENT, WIDTH
from deltaloom.backends.cpu.vector.bridge import routine
from deltaloom.backends.cpu.vector.maths import exp, sigmoid
from deltaloom.backends.cpu.vector.threads import atomic_swap, await_value
from deltaloom.backends.cpu.vector.tiles import clip, convert, fma, full, iota, largest, maximum, sqrt, total, where
from deltaloom.backends.cpu.vector.values import F32, I64, View
from deltaloom.backends.cpu.vector.views import (
    Bytes,
    Floats2,
    Floats3,
    Halves5,
    Ints,
    Ints2,
    Ints3,
    load,
    present,
    rows_from,
    rows_of,
    scatter,
    store,
    typed,
)
from deltaloom.plan.inputs import PAGE_TOKENS
from deltaloom.plan.kernels import HALF_MAX

PEAK, MASS = range(2)  # Of a softmax so far: its largest score, and the sum of exp(score - peak).


@routine
def store_kv(
    isa: Isa,
    start: int,
    stop: int,
    k: Floats2,
    v: Floats2,
    positions: Ints,
    row_sequences: Ints,
    page_table: Ints2,
    keys: Halves5,
    values: Halves5,
    turns: Ints3,
    heads: int,
    kv_heads: int,
    dim: int,
) -> None:
    """An item is a row. Also resets the row's `turns` for `attend`."""
    for row in range(start, stop):
        page, token = page_table[row_sequences[row], positions[row] // PAGE_TOKENS], positions[row] % PAGE_TOKENS
        for head in range(kv_heads):
            for strip in range(dim // isa.panel):
                at = head * dim + strip * isa.panel
                key, value = clip(load(k[row], at, isa.panel), HALF_MAX), clip(load(v[row], at, isa.panel), HALF_MAX)
                scatter(rows_from(keys[head, page, token // isa.panel], strip * isa.panel), token % isa.panel, key)
                store(values[head, page, strip, token], 0, value)
        for head in range(heads):
            typed(turns[row, head], I64)[0] = 0


@routine
def attend(
    tiling: FloatTiling,
    start: int,
    stop: int,
    scratch: Bytes,
    q: Floats2,
    gate: Floats2,
    positions: Ints,
    row_sequences: Ints,
    page_table: Ints2,
    keys: Halves5,
    values: Halves5,
    turns: Ints3,
    softmax: Floats3,
    y: Floats2,
    rows: int,
    block_rows: int,
    heads: int,
    kv_heads: int,
    dim: int,
    period: int,
    offset: int,
) -> None:
    """An item is one segment, for a block of rows and a tile of query heads that share a KV head.

    Items must start in order, since each waits for its turn to merge.
    """
    tiles, blocks = heads // tiling.rows, (rows + block_rows - 1) // block_rows
    scores = rows_of(typed(scratch, F32), SEGMENT)
    own_softmax = rows_of(scores[tiling.rows], 2)
    mixed = rows_of(scores[tiling.rows] + WIDTH, dim)
    for item in range(start, stop):
        segment, block, first_head = item // (tiles * blocks), item // tiles % blocks, item % tiles * tiling.rows
        kv_head = first_head // (heads // kv_heads)
        for row in range(block * block_rows, min(rows, (block + 1) * block_rows)):
            remaining = positions[row] + 1 - segment * SEGMENT
            if remaining <= 0:
                continue
            count, pages = min(remaining, SEGMENT), page_table[row_sequences[row]] + segment * (SEGMENT // PAGE_TOKENS)
            _score(tiling, rows_of(q[row] + first_head * dim, dim), keys[kv_head], pages, count, dim, scores)
            for head in range(tiling.rows):
                _weigh(scores[head], count, own_softmax[head])
            _mix(tiling, scores, values[kv_head], pages, count, dim, mixed)

            turn = typed(turns[row, first_head], I64)
            await_value(turn, 0, segment)
            for head in range(first_head, first_head + tiling.rows):
                out, own = y[row] + head * dim, head - first_head
                _merge(mixed[own], own_softmax[own], out, softmax[row, head], dim, segment == 0)
                if remaining <= SEGMENT:
                    _finish(out, softmax[row, head, MASS], gate, row, head * period + offset, dim)
            atomic_swap(turn, 0, segment + 1)


@routine
def _score(tiling: FloatTiling, queries: View, keys: View, pages: View, count: int, dim: int, scores: View) -> None:
    scale = 1 / sqrt(convert(dim, F32))
    for first in range(0, count, tiling.lanes):
        panel = keys[pages[first // PAGE_TOKENS], first % PAGE_TOKENS // tiling.lanes, 0]
        products = float_product(tiling, full(0, tiling.lanes, tiling.rows), queries, panel, dim)
        store(scores, first, products * scale)


@routine
def _weigh(scores: View, count: int, softmax: View) -> None:
    """Turns scores into exp(score - peak). Those past `count` come from stale keys, and are selected out."""
    peaks, masses = full(-math.inf, WIDTH), full(0, WIDTH)
    for at in range(0, count, WIDTH):
        valid = where(iota(WIDTH) < count - at, load(scores, at, WIDTH), -math.inf)
        store(scores, at, valid)
        peaks = maximum(peaks, valid)
    peak = largest(peaks)
    for at in range(0, count, WIDTH):
        weights = exp(load(scores, at, WIDTH) - peak)
        store(scores, at, weights)
        masses += weights
    softmax[PEAK], softmax[MASS] = peak, total(masses)


@routine
def _mix(tiling: FloatTiling, weights: View, values: View, pages: View, count: int, dim: int, mixed: View) -> None:
    for first in range(0, count, PAGE_TOKENS):
        page, tokens = values[pages[first // PAGE_TOKENS]], min(PAGE_TOKENS, count - first)
        for strip in range(dim // tiling.lanes):
            at = strip * tiling.lanes
            sums = load(mixed, at, tiling.lanes, tiling.rows) if first else full(0, tiling.lanes, tiling.rows)
            store(mixed, at, float_product(tiling, sums, weights + first, page[strip, 0], tokens))


@routine
def _merge(mixed: View, own: View, out: View, merged: View, dim: int, first: bool) -> None:
    if first:
        copy_row(mixed, out, dim)
        merged[PEAK], merged[MASS] = own[PEAK], own[MASS]
        return
    peak = maximum(merged[PEAK], own[PEAK])
    old, new = exp(merged[PEAK] - peak), exp(own[PEAK] - peak)
    for at in range(0, dim, WIDTH):
        store(out, at, fma(load(mixed, at, WIDTH), new, load(out, at, WIDTH) * old))
    merged[PEAK], merged[MASS] = peak, fma(own[MASS], new, merged[MASS] * old)


@routine
def _finish(out: View, mass: float, gate: View, row: int, column: int, dim: int) -> None:
    for at in range(0, dim, WIDTH):
        value = load(out, at, WIDTH) / mass
        if present(gate):
            value *= sigmoid(load(gate[row], column + at, WIDTH))
        store(out, at, value)
