"""Everything about a CPU program that is known before it loads: its fused plan, and the size of each allocation."""

from collections import Counter
from collections.abc import Iterator

from deltaloom.backends.cpu.fusion import fuse
from deltaloom.backends.cpu.isa import Isa, host_isa
from deltaloom.backends.cpu.launches import Launch, launch
from deltaloom.backends.cpu.loading import loader_bytes
from deltaloom.backends.cpu.memory import MemoryMap, whole_pages
from deltaloom.backends.cpu.team import control_bytes
from deltaloom.backends.cpu.tiling import TAPE_WORDS
from deltaloom.backends.cpu.training_launches import training_launch
from deltaloom.backends.footprint import Code, Footprint, by_part, source_of
from deltaloom.plan.arena import ARENA_ROLES, Arena
from deltaloom.plan.buffers import Sizes
from deltaloom.plan.inputs import Extent
from deltaloom.plan.plan import Plan, Step

KEPT_TAPES = 32
STEP_ROWS = 6  # Rows of a tape for each step: its entry, and room for its arguments at the most that they average.
LINKER_BYTES = 50 << 20  # LLVM's library, and the kernels that it links.
STACK_BYTES = 128 << 10  # What a thread of the team touches of its stack and its heap.


class CpuFootprint(Footprint):
    def __init__(self, plan: Plan, threads: int, isa: Isa) -> None:
        self.isa, self.threads = isa, threads
        self.fused = fuse(plan, isa)
        self.blocks = MemoryMap(isa, self.fused)
        self.tape_bytes = KEPT_TAPES * (len(self.fused.steps) + 1) * STEP_ROWS * TAPE_WORDS * 8
        self._scratch_bytes: dict[tuple[int, int], int] = {}

    @staticmethod
    def of(plan: Plan, threads: int, isa: Isa | None = None) -> "CpuFootprint":
        """The preflight and the program get the same one, so a plan is fused once."""
        isa = isa or host_isa()
        if (key := (isa, threads)) not in plan.derived:
            plan.derived[key] = CpuFootprint(plan, threads, isa)
        footprint: CpuFootprint = plan.derived[key]
        return footprint

    def launch(self, plan: Plan, step: Step, extent: Extent) -> tuple[Launch, dict[str, int]]:
        """How a step of the fused plan runs, and its shape variables."""
        variables = plan.variables(step, extent)
        dtype = plan.buffers[step.bindings["y"]].dtype if step.kernel.name == "quantize" else plan.dtype(step)
        gate = plan.buffers[name].dtype if (name := step.bindings.get("gate_weight")) else None
        given = self.isa, self.threads, step.kernel.name, dtype, variables
        return training_launch(*given) or launch(*given, gate), variables

    def code(self, plan: Plan, step: Step, extent: Extent) -> Code | None:
        how, _ = self.launch(plan, step, extent)
        module, _, name = how.callees.get("product", how.variant).kernel.rpartition(".")
        int8 = any(plan.buffers[x].role in ARENA_ROLES and plan.buffers[x].dtype.block > 1 for _, x in step.reads)
        return Code(name, (source_of(module),), int8) if how.items else None

    def arena(self, sizes: Sizes) -> Arena:
        return self.blocks.arena(sizes)

    def scratch_bytes(self, sizes: Sizes) -> int:
        """For each thread."""
        if (batch := (sizes["rows"], sizes["outputs"])) not in self._scratch_bytes:
            self._scratch_bytes[batch] = max(how.scratch_bytes for how in self.fullest_launches(sizes))
        return self._scratch_bytes[batch]

    def fullest_launches(self, sizes: Sizes) -> Iterator[Launch]:
        plan, rows, context = self.fused.resized(sizes), sizes["rows"], sizes["context"]
        fullest = Extent(rows, sizes["sequences"], sizes["outputs"], context, rows * context)
        return (self.launch(plan, step, fullest)[0] for step in plan.steps)

    def allocations(self, sizes: Sizes) -> Counter[str]:
        own = {name: whole_pages(*block) for name, block in self.blocks.own_blocks(sizes).items()}
        return Counter(
            weights=self.blocks.weight_bytes,
            activations=whole_pages(*self.blocks.shared_block(sizes)) - self.blocks.weight_bytes,
            **by_part(own, self.fused, self.blocks.ports, sizes),
            scratch=self.threads * whole_pages(self.scratch_bytes(sizes)) + whole_pages(control_bytes(self.threads)),
            tapes=whole_pages(self.tape_bytes),
        )

    def allowances(self, sizes: Sizes, *, quantising: bool) -> Counter[str]:
        loader = loader_bytes(self.blocks.weight_bytes, self.threads, quantising=quantising)
        return Counter(interpreter=LINKER_BYTES + STACK_BYTES * self.threads, loader=loader)
