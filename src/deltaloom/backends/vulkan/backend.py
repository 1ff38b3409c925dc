"""`--device vulkan`."""

from collections.abc import Mapping

from deltaloom.backends.backend import Backend, Card
from deltaloom.backends.footprint import Footprint
from deltaloom.backends.program import Program
from deltaloom.backends.vulkan import selftest
from deltaloom.backends.vulkan.device import default_gpu
from deltaloom.backends.vulkan.footprint import VulkanFootprint
from deltaloom.backends.vulkan.peaks import peak_rates
from deltaloom.backends.vulkan.program import VulkanProgram
from deltaloom.formats.tensor import Tensor
from deltaloom.plan.plan import Plan
from deltaloom.progress import Progress


class VulkanBackend(Backend):
    def describe(self) -> str:
        return f"vulkan, {default_gpu().identity}"

    def footprint(self, plan: Plan, threads: int) -> Footprint:
        return VulkanFootprint.of(plan, default_gpu())

    def load(
        self, plan: Plan, tensors: Mapping[str, Tensor], threads: int, progress: Progress, compiler_bytes: int | None
    ) -> Program:
        return VulkanProgram(plan, tensors, default_gpu(), progress)

    def open_card(self, *, insist: bool) -> Card:
        selftest.require_sound(gpu := default_gpu(), insist=insist)
        return Card(gpu.name, gpu.free_bytes() if gpu.has_budget else None, gpu.is_discrete)

    def card_rates(self) -> tuple[float, float, float]:
        return peak_rates(default_gpu())


BACKEND = VulkanBackend()
