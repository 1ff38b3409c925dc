"""Each kernel of `plan.kernels` in NumPy.

A function takes the ports, parameters and shape variables that it names, updates its states in place, and returns
`y`. Products are taken a row at a time, so that a row's result does not depend on its batch.
"""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from deltaloom.formats.tensor import Tensor
from deltaloom.plan.inputs import PAGE_TOKENS
from deltaloom.plan.kernels import HALF_MAX, KV_BLOCK, L2_NORM_EPS, LARGEST_CODE

Floats = NDArray[np.floating]
Ints = NDArray[np.int32]
Codes = NDArray[np.int8]
Places = tuple[Ints, Ints]  # For some tokens, the page of each and its row there.

SLAB_ELEMENTS = 1 << 18  # Weights are decoded a slab at a time, so no model is ever held in floats.


def embed(table: Tensor, tokens: Ints) -> Floats:
    return np.concatenate([table.floats(token, token + 1) for token in tokens.tolist()])


def take_rows(x: Floats, output_rows: Ints) -> Floats:
    return x[output_rows]


def slice(x: Floats, period: int, offset: int, dim: int) -> Floats:
    return _heads(x, period)[..., offset : offset + dim]


def matmul(x: Floats, weight: Tensor, width: int, depth: int) -> Floats:
    slab = max(1, SLAB_ELEMENTS // depth)
    parts = [weight.floats(start, min(start + slab, width)) @ x[:, :, None] for start in range(0, width, slab)]
    return np.concatenate(parts, axis=1)


def add(x: Floats, other: Floats) -> Floats:
    return x + other


def sigmoid(x: Floats) -> Floats:
    y: Floats = np.exp(-np.logaddexp(0, -x))
    return y


def silu_gate(x: Floats, other: Floats) -> Floats:
    return x * other * sigmoid(other)


def sigmoid_gate(x: Floats, other: Floats) -> Floats:
    return x * sigmoid(other)


def rms_norm(x: Floats, weight: Floats, eps: float, dim: int) -> Floats:
    x = _heads(x, dim)
    y: Floats = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * weight
    return y


def l2_norm(x: Floats, dim: int, scale: float) -> Floats:
    x = _heads(x, dim)
    y: Floats = x / np.sqrt(np.sum(x * x, axis=-1, keepdims=True) + L2_NORM_EPS) * scale
    return y


def rope_angles(positions: Ints, frequencies: Floats) -> Floats:
    angles = np.outer(positions.astype(np.float32), frequencies).astype(np.float64)
    return np.hstack([np.cos(angles), np.sin(angles)])


def rope(x: Floats, angles: Floats, dim: int, pairs: int) -> Floats:
    first, second, rest = np.split(_heads(x, dim), [pairs, 2 * pairs], axis=-1)
    cos, sin = angles[:, None, :pairs], angles[:, None, pairs:]
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def attention(
    q: Floats,
    k: Floats,
    v: Floats,
    positions: Ints,
    row_sequences: Ints,
    page_table: Ints,
    keys: Floats,
    values: Floats,
    dim: int,
) -> Floats:
    def read(places: Places) -> tuple[Floats, Floats]:
        return keys[places].astype(np.float32), values[places].astype(np.float32)

    new = _places(page_table, row_sequences, positions)
    keys[new], values[new] = _clipped(k, dim), _clipped(v, dim)
    return _attend(q, positions, row_sequences, page_table, read)


def attention_q8(
    q: Floats,
    k: Floats,
    v: Floats,
    positions: Ints,
    row_sequences: Ints,
    page_table: Ints,
    keys: Codes,
    values: Codes,
    key_scales: Floats,
    value_scales: Floats,
    dim: int,
) -> Floats:
    def read(places: Places) -> tuple[Floats, Floats]:
        key_steps, value_steps = _each_channel(key_scales[places], dim), _each_channel(value_scales[places], dim)
        return keys[places] * key_steps, values[places] * value_steps

    new = _places(page_table, row_sequences, positions)
    keys[new], key_scales[new] = _encoded(_clipped(k, dim))
    values[new], value_scales[new] = _encoded(_clipped(v, dim))
    return _attend(q, positions, row_sequences, page_table, read)


def causal_conv(
    x: Floats, weight: Floats, positions: Ints, spans: Ints, sequence_slots: Ints, window: Floats
) -> Floats:
    y = np.empty_like(x)
    for row, past in _rows_with_state(window, positions, spans, sequence_slots):
        inputs = np.vstack([past, x[row]])
        y[row] = np.sum(inputs * weight.T, axis=0)
        past[:] = inputs[1:]
    return y * sigmoid(y)


def log_decay(x: Floats, rate: Floats, bias: Floats) -> Floats:
    y: Floats = rate * np.logaddexp(0, x + bias)
    return y


def delta_rule(
    q: Floats,
    k: Floats,
    v: Floats,
    log_decay: Floats,
    beta: Floats,
    positions: Ints,
    spans: Ints,
    sequence_slots: Ints,
    state: Floats,
    tiled: int,
    key_heads: int,
) -> Floats:
    value_heads, key_dim, value_dim = state.shape[1:]
    heads = np.arange(value_heads)
    key_head = heads % key_heads if tiled else heads // (value_heads // key_heads)
    q, k, v = _heads(q, key_dim)[:, key_head], _heads(k, key_dim)[:, key_head], _heads(v, value_dim)
    y = np.empty_like(v)
    for row, memory in _rows_with_state(state, positions, spans, sequence_slots):
        memory *= np.exp(log_decay[row])[:, None, None]
        update = beta[row, :, None] * (v[row] - np.einsum("hkv,hk->hv", memory, k[row]))
        memory += k[row, :, :, None] * update[:, None, :]
        y[row] = np.einsum("hkv,hk->hv", memory, q[row])
    return y


def _heads(x: Floats, dim: int) -> Floats:
    return x.reshape(len(x), -1, dim)


def _places(page_table: Ints, sequences: Ints, positions: Ints) -> Places:
    return page_table[sequences, positions // PAGE_TOKENS], positions % PAGE_TOKENS


def _clipped(x: Floats, dim: int) -> Floats:
    return _heads(x, dim).clip(-HALF_MAX, HALF_MAX)


def _encoded(x: Floats) -> tuple[Codes, Floats]:
    dim = x.shape[-1]
    scales = (np.maximum.reduceat(np.abs(x), range(0, dim, KV_BLOCK), axis=-1) / LARGEST_CODE).astype(np.float16)
    steps = _each_channel(scales, dim)
    codes = np.divide(x, steps, out=np.zeros_like(x), where=steps > 0)
    return np.rint(codes).clip(-LARGEST_CODE, LARGEST_CODE).astype(np.int8), scales


def _each_channel(scales: Floats, dim: int) -> Floats:
    return scales.astype(np.float32).repeat(KV_BLOCK, axis=-1)[..., :dim]


def _attend(
    q: Floats, positions: Ints, row_sequences: Ints, page_table: Ints, read: Callable[[Places], tuple[Floats, Floats]]
) -> Floats:
    rows = []
    for query, position, sequence in zip(q, positions, row_sequences, strict=True):
        keys, values = read(_places(page_table, sequence, np.arange(position + 1, dtype=np.int32)))
        _, kv_heads, dim = keys.shape
        scores = query.reshape(kv_heads, -1, dim) @ keys.transpose(1, 2, 0) * dim**-0.5
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        rows.append(weights / weights.sum(axis=-1, keepdims=True) @ values.swapaxes(0, 1))
    return np.stack(rows)


def _rows_with_state(state: Floats, positions: Ints, spans: Ints, slots: Ints) -> Iterator[tuple[int, Floats]]:
    for (start, stop), slot in zip(spans, slots, strict=True):
        if positions[start] == 0:
            state[slot] = 0
        for row in range(start, stop):
            yield row, state[slot]
