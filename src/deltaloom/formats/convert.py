"""A GGUF file's tensor types, and how those that have no kernels are read as types that do.

The codebook types pick several weights at once from a large table, which no vector unit does quickly. Yet each weight
is a unit, times a small scale, times one of a few levels, so a flat type holds it exactly.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from deltaloom.formats import dtypes, flat
from deltaloom.formats.blocks import Bytes
from deltaloom.formats.dtypes import FLAT_STEP, IQ1_FLAT, IQ2_FLAT, IQ3_S_FLAT, IQ3_XXS_FLAT, Q8_0, DType
from deltaloom.formats.quantize import quantize, recoded
from deltaloom.formats.stored import as_floats
from deltaloom.formats.tensor import Tensor, dequantize

IQ1_S = DType("IQ1_S", 256, 50)
IQ1_M = DType("IQ1_M", 256, 56)
IQ2_XXS = DType("IQ2_XXS", 256, 66)
IQ2_XS = DType("IQ2_XS", 256, 74)
IQ2_S = DType("IQ2_S", 256, 82)
IQ3_XXS = DType("IQ3_XXS", 256, 98)
IQ3_S = DType("IQ3_S", 256, 110)
TQ1_0 = DType("TQ1_0", 256, 54)
TQ2_0 = DType("TQ2_0", 256, 66)
NVFP4 = DType("NVFP4", 64, 36)

# By their numbers in a GGUF file.
TENSOR_TYPES = {
    **{0: dtypes.F32, 1: dtypes.F16, 30: dtypes.BF16},
    **{2: dtypes.Q4_0, 3: dtypes.Q4_1, 6: dtypes.Q5_0, 7: dtypes.Q5_1, 8: dtypes.Q8_0},
    **{10: dtypes.Q2_K, 11: dtypes.Q3_K, 12: dtypes.Q4_K, 13: dtypes.Q5_K, 14: dtypes.Q6_K},
    **{16: IQ2_XXS, 17: IQ2_XS, 18: IQ3_XXS, 19: IQ1_S, 21: IQ3_S, 22: IQ2_S, 29: IQ1_M},
    **{20: dtypes.IQ4_NL, 23: dtypes.IQ4_XS, 34: TQ1_0, 35: TQ2_0, 39: dtypes.MXFP4, 40: NVFP4},
}


def _odd(words: NDArray[np.integer], bits: int, count: int = 1) -> Bytes:
    """The scales, 2 * field + 1, that each word's lowest fields stand for."""
    scales: Bytes = (2 * (words[..., None] >> bits * np.arange(count) & 2**bits - 1) + 1).astype(np.uint8)
    return scales.reshape(len(words), -1)


def _iq1_m_unit(blocks: Bytes) -> Bytes:
    """It lies in the top nibbles of the four words of scales."""
    return (blocks[:, 49::4] >> 4 | blocks[:, 51::4] & 0xF0).astype(np.uint8)


@dataclass(frozen=True)
class _Flattening:
    """Where a type's blocks have their scales, 1, 8 or 16 of them, and the two bytes of their f16 unit."""

    target: DType
    scales: Callable[[Bytes], Bytes]
    units: Callable[[Bytes], Bytes] = lambda blocks: blocks[:, :2]


_IQ2 = _Flattening(IQ2_FLAT, lambda blocks: _odd(blocks[:, -8:], 4, 2))
_TERNARY = _Flattening(
    IQ1_FLAT, lambda blocks: np.full_like(blocks[:, :1], 1 / FLAT_STEP), lambda blocks: blocks[:, -2:]
)
_FLATTENINGS = {
    IQ1_S: _Flattening(IQ1_FLAT, lambda blocks: _odd(blocks[:, 35::2] >> 4, 3)),
    IQ1_M: _Flattening(IQ1_FLAT, lambda blocks: _odd(blocks[:, -8:].view("<u2"), 3, 4), _iq1_m_unit),
    IQ2_XXS: _Flattening(IQ2_FLAT, lambda blocks: _odd(blocks[:, 9::8] >> 4, 4)),
    IQ2_XS: _IQ2,
    IQ2_S: _IQ2,
    IQ3_XXS: _Flattening(IQ3_XXS_FLAT, lambda blocks: _odd(blocks[:, 69::4] >> 4, 4)),
    IQ3_S: _Flattening(IQ3_S_FLAT, lambda blocks: _odd(blocks[:, -4:], 4, 2)),
    TQ1_0: _TERNARY,
    TQ2_0: _TERNARY,
}


def runnable(tensor: Tensor) -> Tensor:
    """The tensor in one of `WEIGHT_TYPES`. Rows are converted as they are read."""
    if tensor.dtype == NVFP4:  # Its scales are floats, which no multiples of one unit can hold.
        return quantize(as_floats(tensor), Q8_0)
    if not (how := _FLATTENINGS.get(tensor.dtype)):
        return tensor

    def flatten(start: int, stop: int) -> Bytes:
        blocks = tensor.read(start, stop).reshape(-1, tensor.dtype.block_bytes)
        scales, units = how.scales(blocks), np.ascontiguousarray(how.units(blocks))
        scales = scales.repeat(tensor.dtype.block // flat.GROUP // scales.shape[1], axis=1)
        with np.errstate(all="ignore"):  # Under a unit that is zero or not finite, any level will do.
            weights = dequantize(tensor.dtype, blocks.reshape(1, -1)).reshape(*scales.shape, flat.GROUP)
            weights /= flat.steps(scales, units)
            return flat.pack(how.target, np.rint(weights, out=weights).astype(np.int8), scales, units)

    return recoded(tensor, how.target, flatten)
