"""Chooses a back end by name. Each is imported only when chosen."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from deltaloom.backends.footprint import Footprint
from deltaloom.backends.program import Program
from deltaloom.errors import DeviceError
from deltaloom.formats.tensor import Tensor
from deltaloom.options import Device
from deltaloom.plan.plan import Plan
from deltaloom.progress import Progress, silent

_GPU_FILES = "dri/renderD*", "nvidia*", "dxg", "kgsl*", "mali*"  # Under /dev. On Linux, a GPU has one of them.


@dataclass(frozen=True)
class Card:
    """A GPU that works. `free_bytes` is None if its driver cannot be asked."""

    name: str
    free_bytes: int | None
    is_discrete: bool  # Any other uses the host's memory.


def has_real_gpu() -> bool:
    """A software driver does not count. Where there can be no GPU, this loads no library."""
    if not find_spec("wgpu") or (sys.platform == "linux" and not any(any(Path("/dev").glob(n)) for n in _GPU_FILES)):
        return False
    with suppress(DeviceError):
        from deltaloom.backends.vulkan.choice import best_adapter, is_software

        return not is_software(best_adapter())
    return False


def open_card(*, insist: bool) -> Card:
    """Raises a `DeviceError` that says why there is none. `insist` tries even one whose self-test once crashed."""
    from deltaloom.backends.selftest import require_sound
    from deltaloom.backends.vulkan.device import default_gpu

    require_sound(gpu := default_gpu(), insist=insist)
    return Card(gpu.name, gpu.free_bytes() if gpu.has_budget else None, gpu.is_discrete)


def describe_device(device: Device) -> str:
    """The hardware, and what selects the code for it."""
    if device == "vulkan":
        from deltaloom.backends.vulkan.device import default_gpu

        return f"vulkan, {default_gpu().identity}"
    if device == "cpu":
        from deltaloom.backends.cpu.isa import host_isa

        return f"cpu, {host_isa().cpu}, with {host_isa().dot} dot products"
    return device


def footprint_of(device: Device, plan: Plan, threads: int) -> Footprint:
    """Loads and compiles nothing."""
    if device == "reference":
        from deltaloom.backends.reference.footprint import ReferenceFootprint

        return ReferenceFootprint(plan)
    if device == "vulkan":
        from deltaloom.backends.vulkan.device import default_gpu
        from deltaloom.backends.vulkan.footprint import VulkanFootprint

        return VulkanFootprint.of(plan, default_gpu())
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
    if device == "vulkan":
        from deltaloom.backends.vulkan.device import default_gpu
        from deltaloom.backends.vulkan.program import VulkanProgram

        return VulkanProgram(plan, tensors, default_gpu(), progress)
    from deltaloom.backends.cpu.program import CpuProgram

    return CpuProgram(plan, tensors, threads, progress, compiler_bytes=compiler_bytes)
