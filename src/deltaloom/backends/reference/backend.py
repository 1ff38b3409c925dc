"""`--device reference`."""

from collections.abc import Mapping

from deltaloom.backends.backend import Backend
from deltaloom.backends.footprint import Footprint
from deltaloom.backends.program import Program
from deltaloom.backends.reference.footprint import ReferenceFootprint
from deltaloom.backends.reference.program import ReferenceProgram
from deltaloom.formats.tensor import Tensor
from deltaloom.plan.plan import Plan
from deltaloom.progress import Progress


class ReferenceBackend(Backend):
    def describe(self) -> str:
        return "reference"

    def footprint(self, plan: Plan, threads: int) -> Footprint:
        return ReferenceFootprint(plan)

    def load(
        self, plan: Plan, tensors: Mapping[str, Tensor], threads: int, progress: Progress, compiler_bytes: int | None
    ) -> Program:
        return ReferenceProgram(plan, tensors)


BACKEND = ReferenceBackend()
