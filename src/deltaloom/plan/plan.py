"""Steps and the plan that holds them. A plan that exists has passed validation."""

import copy
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from functools import cached_property, lru_cache
from typing import Any, Self

from deltaloom.errors import PlanError
from deltaloom.formats.dtypes import DType
from deltaloom.plan.buffers import KEPT_ROLES, Buffer, Role, Sizes, gradient_of
from deltaloom.plan.contract import Access, KernelSpec, Port
from deltaloom.plan.cost import Cost
from deltaloom.plan.inputs import Extent, Phase

_READ, _WRITE = Access.READ, Access.WRITE  # Looking a member up in an enum is slow.

Bound = Sequence[tuple[Port, str]]


@dataclass(frozen=True, eq=False)
class Step:
    """A kernel with its ports bound to buffers, by name. `condition` names the optional part that it belongs to."""

    kernel: KernelSpec
    bindings: Mapping[str, str]
    params: Mapping[str, int | float] = field(default_factory=dict)
    layer: int | None = None
    condition: str | None = None
    phase: Phase = "model"
    # Bound ports with their buffers' names, kept since a start walks over every port many times.
    reads: Bound = field(init=False, repr=False)
    writes: Bound = field(init=False, repr=False)
    _touches: Bound = field(init=False, repr=False)

    def __post_init__(self) -> None:
        bound = [(port, self.bindings[port.name]) for port in self.kernel.ports if port.name in self.bindings]
        object.__setattr__(self, "reads", [pair for pair in bound if pair[0].access is not _WRITE])
        object.__setattr__(self, "writes", [pair for pair in bound if pair[0].access is not _READ])
        object.__setattr__(self, "_touches", bound)

    def bound(self) -> Bound:
        """Those that it `reads` or `writes`, in the kernel's order."""
        return self._touches


@dataclass(frozen=True, eq=False)
class Plan:
    """Steps in running order. `sizes` gives each dimension, with the batch's own at their limits.

    The ports of `checked` steps are known to suit these buffers, as they did in the plan that this one is made from.
    """

    sizes: Sizes
    buffers: Mapping[str, Buffer]
    steps: tuple[Step, ...]
    conditions: Mapping[str, bool] = field(default_factory=dict)
    checked: InitVar[Collection[Step]] = ()
    # For a back end to keep what it derives and what holds at any capacity. `resized` plans share it.
    derived: dict[object, Any] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self, checked: Collection[Step]) -> None:
        given = {name for name, buffer in self.buffers.items() if buffer.role in KEPT_ROLES}
        written: dict[bool, set[str]] = defaultdict(given.copy)
        for buffer in self.buffers.values():
            self._check_alias(buffer)
        for index, step in enumerate(self.steps):
            ready = written[step.phase == "draft"]  # Any other phase follows those before it.
            try:
                if step not in checked:
                    self._check_ports(step)
                for _, name in step.reads:
                    if name not in ready:
                        raise PlanError(f"{name} is read before it is written")
            except PlanError as error:
                raise PlanError(f"step {index} ({step.kernel.name}): {error}") from None
            for _, name in step.writes:
                ready.add(name)
        used = self.used
        for name, buffer in self.buffers.items():
            if (buffer.alias_of or name) not in used and not buffer.optional:
                raise PlanError(f"no step binds the {buffer.role} buffer {name}")

    @cached_property
    def used(self) -> Mapping[str, Buffer]:
        """The buffers that need memory of their own, in order of first use."""
        names = {name: None for step in self.steps for name in step.bindings.values()}
        return {buffer.name: buffer for buffer in map(self.owner, names)}

    @cached_property
    def trained(self) -> list[str]:
        """The weights that have a gradient."""
        return [name for name, b in self.used.items() if b.role is Role.WEIGHT and gradient_of(name) in self.buffers]

    @cached_property
    def exemplars(self) -> Mapping[Step, Step]:
        """For each step, the first of the same `form`. What is worked out for that one holds for both."""
        first: dict[Hashable, Step] = {}
        return {step: first.setdefault(self.form(step), step) for step in self.steps}

    def resized(self, sizes: Sizes) -> Self:
        """The same steps with the sizes of another capacity. No check depends on those, so none is repeated."""
        plan = copy.copy(self)
        object.__setattr__(plan, "sizes", {**self.sizes, **sizes})
        return plan

    def owner(self, name: str) -> Buffer:
        """The buffer whose memory `name` uses."""
        buffer = self.buffers[name]
        return self.buffers[buffer.alias_of] if buffer.alias_of else buffer

    def dtype(self, step: Step) -> DType:
        """The dtype that selects the step's code."""
        return self.buffers[step.bindings[step.kernel.typed_port.name]].dtype

    def form(self, step: Step) -> Hashable:
        """Equal for steps that differ in nothing but their buffers' names, as those of repeated layers do."""
        ports = [(port, self.buffers[name].dtype, self.buffers[name].shape) for port, name in step.bindings.items()]
        return step.kernel, step.phase, *step.params.items(), *ports

    def variables(self, step: Step, extent: Extent | None = None) -> dict[str, int]:
        """The values of the step's shape variables, for one batch or at full capacity."""
        batch = extent.sizes() if extent else {}
        sizes = {**self.sizes, **batch} if batch else self.sizes
        params = tuple([(name, value) for name, value in step.params.items() if isinstance(value, int)])
        shapes = tuple([(port.name, port.shape, self.buffers[name].extents(sizes)) for port, name in step.bound()])
        try:
            return batch | _solve(params, shapes)
        except ValueError as misfit:
            port, pattern, fault = misfit.args
            raise PlanError(f"port {port} takes [{pattern}], but {step.bindings[port]} has {fault}") from None

    def step_cost(self, step: Step, extent: Extent) -> Cost:
        variables, sizes = self.variables(step, extent), {**self.sizes, **extent.sizes()}
        cost = step.kernel.operations(variables)
        for port, name in step.bound():
            buffer = self.buffers[name]
            if port.touched:
                read, written = map(buffer.dtype.size, port.touched(variables))
            else:
                read, written = (buffer.nbytes(sizes) * (way in port.access) for way in (Access.READ, Access.WRITE))
            cost += Cost(memory_read_bytes=read, memory_write_bytes=written)
        return cost

    def cost(self, extent: Extent) -> Cost:
        return sum((self.step_cost(step, extent) for step in self.steps if step.phase == extent.phase), Cost())

    def _check_alias(self, buffer: Buffer) -> None:
        if buffer.alias_of is None:
            return
        target = self.buffers.get(buffer.alias_of)
        if not target or target.alias_of or (target.dtype, target.shape) != (buffer.dtype, buffer.shape):
            raise PlanError(f"{buffer.name} cannot be an alias of {buffer.alias_of}")

    def _check_ports(self, step: Step) -> None:
        ports = step.kernel.ports
        if unbound := [port.name for port in ports if not port.optional and port.name not in step.bindings]:
            raise PlanError(f"port {unbound[0]} is not bound")
        if unknown := step.bindings.keys() - {port.name for port in ports}:
            raise PlanError(f"the kernel has no port {min(unknown)}")
        if step.params.keys() != set(step.kernel.params):
            raise PlanError(f"it takes the parameters {list(step.kernel.params)}, not {list(step.params)}")
        for port, name in step.bound():
            if not (buffer := self.buffers.get(name)):
                raise PlanError(f"port {port.name} is bound to {name}, which is no buffer")
            if buffer.dtype not in port.dtypes:
                raise PlanError(f"port {port.name} does not take {name}, which is {buffer.dtype}")
            if (buffer.role is Role.STATE) != (port.state is not None):
                raise PlanError(f"state buffers and state ports go together, but {port.name} is bound to {name}")
            if port.access is not _READ and buffer.role in (Role.INPUT, Role.WEIGHT):
                raise PlanError(f"the {buffer.role} {name} is written")
        self.variables(step)


@lru_cache(256)  # Layers repeat, so a plan has few distinct steps.
def _solve(params: tuple[tuple[str, int], ...], shapes: tuple[tuple[str, str, tuple[int, ...]], ...]) -> dict[str, int]:
    """The shape variables, from the integer parameters and from each port's name, pattern and extents."""
    known, axes = dict(params), []
    for port, pattern, extents in shapes:
        if len(terms := pattern.split()) != len(extents):
            raise ValueError(port, pattern, f"the shape {list(extents)}")
        axes += [(term.split("*"), size, port, pattern) for term, size in zip(terms, extents, strict=True)]
    for factors, size, port, pattern in sorted(axes, key=lambda axis: len(axis[0])):
        rest = math.prod(int(factor) if factor.isdigit() else known.get(factor, 1) for factor in factors)
        unknown = [factor for factor in factors if not factor.isdigit() and factor not in known]
        if len(unknown) == 1 and size % rest == 0:
            known[unknown[0]] = size // rest
        elif unknown or size != rest:
            raise ValueError(port, pattern, f"an axis of {size}, with {known}")
    return known
