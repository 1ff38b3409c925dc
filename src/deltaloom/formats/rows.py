"""Tensors made of other tensors' rows. Every type stores each row apart, so nothing is decoded, and nothing is kept."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from deltaloom.formats.tensor import Tensor


def stacked(parts: Sequence[Tensor]) -> Tensor:
    """Matrices of one type and width, one under another."""
    starts = [0, *accumulate(part.rows for part in parts)]

    def run_at(row: int) -> tuple[Tensor, int, int]:
        index = bisect_right(starts, row) - 1
        return parts[index], row - starts[index], starts[index + 1] - row

    return _of_runs(parts[0], starts[-1], run_at)


def unwoven(tensor: Tensor, counts: Sequence[int]) -> list[Tensor]:
    """The matrices whose rows take turns in this one, `counts[i]` rows of the i-th at a time."""
    period = sum(counts)

    def strand(first: int, count: int) -> Tensor:
        def run_at(row: int) -> tuple[Tensor, int, int]:
            turn, within = divmod(row, count)
            return tensor, turn * period + first + within, count - within

        return _of_runs(tensor, tensor.rows // period * count, run_at)

    return [strand(stop - count, count) for stop, count in zip(accumulate(counts), counts, strict=True)]


def picked(tensor: Tensor, order: NDArray[np.integer]) -> Tensor:
    """The matrix whose i-th row is row `order[i]` of this one."""
    starts = [0, *(np.flatnonzero(np.diff(order) != 1) + 1).tolist(), len(order)]
    firsts = order[starts[:-1]].tolist()

    def run_at(row: int) -> tuple[Tensor, int, int]:
        index = bisect_right(starts, row) - 1
        return tensor, firsts[index] + row - starts[index], starts[index + 1] - row

    return _of_runs(tensor, len(order), run_at)


def _of_runs(like: Tensor, rows: int, run_at: Callable[[int], tuple[Tensor, int, int]]) -> Tensor:
    """`run_at(row)` gives the tensor that holds a row, its index there, and how many rows lie together from it on."""

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        stored = np.empty((stop - start, like.row_bytes), np.uint8)
        done = 0
        while done < len(stored):
            source, first, count = run_at(start + done)
            count = min(count, len(stored) - done)
            stored[done : done + count] = source.read(first, first + count)
            done += count
        return stored

    return replace(like, shape=(rows, like.shape[-1]), read=read)
