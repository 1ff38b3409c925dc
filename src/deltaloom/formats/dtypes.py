"""Every element type. One declaration here is all that a tensor type needs, on every back end and in the tests."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from deltaloom.formats.block_layout import SPAN, BlockLayout, Field, Numbers, Unit


@dataclass(frozen=True)
class DType:
    """A type that stores each run of `block` elements along the last axis in `block_bytes` bytes."""

    name: str
    block: int
    block_bytes: int
    number: int | None = field(default=None, compare=False, repr=False)  # In a GGUF file.
    layout: BlockLayout | None = field(default=None, compare=False, repr=False)  # With one, it has kernels.

    def __post_init__(self) -> None:
        if self.layout and (self.block not in (SPAN, 2 * SPAN, 4 * SPAN, 8 * SPAN) or self.block < self.layout.group):
            raise ValueError(f"{self} must have blocks of 32, 64, 128 or 256 weights, in whole groups")
        if self.layout and (self.layout.scales or self.layout.mins) and self.block == self.layout.group:
            raise ValueError(f"{self} has one group in a block, so its units must be its only scale and min")

    def __str__(self) -> str:
        return self.name

    def size(self, elements: int) -> int:
        """The bytes that hold `elements`, which is a multiple of the block."""
        return elements // self.block * self.block_bytes


I8 = DType("I8", 1, 1)
I32 = DType("I32", 1, 4)
F32 = DType("F32", 1, 4, number=0)
F16 = DType("F16", 1, 2, number=1)
BF16 = DType("BF16", 1, 2, number=30)


def _ggml(name: str, number: int, block: int, block_bytes: int, layout: BlockLayout | None = None) -> DType:
    return DType(name, block, block_bytes, number, layout)


def _nibbles(at: int) -> Field:
    return Field(at, 4, run=16)


def _k_quant(*codes: Field) -> BlockLayout:
    """Eight 6-bit scales and mins share 12 bytes: four of each are whole, and the others' bits fill the gaps."""
    scales = Numbers([Field(4, 4, run=4, hop=64), Field(4, 2, run=4, shift=4)])
    mins = Numbers([Field(8, 4, run=4, hop=36), Field(8, 2, run=4, shift=4)])
    return BlockLayout(Unit(0), Numbers(codes), scales, Unit(2), mins)


def _either_sign(*sizes: int) -> tuple[int, ...]:
    return *sizes, *(-size for size in sizes)


def _flat(name: str, levels: Sequence[int]) -> DType:
    """A plane of 32 bytes for each bit of the codes, a scale for each 16 columns, and the unit. Levels are eighths."""
    planes = [Field(32 * bit, 1) for bit in range(len(levels).bit_length() - 1)]
    end = 32 * len(planes)
    scales = Numbers([Field(end, 8)], signed=True)
    layout = BlockLayout(Unit(end + 16, factor=1 / 8), Numbers(planes, levels=levels), scales, group=16)
    return DType(name, 256, end + 18, layout=layout)


_OFFSET = Unit(2, factor=-1)  # It is added, where a min is subtracted.
_IQ4_LEVELS = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113

# ggml's block formats: each one's name, its number in a GGUF file, the weights and bytes in a block, and their layout.
# fmt: off
Q8_0 = _ggml("Q8_0", 8, 32, 34, BlockLayout(Unit(0), Numbers([Field(2, 8)], signed=True)))
Q4_0 = _ggml("Q4_0", 2, 32, 18, BlockLayout(Unit(0), Numbers([_nibbles(2)], zero=8)))
Q5_0 = _ggml("Q5_0", 6, 32, 22, BlockLayout(Unit(0), Numbers([_nibbles(6), Field(2, 1)], zero=16)))
Q4_K = _ggml("Q4_K", 12, 256, 144, _k_quant(Field(16, 4, run=32)))
Q5_K = _ggml("Q5_K", 13, 256, 176, _k_quant(Field(48, 4, run=32), Field(16, 1, run=32)))
Q6_K = _ggml("Q6_K", 14, 256, 210, BlockLayout(
    unit=Unit(208),
    codes=Numbers([Field(0, 4, run=64), Field(128, 2, run=32)], zero=32),
    scales=Numbers([Field(192, 8)], signed=True),
    group=16,
))
Q4_1 = _ggml("Q4_1", 3, 32, 20, BlockLayout(Unit(0), Numbers([_nibbles(4)]), min_unit=_OFFSET))
Q5_1 = _ggml("Q5_1", 7, 32, 24, BlockLayout(Unit(0), Numbers([_nibbles(8), Field(4, 1)]), min_unit=_OFFSET))
Q2_K = _ggml("Q2_K", 10, 256, 84, BlockLayout(
    unit=Unit(80),
    codes=Numbers([Field(16, 2, run=32)]),
    scales=Numbers([Field(0, 4, run=16)]),
    min_unit=Unit(82),
    mins=Numbers([Field(0, 4, run=16, shift=4)]),
    group=16,
))
Q3_K = _ggml("Q3_K", 11, 256, 110, BlockLayout(
    unit=Unit(108),
    codes=Numbers([Field(32, 2, run=32), Field(0, 1, run=32)], zero=4),
    scales=Numbers([Field(96, 4, run=8), Field(104, 2, run=4)], zero=32),
    group=16,
))
IQ4_NL = _ggml("IQ4_NL", 20, 32, 18, BlockLayout(Unit(0), Numbers([_nibbles(2)], levels=_IQ4_LEVELS)))
IQ4_XS = _ggml("IQ4_XS", 23, 256, 136, BlockLayout(
    unit=Unit(0),
    codes=Numbers([_nibbles(8)], levels=_IQ4_LEVELS),
    scales=Numbers([Field(4, 4), Field(2, 2)], zero=32),
))
MXFP4 = _ggml("MXFP4", 39, 32, 17, BlockLayout(
    unit=Unit(0, exponent=True),
    codes=Numbers([_nibbles(1)], levels=_either_sign(0, 1, 2, 3, 4, 6, 8, 12)),
))
# fmt: on

# These have no layout, so `convert` loads each as a type that has one.
IQ1_S = _ggml("IQ1_S", 19, 256, 50)
IQ1_M = _ggml("IQ1_M", 29, 256, 56)
IQ2_XXS = _ggml("IQ2_XXS", 16, 256, 66)
IQ2_XS = _ggml("IQ2_XS", 17, 256, 74)
IQ2_S = _ggml("IQ2_S", 22, 256, 82)
IQ3_XXS = _ggml("IQ3_XXS", 18, 256, 98)
IQ3_S = _ggml("IQ3_S", 21, 256, 110)
TQ1_0 = _ggml("TQ1_0", 34, 256, 54)
TQ2_0 = _ggml("TQ2_0", 35, 256, 66)
NVFP4 = _ggml("NVFP4", 40, 64, 36)

# Our own formats, which hold ggml's codebook types with a code for each weight.
IQ1_FLAT = _flat("IQ1_FLAT", (-7, 1, 9, 0, -9, -1, 7, 0))  # -1, 0 and 1, an eighth higher and then an eighth lower.
IQ2_FLAT = _flat("IQ2_FLAT", _either_sign(8, 25, 43, 0))
IQ3_XXS_FLAT = _flat("IQ3_XXS_FLAT", _either_sign(8, 24, 40, 56, 72, 88, 104, 124))
IQ3_S_FLAT = _flat("IQ3_S_FLAT", _either_sign(8, 24, 40, 56, 72, 88, 104, 120))

# Declarations end here.
_DECLARED = [value for value in list(globals().values()) if isinstance(value, DType)]

TENSOR_TYPES = {dtype.number: dtype for dtype in _DECLARED if dtype.number is not None}
FLOAT_TYPES = (F32, F16, BF16)
WEIGHT_TYPES = (*FLOAT_TYPES, *(dtype for dtype in _DECLARED if dtype.layout))  # Those that have kernels.
COMMON_TYPES = (*FLOAT_TYPES, Q8_0, Q4_0, Q5_0, Q4_K, Q5_K, Q6_K)  # All that safetensors and most GGUF files need.
