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
    return np.concatenate([matmul(x[run], rows_from(weight, at), width, depth) for at, run in runs_of(routes, width)])


def mix_experts(
    x: Floats, scores: Floats, routes: Ints, shared: Floats, shared_gate: Floats, residual: Floats, active: int
) -> Floats:
    places, shares = choices_of(scores, routes, active)
    y = shared * sigmoid(shared_gate)
    for rank in range(active):
        y += shares[:, rank, None] * x[places[:, rank]]
    return y + residual


def choices_of(scores: Floats, routes: Ints, active: int) -> tuple[Ints, Floats]:
    """Each row's routes, best first, and their shares."""
    places = routes[:, PLACE].reshape(-1, active)
    chosen = np.take_along_axis(scores, routes[places, EXPERT], axis=1)
    shares = np.exp(chosen - chosen[:, :1])
    return places, shares / shares.sum(axis=1, keepdims=True)


def runs_of(routes: Ints, width: int) -> list[tuple[int, slice]]:
    """For each expert in use, its first row in the stacked matrix, and its routes."""
    runs = np.unique(routes[:, [EXPERT, FIRST, END]], axis=0).tolist()
    return [(expert * width, slice(first, end)) for expert, first, end in runs]


def rows_from(weight: Tensor, row: int) -> Tensor:
    return replace(weight, read=lambda start, stop: weight.read(row + start, row + stop))
