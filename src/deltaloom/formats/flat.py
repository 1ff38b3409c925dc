"""Our own blocks of 256 weights, in which a weight is `unit * scale * LEVELS[code] * FLAT_STEP`. They are:

planes   [index bits, 32] bytes: one bit of every column's code, lowest first
scales   [16] int8, each for 16 columns
unit     f16
"""

import numpy as np

from deltaloom.formats.blocks import Bytes, Floats, packed
from deltaloom.formats.dtypes import FLAT_STEP, LEVELS, DType, index_bits

GROUPS = 16


def decode(dtype: DType, stored: Bytes) -> Floats:
    """Rows of blocks, as rows of weights."""
    planes, scales, units = np.hsplit(stored.reshape(-1, dtype.block_bytes), [-2 - GROUPS, -2])
    bits = np.unpackbits(planes, axis=1, bitorder="little").reshape(
        -1, index_bits(dtype), GROUPS, dtype.block // GROUPS
    )
    levels = np.array(LEVELS[dtype], np.float32).take(packed(bits.swapaxes(0, 1), 1))
    steps = units.view("<f2").astype(np.float32) * np.float32(FLAT_STEP) * scales.view(np.int8)
    weights: Floats = steps[..., None] * levels
    return weights.reshape(len(stored), stored.shape[1] // dtype.block_bytes * dtype.block)
