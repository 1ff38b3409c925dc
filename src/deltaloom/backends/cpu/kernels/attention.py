"""Attention over `pages`. They are float panels, so both products are the matmul's inner loop.

Codes of int8 are multiplied as they are: a key's scale goes on its block's share of the score, and a value's on its
weight.

A row takes its softmax over each segment of absolute positions alone, and merges the segments in order. So its
result depends neither on the batch nor on which thread takes which segment.
"""

import math

from deltaloom.backends.cpu.kernels.products import float_product
from deltaloom.backends.cpu.kernels.rows import copy_row
from deltaloom.backends.cpu.panels import FloatTiling
from deltaloom.backends.cpu.tiling import SEGMENT, WIDTH
from deltaloom.backends.cpu.vector.bridge import routine
from deltaloom.backends.cpu.vector.maths import exp, sigmoid
from deltaloom.backends.cpu.vector.threads import atomic_swap, await_value
from deltaloom.backends.cpu.vector.tiles import convert, fma, full, iota, largest, maximum, sqrt, total, where
from deltaloom.backends.cpu.vector.values import F16, F32, I8, I64, View
from deltaloom.backends.cpu.vector.views import (
    Bytes,
    Bytes5,
    Floats2,
    Floats3,
    Halves4,
    Ints,
    Ints2,
    Ints3,
    load,
    prefetch,
    present,
    rows_of,
    store,
    typed,
)
from deltaloom.plan.inputs import PAGE_TOKENS
from deltaloom.plan.kernels import KV_BLOCK

PEAK, MASS = range(2)  # Of a softmax so far: its largest score, and the sum of exp(score - peak).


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
    keys: Bytes5,
    values: Bytes5,
    key_scales: Halves4,
    value_scales: Halves4,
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
    skipped: int,
) -> None:
    """An item is one segment, for a block of rows and a tile of query heads that share a KV head.

    Items must start in order, since each waits for its turn to merge.
    """
    tiles, blocks = heads // tiling.rows, (rows + block_rows - 1) // block_rows
    scores = rows_of(typed(scratch, F32), SEGMENT)
    own_softmax = rows_of(scores[tiling.rows], 2)
    mixed = rows_of(scores[tiling.rows] + WIDTH, dim)
    scaled = rows_of(mixed[tiling.rows], PAGE_TOKENS)
    for item in range(start, stop):
        segment, block, first_head = item // (tiles * blocks), item // tiles % blocks, item % tiles * tiling.rows
        kv_head = first_head // (heads // kv_heads)
        for row in range(block * block_rows, min(rows, (block + 1) * block_rows)):
            remaining = positions[row] + 1 - segment * SEGMENT
            if remaining <= 0:
                continue
            count, pages = min(remaining, SEGMENT), page_table[row_sequences[row]] + segment * (SEGMENT // PAGE_TOKENS)
            queries = rows_of(q[row] + first_head * dim, dim)
            _score(tiling, queries, keys[kv_head], key_scales[kv_head], pages, count, dim, scores)
            for head in range(tiling.rows):
                for position in range(0 if segment else skipped):
                    scores[head, position] = -math.inf
                _weigh(scores[head], count, own_softmax[head])
            _mix(tiling, scores, values[kv_head], value_scales[kv_head], pages, count, dim, scaled, mixed)

            turn = typed(turns[row, first_head], I64)
            await_value(turn, 0, segment)
            for head in range(first_head, first_head + tiling.rows):
                out, own = y[row] + head * dim, head - first_head
                _merge(mixed[own], own_softmax[own], out, softmax[row, head], dim, segment == 0)
                if remaining <= SEGMENT:
                    _finish(out, softmax[row, head, MASS], gate, row, head * period + offset, dim)
            atomic_swap(turn, 0, segment + 1)


@routine
def _score(
    tiling: FloatTiling, queries: View, keys: View, scales: View, pages: View, count: int, dim: int, scores: View
) -> None:
    factor, zeros = 1 / sqrt(convert(dim, F32)), full(0, tiling.lanes, tiling.rows)
    for first in range(0, count, tiling.lanes):
        page, token = pages[first // PAGE_TOKENS], first % PAGE_TOKENS
        panel, products = keys[page, token // tiling.lanes], zeros
        if present(scales):
            for block in range(dim // KV_BLOCK):
                at = block * KV_BLOCK
                prefetch(scales[page + 1, block], token)
                share = float_product(tiling, zeros, queries + at, typed(panel[at], I8), KV_BLOCK)
                products = fma(share, load(scales[page, block], token, tiling.lanes), products)
        else:
            products = float_product(tiling, zeros, queries, typed(panel[0], F16), dim)
        store(scores, first, products * factor)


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
def _mix(
    tiling: FloatTiling,
    weights: View,
    values: View,
    scales: View,
    pages: View,
    count: int,
    dim: int,
    scaled: View,
    mixed: View,
) -> None:
    for first in range(0, count, PAGE_TOKENS):
        page, tokens = pages[first // PAGE_TOKENS], min(PAGE_TOKENS, count - first)
        for strip in range(dim // tiling.lanes):
            at, panel = strip * tiling.lanes, values[page, strip, 0]
            if present(scales) and at % KV_BLOCK == 0:
                prefetch(scales[page + 1, at // KV_BLOCK], 0, PAGE_TOKENS)
                for token in range(0, tokens, WIDTH):
                    steps = load(scales[page, at // KV_BLOCK], token, WIDTH)
                    store(scaled, token, load(weights, first + token, WIDTH, tiling.rows) * steps)
            sums = load(mixed, at, tiling.lanes, tiling.rows) if first else full(0, tiling.lanes, tiling.rows)
            if present(scales):
                store(mixed, at, float_product(tiling, sums, scaled, typed(panel, I8), tokens))
            else:
                store(mixed, at, float_product(tiling, sums, weights + first, typed(panel, F16), tokens))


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
