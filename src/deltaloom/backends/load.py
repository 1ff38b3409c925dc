"""Chooses a back end by name. Each is imported only when chosen."""

from collections.abc import Mapping

from deltaloom.backends.program import Program, Progress, silent
from deltaloom.formats.tensor import Tensor
from deltaloom.options import Device
from deltaloom.plan.plan import Plan


def load_program(
    device: Device, plan: Plan, tensors: Mapping[str, Tensor], threads: int, progress: Progress = silent
) -> Program:
    if device == "reference":
        from deltaloom.backends.reference.program import ReferenceProgram

        return ReferenceProgram(plan, tensors)
    from deltaloom.backends.cpu.program import CpuProgram

    return CpuProgram(plan, tensors, threads, progress)
