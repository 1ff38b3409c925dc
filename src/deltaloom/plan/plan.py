"""Steps and the plan that holds them. A plan that exists has passed validation."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from deltaloom.errors import PlanError
from deltaloom.formats.dtypes import DType
from deltaloom.plan.buffers import Buffer, Role, Sizes
from deltaloom.plan.contract import Access, KernelSpec, Port
from deltaloom.plan.cost import Cost
from deltaloom.plan.inputs import Extent


@dataclass(frozen=True, eq=False)
class Step:
    """A kernel with its ports bound to buffers, by name. `condition` names the optional part that it belongs to."""

    kernel: KernelSpec
    bindings: Mapping[str, str]
    params: Mapping[str, int | float] = field(default_factory=dict)
    layer: int | None = None
    condition: str | None = None

    def bound(self, access: Access = Access.UPDATE) -> Iterator[tuple[Port, str]]:
        """The bound ports that have any of `access`, each with its buffer's name."""
        for port in self.kernel.ports:
            if port.access & access and port.name in self.bindings:
                yield port, self.bindings[port.name]


@dataclass(frozen=True, eq=False)
class Plan:
    """Steps in running order. `sizes` gives each dimension, with the batch's own at their limits."""

    sizes: Sizes
    buffers: Mapping[str, Buffer]
    steps: tuple[Step, ...]
    conditions: Mapping[str, bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        ready = {name for name, buffer in self.buffers.items() if buffer.role in (Role.INPUT, Role.WEIGHT, Role.STATE)}
        for buffer in self.buffers.values():
            self._check_alias(buffer)
        for index, step in enumerate(self.steps):
            try:
                self._check_step(step, ready)
            except PlanError as error:
                raise PlanError(f"step {index} ({step.kernel.name}): {error}") from None
            ready.update(name for _, name in step.bound(Access.WRITE))
        for name, buffer in self.buffers.items():
            if self.owner(name).name not in self.used and not buffer.optional:
                raise PlanError(f"no step binds the {buffer.role} buffer {name}")

    @cached_property
    def used(self) -> Mapping[str, Buffer]:
        """The buffers that need memory of their own, in order of first use."""
        owners = (self.owner(name) for step in self.steps for name in step.bindings.values())
        return {buffer.name: buffer for buffer in owners}

    def owner(self, name: str) -> Buffer:
        """The buffer whose memory `name` uses."""
        buffer = self.buffers[name]
        return self.buffers[buffer.alias_of] if buffer.alias_of else buffer

    def dtype(self, step: Step) -> DType:
        """The dtype that selects the step's code."""
        return self.buffers[step.bindings[step.kernel.typed_port.name]].dtype

    def variables(self, step: Step, extent: Extent | None = None) -> dict[str, int]:
        """The values of the step's shape variables, for one batch or at full capacity."""
        batch = extent.sizes() if extent else {}
        sizes = {**self.sizes, **batch}
        known = {name: value for name, value in step.params.items() if isinstance(value, int)}
        axes = []
        for port, name in step.bound():
            terms, extents = port.shape.split(), self.buffers[name].extents(sizes)
            if len(terms) != len(extents):
                raise PlanError(f"port {port.name} takes [{port.shape}], but {name} has the shape {list(extents)}")
            axes += [(term.split("*"), size, port, name) for term, size in zip(terms, extents, strict=True)]
        for factors, size, port, name in sorted(axes, key=lambda axis: len(axis[0])):
            rest = math.prod(int(factor) if factor.isdigit() else known.get(factor, 1) for factor in factors)
            unknown = [factor for factor in factors if not factor.isdigit() and factor not in known]
            if len(unknown) == 1 and size % rest == 0:
                known[unknown[0]] = size // rest
            elif unknown or size != rest:
                raise PlanError(f"port {port.name} takes [{port.shape}] with {known}, but an axis of {name} is {size}")
        return batch | known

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
        return sum((self.step_cost(step, extent) for step in self.steps), Cost())

    def _check_alias(self, buffer: Buffer) -> None:
        if buffer.alias_of is None:
            return
        target = self.buffers.get(buffer.alias_of)
        if not target or target.alias_of or (target.dtype, target.shape) != (buffer.dtype, buffer.shape):
            raise PlanError(f"{buffer.name} cannot be an alias of {buffer.alias_of}")

    def _check_step(self, step: Step, ready: set[str]) -> None:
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
            if Access.READ in port.access and name not in ready:
                raise PlanError(f"{name} is read before it is written")
            if Access.WRITE in port.access and buffer.role in (Role.INPUT, Role.WEIGHT):
                raise PlanError(f"the {buffer.role} {name} is written")
        self.variables(step)
