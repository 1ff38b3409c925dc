"""Turns a plan into tapes of kernel addresses and arguments. No Python runs inside a step."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deltaloom.backends.cpu import library
from deltaloom.backends.cpu.footprint import KEPT_TAPES, CpuFootprint
from deltaloom.backends.cpu.isa import Isa
from deltaloom.backends.cpu.launches import Launch
from deltaloom.backends.cpu.loading import load_weights
from deltaloom.backends.cpu.memory import Memory, allocate
from deltaloom.backends.cpu.native import Function
from deltaloom.backends.cpu.team import Team
from deltaloom.backends.cpu.tiling import SEGMENT, TAPE_WORDS
from deltaloom.backends.host import HostProgram
from deltaloom.backends.timeline import Run, Timeline
from deltaloom.errors import PlanError
from deltaloom.formats.dtypes import COMMON_TYPES
from deltaloom.formats.tensor import Tensor
from deltaloom.plan.buffers import Role, Sizes
from deltaloom.plan.inputs import Extent
from deltaloom.plan.plan import Plan, Step
from deltaloom.progress import Progress, silent

# Rows of `TAPE_WORDS` words, the last of them empty, and then the arguments that they point to.
Tape = NDArray[np.int64]


class CpuProgram(HostProgram):
    """`isa` is this machine's unless given."""

    def __init__(
        self,
        plan: Plan,
        tensors: Mapping[str, Tensor],
        threads: int,
        progress: Progress = silent,
        isa: Isa | None = None,
        compiler_bytes: int | None = None,
    ) -> None:
        self._footprint = footprint = CpuFootprint.of(plan, threads, isa)
        self._isa = isa = footprint.isa
        self.plan = plan = footprint.fused.resized(plan.sizes)
        scratch_bytes = footprint.scratch_bytes(plan.sizes)

        weights = {name: tensors[name] for name, buffer in plan.used.items() if buffer.role is Role.WEIGHT}
        dtypes = {*COMMON_TYPES, *(tensor.dtype for tensor in weights.values())}  # The rest would double a first start.
        library.prepare(isa, dtypes, threads, progress, compiler_bytes)
        if plan.trained:
            variants = dict.fromkeys(how.variant for how in footprint.fullest_launches(plan.sizes))
            library.require(isa, variants, threads, progress, compiler_bytes)
        self.numerics = f"cpu {isa.dot} {isa.lanes} {library.source_hash(isa)}"
        self._memory = Memory(footprint.blocks, plan.sizes)
        load_weights(isa, self._memory, weights, threads, progress)
        self._new_team = partial(Team, isa, threads, scratch_bytes)
        self._team = self._new_team()
        self._runs: list[Run] | None = None  # While it is timed.
        self._blank_tapes = list(allocate(footprint.tape_bytes).view(np.int64).reshape(KEPT_TAPES, -1, TAPE_WORDS))
        self._tapes: dict[Extent, tuple[Tape, list[Step]]] = {}  # The least recently used comes first.
        self._packed: dict[tuple[Step, str], tuple[Function, list[int]]] = {}

    def view(self, name: str) -> NDArray[Any]:
        return self._memory.view(name)

    def run(self, extent: Extent) -> None:
        if not self._team.close.alive:
            raise PlanError("the program is closed")
        # Decode repeats one extent, but for its length, which matters only by the segment.
        shape = replace(extent, longest=-(-extent.longest // SEGMENT) * SEGMENT, attended=0)
        if (kept := self._tapes.pop(shape, None)) is None:
            if not self._blank_tapes:
                self._blank_tapes.append(self._tapes.pop(next(iter(self._tapes)))[0])
            steps = self._record(shape, self._blank_tapes[-1])
            kept = self._blank_tapes.pop(), steps
        self._tapes[shape] = tape, steps = kept
        self._team.run(tape)
        if self._runs is not None:
            self._runs.append(Run(extent, steps))

    def time(self, work: Callable[[], object]) -> Timeline:
        self._team.close()
        self._team = logged = self._new_team(logged=True)
        runs = self._runs = []
        try:
            work()
        finally:
            self._runs = None
            if logged.close.alive:
                self._team = self._new_team()
                logged.close()
        return Timeline("cpu", self._footprint, self.plan, runs, logged.tracks())

    def close(self) -> None:
        if self._team.close.alive:
            self._team.close()
            del self._memory, self._tapes, self._blank_tapes

    def _record(self, extent: Extent, tape: Tape) -> list[Step]:
        """Returns the step of each entry."""
        arguments = tape[len(self.plan.steps) + 1 :].reshape(-1)
        address = arguments.ctypes.data
        entries: list[list[int]] = []
        steps: list[Step] = []
        words: list[int] = []
        launches: dict[Step, tuple[Launch, Sizes]] = {}
        for stage in (stage for stage in self._footprint.blocks.stages if stage[0].phase == extent.phase):
            calls = []
            for step in stage:
                if (exemplar := self.plan.exemplars[step]) not in launches:
                    launches[exemplar] = self._footprint.launch(self.plan, exemplar, extent)
                how, variables = launches[exemplar]
                if how.items:
                    function, packed = self._pack(step, how, variables)
                    calls.append([function.address, address + 8 * len(words), how.items, how.split])
                    steps.append(step)
                    words += packed
            items, end = sum(call[2] for call in calls), len(entries) + len(calls)
            entries += [[*call, items, end] for call in calls]
        arguments[: len(words)] = words
        tape[: len(entries) + 1] = [*entries, [0] * TAPE_WORDS]
        return steps

    def _pack(self, step: Step, how: Launch, variables: Sizes) -> tuple[Function, list[int]]:
        """A step's arguments. Only its integers change from one extent to the next, so the rest is packed once."""
        numbers = {**variables, **step.params, **how.extra}
        numbers |= {name: library.function(self._isa, callee).address for name, callee in how.callees.items()}
        if (key := (step, how.variant.kernel)) not in self._packed:
            function = library.function(self._isa, how.variant)
            ports = dict.fromkeys(parameter.name for parameter in function.parameters if parameter.kind == "view")
            ports |= {port.name: self._memory.arrays[self.plan.owner(name).name] for port, name in step.bound()}
            self._packed[key] = function, function.pack(numbers | ports)
        function, words = self._packed[key]
        for name, at in function.integers:
            words[at] = int(numbers[name])
        return function, words
