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

FLOAT_TYPES = (F32, F16, BF16)
WEIGHT_TYPES = (*FLOAT_TYPES, Q8_0, Q4_0, Q5_0, Q4_K, Q5_K, Q6_K)
