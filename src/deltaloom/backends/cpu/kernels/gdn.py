"""All that lies between a Gated DeltaNet layer's projections, as one kernel."""

from deltaloom.backends.cpu.kernels.delta import BETA, DECAY, log_keys, own_carry, recur, runs_end, value_head
from deltaloom.backends.cpu.kernels.rows import copy_row, l2_norm_row, log_decay_of, rms_norm_row
from deltaloom.backends.cpu.kernels.windows import TOKENS_AHEAD, carry_window, convolve, copy_window, is_fresh
from deltaloom.backends.cpu.tiling import RUN_TOKENS, STRIP, WIDTH
from deltaloom.backends.cpu.vector.bridge import routine
from deltaloom.backends.cpu.vector.maths import exp, sigmoid, silu
from deltaloom.backends.cpu.vector.threads import atomic_add
from deltaloom.backends.cpu.vector.values import F32, I64, View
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
from deltaloom.plan.inputs import PENDING, STASH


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
        carry, begin, end = own_carry(carries, sequence, gates[RUN_TOKENS]), spans[sequence, 0], spans[sequence, 1]
        slot, stashed_keys = sequence_slots[sequence], key_stash[carry[STASH]] + key_head * key_dim
        stored, stashed, new = window[slot], window_stash[carry[STASH]], is_fresh(positions, begin, end - begin)
        for part in range(2):
            at = (part * key_heads + key_head) * key_dim
            copy_window(stored + at, stashed + at, own_windows + part * key_dim, carry, key_dim, history, new)
        for first in range(begin, runs_end(begin, end), RUN_TOKENS):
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
                recur(state[slot, head], spare, (q, k, v, gates), stash, carry, v, key_dim, value_dim, fresh, tokens)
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
            log_keys(k, stashed_keys, carries[sequence], key_dim, end - begin)


@routine
def _is_last(arrived: View, pieces: int) -> bool:
    """The count is never reset: each run adds `pieces` to it, and leaves a multiple of them."""
    return pieces == 1 or atomic_add(arrived, 0, 1) % pieces == 0


@routine
def _gated_norm(x: View, norm: View, gate: View, y: View, dim: int, eps: float, tokens: int) -> None:
    for token in range(tokens):
        rms_norm_row(x[token], norm, x[token], dim, eps)
        for at in range(0, dim, WIDTH):
            prefetch(gate[token + TOKENS_AHEAD], at)
            prefetch(y[token + TOKENS_AHEAD], at, WIDTH, True)
            store(y[token], at, load(x[token], at, WIDTH) * silu(load(gate[token], at, WIDTH)))
