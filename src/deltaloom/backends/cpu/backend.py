"""`--device cpu`."""

from collections.abc import Mapping

from deltaloom.backends.backend import Backend
from deltaloom.backends.cpu.footprint import CpuFootprint
from deltaloom.backends.cpu.isa import host_isa
from deltaloom.backends.cpu.program import CpuProgram
from deltaloom.backends.footprint import Footprint
from deltaloom.backends.program import Program
from deltaloom.formats.tensor import Tensor
from deltaloom.plan.plan import Plan
from deltaloom.progress import Progress


class CpuBackend(Backend):
    def describe(self) -> str:
        return f"cpu, {host_isa().cpu}, with {host_isa().dot} dot products"

    def footprint(self, plan: Plan, threads: int) -> Footprint:
        return CpuFootprint.of(plan, threads)

    def load(
        self, plan: Plan, tensors: Mapping[str, Tensor], threads: int, progress: Progress, compiler_bytes: int | None
    ) -> Program:
        return CpuProgram(plan, tensors, threads, progress, compiler_bytes=compiler_bytes)


BACKEND = CpuBackend()
