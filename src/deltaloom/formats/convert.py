"""Reads a tensor of a type that has no kernels as one of a type that does."""

import numpy as np

from deltaloom.formats.codebooks import CODEBOOKS, flatten
from deltaloom.formats.dtypes import Q2_K, Q8_0, TQ1_0, TQ2_0, WEIGHT_TYPES, DType
from deltaloom.formats.packing import Bytes, pack
from deltaloom.formats.quantize import quantize, recoded
from deltaloom.formats.stored import as_floats
from deltaloom.formats.tensor import Tensor, dequantize

_FLATTENED_ELEMENTS = 1 << 19  # At once. Their temporaries take under 2 MiB.


def runnable(tensor: Tensor) -> Tensor:
    """The tensor in one of `WEIGHT_TYPES`: exactly if a way is known, and else in Q8_0. Rows are converted as read."""
    dtype = tensor.dtype

    def blocks(start: int, stop: int) -> Bytes:
        return tensor.read(start, stop).reshape(-1, dtype.block_bytes)

    if dtype in WEIGHT_TYPES:
        return tensor
    if dtype in CODEBOOKS:
        flat_type, _ = CODEBOOKS[dtype]
        return recoded(tensor, flat_type, lambda *rows: flatten(dtype, blocks(*rows)), _FLATTENED_ELEMENTS)
    if dtype in (TQ1_0, TQ2_0):
        return recoded(tensor, Q2_K, lambda *rows: _ternary_as_q2_k(dtype, blocks(*rows)))
    return quantize(as_floats(tensor), Q8_0)


def _ternary_as_q2_k(dtype: DType, blocks: Bytes) -> Bytes:
    """A weight is `unit * (code - 1)`, so every scale and min is 1, and both have that unit."""
    digits = blocks.copy()
    units = digits[:, -2:].view("<f2")[:, 0]
    unit, units[:] = units.astype(np.float32), 1
    codes = dequantize(dtype, digits).astype(np.int8).view(np.uint8) + np.uint8(1)
    ones = np.ones((len(blocks), 16), np.uint8, order="F")
    return pack(Q2_K, [unit, unit], codes, ones, ones)
