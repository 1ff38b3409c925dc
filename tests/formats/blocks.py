"""Blocks of any type that has a layout, made without an encoder."""

import numpy as np


def places(numbers, count):
    """Every bit of a block that holds a part of these numbers."""
    fields = numbers.fields if numbers else ()
    return [field.place(index) + bit for field in fields for index in range(count) for bit in range(field.bits)]


def scale_bytes(dtype):
    """Those that hold scales or mins."""
    layout = dtype.layout
    groups = dtype.block // layout.group
    return sorted({bit // 8 for numbers in (layout.scales, layout.mins) for bit in places(numbers, groups)})


def set_units(blocks, dtype, values):
    """`values` takes a shape."""
    chosen = values((*blocks.shape[:-1], len(dtype.layout.units)))
    for index, unit in enumerate(dtype.layout.units):
        if unit.exponent:
            blocks[..., unit.at] = 127 + np.frexp(chosen[..., index])[1]
        else:
            blocks[..., unit.at : unit.at + 2] = chosen[..., index, None].astype("<f2").view(np.uint8)


def seeded_blocks(random, dtype, rows, depth):
    """Codes and scales that no encoder would choose. Units are finite, of either sign, and some are subnormal."""
    blocks = random.integers(256, size=(rows, depth // dtype.block, dtype.block_bytes), dtype=np.uint8)
    set_units(blocks, dtype, lambda shape: random.standard_normal(shape, np.float32) * np.float32(2e-4))
    return blocks
