"""Names for a plan's states that hold for every capacity and back end, and their serialised form."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self, TypeVar

from deltaloom.errors import CheckpointError, PlanError
from deltaloom.formats.dtypes import DType
from deltaloom.formats.tensor import NUMPY_TYPES
from deltaloom.plan.buffers import Layout, Storage
from deltaloom.plan.plan import Plan

MOST_AXES = 8
_Choice = TypeVar("_Choice", Layout, Storage, DType)


@dataclass(frozen=True)
class StatePort:
    """A state, as the kernel that keeps it sees it.

    `role` is the port's name in the kernel's contract, and `ordinal` its place there. `shape` is that of one row: a
    whole boundary value, or one token of a prefix.
    """

    layer: int | None
    kernel: str
    ordinal: int
    role: str
    layout: Layout
    storage: Storage
    dtype: DType
    shape: tuple[int, ...]

    def __str__(self) -> str:
        scope = "" if self.layer is None else f" in layer {self.layer}"
        return f"{self.role!r} (port {self.ordinal} of {self.kernel!r}{scope})"

    @property
    def address(self) -> tuple[int | None, str, int]:
        """What no two ports of a plan share."""
        return self.layer, self.kernel, self.ordinal

    def nbytes(self, tokens: int) -> int:
        """The valid bytes that go with `tokens` tokens."""
        return self.dtype.size(math.prod(self.shape)) * (tokens if self.layout is Layout.PREFIX else 1)

    def to_json(self) -> dict[str, Any]:
        named = {name: str(getattr(self, name)) for name in ("layout", "storage", "dtype")}
        return vars(self) | named | {"shape": list(self.shape)}

    @classmethod
    def from_json(cls, value: object) -> Self:
        record = exact_record(value, "a state port", [field.name for field in fields(cls)])
        shape = record["shape"]
        if not (isinstance(record["kernel"], str) and isinstance(record["role"], str)):
            raise CheckpointError("a state port's kernel and role should be text")
        if not isinstance(shape, list) or len(shape) > MOST_AXES:
            raise CheckpointError(f"a state port's shape should be a list of at most {MOST_AXES} sizes")
        return cls(
            layer=None if record["layer"] is None else whole_number(record["layer"], "a state port's layer"),
            kernel=record["kernel"],
            ordinal=whole_number(record["ordinal"], "a state port's ordinal"),
            role=record["role"],
            layout=_choice(record["layout"], "layout", list(Layout)),
            storage=_choice(record["storage"], "storage", list(Storage)),
            dtype=_choice(record["dtype"], "dtype", list(NUMPY_TYPES)),
            shape=tuple(whole_number(size, "a size in a state port's shape", least=1) for size in shape),
        )


def state_ports(plan: Plan) -> tuple[StatePort, ...]:
    """The ports of an unfused plan, in running order."""
    return tuple(state_buffers(plan))


def state_buffers(plan: Plan) -> dict[StatePort, str]:
    """Each state buffer's name, under the first port that is bound to it."""
    ports: dict[str, StatePort] = {}
    for step in plan.steps:
        names = list(step.bindings.values())
        for port, name in step.bound():
            if not port.state:
                continue
            buffer = plan.buffers[name]
            if buffer.alias_of or buffer.dtype not in NUMPY_TYPES:
                raise PlanError(f"the state {name} is not one contiguous component: it is an alias, or mixes types")
            leading = 1 if port.state == (Layout.BOUNDARY, Storage.CONTIGUOUS) else 2
            shape, ordinal = buffer.extents(plan.sizes)[leading:], step.kernel.ports.index(port)
            found = StatePort(step.layer, step.kernel.name, ordinal, port.name, *port.state, buffer.dtype, shape)
            first = ports.setdefault(name, found)
            if names.count(name) > 1 or (first.layout, first.storage) != port.state:
                raise PlanError(f"the state {name} is declared twice, the first time as {first}")
    if twice := _duplicate(list(ports.values())):
        raise PlanError(f"the state port {twice} is a duplicate")
    return {port: name for name, port in ports.items()}


def parse_ports(value: object) -> tuple[StatePort, ...]:
    if not isinstance(value, list):
        raise CheckpointError("the state ports should be a list")
    ports = tuple(map(StatePort.from_json, value))
    if twice := _duplicate(ports):
        raise CheckpointError(f"the state port {twice} is a duplicate")
    return ports


def match_ports(saved: Sequence[StatePort], wanted: Sequence[StatePort]) -> None:
    """Refuses `saved` unless it equals `wanted`, and names the first difference."""
    if tuple(saved) != tuple(wanted):
        raise CheckpointError(f"it has another state layout: {_difference(saved, wanted)}")


def exact_record(value: object, what: str, names: Sequence[str]) -> dict[str, Any]:
    """A JSON object with these fields and no others."""
    if not isinstance(value, dict):
        raise CheckpointError(f"{what} should be an object")
    if unknown := value.keys() - set(names):
        raise CheckpointError(f"{what} has the unknown field {min(unknown)!r:.60}")
    if missing := set(names) - value.keys():
        raise CheckpointError(f"{what} lacks the field {min(missing)!r}")
    return value


def whole_number(value: object, what: str, least: int = 0) -> int:
    if type(value) is not int or not least <= value < 2**31:
        raise CheckpointError(f"{what} should be a whole number from {least} to 2^31 - 1")
    return value


def _choice(value: object, what: str, choices: Sequence[_Choice]) -> _Choice:
    for choice in choices:
        if str(choice) == value:
            return choice
    raise CheckpointError(f"a state port has the unknown {what} {value!r:.60}")


def _duplicate(ports: Sequence[StatePort]) -> StatePort | None:
    last = {port.address: index for index, port in enumerate(ports)}
    return next((port for index, port in enumerate(ports) if last[port.address] != index), None)


def _difference(saved: Sequence[StatePort], wanted: Sequence[StatePort]) -> str:
    unmatched = {port.address: port for port in wanted}
    for port in saved:
        if not (ours := unmatched.pop(port.address, None)):
            if any((other.layer, other.kernel) == (port.layer, port.kernel) for other in wanted):
                return f"{port} names an ordinal at which that kernel has no state"
            return f"this model has no {port}"
        for name, value in port.to_json().items():
            if value != (expected := ours.to_json()[name]):
                return f"the {name} of {ours} is {value}, not {expected}"
    return f"it lacks {next(iter(unmatched.values()))}" if unmatched else "its ports come in another order"
