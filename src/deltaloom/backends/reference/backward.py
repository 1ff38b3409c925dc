"""The backward kernels in NumPy, but for those in `whole`. Each returns the gradients that it writes."""

import numpy as np

from deltaloom.backends.reference.experts import choices_of, rows_from, runs_of
from deltaloom.backends.reference.kernels import SLAB_ELEMENTS, Floats, Ints, heads_of, rms_norm, rope, sigmoid
from deltaloom.formats.tensor import Tensor
from deltaloom.plan.kernels import EXPERT, L2_NORM_EPS, ROW


def embed_dtable(tokens: Ints, dy: Floats, dtable: Floats) -> None:
    np.add.at(dtable, tokens, dy)


def take_rows_dx(output_rows: Ints, dy: Floats, dx: Floats) -> None:
    np.add.at(dx, output_rows, dy)


def slice_dx(dy: Floats, period: int, offset: int, dim: int) -> Floats:
    return np.pad(heads_of(dy, dim), ((0, 0), (0, 0), (offset, period - offset - dim)))


def matmul_dx(weight: Tensor, dy: Floats, width: int, depth: int) -> Floats:
    dx, slab = np.zeros((len(dy), depth), dy.dtype), max(1, SLAB_ELEMENTS // depth)
    for start in range(0, width, slab):
        dx += dy[:, start : start + slab] @ weight.floats(start, min(start + slab, width))
    return dx


def matmul_dweight(x: Floats, dy: Floats, dweight: Floats) -> None:
    slab = max(1, SLAB_ELEMENTS // x.shape[1])
    for start in range(0, len(dweight), slab):
        dweight[start : start + slab] += dy[:, start : start + slab].T @ x


def expert_matmul_dx(
    weight: Tensor, routes: Ints, dy: Floats, routed: int, rows: int, width: int, depth: int
) -> Floats:
    dx = np.zeros((rows, depth), dy.dtype)
    for at, run in runs_of(routes, width):
        dx[run if routed else routes[run, ROW]] += matmul_dx(rows_from(weight, at), dy[run], width, depth)
    return dx


def expert_matmul_dweight(x: Floats, routes: Ints, dy: Floats, dweight: Floats, routed: int, width: int) -> None:
    for at, run in runs_of(routes, width):
        matmul_dweight(x[run if routed else routes[run, ROW]], dy[run], dweight[at : at + width])


def mix_experts_dx(
    x: Floats, scores: Floats, shared: Floats, shared_gate: Floats, routes: Ints, dy: Floats, active: int
) -> tuple[Floats, ...]:
    places, shares = choices_of(scores, routes, active)
    dx, dscores, dshares = np.empty_like(x), np.zeros_like(scores), np.sum(x[places] * dy[:, None], axis=-1)
    dx[places] = shares[..., None] * dy[:, None]
    dchosen = shares * (dshares - np.sum(shares * dshares, axis=1, keepdims=True))
    np.put_along_axis(dscores, routes[places, EXPERT], dchosen, axis=1)
    dgate = sigmoid_dx(shared_gate, np.sum(dy * shared, axis=1, keepdims=True))
    return dx, dscores, dy * sigmoid(shared_gate), dgate


def scale_dx(dy: Floats, factor: float) -> Floats:
    return dy * factor


def sigmoid_dx(x: Floats, dy: Floats) -> Floats:
    return dy * sigmoid(x) * sigmoid(-x)


def silu_dx(x: Floats, dy: Floats) -> Floats:
    return dy * sigmoid(x) * (1 + x * sigmoid(-x))


def silu_gate_dx(x: Floats, other: Floats, dy: Floats) -> tuple[Floats, Floats]:
    return dy * other * sigmoid(other), silu_dx(other, dy * x)


def sigmoid_gate_dx(x: Floats, other: Floats, dy: Floats) -> tuple[Floats, Floats]:
    return dy * sigmoid(other), sigmoid_dx(other, dy * x)


def rms_norm_dx(x: Floats, weight: Floats, dy: Floats, eps: float, dim: int) -> Floats:
    return _normalised_dx(heads_of(x, dim), heads_of(dy, dim) * weight * dim**0.5, eps * dim)


def rms_norm_dweight(x: Floats, dy: Floats, dweight: Floats, eps: float, dim: int) -> None:
    dweight += rms_norm(x, heads_of(dy, dim), eps, dim).sum(axis=(0, 1))


def l2_norm_dx(x: Floats, dy: Floats, dim: int, scale: float) -> Floats:
    return _normalised_dx(heads_of(x, dim), heads_of(dy, dim) * scale, L2_NORM_EPS)


def rope_dx(angles: Floats, dy: Floats, dim: int, pairs: int) -> Floats:
    return rope(dy, np.hstack([angles[:, :pairs], -angles[:, pairs:]]), dim, pairs)


def log_decay_dx(x: Floats, rate: Floats, bias: Floats, dy: Floats) -> Floats:
    return dy * rate * sigmoid(x + bias)


def log_decay_dweights(x: Floats, rate: Floats, bias: Floats, dy: Floats, drate: Floats, dbias: Floats) -> None:
    drate += np.sum(dy * np.logaddexp(0, x + bias), axis=0)
    dbias += log_decay_dx(x, rate, bias, dy).sum(axis=0)


def cross_entropy_dx(x: Floats, targets: Ints, y: Floats, dy: Floats) -> Floats:
    wanted = np.arange(len(x)), targets
    dx: Floats = np.exp(x - (x[wanted] + y)[:, None])
    dx[wanted] -= 1
    return dx * dy[:, None]


def _normalised_dx(x: Floats, dy: Floats, eps: float) -> Floats:
    """For y = x / sqrt(sum(x^2) + eps)."""
    squares = np.sum(x * x, axis=-1, keepdims=True) + eps
    dx: Floats = (dy - x * np.sum(x * dy, axis=-1, keepdims=True) / squares) / np.sqrt(squares)
    return dx
