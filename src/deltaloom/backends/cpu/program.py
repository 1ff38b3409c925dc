"""Turns a plan into tapes of kernel addresses and arguments. No Python runs inside a step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deltaloom.backends.cpu import library
from deltaloom.backends.cpu.fusion import fuse
from deltaloom.backends.cpu.isa import Isa, host_isa
from deltaloom.backends.cpu.launches import Launch, launch
from deltaloom.backends.cpu.loading import load_weights
from deltaloom.backends.cpu.memory import Memory
from deltaloom.backends.cpu.team import Team
from deltaloom.backends.cpu.tiling import SEGMENT, TAPE_WORDS
from deltaloom.backends.program import Progress, silent
from deltaloom.errors import PlanError
from deltaloom.formats.tensor import Tensor
from deltaloom.plan.arena import lay_out, stages
from deltaloom.plan.buffers import Role
from deltaloom.plan.inputs import Extent
from deltaloom.plan.plan import Plan, Step

KEPT_TAPES = 32


@dataclass(frozen=True)
class Tape:
    """Rows of `TAPE_WORDS` words, which point into `arguments`. The last row is empty."""

    entries: NDArray[np.int64]
    arguments: list[NDArray[np.int64]]


class CpuProgram:
    """`isa` is this machine's unless given."""

    def __init__(
        self,
        plan: Plan,
        tensors: Mapping[str, Tensor],
        threads: int,
        progress: Progress = silent,
        isa: Isa | None = None,
    ) -> None:
        self._isa, self._threads = isa or host_isa(), threads
        self.plan = plan = fuse(plan, self._isa)
        self._stages = stages(plan)
        rows, context = plan.sizes["rows"], plan.sizes["context"]
        fullest = Extent(rows, plan.sizes["sequences"], plan.sizes["outputs"], context, rows * context)
        scratch_bytes = max(self._launch(step, fullest)[0].scratch_bytes for step in plan.steps)
        self._tapes: dict[Extent, Tape] = {}

        library.prepare(self._isa, threads, progress)
        self._memory = Memory(self._isa, plan, lay_out(plan, self._stages))
        weights = {name: tensors[name] for name, buffer in plan.used.items() if buffer.role is Role.WEIGHT}
        load_weights(self._isa, self._memory, weights, threads, progress)
        self._team = Team(self._isa, threads, scratch_bytes)

    def view(self, name: str) -> NDArray[Any]:
        return self._memory.view(name)

    def run(self, extent: Extent) -> None:
        if not self._team.close.alive:
            raise PlanError("the program is closed")
        # Decode repeats one extent, but for its length, which matters only by the segment.
        extent = replace(extent, longest=-(-extent.longest // SEGMENT) * SEGMENT, attended=0)
        self._tapes[extent] = tape = self._tapes.pop(extent, None) or self._record(extent)
        if len(self._tapes) > KEPT_TAPES:
            del self._tapes[next(iter(self._tapes))]
        self._team.run(tape.entries)

    def close(self) -> None:
        if self._team.close.alive:
            self._team.close()
            del self._memory

    def _launch(self, step: Step, extent: Extent) -> tuple[Launch, dict[str, int]]:
        variables = self.plan.variables(step, extent)
        dtype = self.plan.buffers[step.bindings["y"]].dtype if step.kernel.name == "quantize" else self.plan.dtype(step)
        return launch(self._isa, self._threads, step.kernel.name, dtype, variables), variables

    def _record(self, extent: Extent) -> Tape:
        entries: list[list[int]] = []
        arguments = []
        for stage in self._stages:
            calls = []
            for step in stage:
                how, variables = self._launch(step, extent)
                if how.items:
                    function = library.function(self._isa, how.variant)
                    ports = dict.fromkeys(port.name for port in step.kernel.ports)
                    ports |= {port.name: self._memory.arrays[self.plan.owner(name).name] for port, name in step.bound()}
                    arguments.append(
                        np.array(function.pack({**variables, **step.params, **how.extra, **ports}), np.int64)
                    )
                    calls.append([function.address, arguments[-1].ctypes.data, how.items, how.split])
            items, end = sum(call[2] for call in calls), len(entries) + len(calls)
            entries += [[*call, items, end] for call in calls]
        return Tape(np.array([*entries, [0] * TAPE_WORDS], np.int64), arguments)
