"""The delta rule, with its stash.

A state is [slots, value_heads, value_dim / STRIP, key_dim, STRIP]. The rule runs token by token however many there
are, and a replay repeats its one update, so any split of a sequence gives the same bits. A sequence's tentative rows
are at most one run of tokens.
"""

from deltaloom.backends.cpu.kernels.rows import fill_row
from deltaloom.backends.cpu.kernels.windows import first_logged, is_fresh
from deltaloom.backends.cpu.tiling import RUN_TOKENS, STRIP
from deltaloom.backends.cpu.vector.bridge import inline, routine
from deltaloom.backends.cpu.vector.maths import exp
from deltaloom.backends.cpu.vector.tiles import fma, full
from deltaloom.backends.cpu.vector.values import F32, I32, Tile, View, Views
from deltaloom.backends.cpu.vector.views import (
    Bytes,
    Floats2,
    Floats3,
    Floats5,
    Ints,
    Ints2,
    load,
    prefetch,
    rows_from,
    rows_of,
    store,
    typed,
)
from deltaloom.plan.inputs import PENDING, STASH, TENTATIVE, WRITE_BACK

DECAY, BETA = range(2)


@inline
def _updated(cells: View, decay: Tile, key: Tile, update: Tile) -> Tile:
    return fma(update, key, load(cells, 0, STRIP) * decay)


@routine
def recur(
    state: View,
    spare: View,
    inputs: Views,
    stash: Views,
    carry: View,
    y: View,
    key_dim: int,
    value_dim: int,
    fresh: bool,
    tokens: int,
) -> None:
    """The delta rule for one head and a run of tokens. `y` may be `v`. The caller logs the keys, which heads share."""
    q, k, v, gates = inputs
    decays, keys, updates = stash
    stride = (STRIP - 1) // max(tokens, 1) + 1  # Spreads the fetching of the next strip over all tokens.
    for strip in range(value_dim // STRIP):
        cells, column = state[strip], strip * STRIP
        if fresh:
            fill_row(cells[0], key_dim * STRIP, 0.0)
        target = cells if carry[WRITE_BACK] else spare
        for entry in range(carry[PENDING]):
            decay, key, update = decays[entry, 0], keys[entry], load(updates[entry], column, STRIP)
            for row in range(key_dim):
                store(target[row], 0, _updated(cells[row], decay, key[row], update))
            cells = target
        target = spare if carry[TENTATIVE] else cells
        recalled = full(0, STRIP)
        for row in range(key_dim if tokens else 0):
            recalled = fma(load(cells[row], 0, STRIP), k[0, row], recalled)
        for token in range(tokens):
            # One pass updates the strip, reads it with q, and recalls what it holds for the next token's key.
            query, key, next_key = q[token], k[token], k[min(token + 1, tokens - 1)]
            upcoming = rows_of(state[strip + 1, 0] + token * key_dim * stride, stride)
            decay = gates[token, DECAY]
            update = (load(v[token], column, STRIP) - recalled * decay) * gates[token, BETA]
            if carry[TENTATIVE]:
                store(updates[first_logged(carry) + token], column, update)
            recalled, read = full(0, STRIP), full(0, STRIP)
            for row in range(key_dim):
                prefetch(upcoming[row], 0, STRIP)
                cell = _updated(cells[row], decay, key[row], update)
                store(target[row], 0, cell)
                read, recalled = fma(cell, query[row], read), fma(cell, next_key[row], recalled)
            store(y[token], column, read)
            cells = target
    for token in range(tokens if carry[TENTATIVE] else 0):
        decays[first_logged(carry) + token, 0] = gates[token, DECAY]


@routine
def log_keys(k: View, keys: View, carry: View, key_dim: int, tokens: int) -> None:
    for token in range(tokens if carry[TENTATIVE] else 0):
        for channel in range(key_dim):
            keys[first_logged(carry) + token, channel] = k[token, channel]


@routine
def runs_end(first: int, end: int) -> int:
    """Where a sequence's runs of tokens stop. A flush is one empty run."""
    return max(end, first + 1)


@routine
def value_head(key_head: int, member: int, key_heads: int, value_heads: int, tiled: int) -> int:
    return member * key_heads + key_head if tiled else key_head * (value_heads // key_heads) + member


@routine
def own_carry(carries: View, sequence: int, scratch: View) -> View:
    """A copy of the sequence's carry, in which to note that its pending rows are replayed."""
    carry = typed(scratch, I32)
    for column in range(TENTATIVE + 1):
        carry[column] = carries[sequence, column]
    return carry


@routine
def delta_rule(
    _: None,
    start: int,
    stop: int,
    scratch: Bytes,
    q: Floats2,
    k: Floats2,
    v: Floats2,
    log_decay: Floats2,
    beta: Floats2,
    positions: Ints,
    spans: Ints2,
    sequence_slots: Ints,
    carries: Ints2,
    state: Floats5,
    decay_stash: Floats3,
    key_stash: Floats3,
    update_stash: Floats3,
    y: Floats2,
    key_heads: int,
    value_heads: int,
    key_dim: int,
    value_dim: int,
    tiled: int,
) -> None:
    """An item is one key head of one sequence."""
    spare = rows_of(typed(scratch, F32), STRIP)
    gates = rows_of(spare[key_dim], 2)
    for item in range(start, stop):
        sequence, key_head = item // key_heads, item % key_heads
        carry, end = own_carry(carries, sequence, gates[RUN_TOKENS]), spans[sequence, 1]
        stashed_keys = key_stash[carry[STASH]] + key_head * key_dim
        for first in range(spans[sequence, 0], runs_end(spans[sequence, 0], end), RUN_TOKENS):
            tokens = min(RUN_TOKENS, end - first)
            queries, keys = rows_from(q, first) + key_head * key_dim, rows_from(k, first) + key_head * key_dim
            for member in range(value_heads // key_heads):
                head = value_head(key_head, member, key_heads, value_heads, tiled)
                for token in range(tokens):
                    gates[token, DECAY] = exp(log_decay[first + token, head])
                    gates[token, BETA] = beta[first + token, head]
                inputs = queries, keys, rows_from(v, first) + head * value_dim, gates
                stash = decay_stash[carry[STASH]] + head, stashed_keys, update_stash[carry[STASH]] + head * value_dim
                memory, out = state[sequence_slots[sequence], head], rows_from(y, first) + head * value_dim
                fresh = is_fresh(positions, first, tokens)
                recur(memory, spare, inputs, stash, carry, out, key_dim, value_dim, fresh, tokens)
            log_keys(keys, stashed_keys, carry, key_dim, tokens)
            carry[PENDING] = 0
