"""The flat types' blocks of 256 weights, in which a weight is `unit * scale * LEVELS[code] * FLAT_STEP`:

planes   [index bits, 32] bytes: bit s of byte c is one bit of the code of column 32 * s + c
scales   [16] int8, each for 16 columns
unit     f16
"""

import numpy as np
from numpy.typing import NDArray

from deltaloom.formats.blocks import Bytes, Floats
from deltaloom.formats.dtypes import FLAT_STEP, LEVELS, DType, index_bits

GROUP = 16
_SPANS = np.arange(8, dtype=np.uint8)[:, None]


def steps(scales: Bytes, units: Bytes) -> Floats:
    """What a level of 1 is worth in each group: [blocks, 16, 1]."""
    worth: Floats = units.view(np.float16).astype(np.float32) * np.float32(FLAT_STEP) * scales.view(np.int8)
    return worth[..., None]


def pack(dtype: DType, levels: NDArray[np.int8], scales: Bytes, units: Bytes) -> Bytes:
    """Blocks, from each one's 256 levels, its scales and its unit's bytes. A level that the type lacks gets code 0."""
    code_of = np.zeros(256, np.uint8)
    code_of[list(LEVELS[dtype])] = range(len(LEVELS[dtype]))
    codes = code_of.take(levels.view(np.uint8)).reshape(-1, 8, 32)
    planes = (np.bitwise_or.reduce((codes >> bit & 1) << _SPANS, axis=1) for bit in range(index_bits(dtype)))
    return np.hstack([*planes, scales, units])


def decode(dtype: DType, stored: Bytes) -> Floats:
    """Rows of blocks, as rows of weights."""
    planes, scales, units = np.hsplit(stored.reshape(-1, dtype.block_bytes), [-2 - 256 // GROUP, -2])
    codes = sum((plane[:, None] >> _SPANS & 1) << bit for bit, plane in enumerate(np.hsplit(planes, index_bits(dtype))))
    weights = steps(scales, units) * np.array(LEVELS[dtype], np.float32).take(codes).reshape(*scales.shape, GROUP)
    return weights.reshape(len(stored), stored.shape[1] // dtype.block_bytes * dtype.block)
