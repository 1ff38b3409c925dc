"""A GGUF file's tensor types, and how those that have no kernels are read as types that do."""

import numpy as np

from deltaloom.formats import dtypes
from deltaloom.formats.blocks import Bytes, packed
from deltaloom.formats.codebooks import CODEBOOKS, IQ1_M, IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS, flatten
from deltaloom.formats.dtypes import DType
from deltaloom.formats.quantize import quantize, recoded
from deltaloom.formats.stored import as_floats
from deltaloom.formats.tensor import Tensor, dequantize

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

_FLATTENED_ELEMENTS = 1 << 19  # At once. Their temporaries take under 2 MiB.


def runnable(tensor: Tensor) -> Tensor:
    """The tensor in one of `WEIGHT_TYPES`. Rows are converted as they are read."""
    dtype = tensor.dtype

    def blocks(start: int, stop: int) -> Bytes:
        return tensor.read(start, stop).reshape(-1, dtype.block_bytes)

    if dtype in CODEBOOKS:
        flat_type, _ = CODEBOOKS[dtype]
        return recoded(tensor, flat_type, lambda *rows: flatten(dtype, blocks(*rows)), _FLATTENED_ELEMENTS)
    if dtype in (TQ1_0, TQ2_0):
        return recoded(tensor, dtypes.Q2_K, lambda *rows: _ternary_as_q2_k(dtype, blocks(*rows)))
    if dtype == NVFP4:  # Its scales are floats, which no multiples of one unit can hold.
        return quantize(as_floats(tensor), dtypes.Q8_0)
    return tensor


def _ternary_as_q2_k(dtype: DType, blocks: Bytes) -> Bytes:
    """A weight is `unit * (code - 1)`, so every scale and min is 1, and both have that unit."""
    digits, unit = blocks.copy(), blocks[:, -2:]
    digits[:, -2:].view("<f2")[:] = 1
    codes = (dequantize(dtype, digits.reshape(1, -1)) + 1).astype(np.uint8).reshape(-1, 4, 32)
    ones = np.full((len(blocks), 16), 0x11, np.uint8)
    return np.hstack([ones, packed(codes.swapaxes(0, 1), 2).reshape(-1, 64), unit, unit])
