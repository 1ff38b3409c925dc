"""The kernels of `plan.kernels` in NumPy, but for those in `recurrent`, `experts` and `sampling`.

A function takes the ports, parameters and shape variables that it names, updates its states in place, and returns
what it writes. Products are taken a row at a time, so that a row's result does not depend on its batch.
"""

from collections.abc import Callable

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
    return heads_of(x, period)[..., offset : offset + dim]


def matmul(x: Floats, weight: Tensor, width: int, depth: int) -> Floats:
    slab = max(1, SLAB_ELEMENTS // depth)
    parts = [weight.floats(start, min(start + slab, width)) @ x[:, :, None] for start in range(0, width, slab)]
    return np.concatenate(parts, axis=1)


def listed_matmul(x: Floats, weight: Tensor, shortlist: Ints, width: int, depth: int) -> Floats:
    y = np.full((len(x), width), -np.inf, np.float32)
    y[:, shortlist] = matmul(x, weight, width, depth).reshape(y.shape)[:, shortlist]
    return y


def concat(x: Floats, other: Floats) -> Floats:
    return np.hstack([x, other])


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
    x = heads_of(x, dim)
    y: Floats = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * weight
    return y


def l2_norm(x: Floats, dim: int, scale: float) -> Floats:
    x = heads_of(x, dim)
    y: Floats = x / np.sqrt(np.sum(x * x, axis=-1, keepdims=True) + L2_NORM_EPS) * scale
    return y


def rope_angles(positions: Ints, frequencies: Floats) -> Floats:
    angles = np.outer(positions.astype(np.float32), frequencies).astype(np.float64)
    return np.hstack([np.cos(angles), np.sin(angles)])


def rope(x: Floats, angles: Floats, dim: int, pairs: int) -> Floats:
    first, second, rest = np.split(heads_of(x, dim), [pairs, 2 * pairs], axis=-1)
    cos, sin = angles[:, None, :pairs], angles[:, None, pairs:]
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def store_kv(
    k: Floats, v: Floats, positions: Ints, row_sequences: Ints, page_table: Ints, keys: Floats, values: Floats, dim: int
) -> None:
    new = _places(page_table, row_sequences, positions)
    keys[new], values[new] = _clipped(k, dim), _clipped(v, dim)


def store_kv_q8(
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
) -> None:
    new = _places(page_table, row_sequences, positions)
    keys[new], key_scales[new] = _encoded(_clipped(k, dim))
    values[new], value_scales[new] = _encoded(_clipped(v, dim))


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
    skipped: int,
) -> Floats:
    def read(places: Places) -> tuple[Floats, Floats]:
        return keys[places].astype(np.float32), values[places].astype(np.float32)

    store_kv(k, v, positions, row_sequences, page_table, keys, values, dim)
    return _attend(q, positions, row_sequences, page_table, read, skipped)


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
    skipped: int,
) -> Floats:
    def read(places: Places) -> tuple[Floats, Floats]:
        key_steps, value_steps = _each_channel(key_scales[places], dim), _each_channel(value_scales[places], dim)
        return keys[places] * key_steps, values[places] * value_steps

    store_kv_q8(k, v, positions, row_sequences, page_table, keys, values, key_scales, value_scales, dim)
    return _attend(q, positions, row_sequences, page_table, read, skipped)


def log_decay(x: Floats, rate: Floats, bias: Floats) -> Floats:
    y: Floats = rate * np.logaddexp(0, x + bias)
    return y


def heads_of(x: Floats, dim: int) -> Floats:
    return x.reshape(len(x), x.shape[1] // dim, dim)


def _places(page_table: Ints, sequences: Ints, positions: Ints) -> Places:
    return page_table[sequences, positions // PAGE_TOKENS], positions % PAGE_TOKENS


def _clipped(x: Floats, dim: int) -> Floats:
    return heads_of(x, dim).clip(-HALF_MAX, HALF_MAX)


def _encoded(x: Floats) -> tuple[Codes, Floats]:
    dim = x.shape[-1]
    scales = (np.maximum.reduceat(np.abs(x), range(0, dim, KV_BLOCK), axis=-1) / LARGEST_CODE).astype(np.float16)
    steps = _each_channel(scales, dim)
    codes = np.divide(x, steps, out=np.zeros_like(x), where=steps > 0)
    return np.rint(codes).clip(-LARGEST_CODE, LARGEST_CODE).astype(np.int8), scales


def _each_channel(scales: Floats, dim: int) -> Floats:
    return scales.astype(np.float32).repeat(KV_BLOCK, axis=-1)[..., :dim]


def _attend(
    q: Floats,
    positions: Ints,
    row_sequences: Ints,
    page_table: Ints,
    read: Callable[[Places], tuple[Floats, Floats]],
    skipped: int,
) -> Floats:
    rows = []
    for query, position, sequence in zip(q, positions, row_sequences, strict=True):
        keys, values = read(_places(page_table, sequence, np.arange(skipped, position + 1, dtype=np.int32)))
        _, kv_heads, dim = keys.shape
        scores = query.reshape(kv_heads, -1, dim) @ keys.transpose(1, 2, 0) * dim**-0.5
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        rows.append(weights / weights.sum(axis=-1, keepdims=True) @ values.swapaxes(0, 1))
    return np.stack(rows)
