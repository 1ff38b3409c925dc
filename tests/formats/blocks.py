"""Blocks of any quantised type, made without an encoder."""

import numpy as np

from deltaloom.formats import convert, dtypes

# The bytes of a block that hold its f16 units, where they are not the first two.
UNIT_BYTES = {
    **dict.fromkeys([dtypes.Q4_1, dtypes.Q5_1, dtypes.Q4_K, dtypes.Q5_K], slice(4)),
    **dict.fromkeys([dtypes.Q3_K, dtypes.Q6_K, *dtypes.FLAT_TYPES, convert.TQ1_0, convert.TQ2_0], slice(-2, None)),
    dtypes.Q2_K: slice(-4, None),
}
SCALE_BYTES = {
    **dict.fromkeys([dtypes.Q4_K, dtypes.Q5_K], slice(4, 16)),
    **dict.fromkeys([dtypes.Q6_K, *dtypes.FLAT_TYPES], slice(-18, -2)),
    dtypes.Q2_K: slice(16),
    dtypes.Q3_K: slice(-14, -2),
    dtypes.IQ4_XS: slice(2, 8),
}


def set_units(blocks, dtype, values):
    """`values` takes a shape."""
    if dtype == dtypes.MXFP4:
        blocks[..., 0] = 127 + np.frexp(values(blocks.shape[:-1]))[1]
    else:
        units = blocks[..., UNIT_BYTES.get(dtype, slice(2))].view(np.float16)
        units[:] = values(units.shape)


def seeded_blocks(random, dtype, rows, depth):
    """Codes and scales that no encoder would choose. Units are finite, of either sign, and some are subnormal."""
    blocks = random.integers(256, size=(rows, depth // dtype.block, dtype.block_bytes), dtype=np.uint8)
    set_units(blocks, dtype, lambda shape: random.standard_normal(shape, np.float32) * np.float32(2e-4))
    return blocks
