"""The reference program's memory."""

from collections import Counter

from deltaloom.backends.footprint import Code, Footprint, by_part, ports_of, source_of
from deltaloom.backends.reference.kernels import SLAB_ELEMENTS
from deltaloom.plan.arena import ARENA_ROLES, Arena, lay_out
from deltaloom.plan.buffers import Role, Sizes
from deltaloom.plan.inputs import Extent
from deltaloom.plan.plan import Plan, Step


class ReferenceFootprint(Footprint):
    """Weights stay in their file, unless they are trained."""

    def __init__(self, plan: Plan) -> None:
        self.fused, self._ports = plan, ports_of(plan)
        self._own = [buffer for buffer in plan.used.values() if buffer.role not in (Role.WEIGHT, *ARENA_ROLES)]
        self._own += [plan.buffers[name] for name in plan.trained]
        self._arenas: dict[tuple[int, int], Arena] = {}

    def code(self, plan: Plan, step: Step, extent: Extent) -> Code:
        from deltaloom.backends.reference.program import code_for  # Which imports this module.

        function = code_for(step.kernel)
        return Code(function.__name__, (source_of(function.__module__),))

    def arena(self, sizes: Sizes) -> Arena:
        if (batch := (sizes["rows"], sizes["outputs"])) not in self._arenas:
            self._arenas[batch] = lay_out(self.fused.resized(sizes), [[step] for step in self.fused.steps])
        return self._arenas[batch]

    def buffers(self, sizes: Sizes) -> dict[str, int]:
        """The bytes of each buffer outside the arena."""
        return {buffer.name: buffer.nbytes(sizes) for buffer in self._own}

    def allocations(self, sizes: Sizes) -> Counter[str]:
        return Counter(
            {"activations": self.arena(sizes).nbytes, **by_part(self.buffers(sizes), self.fused, self._ports, sizes)}
        )

    def allowances(self, sizes: Sizes, *, quantising: bool) -> Counter[str]:
        """NumPy's temporaries: a few copies of a slab, of a step's operands, and of one layer's keys in floats."""
        operands = self.arena(sizes).nbytes + 4 * sizes["outputs"] * sizes["vocab"]
        keys = 4 * sizes["context"] * sizes["kv_heads"] * sizes["head_dim"]
        return Counter(temporaries=3 * (8 * SLAB_ELEMENTS * (1 + quantising) + operands + keys))
