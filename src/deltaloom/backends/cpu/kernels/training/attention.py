"""Causal attention over whole sequences, in blocks of ATTENDED_ROWS rows, which may span several."""

import math

from deltaloom.backends.cpu.kernels.training.products import Work, times, times_transposed, transposed_times, workspace
from deltaloom.backends.cpu.kernels.training.rows import copy_rows, dot, log_sum_exp
from deltaloom.backends.cpu.panels import FloatTiling
from deltaloom.backends.cpu.tiling import ATTENDED_ROWS, WIDTH
from deltaloom.backends.cpu.vector.bridge import routine
from deltaloom.backends.cpu.vector.maths import exp
from deltaloom.backends.cpu.vector.tiles import iota, where
from deltaloom.backends.cpu.vector.values import Tile, View, Views
from deltaloom.backends.cpu.vector.views import Bytes, Floats2, Ints, load, rows_from, rows_of, store


@routine
def self_attention(
    tiling: FloatTiling,
    start: int,
    stop: int,
    scratch: Bytes,
    q: Floats2,
    k: Floats2,
    v: Floats2,
    positions: Ints,
    log_sums: Floats2,
    y: Floats2,
    rows: int,
    heads: int,
    kv_heads: int,
    dim: int,
) -> None:
    """An item is a block of rows and a head. The last rows come first, since they see the most."""
    work, rest = workspace(tiling, scratch)
    mixed, factor = rows_of(rest, dim), 1 / math.sqrt(dim)
    scores = rows_of(mixed[ATTENDED_ROWS], (rows // ATTENDED_ROWS + 1) * ATTENDED_ROWS + WIDTH)
    for item in range(start, stop):
        first, count, head = _queries(item, rows, heads)
        key, column = first - positions[first], head // (heads // kv_heads) * dim
        keys, queries = first + count - key, rows_from(q, first) + head * dim
        times_transposed(tiling, work, queries, rows_from(k, key) + column, scores, (count, keys, dim))
        for row in range(first, first + count):
            own = scores[row - first]
            log_sum = log_sums[row, head] = log_sum_exp(own + (row - positions[row] - key), positions[row] + 1, factor)
            for at in range(0, keys, WIDTH):
                weights = exp(load(own, at, WIDTH) * factor - log_sum)
                store(own, at, where(_sees(positions, row, key + at), weights, 0))
        times(tiling, work, scores, rows_from(v, key) + column, mixed, (count, dim, keys), True)
        copy_rows(mixed, rows_from(y, first) + head * dim, count, dim)


@routine
def self_attention_dq(
    tiling: FloatTiling,
    start: int,
    stop: int,
    scratch: Bytes,
    q: Floats2,
    k: Floats2,
    v: Floats2,
    positions: Ints,
    log_sums: Floats2,
    y: Floats2,
    dy: Floats2,
    dq: Floats2,
    rows: int,
    heads: int,
    kv_heads: int,
    dim: int,
) -> None:
    """Items are those of the forward kernel."""
    work, rest = workspace(tiling, scratch)
    weights, dscores, sums, _ = _blocks(rest, dim)
    for item in range(start, stop):
        first, count, head = _queries(item, rows, heads)
        earliest, column = first - positions[first], head // (heads // kv_heads) * dim
        inputs = q + head * dim, k + column, v + column, log_sums + head, y + head * dim, dy + head * dim
        for key in range(earliest, first + count, ATTENDED_ROWS):
            keys = min(ATTENDED_ROWS, first + count - key)
            _score_gradients(tiling, work, inputs, positions, first, key, (count, keys, dim), weights, dscores)
            times(tiling, work, dscores, rows_from(k, key) + column, sums, (count, dim, keys), key == earliest)
        copy_rows(sums, rows_from(dq, first) + head * dim, count, dim)


@routine
def self_attention_dkv(
    tiling: FloatTiling,
    start: int,
    stop: int,
    scratch: Bytes,
    q: Floats2,
    k: Floats2,
    v: Floats2,
    positions: Ints,
    log_sums: Floats2,
    y: Floats2,
    dy: Floats2,
    dk: Floats2,
    dv: Floats2,
    rows: int,
    heads: int,
    kv_heads: int,
    dim: int,
) -> None:
    """An item is a block of keys and a KV head, so that no two add to one place."""
    work, rest = workspace(tiling, scratch)
    weights, dscores, dkeys, dvalues = _blocks(rest, dim)
    group = heads // kv_heads
    for item in range(start, stop):
        key, kv_head = item // kv_heads * ATTENDED_ROWS, item % kv_heads
        keys, column, fresh = min(ATTENDED_ROWS, rows - key), kv_head * dim, True
        end = key + keys
        while end < rows and positions[end]:
            end += 1
        for head in range(kv_head * group, kv_head * group + group):
            inputs = q + head * dim, k + column, v + column, log_sums + head, y + head * dim, dy + head * dim
            for first in range(key, end, ATTENDED_ROWS):
                count = min(ATTENDED_ROWS, end - first)
                _score_gradients(tiling, work, inputs, positions, first, key, (count, keys, dim), weights, dscores)
                shape = keys, dim, count
                transposed_times(tiling, work, dscores, rows_from(q, first) + head * dim, dkeys, shape, fresh)
                transposed_times(tiling, work, weights, rows_from(dy, first) + head * dim, dvalues, shape, fresh)
                fresh = False
        copy_rows(dkeys, rows_from(dk, key) + column, keys, dim)
        copy_rows(dvalues, rows_from(dv, key) + column, keys, dim)


@routine
def _queries(item: int, rows: int, heads: int) -> tuple[int, int, int]:
    first = ((rows - 1) // ATTENDED_ROWS - item // heads) * ATTENDED_ROWS
    return first, min(ATTENDED_ROWS, rows - first), item % heads


@routine
def _blocks(scratch: View, dim: int) -> Views:
    """Two of scores, and two of heads."""
    scores = rows_of(scratch, ATTENDED_ROWS)
    sums = rows_of(scores[2 * ATTENDED_ROWS], dim)
    return scores, rows_from(scores, ATTENDED_ROWS), sums, rows_from(sums, ATTENDED_ROWS)


@routine
def _sees(positions: View, row: int, key: int) -> Tile:
    """For WIDTH keys from `key` on."""
    seen: Tile = (iota(WIDTH) >= row - positions[row] - key) & (iota(WIDTH) <= row - key)
    return seen


@routine
def _score_gradients(
    tiling: FloatTiling,
    work: Work,
    inputs: Views,
    positions: View,
    first: int,
    key: int,
    shape: tuple[int, int, int],
    weights: View,
    dscores: View,
) -> None:
    """For one head, and the rows from `first` and keys from `key` on: their weights, and the gradient of q . k."""
    q, k, v, log_sums, y, dy = inputs
    count, keys, dim = shape
    factor = 1 / math.sqrt(dim)
    times_transposed(tiling, work, rows_from(q, first), rows_from(k, key), weights, shape)
    times_transposed(tiling, work, rows_from(dy, first), rows_from(v, key), dscores, shape)
    for row in range(first, first + count):
        mean, own = dot(dy[row], y[row], dim), row - first
        for at in range(0, keys, WIDTH):
            seen = _sees(positions, row, key + at)
            weight = exp(load(weights[own], at, WIDTH) * factor - log_sums[row, 0])
            store(weights[own], at, where(seen, weight, 0))
            store(dscores[own], at, where(seen, weight * (load(dscores[own], at, WIDTH) - mean) * factor, 0))
