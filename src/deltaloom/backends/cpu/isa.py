"""The instruction sets that the vector layer lowers to, and the tile shape that suits each."""

from dataclasses import dataclass, field
from functools import cache
from typing import Literal

import llvmlite.binding as llvm

# How bytes are multiplied. "pairs" sums in 16 bits (vpmaddubsw), "vnni" in 32 (vpdpbusd), "plain" is portable IR.
Dot = Literal["pairs", "vnni", "plain"]


@dataclass(frozen=True)
class Isa:
    dot: Dot
    lanes: int  # 32-bit lanes in a register.
    tile_rows: int  # Rows of activations that one matmul tile keeps in registers.
    signed_bytes: bool  # Whether 8-bit weights are multiplied as signed numbers. VNNI has no such instruction.
    cpu: str  # LLVM's name and feature list for the processor.
    features: str = field(repr=False)

    @property
    def panel(self) -> int:
        """Weight rows that are interleaved: two registers' worth."""
        return 2 * self.lanes


@cache
def host_isa() -> Isa:
    features = llvm.get_host_cpu_features()
    processor = llvm.get_host_cpu_name(), features.flatten()
    if all(map(features.get, ("avx512vnni", "avx512bw", "avx512vl"))):
        return Isa("vnni", 16, 6, False, *processor)
    if all(map(features.get, ("avx2", "fma", "f16c"))):
        return Isa("pairs", 8, 4, True, *processor)
    return Isa("plain", 4, 4, True, *processor)
