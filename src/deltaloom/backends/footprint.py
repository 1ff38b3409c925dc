"""What a back end says of a plan's memory and code, before anything is allocated."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple, Protocol

from deltaloom.plan.arena import Arena
from deltaloom.plan.buffers import Layout, Role, Sizes
from deltaloom.plan.contract import Port
from deltaloom.plan.cost import Cost
from deltaloom.plan.inputs import STASHES, Extent
from deltaloom.plan.plan import Plan, Step


class Code(NamedTuple):
    """What runs a step: a function or some shaders, their files under the package, and whether they multiply bytes."""

    name: str
    sources: tuple[str, ...]
    int8: bool = False


class Footprint(Protocol):
    """One plan on one back end. The methods take the plan's sizes at any capacity, and give bytes by part."""

    fused: Plan  # The steps that it runs.

    def code(self, plan: Plan, step: Step, extent: Extent) -> Code | None:
        """`plan` is the fused one, at any capacity. A step that has no work in this batch has no code."""

    def cost(self, plan: Plan, step: Step, extent: Extent) -> Cost:
        return plan.step_cost(step, extent)

    def arena(self, sizes: Sizes) -> Arena:
        """Where the activations lie, and for how long."""

    def allocations(self, sizes: Sizes) -> Counter[str]:
        """Exactly what the program allocates in the host's memory."""

    def gpu_allocations(self, sizes: Sizes) -> Counter[str]:
        """The same on a GPU."""
        return Counter()

    def allowances(self, sizes: Sizes, *, quantising: bool) -> Counter[str]:
        """Bounds on what it takes from the heap besides. `quantising` means that weights are encoded as they load."""


def source_of(module: str) -> str:
    """The file of one of our modules, under the package."""
    return module.partition(".")[2].replace(".", "/") + ".py"


def ports_of(plan: Plan) -> dict[str, Port]:
    """For each buffer with memory of its own, a port that it is bound to."""
    return {plan.owner(name).name: port for step in plan.steps for port, name in step.bound()}


def by_part(nbytes: Mapping[str, int], plan: Plan, ports: Mapping[str, Port], sizes: Sizes) -> Counter[str]:
    """Sums the bytes of buffers outside the arena, given by name. Snapshots take their share of each slot buffer."""
    parts = Counter(dict.fromkeys(("state", "snapshots", "kv", "stashes", "draft head", "tables"), 0))
    for name, size in nbytes.items():
        buffer = plan.used[name]
        if state := ports[name].state:
            parts["state" if state[0] is Layout.BOUNDARY else "kv"] += size
        elif buffer.role is Role.STASH and buffer.nbytes(sizes):  # An empty one is only an allocator's least block.
            parts["stashes" if STASHES in buffer.shape else "draft head"] += size
        elif buffer.role in (Role.WEIGHT, Role.GRADIENT_SUM):
            parts["weights" if buffer.role is Role.WEIGHT else "gradients"] += size
        else:
            parts["tables"] += size
    parts["snapshots"] = parts["state"] * (sizes["slots"] - sizes["sequences"]) // sizes["slots"]
    parts["state"] -= parts["snapshots"]
    return parts
