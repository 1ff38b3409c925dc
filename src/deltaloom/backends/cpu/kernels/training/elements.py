"""Kernels whose elements do not meet, and their gradients. An item is a row, unless it says otherwise."""

from deltaloom.backends.cpu.tiling import WIDTH
from deltaloom.backends.cpu.vector.bridge import inline, routine
from deltaloom.backends.cpu.vector.maths import sigmoid, silu, softplus
from deltaloom.backends.cpu.vector.values import Tile
from deltaloom.backends.cpu.vector.views import Floats, Floats2, load_below, present, store_below


@inline
def activation(name: str, x: Tile) -> tuple[Tile, Tile]:
    """Its value and its slope."""
    share = sigmoid(x)
    slope = share * sigmoid(-x)
    return (share, slope) if name == "sigmoid" else (silu(x), share + x * slope)


@routine
def activate(name: str, start: int, stop: int, x: Floats2, dy: Floats2, y: Floats2, dx: Floats2, width: int) -> None:
    """Forwards if `y` is bound, or else backwards."""
    for row in range(start, stop):
        for at in range(0, width, WIDTH):
            if present(y):
                store_below(y[row], at, activation(name, load_below(x[row], at, WIDTH, width))[0], width)
            else:
                slope = activation(name, load_below(x[row], at, WIDTH, width))[1]
                store_below(dx[row], at, slope * load_below(dy[row], at, WIDTH, width), width)


@routine
def gate_dx(
    name: str, start: int, stop: int, x: Floats2, other: Floats2, dy: Floats2, dx: Floats2, dother: Floats2, width: int
) -> None:
    for row in range(start, stop):
        for at in range(0, width, WIDTH):
            value, slope = activation(name, load_below(other[row], at, WIDTH, width))
            gradient = load_below(dy[row], at, WIDTH, width)
            store_below(dx[row], at, gradient * value, width)
            store_below(dother[row], at, gradient * load_below(x[row], at, WIDTH, width) * slope, width)


@routine
def scale(
    _: None, start: int, stop: int, x: Floats2, y: Floats2, dy: Floats2, dx: Floats2, width: int, factor: float
) -> None:
    """It is its own backward kernel."""
    source, target = (x, y) if present(y) else (dy, dx)
    for row in range(start, stop):
        for at in range(0, width, WIDTH):
            store_below(target[row], at, load_below(source[row], at, WIDTH, width) * factor, width)


@routine
def log_decay_dx(
    _: None, start: int, stop: int, x: Floats2, rate: Floats, bias: Floats, dy: Floats2, dx: Floats2, width: int
) -> None:
    for row in range(start, stop):
        for at in range(width):
            dx[row, at] = dy[row, at] * rate[at] * sigmoid(x[row, at] + bias[at])


@routine
def log_decay_dweights(
    _: None, x: Floats2, rate: Floats, bias: Floats, dy: Floats2, drate: Floats, dbias: Floats, rows: int, width: int
) -> None:
    """One item."""
    for row in range(rows):
        for at in range(width):
            drate[at] += dy[row, at] * softplus(x[row, at] + bias[at])
            dbias[at] += dy[row, at] * rate[at] * sigmoid(x[row, at] + bias[at])
