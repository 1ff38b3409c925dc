"""Measures how fast a GPU reads its memory and multiplies, by its own clock."""

import numpy as np

from deltaloom.backends.vulkan import shaders
from deltaloom.backends.vulkan.device import Dispatch, Gpu
from deltaloom.backends.vulkan.stopwatch import Stopwatch

THREADS, LOADS = 256, 16
SUMS, TURNS = 16, 256
PASSES = 4
# Enough to fill a large GPU for a millisecond, and to outgrow its caches. Any other device gets a sixteenth.
READ_BYTES, GROUPS = 512 << 20, 4096


def peak_rates(gpu: Gpu) -> tuple[float, float, float]:
    """Bytes read, int8 operations and float32 operations, each in a second."""
    nbytes, groups = (READ_BYTES, GROUPS) if gpu.is_discrete else (READ_BYTES // 16, GROUPS // 16)
    stopwatch, ports = Stopwatch(gpu), {"x": gpu.allocate(nbytes), "y": gpu.allocate(16)}
    counts = gpu.allocate(16).shards[0]

    def seconds(dispatch: Dispatch) -> float:
        gpu.submit(gpu.record([dispatch] * PASSES, queries=stopwatch.queries))
        return max(int(np.diff(stopwatch.read(PASSES))[::2].min()), 1) / 1e9

    def multiplying(*, int8: bool) -> float:
        kernel = shaders.bind(
            gpu, "peak", {"threads": THREADS, "sums": SUMS, "turns": TURNS, "int8": int8}, ports, counts
        )
        return (8 if int8 else 2) * groups * THREADS * SUMS * TURNS / seconds(kernel.over(groups))

    try:
        reader = shaders.bind(gpu, "bandwidth", {"threads": THREADS, "loads": LOADS}, ports, counts)
        bandwidth = nbytes / seconds(reader.over(nbytes // (THREADS * LOADS * 16)))
        return bandwidth, multiplying(int8=True), multiplying(int8=False)
    finally:
        ports["x"].free()
