"""Rotary position embedding. An item is a row."""

from deltaloom.backends.cpu.kernels.rows import copy_row, rms_norm_row
from deltaloom.backends.cpu.tiling import WIDTH
from deltaloom.backends.cpu.vector.bridge import routine
from deltaloom.backends.cpu.vector.maths import cos_sin
from deltaloom.backends.cpu.vector.tiles import convert
from deltaloom.backends.cpu.vector.values import F32, View
from deltaloom.backends.cpu.vector.views import Floats, Floats2, Ints, load_below, present, store_below


@routine
def rope_angles(_: None, start: int, stop: int, positions: Ints, frequencies: Floats, y: Floats2, pairs: int) -> None:
    for row in range(start, stop):
        for pair in range(pairs):
            y[row, pair], y[row, pairs + pair] = cos_sin(convert(positions[row], F32) * frequencies[pair])


@routine
def rotate(
    _: None,
    start: int,
    stop: int,
    x: Floats2,
    norm: Floats,
    angles: Floats2,
    y: Floats2,
    groups: int,
    period: int,
    offset: int,
    dim: int,
    pairs: int,
    eps: float,
) -> None:
    """Takes each head out of its `period` columns, norms it if there is a `norm`, and turns it."""
    for row in range(start, stop):
        for group in range(groups):
            source, head = x[row] + group * period + offset, y[row] + group * dim
            if present(norm):
                rms_norm_row(source, norm, head, dim, eps)
            else:
                copy_row(source, head, dim)
            turn_head(head, head + pairs, angles[row], pairs)


@routine
def turn_head(firsts: View, seconds: View, angles: View, pairs: int) -> None:
    for at in range(0, pairs, WIDTH):
        first, second = load_below(firsts, at, WIDTH, pairs), load_below(seconds, at, WIDTH, pairs)
        cos, sin = load_below(angles, at, WIDTH, pairs), load_below(angles + pairs, at, WIDTH, pairs)
        store_below(firsts, at, first * cos - second * sin, pairs)
        store_below(seconds, at, second * cos + first * sin, pairs)
