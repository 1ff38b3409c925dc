"""Turns a plan into tapes of kernel addresses and arguments. No Python runs inside a step."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deltaloom.backends.cpu import library
from deltaloom.backends.cpu.footprint import KEPT_TAPES, CpuFootprint
from deltaloom.backends.cpu.isa import Isa
from deltaloom.backends.cpu.loading import load_weights
from deltaloom.backends.cpu.memory import Memory, allocate
from deltaloom.backends.cpu.team import Team
from deltaloom.backends.cpu.tiling import SEGMENT, TAPE_WORDS
from deltaloom.backends.program import Progress, silent
from deltaloom.errors import PlanError
from deltaloom.formats.tensor import Tensor
from deltaloom.plan.buffers import Role
from deltaloom.plan.inputs import Extent
from deltaloom.plan.plan import Plan

# Rows of `TAPE_WORDS` words, the last of them empty, and then the arguments that they point to.
Tape = NDArray[np.int64]


class CpuProgram:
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

        library.prepare(isa, threads, progress, compiler_bytes)
        self.numerics = f"cpu {isa.dot} {isa.lanes} {library.source_hash(isa)}"
        self._memory = Memory(footprint.blocks, plan.sizes)
        weights = {name: tensors[name] for name, buffer in plan.used.items() if buffer.role is Role.WEIGHT}
        load_weights(isa, self._memory, weights, threads, progress)
        self._team = Team(isa, threads, scratch_bytes)
        self._blank_tapes = list(allocate(footprint.tape_bytes).view(np.int64).reshape(KEPT_TAPES, -1, TAPE_WORDS))
        self._tapes: dict[Extent, Tape] = {}  # The least recently used comes first.

    def view(self, name: str) -> NDArray[Any]:
        return self._memory.view(name)

    def run(self, extent: Extent) -> None:
        if not self._team.close.alive:
            raise PlanError("the program is closed")
        # Decode repeats one extent, but for its length, which matters only by the segment.
        extent = replace(extent, longest=-(-extent.longest // SEGMENT) * SEGMENT, attended=0)
        if (tape := self._tapes.pop(extent, None)) is None:
            if not self._blank_tapes:
                self._blank_tapes.append(self._tapes.pop(next(iter(self._tapes))))
            self._record(extent, self._blank_tapes[-1])
            tape = self._blank_tapes.pop()
        self._tapes[extent] = tape
        self._team.run(tape)

    def close(self) -> None:
        if self._team.close.alive:
            self._team.close()
            del self._memory, self._tapes, self._blank_tapes

    def _record(self, extent: Extent, tape: Tape) -> None:
        arguments = tape[len(self.plan.steps) + 1 :].reshape(-1)
        address = arguments.ctypes.data
        entries: list[list[int]] = []
        words: list[int] = []
        for stage in self._footprint.blocks.stages:
            calls = []
            for step in stage:
                how, variables = self._footprint.launch(self.plan, step, extent)
                if how.items:
                    function = library.function(self._isa, how.variant)
                    ports = dict.fromkeys(port.name for port in step.kernel.ports)
                    ports |= {port.name: self._memory.arrays[self.plan.owner(name).name] for port, name in step.bound()}
                    calls.append([function.address, address + 8 * len(words), how.items, how.split])
                    words += function.pack({**variables, **step.params, **how.extra, **ports})
            items, end = sum(call[2] for call in calls), len(entries) + len(calls)
            entries += [[*call, items, end] for call in calls]
        arguments[: len(words)] = words
        tape[: len(entries) + 1] = [*entries, [0] * TAPE_WORDS]
