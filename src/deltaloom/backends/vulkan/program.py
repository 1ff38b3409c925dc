"""Runs a plan on a GPU. A run is one submission and one small read-back, and everything else stays on the device."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache
from time import perf_counter_ns
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deltaloom.backends.program import Span
from deltaloom.backends.timeline import Timeline
from deltaloom.backends.vulkan import shaders
from deltaloom.backends.vulkan.device import Dispatch, Gpu
from deltaloom.backends.vulkan.footprint import VulkanFootprint
from deltaloom.backends.vulkan.launches import Batch, launches
from deltaloom.backends.vulkan.memory import Memory
from deltaloom.backends.vulkan.stopwatch import Stopwatch
from deltaloom.backends.vulkan.tally import VulkanTally
from deltaloom.errors import PlanError
from deltaloom.formats.tensor import Tensor
from deltaloom.plan.inputs import PAGE_TOKENS, TENTATIVE, Extent, Phase
from deltaloom.plan.plan import Plan
from deltaloom.progress import Progress, silent

TASK = "Preparing shaders"
KEPT_TAPES = 64
KEPT_COMMANDS = 8  # With drafting, runs of a few shapes take turns.


def numerics(gpu: Gpu) -> str:
    return f"vulkan {gpu.identity} {shaders.source_hash()}"


class VulkanProgram:
    def __init__(self, plan: Plan, tensors: Mapping[str, Tensor], gpu: Gpu, progress: Progress = silent) -> None:
        self.plan, self.numerics, self._gpu = plan, numerics(gpu), gpu
        self._footprint = footprint = VulkanFootprint.of(plan, gpu)
        fused = footprint.fused.resized(plan.sizes)
        self._launches = [(step, launch) for step in fused.steps for launch in launches(fused, step, gpu.tuning)]
        self._listing = {step.phase for step in fused.steps if "shortlist" in step.bindings}
        self._memory = Memory(footprint, plan.sizes)
        self._readable = gpu.readable(footprint.readback_bytes(plan.sizes))
        self._kernel, self._tape = cache(self._bind), lru_cache(KEPT_TAPES)(self._dispatches)
        self._ready: dict[tuple[Batch, Phase], Any] = {}  # Commands for the next run of each shape, the oldest first.
        self._results: NDArray[np.uint32] = np.zeros(1, np.uint32)
        self._tally: VulkanTally | None = None
        self._stopwatch: Stopwatch | None = None
        self._runs = 0
        self._closed = False
        try:
            self._stamp = shaders.bind(gpu, "stamp", {}, self._memory.scratch, self._memory.counts).over(1)
            self._memory.load(tensors, progress)
            for index in range(len(self._launches) * gpu.tuning.eager):
                self._kernel(index)
                progress(TASK, index + 1, len(self._launches))
        except BaseException:
            self.close()
            raise

    def view(self, name: str) -> NDArray[Any]:
        return self._memory.views[name]

    def run(self, extent: Extent) -> None:
        if self._closed:
            raise PlanError("the program is closed")
        gpu, views = self._gpu, self._memory.views
        tentative = "carries" in views and bool(views["carries"][: extent.sequences, TENTATIVE].any())
        splits = min(-(-extent.longest // PAGE_TOKENS), gpu.tuning.splits)
        shape = Batch(extent.rows, extent.outputs, extent.sequences, splits, tentative), extent.phase
        self._runs = self._runs % 2**31 + 1
        counts = {**self.plan.sizes, **extent.sizes(), "run": self._runs}
        self._memory.send_inputs(counts, shortlist=extent.phase in self._listing)
        dispatches, pieces = self._tally.errands() if self._tally else ([], [])
        nbytes = 4 + 8 * extent.outputs
        errands = [gpu.record(dispatches, pieces, self._readable, nbytes)] if dispatches or pieces else []
        commands = self._ready.pop(shape, None) or self._record(*shape)
        submitted = perf_counter_ns()
        gpu.submit(*errands, commands)
        self._ready[shape] = self._record(*shape)  # While the GPU works. Steps tend to repeat.
        # A timed run has a pass for each dispatch, and on Metal about 1,300 unsent passes lose the device.
        if len(self._ready) > (1 if self._stopwatch else KEPT_COMMANDS):
            del self._ready[next(iter(self._ready))]
        fetched = gpu.fetch(self._readable, nbytes + sum(piece.size for piece in pieces))
        self._results = fetched[:nbytes].view(np.uint32)
        with gpu.working():
            if self._results[0] != self._runs:  # A lost device may report success, and leave an earlier run's tokens.
                raise RuntimeError("it did not finish a step")
        if self._stopwatch:
            self._stopwatch.note(extent, [self._launches[index][0] for index in self._tape(*shape)], submitted)
        if self._tally:
            self._tally.receive(fetched[nbytes:])

    def time(self, work: Callable[[], object]) -> Timeline:
        self._stopwatch = stopwatch = Stopwatch(self._gpu)
        self._ready.clear()
        try:
            work()
        finally:
            self._stopwatch = None
            self._ready.clear()
        plan = self._footprint.fused.resized(self.plan.sizes)
        return Timeline("vulkan", self._footprint, plan, stopwatch.runs, [stopwatch.track()])

    def drawn(self, outputs: int) -> tuple[list[int], list[float]]:
        tokens, logits = self._results[1:].reshape(2, outputs)
        return tokens.tolist(), logits.view(np.float32).tolist()

    def tally(self, leaders: int) -> VulkanTally:
        self._tally = VulkanTally(self._gpu, self._memory, self.plan.sizes["vocab"], leaders)
        return self._tally

    def read(self, span: Span) -> NDArray[Any]:
        return self._memory.read(span)

    def write(self, span: Span, values: NDArray[Any]) -> None:
        self._memory.write(span, values)

    def copy(self, spans: Iterable[tuple[Span, int]]) -> None:
        self._memory.copy(spans)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._ready.clear()
            self._memory.free()
            self._readable.destroy()

    def _record(self, batch: Batch, phase: Phase) -> Any:
        memory = self._memory
        results = [*memory.scratch["stamp"].ranges(0, 4)]
        if "sampled" in memory.blocks:
            for block in memory.blocks["sampled"], memory.scratch["token_logits"]:
                results += block.ranges(0, 4 * batch.outputs)
        dispatches = [*self._tape(batch, phase).values(), self._stamp]
        queries = self._stopwatch.queries if self._stopwatch else None
        return self._gpu.record(dispatches, results, self._readable, queries=queries)

    def _dispatches(self, batch: Batch, phase: Phase) -> dict[int, Dispatch]:
        """By the index of each one's launch."""
        grids = {
            index: launch.grid(batch) for index, (step, launch) in enumerate(self._launches) if step.phase == phase
        }
        return {index: self._kernel(index).over(*grid) for index, grid in grids.items() if all(grid)}

    def _bind(self, index: int) -> shaders.Kernel:
        step, launch = self._launches[index]
        ports = {port: self._memory.scratch[port] for port in launch.scratch}
        ports |= {port.name: self._memory.blocks[self.plan.owner(name).name] for port, name in step.bound()}
        ports |= {port: ports[other] for port, other in launch.renamed.items() if other in ports}
        return shaders.bind(self._gpu, launch.shader, launch.settings, ports, self._memory.counts)
