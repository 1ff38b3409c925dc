"""The kernels of `plan.adapters` in NumPy, a row at a time."""

import numpy as np

from deltaloom.backends.reference.kernels import Floats, Ints


def lora_down(x: Floats, adapters: Ints, places: Floats, down: Floats, gains: Floats, low_width: int) -> Floats:
    y = np.zeros((len(x), low_width), np.float32)
    for row, (start, rank, _) in enumerate(places[adapters].astype(int)):
        span = slice(start, start + rank)
        y[row, :rank] = (down[span] * x[row]).sum(axis=1) * gains[span]
    return y


def lora_up(x: Floats, low: Floats, adapters: Ints, places: Floats, up: Floats) -> Floats:
    y = x.copy()
    for row, (start, rank, column) in enumerate(places[adapters].astype(int)):
        for index in range(rank):
            y[row] += low[row, column + index] * up[start + index]
    return y
