"""The causal convolution over whole sequences, and its gradients. Weights are [taps, channels]."""

from deltaloom.backends.cpu.tiling import WIDTH
from deltaloom.backends.cpu.vector.bridge import routine
from deltaloom.backends.cpu.vector.tiles import fma, full
from deltaloom.backends.cpu.vector.values import View
from deltaloom.backends.cpu.vector.views import Floats2, Ints, load, store


@routine
def convolve(
    _: None, start: int, stop: int, x: Floats2, weight: Floats2, positions: Ints, y: Floats2, channels: int, taps: int
) -> None:
    """An item is a row."""
    for row in range(start, stop):
        _weigh_neighbours(x, row, -1, min(taps, positions[row] + 1), weight, y[row], channels, taps)


@routine
def convolve_dx(
    _: None,
    start: int,
    stop: int,
    weight: Floats2,
    positions: Ints,
    dy: Floats2,
    dx: Floats2,
    rows: int,
    channels: int,
    taps: int,
) -> None:
    """An item is a row."""
    for row in range(start, stop):
        count = 1
        while count < min(taps, rows - row) and positions[row + count]:
            count += 1
        _weigh_neighbours(dy, row, 1, count, weight, dx[row], channels, taps)


@routine
def convolve_dweight(
    _: None, start: int, stop: int, x: Floats2, positions: Ints, dy: Floats2, dweight: Floats2, rows: int, taps: int
) -> None:
    """An item is WIDTH channels."""
    for row in range(rows):
        for back in range(min(taps, positions[row] + 1)):
            sums = dweight[taps - 1 - back]
            for at in range(start * WIDTH, stop * WIDTH, WIDTH):
                store(sums, at, fma(load(x[row - back], at, WIDTH), load(dy[row], at, WIDTH), load(sums, at, WIDTH)))


@routine
def _weigh_neighbours(x: View, row: int, way: int, count: int, weight: View, y: View, channels: int, taps: int) -> None:
    for at in range(0, channels, WIDTH):
        sums = full(0, WIDTH)
        for distance in range(count - 1, -1, -1):
            sums = fma(load(x[row + way * distance], at, WIDTH), load(weight[taps - 1 - distance], at, WIDTH), sums)
        store(y, at, sums)
