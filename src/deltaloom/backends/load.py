"""Chooses a back end by name. Each is imported only when chosen."""

from collections.abc import Mapping

from deltaloom.backends.footprint import Footprint
from deltaloom.backends.program import Program, Progress, silent
from deltaloom.formats.tensor import Tensor
from deltaloom.options import Device
from deltaloom.plan.plan import Plan


def choose_device(device: Device) -> Device:
    return "cpu" if device == "auto" else device


def footprint_of(device: Device, plan: Plan, threads: int) -> Footprint:
    """Loads and compiles nothing."""
    if device == "reference":
        from deltaloom.backends.reference.footprint import ReferenceFootprint

        return ReferenceFootprint(plan)
    from deltaloom.backends.cpu.footprint import CpuFootprint

    return CpuFootprint.of(plan, threads)


def load_program(
    device: Device,
    plan: Plan,
    tensors: Mapping[str, Tensor],
    threads: int,
    progress: Progress = silent,
    compiler_bytes: int | None = None,
) -> Program:
    """`compiler_bytes` limits the memory of the processes that compile kernels on a first start."""
    if device == "reference":
        from deltaloom.backends.reference.program import ReferenceProgram

        return ReferenceProgram(plan, tensors)
    from deltaloom.backends.cpu.program import CpuProgram

    return CpuProgram(plan, tensors, threads, progress, compiler_bytes=compiler_bytes)
