"""Element types, and how many bytes they take."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DType:
    """A type that stores each run of `block` elements along the last axis in `block_bytes` bytes."""

    name: str
    block: int
    block_bytes: int

    def __str__(self) -> str:
        return self.name

    def size(self, elements: int) -> int:
        """The bytes that hold `elements`, which is a multiple of the block."""
        return elements // self.block * self.block_bytes


I8 = DType("I8", 1, 1)
I32 = DType("I32", 1, 4)
F32 = DType("F32", 1, 4)
F16 = DType("F16", 1, 2)
BF16 = DType("BF16", 1, 2)

# ggml's block formats, under ggml's names.
Q8_0 = DType("Q8_0", 32, 34)
Q4_0 = DType("Q4_0", 32, 18)
Q5_0 = DType("Q5_0", 32, 22)
Q4_K = DType("Q4_K", 256, 144)
Q5_K = DType("Q5_K", 256, 176)
Q6_K = DType("Q6_K", 256, 210)
Q4_1 = DType("Q4_1", 32, 20)
Q5_1 = DType("Q5_1", 32, 24)
Q2_K = DType("Q2_K", 256, 84)
Q3_K = DType("Q3_K", 256, 110)
IQ4_NL = DType("IQ4_NL", 32, 18)
IQ4_XS = DType("IQ4_XS", 256, 136)
MXFP4 = DType("MXFP4", 32, 17)

# Our own formats, which hold ggml's codebook types with a code for each weight. `flat` has their layout.
IQ1_FLAT = DType("IQ1_FLAT", 256, 114)
IQ2_FLAT = DType("IQ2_FLAT", 256, 114)
IQ3_XXS_FLAT = DType("IQ3_XXS_FLAT", 256, 146)
IQ3_S_FLAT = DType("IQ3_S_FLAT", 256, 146)
FLAT_TYPES = (IQ1_FLAT, IQ2_FLAT, IQ3_XXS_FLAT, IQ3_S_FLAT)
FLAT_STEP = 1 / 8  # What a level of 1 is worth in these.


def _either_sign(*sizes: int) -> tuple[int, ...]:
    return *sizes, *(-size for size in sizes)


# The level that each code stands for, in the types whose levels are not evenly spaced.
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
LEVELS: dict[DType, tuple[int, ...]] = {
    IQ4_NL: _IQ4_LEVELS,
    IQ4_XS: _IQ4_LEVELS,
    MXFP4: _either_sign(0, 1, 2, 3, 4, 6, 8, 12),
    IQ1_FLAT: (-7, 1, 9, 0, -9, -1, 7, 0),  # -1, 0 and 1, an eighth higher and then an eighth lower.
    IQ2_FLAT: _either_sign(8, 25, 43, 0),
    IQ3_XXS_FLAT: _either_sign(8, 24, 40, 56, 72, 88, 104, 124),
    IQ3_S_FLAT: _either_sign(8, 24, 40, 56, 72, 88, 104, 120),
}

FLOAT_TYPES = (F32, F16, BF16)
COMMON_TYPES = (*FLOAT_TYPES, Q8_0, Q4_0, Q5_0, Q4_K, Q5_K, Q6_K)  # All that safetensors and most GGUF files need.
WEIGHT_TYPES = (*COMMON_TYPES, Q4_1, Q5_1, Q2_K, Q3_K, *LEVELS)


def index_bits(dtype: DType) -> int:
    """The width of the codes of a type that has `LEVELS`."""
    return (len(LEVELS[dtype]) - 1).bit_length()
