"""Reads every weight, and looks for the marks that a bad download or conversion leaves."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from deltaloom.formats.tensor import Tensor
from deltaloom.progress import Progress

PIECE_ELEMENTS = 1 << 20
# A download that stopped in a file of full size leaves zeros. A vocabulary's padding may be zeros too, but fewer.
LONGEST_ZEROS = 16 << 20
HALF_EXPONENT = 0x7C  # In an f16's high byte. An infinity or a NaN has all of these bits.


def find_damage(tensors: Mapping[str, Tensor], threads: int, progress: Progress) -> dict[str, str]:
    """What is wrong with each tensor that is damaged, by its name in the file."""
    damage = {}
    with ThreadPoolExecutor(threads) as pool:
        for done, (tensor, fault) in enumerate(zip(tensors.values(), pool.map(_fault, tensors.values()), strict=True)):
            progress("Reading the weights", done + 1, len(tensors))
            if fault:
                damage[tensor.origin] = fault
    return damage


def _fault(tensor: Tensor) -> str | None:
    zeros, rows = 0, max(PIECE_ELEMENTS // tensor.shape[-1], 1)
    for start in range(0, tensor.rows, rows):
        stop = min(start + rows, tensor.rows)
        stored = tensor.read(start, stop)
        if not (finite := _finite_rows(tensor, stored)).all():
            return f"row {start + finite.argmin()} has a value that is not finite"
        # Tiny weights may be quantised to zeros too, but then some of their bytes are not.
        zeros = 0 if stored.any() else zeros + len(stored) * tensor.shape[-1]
        if zeros >= LONGEST_ZEROS:
            return f"it has {zeros:,} zeros in a row, up to row {stop - 1}"
    return "it is all zeros" if tensor.rows > 1 and zeros == tensor.rows * tensor.shape[-1] else None


def _finite_rows(tensor: Tensor, stored: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """A block whose units are f16 needs no decoding: it is finite if they are."""
    if not (layout := tensor.dtype.layout) or any(unit.exponent for unit in layout.units):
        with np.errstate(all="ignore"):
            values = replace(tensor, read=lambda *_: stored).floats(0, len(stored))
        return np.asarray(np.isfinite(values).all(axis=1))
    blocks = stored.reshape(len(stored), -1, tensor.dtype.block_bytes)
    high_bytes = blocks[..., [unit.at + 1 for unit in layout.units]]
    return np.asarray((high_bytes & HALF_EXPONENT != HALF_EXPONENT).all(axis=(1, 2)))
