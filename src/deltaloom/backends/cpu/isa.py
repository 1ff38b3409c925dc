"""The instruction sets that the vector layer lowers to, and the tile shape that suits each."""

from dataclasses import dataclass, field
from functools import cache
from typing import Literal

import llvmlite.binding as llvm

# How bytes are multiplied. "pairs" sums in 16 bits (vpmaddubsw), "vnni" in 32 (vpdpbusd), "plain" is portable IR.
Dot = Literal["pairs", "vnni", "plain"]


@dataclass(frozen=True)
class Streaming:
    """How a product of few rows reads its matrix. It changes no result."""

    streams: int  # Distant panels that are read side by side.
    prefetch_bytes: int  # How far ahead in each, to cover the latency of memory.
    most_rows: int  # With more, it pays to unpack each panel first.


ZEN_3 = Streaming(2, 1536, 12)  # A core fetches a quarter more from two runs of memory than from one.
ZEN_5 = Streaming(1, 6144, 64)


@dataclass(frozen=True)
class Isa:
    dot: Dot
    lanes: int  # 32-bit lanes in a register.
    tile_rows: int  # Rows of activations that one matmul tile keeps in registers.
    signed_bytes: bool  # Whether 8-bit weights are multiplied as signed numbers. VNNI has no such instruction.
    cpu: str  # LLVM's name and feature list for the processor.
    features: str = field(repr=False)
    streaming: Streaming = ZEN_3

    @property
    def panel(self) -> int:
        """Weight rows that are interleaved: two registers' worth."""
        return 2 * self.lanes


@cache
def host_isa() -> Isa:
    features = llvm.get_host_cpu_features()
    processor = llvm.get_host_cpu_name(), features.flatten()
    if all(map(features.get, ("avx512vnni", "avx512bw", "avx512vl"))):
        return Isa("vnni", 16, 6, False, *processor, ZEN_5)
    if all(map(features.get, ("avx2", "fma", "f16c"))):
        return Isa("pairs", 8, 4, True, *processor)
    return Isa("plain", 4, 4, True, *processor)
