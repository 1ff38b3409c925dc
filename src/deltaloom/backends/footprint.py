"""What a back end says of a plan's memory, before anything is allocated."""

from collections import Counter
from collections.abc import Mapping
from typing import Protocol

from deltaloom.plan.buffers import Layout, Role, Sizes
from deltaloom.plan.contract import Port
from deltaloom.plan.inputs import STASH_ROWS
from deltaloom.plan.plan import Plan


class Footprint(Protocol):
    """One plan on one back end. The methods take the plan's sizes at any capacity, and give bytes by part."""

    def allocations(self, sizes: Sizes) -> Counter[str]:
        """Exactly what the program allocates in the host's memory."""

    def gpu_allocations(self, sizes: Sizes) -> Counter[str]:
        """The same on a GPU."""
        return Counter()

    def allowances(self, sizes: Sizes, *, quantising: bool) -> Counter[str]:
        """Bounds on what it takes from the heap besides. `quantising` means that weights are encoded as they load."""


def ports_of(plan: Plan) -> dict[str, Port]:
    """For each buffer with memory of its own, a port that it is bound to."""
    return {plan.owner(name).name: port for step in plan.steps for port, name in step.bound()}


def by_part(nbytes: Mapping[str, int], plan: Plan, ports: Mapping[str, Port], sizes: Sizes) -> Counter[str]:
    """Sums the bytes of buffers outside the arena, given by name. Snapshots take their share of each slot buffer."""
    parts = Counter(dict.fromkeys(("state", "snapshots", "kv", "stashes", "draft head", "tables"), 0))
    for name, size in nbytes.items():
        if state := ports[name].state:
            parts["state" if state[0] is Layout.BOUNDARY else "kv"] += size
        elif (buffer := plan.used[name]).role is Role.STASH:
            parts["stashes" if STASH_ROWS in buffer.shape else "draft head"] += size
        else:
            parts["tables"] += size
    parts["snapshots"] = parts["state"] * (sizes["slots"] - sizes["sequences"]) // sizes["slots"]
    parts["state"] -= parts["snapshots"]
    return parts
