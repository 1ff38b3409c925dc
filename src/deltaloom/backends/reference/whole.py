"""The kernels of `plan.training_kernels` in NumPy. Those that read other rows have their backward kernels here too."""

from collections.abc import Iterator

import numpy as np

from deltaloom.backends.reference.kernels import Floats, Ints, heads_of, sigmoid
from deltaloom.backends.reference.recurrent import key_head_of


def scale(x: Floats, factor: float) -> Floats:
    return x * factor


def silu(x: Floats) -> Floats:
    return x * sigmoid(x)


def cross_entropy(x: Floats, targets: Ints) -> Floats:
    y: Floats = _log_sum_exp(x) - x[np.arange(len(x)), targets]
    return y


def convolve(x: Floats, weight: Floats, positions: Ints) -> Floats:
    y = np.zeros_like(x)
    for tap, rows, earlier in _taps(positions, weight.shape[1]):
        y[rows] += x[earlier] * weight[:, tap]
    return y


def convolve_dx(weight: Floats, positions: Ints, dy: Floats) -> Floats:
    dx = np.zeros_like(dy)
    for tap, rows, earlier in _taps(positions, weight.shape[1]):
        dx[earlier] += dy[rows] * weight[:, tap]
    return dx


def convolve_dweight(x: Floats, positions: Ints, dy: Floats, dweight: Floats) -> None:
    for tap, rows, earlier in _taps(positions, dweight.shape[1]):
        dweight[:, tap] += np.sum(x[earlier] * dy[rows], axis=0)


def self_attention(q: Floats, k: Floats, v: Floats, positions: Ints, dim: int, kv_heads: int) -> tuple[Floats, Floats]:
    log_sums, y = [], []
    for row, _, (query, keys, values) in _rows(q, k, v, positions, dim, kv_heads):
        scores = query @ keys.mT * dim**-0.5
        log_sums.append(_log_sum_exp(scores))
        y.append(np.exp(scores - log_sums[row][..., None]) @ values)
    return np.stack(log_sums), np.stack(y)


def self_attention_dq(q: Floats, k: Floats, v: Floats, positions: Ints, dy: Floats, dim: int, kv_heads: int) -> Floats:
    return _attention_gradients(q, k, v, positions, dy, dim, kv_heads)[0]


def self_attention_dkv(
    q: Floats, k: Floats, v: Floats, positions: Ints, dy: Floats, dim: int, kv_heads: int
) -> tuple[Floats, Floats]:
    return _attention_gradients(q, k, v, positions, dy, dim, kv_heads)[1:]


def delta_scan(
    q: Floats,
    k: Floats,
    v: Floats,
    log_decay: Floats,
    beta: Floats,
    positions: Ints,
    states: Floats,
    tiled: int,
    interval: int,
) -> tuple[Floats, Floats]:
    _, (q, k, v, decay, beta) = _by_value_head(q, k, v, log_decay, beta, positions, states, tiled)
    states, y = np.zeros_like(states), np.empty_like(v)
    state = states[0]
    for row in range(len(y)):
        if row % interval == 0:
            states[row // interval] = state
        state, _ = _advanced(state, k[row], v[row], decay[row], beta[row])
        y[row] = q[row].mT @ state
    return states, y


def delta_scan_dx(
    q: Floats,
    k: Floats,
    v: Floats,
    log_decay: Floats,
    beta: Floats,
    positions: Ints,
    states: Floats,
    dy: Floats,
    tiled: int,
    interval: int,
) -> tuple[Floats, ...]:
    readers, inputs = _by_value_head(q, k, v, log_decay, beta, positions, states, tiled)
    (q, k, v, decay, beta), (dq, dk, dv, dlog_decay, dbeta) = inputs, map(np.empty_like, inputs)
    dy, dstate = dy.reshape(v.shape), np.zeros_like(states[0])
    for first in reversed(range(0, len(dy), interval)):
        rows, history = range(first, min(first + interval, len(dy))), [(states[first // interval], v[0])]
        for row in rows:
            history.append(_advanced(history[-1][0], k[row], v[row], decay[row], beta[row]))
        for row in reversed(rows):
            (state, error), (before, _) = history.pop(), history[-1]
            dq[row] = state @ dy[row].mT
            dstate = dstate + q[row] @ dy[row]
            dupdate = k[row].mT @ dstate
            dv[row], dbeta[row] = beta[row] * dupdate, dupdate @ error.mT
            dk[row] = beta[row] * dstate @ error.mT - decay[row] * before @ dv[row].mT
            dstate = decay[row] * (dstate - k[row] @ dv[row])
            dlog_decay[row] = np.sum(dstate * before, axis=(1, 2), keepdims=True)
    return readers @ dq[..., 0], readers @ dk[..., 0], dv, dlog_decay, dbeta


def _log_sum_exp(x: Floats) -> Floats:
    peak = x.max(axis=-1)
    y: Floats = peak + np.log(np.exp(x - peak[..., None]).sum(axis=-1))
    return y


def _taps(positions: Ints, taps: int) -> Iterator[tuple[int, Ints, Ints]]:
    """Each tap, the rows whose sequence reaches back to it, and the rows that they find there."""
    for back in range(taps):
        rows = np.flatnonzero(positions >= back).astype(np.int32)
        yield taps - 1 - back, rows, rows - back


def _rows(
    q: Floats, k: Floats, v: Floats, positions: Ints, dim: int, kv_heads: int
) -> Iterator[tuple[int, slice, tuple[Floats, Floats, Floats]]]:
    """Each row, the rows that it sees, and for each KV head its queries and their keys and values."""
    for row, position in enumerate(positions.tolist()):
        seen = slice(row - position, row + 1)
        keys, values = (heads_of(each[seen], dim).swapaxes(0, 1) for each in (k, v))
        yield row, seen, (q[row].reshape(kv_heads, -1, dim), keys, values)


def _attention_gradients(
    q: Floats, k: Floats, v: Floats, positions: Ints, dy: Floats, dim: int, kv_heads: int
) -> tuple[Floats, Floats, Floats]:
    dq, dk, dv = (np.zeros_like(heads_of(each, dim)) for each in (q, k, v))
    for row, seen, (query, keys, values) in _rows(q, k, v, positions, dim, kv_heads):
        scores, dmixed = query @ keys.mT * dim**-0.5, dy[row].reshape(query.shape)
        weights, dweights = np.exp(scores - _log_sum_exp(scores)[..., None]), dmixed @ values.mT
        dscores = weights * (dweights - np.sum(weights * dweights, axis=-1, keepdims=True)) * dim**-0.5
        dq[row] = (dscores @ keys).reshape(-1, dim)
        dk[seen] += (dscores.mT @ query).swapaxes(0, 1)
        dv[seen] += (weights.mT @ dmixed).swapaxes(0, 1)
    return dq, dk, dv


def _by_value_head(
    q: Floats, k: Floats, v: Floats, log_decay: Floats, beta: Floats, positions: Ints, states: Floats, tiled: int
) -> tuple[Floats, tuple[Floats, ...]]:
    """Which value heads read each key head; then q and k as columns, v as a row, and the decay and beta as 1 x 1.

    A sequence starts with a decay of zero, which forgets the one before it.
    """
    _, value_heads, key_dim, value_dim = states.shape
    key_heads = q.shape[1] // key_dim
    key_head = key_head_of(value_heads, key_heads, tiled)
    q, k = (heads_of(each, key_dim)[:, key_head, :, None] for each in (q, k))
    decay = np.exp(log_decay) * (positions[:, None] > 0)
    inputs = q, k, heads_of(v, value_dim)[:, :, None], decay[..., None, None], beta[..., None, None]
    return np.eye(key_heads, dtype=q.dtype)[:, key_head], inputs


def _advanced(state: Floats, k: Floats, v: Floats, decay: Floats, beta: Floats) -> tuple[Floats, Floats]:
    """The state after a row, and by how much the old one missed v."""
    error = v - decay * (k.mT @ state)
    return decay * state + k @ (beta * error), error
