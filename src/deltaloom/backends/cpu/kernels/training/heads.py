"""The gradients of norms and of rope. An item is a row, unless it says otherwise."""

import math

from deltaloom.backends.cpu.kernels.rope import turn_head
from deltaloom.backends.cpu.kernels.rows import copy_row, rms_norm_row
from deltaloom.backends.cpu.kernels.training.rows import dot
from deltaloom.backends.cpu.tiling import WIDTH
from deltaloom.backends.cpu.vector.bridge import routine
from deltaloom.backends.cpu.vector.tiles import fma
from deltaloom.backends.cpu.vector.values import F32, View
from deltaloom.backends.cpu.vector.views import Bytes, Floats, Floats2, load, store, typed
from deltaloom.plan.kernels import L2_NORM_EPS


@routine
def rms_norm_dx(
    _: None,
    start: int,
    stop: int,
    x: Floats2,
    weight: Floats,
    dy: Floats2,
    dx: Floats2,
    groups: int,
    dim: int,
    eps: float,
) -> None:
    for row in range(start, stop):
        for first in range(0, groups * dim, dim):
            for at in range(0, dim, WIDTH):
                store(dx[row], first + at, load(dy[row], first + at, WIDTH) * load(weight, at, WIDTH))
            _normalised_dx(x[row] + first, dx[row] + first, dx[row] + first, dim, math.sqrt(dim), eps * dim)


@routine
def rms_norm_dweight(
    _: None, scratch: Bytes, x: Floats2, dy: Floats2, dweight: Floats, rows: int, groups: int, dim: int, eps: float
) -> None:
    """One item."""
    products = typed(scratch, F32)
    for row in range(rows):
        for first in range(0, groups * dim, dim):
            rms_norm_row(x[row] + first, dy[row] + first, products, dim, eps)
            for at in range(0, dim, WIDTH):
                store(dweight, at, load(dweight, at, WIDTH) + load(products, at, WIDTH))


@routine
def l2_norm_dx(
    _: None, start: int, stop: int, x: Floats2, dy: Floats2, dx: Floats2, groups: int, dim: int, scale: float
) -> None:
    for row in range(start, stop):
        for first in range(0, groups * dim, dim):
            _normalised_dx(x[row] + first, dy[row] + first, dx[row] + first, dim, scale, L2_NORM_EPS)


@routine
def rope_dx(
    _: None, start: int, stop: int, angles: Floats2, dy: Floats2, dx: Floats2, groups: int, dim: int, pairs: int
) -> None:
    for row in range(start, stop):
        copy_row(dy[row], dx[row], groups * dim)
        for first in range(0, groups * dim, dim):
            turn_head(dx[row] + first + pairs, dx[row] + first, angles[row], pairs)  # Swapped, so it turns back.


@routine
def _normalised_dx(x: View, dy: View, dx: View, dim: int, scale: float, eps: float) -> None:
    """For y = x / sqrt(sum(x^2) + eps) * scale. `dx` may be `dy`."""
    squares = dot(x, x, dim) + eps
    along, factor = dot(x, dy, dim) / squares, scale / math.sqrt(squares)
    for at in range(0, dim, WIDTH):
        store(dx, at, fma(load(x, at, WIDTH), -along, load(dy, at, WIDTH)) * factor)
