"""Builds small plans with their data, and runs them on any back end."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deltaloom.backends.cpu.isa import ZEN_3, Isa, Streaming, host_isa
from deltaloom.backends.cpu.program import CpuProgram
from deltaloom.backends.program import Program, Span
from deltaloom.backends.reference.program import ReferenceProgram
from deltaloom.backends.step import Chunk, write_batch
from deltaloom.backends.vulkan.device import default_gpu
from deltaloom.backends.vulkan.program import VulkanProgram
from deltaloom.formats.dtypes import F32
from deltaloom.formats.tensor import NUMPY_TYPES, Tensor
from deltaloom.plan.buffers import Buffer, Dim, Role
from deltaloom.plan.builder import Builder, Stash, State, Weight
from deltaloom.plan.contract import KernelSpec
from deltaloom.plan.inputs import PAGE_TOKENS, ROWS, STASH_ROWS, STASHES, Capacity
from deltaloom.plan.plan import Plan

Backend = Callable[..., Program]  # Takes a plan, its tensors and, optionally, a number of threads.
Batch = Sequence[Chunk]
Results = dict[str, NDArray[Any]]
DEPTH, LISTED = 5, 45
ONE_STREAM = Streaming(1, 6144, 12)  # Few enough rows for small cases to reach both kinds of product.

# The last has the tiles, zero points and 32-bit sums of AVX-512 VNNI in portable IR, so any processor can check them.
ISAS = {
    "host": host_isa(),
    "plain": replace(host_isa(), dot="plain", lanes=4, tile_rows=4, signed_bytes=True, streaming=ZEN_3),
    "emulated-vnni": replace(host_isa(), dot="plain", lanes=16, tile_rows=6, signed_bytes=False, streaming=ONE_STREAM),
}
TESTED_ISAS = list(ISAS)
if (host_isa().dot, host_isa().lanes) == ("vnni", 16):  # It needs no emulation, and can run the code of AVX2.
    ISAS["avx2"], TESTED_ISAS[-1] = Isa("pairs", 8, 4, True, "haswell", ""), "avx2"


def reference(plan: Plan, tensors: Mapping[str, Tensor], threads: int = 1) -> Program:
    return ReferenceProgram(plan, tensors)


def on_cpu(isa: str) -> Backend:
    return lambda plan, tensors, threads=2: CpuProgram(plan, tensors, threads, isa=ISAS[isa])


def on_vulkan(plan: Plan, tensors: Mapping[str, Tensor], threads: int = 1) -> Program:
    return VulkanProgram(plan, tensors, default_gpu())


# Every entry is held to the reference by the whole suite.
BACKENDS: dict[str, Backend] = {f"cpu-{isa}": on_cpu(isa) for isa in TESTED_ISAS} | {"vulkan": on_vulkan}


def fetch(program: Program, name: str) -> NDArray[Any]:
    """A copy of an output, a state or a stash, in the plan's shape."""
    shape = program.plan.buffers[name].extents(program.plan.sizes)
    return program.read(Span(name, 0, math.prod(shape))).reshape(shape).copy()


def fill(program: Program, name: str, values: Any) -> None:
    buffer = program.plan.buffers[name]
    whole = np.broadcast_to(np.asarray(values, NUMPY_TYPES[buffer.dtype]), buffer.extents(program.plan.sizes))
    program.write(Span(name, 0, whole.size), whole.flatten())


def fixed(size: int) -> Dim:
    return Dim("one") * size


def single_chunks(*row_counts: int) -> list[Batch]:
    """A step for each count, for kernels that have no state."""
    return [[Chunk(0, 0, [0] * rows, range(-(-rows // PAGE_TOKENS)))] for rows in row_counts]


class Net:
    """A plan under construction, with its seeded data and the batches to run it on.

    With `exposed`, every step's result is an output, which leaves a back end nothing to fuse.
    """

    def __init__(self, batches: Sequence[Batch], vocab: int = 1, *, exposed: bool = False) -> None:
        chunks = [chunk for batch in batches for chunk in batch]
        row_counts = [sum(len(chunk.tokens) for chunk in batch) for batch in batches]
        self.capacity = Capacity(
            context=max(chunk.position + len(chunk.tokens) for chunk in chunks),
            slots=max(chunk.slot for chunk in chunks) + 2,
            pages=max(page for chunk in chunks for page in chunk.pages) + 2,
            rows=max(row_counts) + 1,
            outputs=max(sum(len(chunk.draws) for chunk in batch) for batch in batches) + 1,
            depth=DEPTH * any(chunk.carry.tentative or chunk.carry.pending for chunk in chunks),
            shortlist=LISTED,
        )
        self.batches, self.rows = batches, sum(row_counts)
        self.random = np.random.default_rng(0)
        self._tensors: dict[str, Tensor] = {}
        self._inputs: Results = {}
        self._states: Results = {}
        self._builder = Builder(self.capacity.sizes() | {"vocab": vocab}, self._tensors, {})
        self._exposed, self._steps = exposed, 0

    def __call__(self, kernel: KernelSpec, output: str | None = None, **arguments: Any) -> Buffer:
        self._steps += 1
        return self._builder(kernel, output=output or (f"step{self._steps}" if self._exposed else None), **arguments)

    def store(self, kernel: KernelSpec, **arguments: Any) -> None:
        self._builder.store(kernel, **arguments)

    def normal(self, *shape: int, scale: float = 1.0) -> NDArray[np.float32]:
        return self.random.standard_normal(shape, np.float32) * np.float32(scale)

    def input(self, values: NDArray[Any] | int, rows: Dim = ROWS) -> Buffer:
        """An input whose rows the steps use up in turn. A width stands for seeded values."""
        name = f"input{len(self._inputs)}"
        self._inputs[name] = self.normal(self.rows, values) if isinstance(values, int) else values
        return Buffer(name, Role.INPUT, F32, (rows, fixed(self._inputs[name].shape[1])))

    def weight(self, values: Tensor | NDArray[Any]) -> Weight:
        name = f"weight{len(self._tensors)}"
        self._tensors[name] = values if isinstance(values, Tensor) else Tensor.of(name, values)
        return Weight(name, tuple(map(fixed, values.shape)))

    def state(self, name: str, initial: NDArray[Any]) -> State:
        self._states[name] = initial
        return State(name, tuple(map(fixed, initial.shape)))

    def stash(self, name: str, width: int, scale: float = 1.0) -> Stash:
        """Seeded, so that a first step may have pending rows."""
        if self.capacity.depth:
            sizes = self.capacity.sizes()
            self._states[name] = self.normal(sizes["stashes"], sizes["stash_rows"], width, scale=scale)
        return Stash(name, (STASHES, STASH_ROWS, fixed(width)))

    def plan(self) -> Plan:
        return self._builder.plan()

    def load(self, backend: Backend, threads: int = 2) -> Program:
        program = backend(self.plan(), self._tensors, threads)
        for name, initial in self._states.items():
            fill(program, name, initial)
        return program

    def run(self, backend: Backend, threads: int = 2) -> Results:
        """Each output as [steps, ...], and each final state, all at full capacity.

        Rows that a batch does not use hold NaN, so a kernel that reads or writes too far changes the results.
        """
        plan = self.plan()
        outputs = {name: [] for name, buffer in plan.used.items() if buffer.role is Role.OUTPUT}
        used = dict.fromkeys(self._inputs, 0)
        with closing(self.load(backend, threads)) as program:
            for batch in self.batches:
                extent = write_batch(program, batch)
                for name, values in self._inputs.items():
                    rows = plan.buffers[name].shape[0].size(extent.sizes())
                    program.view(name)[:rows] = values[used[name] : used[name] + rows]
                    program.view(name)[rows:] = np.nan
                    used[name] += rows
                if "shortlist" in plan.used:  # Each step changes a part of it.
                    listed = np.random.default_rng(extent.rows).integers(plan.sizes["vocab"], size=LISTED)
                    program.view("shortlist")[extent.rows :] = listed[extent.rows :]
                for name in outputs:
                    fill(program, name, np.nan if plan.buffers[name].dtype == F32 else -1)
                program.run(extent)
                for name, steps in outputs.items():
                    steps.append(fetch(program, name))
            results = {name: fetch(program, name) for name in self._states}
        return results | {name: np.stack(steps) for name, steps in outputs.items()}


def apply(backend: Backend, kernel: KernelSpec, **inputs: NDArray[Any]) -> NDArray[Any]:
    """One step of a kernel without state. Matrices are its inputs, and vectors its weights."""
    net = Net(single_chunks(rows := len(inputs["x"])))
    net(kernel, "y", **{port: net.input(x) if x.ndim == 2 else net.weight(x) for port, x in inputs.items()})
    return net.run(backend)["y"][0, :rows]


def assert_same_bits(actual: NDArray[Any], expected: NDArray[Any], name: str = "") -> None:
    words = f"u{expected.itemsize}"
    np.testing.assert_array_equal(actual.view(words), expected.view(words), name, strict=True)
