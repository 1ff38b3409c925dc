"""The delta rule, alone and fused with all that lies between a Gated DeltaNet layer's projections.

A state is [slots, value_heads, value_dim / STRIP, key_dim, STRIP]. The rule runs token by token however many there
are, and a replay repeats its one update, so any split of a sequence gives the same bits. A sequence's tentative rows
are at most one run of tokens.
"""

from deltaloom.backends.cpu.kernels.rows import copy_row, fill_row, l2_norm_row, log_decay_of, rms_norm_row
from deltaloom.backends.cpu.kernels.windows import (
    ROWS_AHEAD,
    carry_window,
    convolve,
    copy_window,
    first_logged,
    is_fresh,
)
from deltaloom.backends.cpu.tiling import RUN_TOKENS, STRIP, WIDTH
from deltaloom.backends.cpu.vector.bridge import inline, routine
from deltaloom.backends.cpu.vector.maths import exp, sigmoid, silu
from deltaloom.backends.cpu.vector.threads import atomic_add
from deltaloom.backends.cpu.vector.tiles import fma, full
from deltaloom.backends.cpu.vector.values import F32, I32, I64, Tile, View
from deltaloom.backends.cpu.vector.views import (
    Bytes,
    Floats,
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
Views = tuple[View, ...]


@inline
def _updated(cells: View, decay: Tile, key: Tile, update: Tile) -> Tile:
    return fma(update, key, load(cells, 0, STRIP) * decay)


@routine
def _recur(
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
def _log_keys(k: View, keys: View, carry: View, key_dim: int, tokens: int) -> None:
    for token in range(tokens if carry[TENTATIVE] else 0):
        for channel in range(key_dim):
            keys[first_logged(carry) + token, channel] = k[token, channel]


@routine
def _runs(first: int, end: int) -> int:
    """Where a sequence's runs of tokens stop. A flush is one empty run."""
    return max(end, first + 1)


@routine
def value_head(key_head: int, member: int, key_heads: int, value_heads: int, tiled: int) -> int:
    return member * key_heads + key_head if tiled else key_head * (value_heads // key_heads) + member


@routine
def _own_carry(carries: View, sequence: int, scratch: View) -> View:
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
        carry, end = _own_carry(carries, sequence, gates[RUN_TOKENS]), spans[sequence, 1]
        stashed_keys = key_stash[carry[STASH]] + key_head * key_dim
        for first in range(spans[sequence, 0], _runs(spans[sequence, 0], end), RUN_TOKENS):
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
                _recur(memory, spare, inputs, stash, carry, out, key_dim, value_dim, fresh, tokens)
            _log_keys(keys, stashed_keys, carry, key_dim, tokens)
            carry[PENDING] = 0


@routine
def gated_delta_net(
    _: None,
    start: int,
    stop: int,
    scratch: Bytes,
    x: Floats2,
    decay: Floats2,
    beta: Floats2,
    gate: Floats2,
    weight: Floats2,
    rate: Floats,
    bias: Floats,
    norm: Floats,
    positions: Ints,
    spans: Ints2,
    sequence_slots: Ints,
    carries: Ints2,
    window: Floats3,
    window_stash: Floats3,
    state: Floats5,
    decay_stash: Floats3,
    key_stash: Floats3,
    update_stash: Floats3,
    arrivals: Ints2,
    y: Floats2,
    key_heads: int,
    value_heads: int,
    key_dim: int,
    value_dim: int,
    history: int,
    pieces: int,
    tiled: int,
    query_scale: float,
    key_scale: float,
    eps: float,
) -> None:
    """An item is one of the `pieces` of a key head of a sequence, and owns some of the value heads that read it.

    Each piece convolves the queries and keys in a window of its own. The last to finish stores what they share.
    """
    spare = rows_of(typed(scratch, F32), STRIP)
    q = rows_of(spare[key_dim], key_dim)
    k = rows_of(q[RUN_TOKENS], key_dim)
    v = rows_of(k[RUN_TOKENS], value_dim)
    own_windows = rows_of(v[RUN_TOKENS], 2 * key_dim)
    spare_window = rows_of(own_windows[history], max(key_dim, value_dim))
    gates = rows_of(spare_window[history], 2)
    for item in range(start, stop):
        sequence, key_head = item // (pieces * key_heads), item // pieces % key_heads
        carry, begin, end = _own_carry(carries, sequence, gates[RUN_TOKENS]), spans[sequence, 0], spans[sequence, 1]
        slot, stashed_keys = sequence_slots[sequence], key_stash[carry[STASH]] + key_head * key_dim
        stored, stashed, new = window[slot], window_stash[carry[STASH]], is_fresh(positions, begin, end - begin)
        for part in range(2):
            at = (part * key_heads + key_head) * key_dim
            copy_window(stored + at, stashed + at, own_windows + part * key_dim, carry, key_dim, history, new)
        for first in range(begin, _runs(begin, end), RUN_TOKENS):
            tokens, fresh, rows = min(RUN_TOKENS, end - first), new and first == begin, rows_from(x, first)
            for part in range(2):
                at, out = (part * key_heads + key_head) * key_dim, k if part else q
                convolve(rows + at, weight + at, own_windows + part * key_dim, out, key_dim, history, tokens)
                for token in range(tokens):
                    l2_norm_row(out[token], out[token], key_dim, key_scale if part else query_scale)
            for member in range(item % pieces, value_heads // key_heads, pieces):
                head = value_head(key_head, member, key_heads, value_heads, tiled)
                column, at = head * value_dim, 2 * key_heads * key_dim + head * value_dim
                conv = rows + at, stored + at, stashed + at, spare_window
                past = carry_window(*conv, carry, value_dim, history, fresh, tokens)
                convolve(rows + at, weight + at, past, v, value_dim, history, tokens)
                for token in range(tokens):
                    gates[token, DECAY] = exp(log_decay_of(decay[first + token, head], rate[head], bias[head]))
                    gates[token, BETA] = sigmoid(beta[first + token, head])
                stash = decay_stash[carry[STASH]] + head, stashed_keys, update_stash[carry[STASH]] + column
                _recur(state[slot, head], spare, (q, k, v, gates), stash, carry, v, key_dim, value_dim, fresh, tokens)
                gated, out = rows_from(gate, first) + column, rows_from(y, first) + column
                _gated_norm(v, norm, gated, out, value_dim, eps, tokens)
            carry[PENDING] = 0
        if _is_last(typed(arrivals[sequence], I64) + key_head, pieces):
            for part in range(2):
                at = (part * key_heads + key_head) * key_dim
                conv = rows_from(x, begin) + at, stored + at, stashed + at, spare_window
                past = carry_window(*conv, carries[sequence], key_dim, history, new, end - begin)
                for tap in range(history):
                    copy_row(own_windows[tap] + part * key_dim, past[tap], key_dim)
            _log_keys(k, stashed_keys, carries[sequence], key_dim, end - begin)


@routine
def _is_last(arrived: View, pieces: int) -> bool:
    """The count is never reset: each run adds `pieces` to it, and leaves a multiple of them."""
    return pieces == 1 or atomic_add(arrived, 0, 1) % pieces == 0


@routine
def _gated_norm(x: View, norm: View, gate: View, y: View, dim: int, eps: float, tokens: int) -> None:
    for token in range(tokens):
        rms_norm_row(x[token], norm, x[token], dim, eps)
        for at in range(0, dim, WIDTH):
            prefetch(gate[token + ROWS_AHEAD], at)
            prefetch(y[token + ROWS_AHEAD], at, WIDTH, True)
            store(y[token], at, load(x[token], at, WIDTH) * silu(load(gate[token], at, WIDTH)))
