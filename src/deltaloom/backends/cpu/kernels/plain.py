"""The small kernels, for steps that no fusion takes. An item is a row."""

import math

from deltaloom.backends.cpu.kernels.rows import l2_norm_row, log_decay_of, rms_norm_row
from deltaloom.backends.cpu.tiling import WIDTH
from deltaloom.backends.cpu.vector import maths
from deltaloom.backends.cpu.vector.bridge import inline, routine
from deltaloom.backends.cpu.vector.tiles import full
from deltaloom.backends.cpu.vector.values import Tile, View
from deltaloom.backends.cpu.vector.views import Floats, Floats2, Ints, load_below, store_below


@inline
def _combine(operation: str, x: Tile, other: Tile) -> Tile:
    if operation == "add":
        return x + other
    return x * {"silu_gate": maths.silu, "sigmoid_gate": maths.sigmoid}[operation](other)


@routine
def combine(operation: str, start: int, stop: int, x: Floats2, other: Floats2, y: Floats2, width: int) -> None:
    for row in range(start, stop):
        for at in range(0, width, WIDTH):
            value = _combine(operation, load_below(x[row], at, WIDTH, width), load_below(other[row], at, WIDTH, width))
            store_below(y[row], at, value, width)


@routine
def sigmoid(_: None, start: int, stop: int, x: Floats2, y: Floats2, width: int) -> None:
    for row in range(start, stop):
        for at in range(width):
            y[row, at] = maths.sigmoid(x[row, at])


@routine
def log_decay(_: None, start: int, stop: int, x: Floats2, rate: Floats, bias: Floats, y: Floats2, width: int) -> None:
    for row in range(start, stop):
        for at in range(width):
            y[row, at] = log_decay_of(x[row, at], rate[at], bias[at])


@routine
def _copy(x: View, y: View, count: int) -> None:
    for at in range(0, count, WIDTH):
        store_below(y, at, load_below(x, at, WIDTH, count), count)


@routine
def take_rows(_: None, start: int, stop: int, x: Floats2, output_rows: Ints, y: Floats2, width: int) -> None:
    for row in range(start, stop):
        _copy(x[output_rows[row]], y[row], width)


@routine
def slice(
    _: None, start: int, stop: int, x: Floats2, y: Floats2, groups: int, period: int, offset: int, dim: int
) -> None:
    for row in range(start, stop):
        for group in range(groups):
            _copy(x[row] + group * period + offset, y[row] + group * dim, dim)


@routine
def rms_norm(
    _: None, start: int, stop: int, x: Floats2, weight: Floats, y: Floats2, groups: int, dim: int, eps: float
) -> None:
    for row in range(start, stop):
        for group in range(groups):
            rms_norm_row(x[row] + group * dim, weight, y[row] + group * dim, dim, eps)


@routine
def l2_norm(_: None, start: int, stop: int, x: Floats2, y: Floats2, groups: int, dim: int, scale: float) -> None:
    for row in range(start, stop):
        for group in range(groups):
            l2_norm_row(x[row] + group * dim, y[row] + group * dim, dim, scale)


@routine
def concat(_: None, start: int, stop: int, x: Floats2, other: Floats2, y: Floats2, width: int) -> None:
    for row in range(start, stop):
        _copy(x[row], y[row], width)
        _copy(other[row], y[row] + width, width)


@routine
def spread(_: None, start: int, stop: int, x: Floats2, shortlist: Ints, y: Floats2, listed: int, width: int) -> None:
    for row in range(start, stop):
        for at in range(0, width, WIDTH):
            store_below(y[row], at, full(-math.inf, WIDTH), width)
        for index in range(listed):
            y[row, shortlist[index]] = x[row, index]
