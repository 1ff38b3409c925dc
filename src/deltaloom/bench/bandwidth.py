"""The limit on decoding: how fast this machine reads memory, and how much a step must read."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from deltaloom.engine.fitter import full_capacity
from deltaloom.formats.checkpoint import ModelFiles
from deltaloom.machine import free_memory
from deltaloom.models.decoder import build_plan
from deltaloom.options import Kv
from deltaloom.plan.buffers import Role
from deltaloom.plan.inputs import Extent

THREAD_BYTES = 256 << 20  # Far more than any core's share of the last cache.
MOST_BYTES = 4 << 30
PASSES = 10
ROW = 4096  # Too short for BLAS to start threads of its own.


@dataclass(frozen=True)
class StepReads:
    """`total` is the plan's count for a decode step. Beside the weights it has state, KV and activations."""

    total: int
    weights: int


def step_reads(checkpoint: ModelFiles, length: int, kv: Kv = "f16") -> StepReads:
    """The bytes that decoding one token reads, where it is the last of `length`."""
    plan = build_plan(checkpoint.spec, checkpoint.tensors, full_capacity(length, slots=1), kv)
    extent, weights = Extent(rows=1, sequences=1, outputs=1, longest=length, attended=length), 0
    for step in plan.steps:
        for port, name in step.reads:
            if (buffer := plan.buffers[name]).role is Role.WEIGHT:
                part = port.touched and port.touched(plan.variables(step, extent))
                weights += buffer.dtype.size(part[0]) if part else buffer.nbytes(plan.sizes)
    return StepReads(plan.cost(extent).memory_read_bytes, weights)


def _one_stream(part: NDArray[np.float32]) -> None:
    part.view(np.int32).max()


def _two_streams(part: NDArray[np.float32]) -> None:
    """Some cores fetch more from two runs of memory at once, and the kernels make use of that."""
    np.vecdot(*part.reshape(2, -1, ROW))


def read_bandwidth(threads: int, passes: int = PASSES) -> float:
    """Bytes a second in the best of several passes, since a limit that is set too low would flatter us."""
    thread_bytes = min(THREAD_BYTES * threads, MOST_BYTES, free_memory() // 2) // threads
    words = thread_bytes // 4 // (2 * ROW) * (2 * ROW)  # Whole rows for each of two streams.
    with ThreadPoolExecutor(threads) as pool:
        # NumPy asks for huge pages for large arrays, and releases the GIL while it reads them.
        parts = list(pool.map(lambda _: np.ones(words, np.float32), range(threads)))
        times = []
        for read in (_one_stream, _two_streams) * passes:
            start = perf_counter()
            list(pool.map(read, parts))
            times.append(perf_counter() - start)
    return sum(part.nbytes for part in parts) / min(times)
