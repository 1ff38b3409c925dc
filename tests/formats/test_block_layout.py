import gguf
import numpy as np
import pytest

from deltaloom.formats.block_layout import BlockLayout, Field, Numbers, Unit
from deltaloom.formats.dtypes import WEIGHT_TYPES, DType
from deltaloom.formats.packing import decode
from tests.formats.blocks import places

LAID_OUT = [dtype for dtype in WEIGHT_TYPES if dtype.layout]
NIBBLES = Numbers([Field(2, 4)])


def known_to_gguf(dtype):
    return hasattr(gguf.quants, dtype.name)


@pytest.mark.parametrize("dtype", LAID_OUT, ids=str)
def test_a_layout_stays_in_its_block_and_gives_no_bit_two_meanings(dtype):
    layout = dtype.layout
    bits = [8 * unit.at + bit for unit in layout.units for bit in range(8 if unit.exponent else 16)]
    bits += places(layout.codes, dtype.block)
    bits += [bit for numbers in (layout.scales, layout.mins) for bit in places(numbers, dtype.block // layout.group)]
    assert len(set(bits)) == len(bits)
    assert set(bits) <= set(range(8 * dtype.block_bytes))


@pytest.mark.parametrize("dtype", list(filter(known_to_gguf, LAID_OUT)), ids=str)
def test_any_bytes_decode_as_the_gguf_package_has_them(dtype):
    stored = np.random.default_rng(0).integers(256, size=(500, 4 * dtype.block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(stored, gguf.GGMLQuantizationType[dtype.name])
        np.testing.assert_array_equal(decode(dtype, stored), expected, strict=True)
    assert decode(dtype, stored[:0]).shape == (0, 4 * dtype.block)


@pytest.mark.parametrize(
    ("declare", "cause"),
    [
        (lambda: Field(0, 3), "1, 2, 4 or 8 bits"),
        (lambda: Field(0, 4, run=12), "power of two"),
        (lambda: Field(0, 4, shift=6), "straddle two bytes"),
        (lambda: Numbers([Field(0, 8)]), "fit a signed byte"),
        (lambda: Numbers([Field(0, 4)], zero=8, signed=True), "only one of"),
        (lambda: Numbers([Field(0, 2)], levels=(-1, 0, 1)), "a level for each index"),
        (lambda: BlockLayout(Unit(0), NIBBLES, group=8), "at least 16"),
        (lambda: BlockLayout(Unit(0), NIBBLES, Numbers([Field(0, 1)], levels=(1, 2))), "only codes"),
        (lambda: BlockLayout(Unit(0), NIBBLES, mins=NIBBLES), "need a min_unit"),
        (lambda: DType("T", 96, 50, layout=BlockLayout(Unit(0), NIBBLES)), "blocks of 32, 64, 128 or 256"),
        (lambda: DType("T", 32, 19, layout=BlockLayout(Unit(0), NIBBLES, NIBBLES)), "one group in a block"),
    ],
)
def test_a_declaration_that_the_kernels_could_not_run_is_refused(declare, cause):
    with pytest.raises(ValueError, match=cause):
        declare()
