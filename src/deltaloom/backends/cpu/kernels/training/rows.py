"""Arithmetic on rows that several of these kernels share."""

import math

from deltaloom.backends.cpu.kernels.dense import ROWS_AHEAD
from deltaloom.backends.cpu.tiling import WIDTH
from deltaloom.backends.cpu.vector.bridge import routine
from deltaloom.backends.cpu.vector.maths import exp
from deltaloom.backends.cpu.vector.tiles import convert, fma, full, largest, maximum, total
from deltaloom.backends.cpu.vector.values import F32, F64, Number, View
from deltaloom.backends.cpu.vector.views import load, load_below, prefetch, store


@routine
def dot(x: View, other: View, dim: int) -> Number:
    products = full(0, WIDTH)
    for at in range(0, dim, WIDTH):
        products = fma(load(x, at, WIDTH), load(other, at, WIDTH), products)
    return total(products)


@routine
def copy_rows(x: View, y: View, rows: int, dim: int) -> None:
    for row in range(rows):
        for at in range(0, dim, WIDTH):
            prefetch(x[row + ROWS_AHEAD], at)
            prefetch(y[row + ROWS_AHEAD], at, WIDTH, True)
            store(y[row], at, load(x[row], at, WIDTH))


@routine
def log_sum_exp(x: View, count: int, factor: float) -> Number:
    """Of x * factor. The sum is in double precision, since a vocabulary has very many tiny terms."""
    peaks, masses = full(-math.inf, WIDTH), full(0, WIDTH, 1, F64)
    for at in range(0, count, WIDTH):
        peaks = maximum(peaks, load_below(x, at, WIDTH, count, -math.inf))
    peak: Number = largest(peaks) * factor
    for at in range(0, count, WIDTH):
        masses += convert(exp(load_below(x, at, WIDTH, count, -math.inf) * factor - peak), F64)
    mass: Number = total(masses)
    return convert(peak + math.log(mass), F32)
