"""The Gated DeltaNet layer: its convolution, its delta rule, and both fused with all that lies between.

Convolution weights are [taps, channels], and a state is [slots, value_heads, value_dim / STRIP, key_dim, STRIP].
The delta rule runs token by token however many there are, so any split of a prompt gives the same bits.
"""

from deltaloom.backends.cpu.kernels.rows import fill_row, l2_norm_row, log_decay_of, rms_norm_row
from deltaloom.backends.cpu.tiling import RUN_TOKENS, STRIP, WIDTH
from deltaloom.backends.cpu.vector.bridge import routine
from deltaloom.backends.cpu.vector.maths import exp, sigmoid, silu
from deltaloom.backends.cpu.vector.tiles import fma, full
from deltaloom.backends.cpu.vector.values import F32, View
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

DECAY, BETA = range(2)
ROWS_AHEAD = 2  # Rows of activations lie too far apart for the hardware to prefetch.


@routine
def _convolve(
    x: View, weight: View, window: View, y: View, channels: int, history: int, fresh: bool, tokens: int
) -> None:
    """y[t] = silu(conv(x)[t]) for a run of tokens and a range of channels. Moves the window on."""
    if fresh:
        for tap in range(history):
            fill_row(window[tap], channels, 0.0)
    for token in range(tokens):
        for at in range(0, channels, WIDTH):
            prefetch(x[token + ROWS_AHEAD], at)
            newer = load(x[token], at, WIDTH)
            value = newer * load(weight[history], at, WIDTH)
            for tap in range(history - 1, -1, -1):
                older = load(window[tap], at, WIDTH)
                value = fma(older, load(weight[tap], at, WIDTH), value)
                store(window[tap], at, newer)
                newer = older
            store(y[token], at, silu(value))


@routine
def _recur(
    state: View, q: View, k: View, v: View, gates: View, y: View, key_dim: int, value_dim: int, fresh: bool, tokens: int
) -> None:
    """The delta rule for one head and a run of tokens. `y` may be `v`."""
    for strip in range(value_dim // STRIP):
        cells, column = state[strip], strip * STRIP
        if fresh:
            fill_row(cells[0], key_dim * STRIP, 0.0)
        recalled = full(0, STRIP)
        for row in range(key_dim):
            recalled = fma(load(cells[row], 0, STRIP), k[0, row], recalled)
        for token in range(tokens):
            # One pass updates the strip, reads it with q, and recalls what it holds for the next token's key.
            last = token == tokens - 1
            query, key, next_key = q[token], k[token], k[token if last else token + 1]
            upcoming = state[strip + 1] if last else cells
            decay = gates[token, DECAY]
            update = (load(v[token], column, STRIP) - recalled * decay) * gates[token, BETA]
            recalled, read = full(0, STRIP), full(0, STRIP)
            for row in range(key_dim):
                prefetch(upcoming[row], 0, STRIP)
                cell = fma(update, key[row], load(cells[row], 0, STRIP) * decay)
                store(cells[row], 0, cell)
                read, recalled = fma(cell, query[row], read), fma(cell, next_key[row], recalled)
            store(y[token], column, read)


@routine
def _value_head(key_head: int, member: int, key_heads: int, value_heads: int, tiled: int) -> int:
    return member * key_heads + key_head if tiled else key_head * (value_heads // key_heads) + member


@routine
def causal_conv(
    _: None,
    start: int,
    stop: int,
    x: Floats2,
    weight: Floats2,
    positions: Ints,
    spans: Ints2,
    sequence_slots: Ints,
    window: Floats3,
    y: Floats2,
    channels: int,
    history: int,
) -> None:
    """An item is a sequence."""
    for sequence in range(start, stop):
        first, end, past = spans[sequence, 0], spans[sequence, 1], window[sequence_slots[sequence]]
        _convolve(
            rows_from(x, first),
            weight,
            past,
            rows_from(y, first),
            channels,
            history,
            positions[first] == 0,
            end - first,
        )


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
    state: Floats5,
    y: Floats2,
    key_heads: int,
    value_heads: int,
    key_dim: int,
    value_dim: int,
    tiled: int,
) -> None:
    """An item is one key head of one sequence."""
    gates = rows_of(typed(scratch, F32), 2)
    for item in range(start, stop):
        sequence, key_head = item // key_heads, item % key_heads
        for first in range(spans[sequence, 0], spans[sequence, 1], RUN_TOKENS):
            tokens, fresh = min(RUN_TOKENS, spans[sequence, 1] - first), positions[first] == 0
            queries, keys = rows_from(q, first) + key_head * key_dim, rows_from(k, first) + key_head * key_dim
            for member in range(value_heads // key_heads):
                head = _value_head(key_head, member, key_heads, value_heads, tiled)
                for token in range(tokens):
                    gates[token, DECAY], gates[token, BETA] = (
                        exp(log_decay[first + token, head]),
                        beta[first + token, head],
                    )
                values, out = rows_from(v, first) + head * value_dim, rows_from(y, first) + head * value_dim
                memory = state[sequence_slots[sequence], head]
                _recur(memory, queries, keys, values, gates, out, key_dim, value_dim, fresh, tokens)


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
    window: Floats3,
    state: Floats5,
    y: Floats2,
    key_heads: int,
    value_heads: int,
    key_dim: int,
    value_dim: int,
    history: int,
    tiled: int,
    query_scale: float,
    key_scale: float,
    eps: float,
) -> None:
    """An item is one key head of one sequence, with the value heads that read it: it owns their channels."""
    q = rows_of(typed(scratch, F32), key_dim)
    k = rows_of(q[RUN_TOKENS], key_dim)
    v = rows_of(k[RUN_TOKENS], value_dim)
    gates = rows_of(v[RUN_TOKENS], 2)
    for item in range(start, stop):
        sequence, key_head = item // key_heads, item % key_heads
        slot = sequence_slots[sequence]
        for first in range(spans[sequence, 0], spans[sequence, 1], RUN_TOKENS):
            tokens, fresh = min(RUN_TOKENS, spans[sequence, 1] - first), positions[first] == 0
            inputs = rows_from(x, first)
            for part in range(2):
                at, out, scale = (
                    (part * key_heads + key_head) * key_dim,
                    k if part else q,
                    key_scale if part else query_scale,
                )
                _convolve(inputs + at, weight + at, window[slot] + at, out, key_dim, history, fresh, tokens)
                for token in range(tokens):
                    l2_norm_row(out[token], out[token], key_dim, scale)
            for member in range(value_heads // key_heads):
                head = _value_head(key_head, member, key_heads, value_heads, tiled)
                at = 2 * key_heads * key_dim + head * value_dim
                _convolve(inputs + at, weight + at, window[slot] + at, v, value_dim, history, fresh, tokens)
                for token in range(tokens):
                    gates[token, DECAY] = exp(log_decay_of(decay[first + token, head], rate[head], bias[head]))
                    gates[token, BETA] = sigmoid(beta[first + token, head])
                _recur(state[slot, head], q, k, v, gates, v, key_dim, value_dim, fresh, tokens)
                column = head * value_dim
                _gated_norm(
                    v, norm, rows_from(gate, first) + column, rows_from(y, first) + column, value_dim, eps, tokens
                )


@routine
def _gated_norm(x: View, norm: View, gate: View, y: View, dim: int, eps: float, tokens: int) -> None:
    for token in range(tokens):
        rms_norm_row(x[token], norm, x[token], dim, eps)
        for at in range(0, dim, WIDTH):
            prefetch(gate[token + ROWS_AHEAD], at)
            prefetch(y[token + ROWS_AHEAD], at, WIDTH, True)
            store(y[token], at, load(x[token], at, WIDTH) * silu(load(gate[token], at, WIDTH)))
