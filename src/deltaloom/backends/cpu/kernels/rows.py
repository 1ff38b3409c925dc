"""Arithmetic on one row, shared by the fused kernels and the plain ones so that both give the same bits."""

from deltaloom.backends.cpu.tiling import WIDTH
from deltaloom.backends.cpu.vector.bridge import inline, routine
from deltaloom.backends.cpu.vector.maths import softplus
from deltaloom.backends.cpu.vector.tiles import fma, full, sqrt, total
from deltaloom.backends.cpu.vector.values import Tile, View
from deltaloom.backends.cpu.vector.views import load, store
from deltaloom.plan.kernels import L2_NORM_EPS


@routine
def piece_of(item: int, pieces: int, parts: int) -> tuple[int, int, int]:
    """An item's row and its range of the row's parts, where each row is `pieces` items."""
    piece = item % pieces
    return item // pieces, piece * parts // pieces, (piece + 1) * parts // pieces


@routine
def _sum_of_squares(x: View, dim: int) -> Tile:
    squares = full(0, WIDTH)
    for at in range(0, dim, WIDTH):
        squares = fma(load(x, at, WIDTH), load(x, at, WIDTH), squares)
    return total(squares)


@routine
def rms_norm_row(x: View, weight: View, y: View, dim: int, eps: float) -> None:
    """`y` may be `x`."""
    factor = 1 / sqrt(_sum_of_squares(x, dim) / dim + eps)
    for at in range(0, dim, WIDTH):
        store(y, at, load(x, at, WIDTH) * factor * load(weight, at, WIDTH))


@routine
def l2_norm_row(x: View, y: View, dim: int, scale: float) -> None:
    """`y` may be `x`."""
    factor = scale / sqrt(_sum_of_squares(x, dim) + L2_NORM_EPS)
    for at in range(0, dim, WIDTH):
        store(y, at, load(x, at, WIDTH) * factor)


@routine
def copy_row(x: View, y: View, dim: int) -> None:
    for at in range(0, dim, WIDTH):
        store(y, at, load(x, at, WIDTH))


@routine
def fill_row(y: View, dim: int, value: float) -> None:
    for at in range(0, dim, WIDTH):
        store(y, at, full(value, WIDTH))


@inline
def log_decay_of(x: Tile, rate: Tile, bias: Tile) -> Tile:
    return rate * softplus(x + bias)
