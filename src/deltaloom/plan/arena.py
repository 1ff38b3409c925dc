"""Lays activations out in one block of memory, by lifetime."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from deltaloom.plan.buffers import Role
from deltaloom.plan.plan import Plan, Step

ALIGNMENT = 128  # Two cache lines, which some CPUs fetch together.
ARENA_ROLES = Role.ACTIVATION, Role.GRADIENT


@dataclass(frozen=True)
class Placement:
    """A buffer's bytes, which are its own from stage `first` to stage `last`."""

    offset: int
    nbytes: int
    first: int
    last: int


@dataclass(frozen=True)
class Arena:
    placements: Mapping[str, Placement]
    nbytes: int


def stages(plan: Plan) -> list[list[Step]]:
    """Groups neighbouring steps that may run at once, as none touches what another writes."""
    groups: list[list[Step]] = []
    touched: set[str] = set()
    written: set[str] = set()
    for step in plan.steps:
        touches = {plan.owner(name).name for _, name in step.bound()}
        writes = {plan.owner(name).name for _, name in step.writes}
        if not groups or groups[-1][0].phase != step.phase or touches & written or writes & touched:
            groups.append([])
            touched, written = set(), set()
        groups[-1].append(step)
        touched |= touches
        written |= writes
    return groups


def lay_out(plan: Plan, groups: Sequence[Sequence[Step]]) -> Arena:
    """Gives each activation the lowest offset that is free in all of its stages."""
    lifetimes: dict[str, tuple[int, int]] = {}
    for index, group in enumerate(groups):
        for buffer in (plan.owner(name) for step in group for _, name in step.bound()):
            if buffer.role in ARENA_ROLES:
                lifetimes[buffer.name] = lifetimes.get(buffer.name, (index,))[0], index
    placements: dict[str, Placement] = {}
    live: list[Placement] = []
    for name, (first, last) in lifetimes.items():
        nbytes = -(-plan.buffers[name].nbytes(plan.sizes) // ALIGNMENT) * ALIGNMENT
        live = sorted((other for other in live if other.last >= first), key=lambda other: other.offset)
        offset = 0
        for other in live:
            if offset + nbytes <= other.offset:
                break
            offset = other.offset + other.nbytes
        placements[name] = Placement(offset, nbytes, first, last)
        live.append(placements[name])
    return Arena(placements, max((place.offset + place.nbytes for place in placements.values()), default=0))
