"""The instruction sets that the vector layer lowers to, and the tile shape that suits each."""

from dataclasses import dataclass, field
from functools import cache
from typing import Literal

import llvmlite.binding as llvm
from numpy._core._multiarray_umath import __cpu_features__

# How bytes are multiplied. On x86, "pairs" sums in 16 bits (vpmaddubsw) and "vnni" in 32 (vpdpbusd). "sdot" is NEON's
# product of signed bytes, and "plain" is portable IR.
Dot = Literal["pairs", "vnni", "sdot", "plain"]


@dataclass(frozen=True)
class Streaming:
    """How a product of few rows reads its matrix. It changes no result."""

    streams: int  # Distant panels that are read side by side.
    prefetch_bytes: int  # How far ahead in each, to cover the latency of memory.
    most_rows: int  # With more, it pays to unpack each panel first.


ZEN_3 = Streaming(2, 1536, 12)  # A core fetches a quarter more from two runs of memory than from one.
ZEN_5 = Streaming(1, 6144, 36)


@dataclass(frozen=True)
class Isa:
    dot: Dot
    lanes: int  # 32-bit lanes in a register.
    tile_rows: int  # Rows of activations that one matmul tile keeps in registers.
    signed_bytes: bool  # Whether 8-bit weights are multiplied as signed numbers. VNNI has no such instruction.
    cpu: str  # LLVM's name and feature list for the processor.
    features: str = field(repr=False)
    streaming: Streaming = ZEN_3
    triple: str = field(default_factory=llvm.get_process_triple, repr=False)

    @property
    def family(self) -> str:
        """Such as "x86_64" or "aarch64"."""
        return self.triple.partition("-")[0].replace("arm64", "aarch64")

    @property
    def panel(self) -> int:
        """Weight rows that are interleaved: two registers' worth."""
        return 2 * self.lanes


@cache
def host_isa() -> Isa:
    features, cpu = llvm.get_host_cpu_features(), llvm.get_host_cpu_name()
    # LLVM does not list the dot product on Linux, and lists nothing on macOS. NumPy asks the system.
    if cpu.startswith("apple-m") or __cpu_features__.get("ASIMDDP"):
        return Isa("sdot", 4, 4, True, cpu, llvm.FeatureMap(features, dotprod=True).flatten())
    processor = cpu, features.flatten()
    if all(map(features.get, ("avx512vnni", "avx512bw", "avx512vl"))):
        return Isa("vnni", 16, 6, False, *processor, ZEN_5)
    if all(map(features.get, ("avx2", "fma", "f16c"))):
        return Isa("vnni", 8, 4, False, *processor) if features.get("avxvnni") else Isa("pairs", 8, 4, True, *processor)
    return Isa("plain", 4, 4, True, *processor)
