"""The reference program's memory."""

from collections import Counter

from deltaloom.backends.footprint import Footprint, by_part, ports_of
from deltaloom.backends.reference.kernels import SLAB_ELEMENTS
from deltaloom.plan.arena import ARENA_ROLES, Arena, lay_out
from deltaloom.plan.buffers import Role, Sizes
from deltaloom.plan.plan import Plan


class ReferenceFootprint(Footprint):
    """Weights stay in their file, so they have no part."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._ports = plan, ports_of(plan)
        self._own = [buffer for buffer in plan.used.values() if buffer.role not in (Role.WEIGHT, *ARENA_ROLES)]
        self._arenas: dict[tuple[int, int], Arena] = {}

    def arena(self, sizes: Sizes) -> Arena:
        if (batch := (sizes["rows"], sizes["outputs"])) not in self._arenas:
            self._arenas[batch] = lay_out(self._plan.resized(sizes), [[step] for step in self._plan.steps])
        return self._arenas[batch]

    def buffers(self, sizes: Sizes) -> dict[str, int]:
        """The bytes of each buffer outside the arena."""
        return {buffer.name: buffer.nbytes(sizes) for buffer in self._own}

    def allocations(self, sizes: Sizes) -> Counter[str]:
        return Counter(
            {"activations": self.arena(sizes).nbytes, **by_part(self.buffers(sizes), self._plan, self._ports, sizes)}
        )

    def allowances(self, sizes: Sizes, *, quantising: bool) -> Counter[str]:
        """NumPy's temporaries: a few copies of a slab, of a step's operands, and of one layer's keys in floats."""
        operands = self.arena(sizes).nbytes + 4 * sizes["outputs"] * sizes["vocab"]
        keys = 4 * sizes["context"] * sizes["kv_heads"] * sizes["head_dim"]
        return Counter(temporaries=3 * (8 * SLAB_ELEMENTS * (1 + quantising) + operands + keys))
