"""FP8 safetensors: E4M3 weights, and beside each matrix a `_scale_inv` tensor with a multiplier for each block."""

import numpy as np
from numpy.typing import NDArray

from deltaloom.formats.dtypes import F32, I8
from deltaloom.formats.hf.safetensors import TensorEntry
from deltaloom.formats.tensor import Tensor

TYPE_NAME = "F8_E4M3"
SCALE_SUFFIX = "_scale_inv"


def _e4m3_values() -> NDArray[np.float32]:
    """By code: a sign, four bits of exponent biased by 7, and three of fraction. It has a NaN, and no infinity."""
    exponent, fraction = np.divmod(np.arange(128), 8)
    sizes = np.ldexp((fraction + 8 * (exponent > 0)).astype(np.float32), np.maximum(exponent, 1) - 10)
    sizes[127] = np.nan
    return np.concatenate([sizes, -sizes])


_VALUES = _e4m3_values()


def decoded(weights: TensorEntry, scales: TensorEntry, block: tuple[int, int]) -> Tensor:
    """The matrix, or stack of them, as F32. Blocks at the lower and right edges may be partial."""
    codes, multipliers = weights.tensor_of(I8), scales.tensor()
    *stack, rows, width = weights.shape if len(weights.shape) > 1 else (1, *weights.shape)
    down, across = -(-rows // block[0]), -(-width // block[1])
    if scales.shape != (*stack, down, across):
        raise scales.error(f"has shape {list(scales.shape)}, but blocks of {list(block)} need {[*stack, down, across]}")

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        values: NDArray[np.float32] = _VALUES.take(codes.read(start, stop))
        if start < stop:
            matrix, row = np.divmod(np.arange(start, stop), rows)
            bands = matrix * down + row // block[0]
            band_scales = multipliers.floats(int(bands[0]), int(bands[-1]) + 1)[:, np.arange(width) // block[1]]
            with np.errstate(all="ignore"):
                values *= band_scales[bands - bands[0]]
        return values.view(np.uint8)

    return Tensor(codes.origin, F32, codes.shape, read)
