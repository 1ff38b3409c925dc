"""The kernels of a mixture of experts in NumPy."""

from dataclasses import replace

import numpy as np

from deltaloom.backends.reference.kernels import Floats, Ints, matmul, sigmoid
from deltaloom.formats.tensor import Tensor
from deltaloom.plan.kernels import END, EXPERT, FIRST, PLACE, ROW


def route(scores: Floats, active: int) -> Ints:
    choices = np.argsort(-scores, kind="stable")[:, :active].ravel()
    order = np.argsort(choices, kind="stable")
    y, experts = np.empty((len(choices), PLACE + 1), np.int32), choices[order]
    y[:, ROW], y[:, EXPERT], y[:, PLACE] = order // active, experts, np.argsort(order)
    y[:, FIRST], y[:, END] = np.searchsorted(experts, experts, "left"), np.searchsorted(experts, experts, "right")
    return y


def expert_matmul(x: Floats, weight: Tensor, routes: Ints, routed: int, width: int, depth: int) -> Floats:
    x = x if routed else x[routes[:, ROW]]
    runs = np.unique(routes[:, [EXPERT, FIRST, END]], axis=0).tolist()
    return np.concatenate([matmul(x[first:end], _from(weight, at * width), width, depth) for at, first, end in runs])


def mix_experts(
    x: Floats, scores: Floats, routes: Ints, shared: Floats, shared_gate: Floats, residual: Floats, active: int
) -> Floats:
    places = routes[:, PLACE].reshape(-1, active)
    chosen = np.take_along_axis(scores, routes[places, EXPERT], axis=1)
    shares = np.exp(chosen - chosen[:, :1])
    shares /= shares.sum(axis=1, keepdims=True)
    y = shared * sigmoid(shared_gate)
    for rank in range(active):
        y += shares[:, rank, None] * x[places[:, rank]]
    return y + residual


def _from(weight: Tensor, row: int) -> Tensor:
    return replace(weight, read=lambda start, stop: weight.read(row + start, row + stop))
