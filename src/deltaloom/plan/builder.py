"""Records a model function's calls as a plan."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

from deltaloom.errors import ModelError
from deltaloom.formats.tensor import Tensor
from deltaloom.plan.buffers import Buffer, Dim, Role, Sizes
from deltaloom.plan.contract import Access, KernelSpec, Port
from deltaloom.plan.inputs import TABLES, Phase
from deltaloom.plan.plan import Plan, Step


@dataclass(frozen=True)
class Weight:
    """A checkpoint's tensor, by its name in the current layer unless `shared`. It enters the plan when bound."""

    name: str
    shape: tuple[Dim, ...]
    alias_of: str | None = None
    shared: bool = False


@dataclass(frozen=True)
class State:
    """A state of the current layer. Its dtype, layout and storage are those of the port that it is bound to."""

    name: str
    shape: tuple[Dim, ...]


@dataclass(frozen=True)
class Stash:
    """What the current layer keeps for speculation. One with no rows is left unbound."""

    name: str
    shape: tuple[Dim, ...]


Argument = Buffer | Weight | State | Stash | Dim | float


class Builder:
    def __init__(self, sizes: Sizes, tensors: Mapping[str, Tensor], conditions: Mapping[str, bool]) -> None:
        self._sizes = sizes
        self._tensors = tensors
        self._conditions = conditions
        self._buffers = dict(TABLES)
        self._steps: list[Step] = []
        self._layer: int | None = None
        self._condition: str | None = None
        self._phase: Phase = "model"

    def __call__(
        self,
        kernel: KernelSpec,
        *,
        when: str | None = None,
        width: Dim | None = None,
        output: str | Stash | None = None,
        **arguments: Argument,
    ) -> Buffer:
        """Adds a step and returns the buffer that it writes.

        `arguments` are the kernel's ports and parameters; batch tables bind themselves. A step whose condition
        `when` does not hold is left out, and passes on its `x`. `width` is the result's last dimension, where no
        input has it. `output` names a result that the host reads, or a stash that keeps it.
        """
        if when and not self._conditions[when]:
            passed = arguments["x"]
            assert isinstance(passed, Buffer)
            return passed
        bound, params = self._bind(kernel, arguments)
        shapes = ((port.shape.split(), bound[port.name].shape) for port in kernel.ports if port.name in bound)
        dims = {term: dim for terms, shape in shapes for term, dim in zip(terms, shape, strict=False)}
        (port,) = (port for port in kernel.ports if port.access is Access.WRITE)
        *leading, last = port.shape.split()
        shape = (*(_dim(term, dims, params) for term in leading), width or dims[last])
        if output is None:
            name = self._scoped(f"{kernel.name}.{len(self._steps)}")
            result: Buffer | Stash = Buffer(name, Role.ACTIVATION, port.dtypes[0], shape, self._layer)
        else:
            result = Buffer(output, Role.OUTPUT, port.dtypes[0], shape) if isinstance(output, str) else output
        bound[port.name] = self._declare(result, port)
        self._add(kernel, bound, params, when)
        return bound[port.name]

    def store(self, kernel: KernelSpec, **arguments: Argument) -> None:
        """Adds a step that writes nothing but states."""
        self._add(kernel, *self._bind(kernel, arguments), None)

    @contextmanager
    def layer(self, index: int, condition: str | None = None, phase: Phase = "model") -> Iterator[None]:
        """`condition` names the optional part that the layer is."""
        self._layer, self._condition, self._phase = index, condition, phase
        yield
        self._layer, self._condition, self._phase = None, None, "model"

    @contextmanager
    def part(self, condition: str) -> Iterator[None]:
        """Names the optional part of a layer that these steps are, unless the whole layer is one."""
        outer, self._condition = self._condition, self._condition or condition
        yield
        self._condition = outer

    def has(self, name: str) -> bool:
        """Whether the checkpoint has this tensor in the current layer."""
        return self._scoped(name) in self._tensors

    def plan(self) -> Plan:
        return Plan(self._sizes, self._buffers, tuple(self._steps), self._conditions)

    def _scoped(self, name: str) -> str:
        return name if self._layer is None else f"layers.{self._layer}.{name}"

    def _bind(
        self, kernel: KernelSpec, arguments: Mapping[str, Argument]
    ) -> tuple[dict[str, Buffer], dict[str, float]]:
        ports = {port.name: port for port in kernel.ports}
        bound = {name: TABLES[name] for name in ports if name in TABLES}
        params = {}
        for name, argument in arguments.items():
            if isinstance(argument, Stash) and not all(dim.size(self._sizes) for dim in argument.shape):
                continue
            if isinstance(argument, Buffer | Weight | State | Stash):
                bound[name] = self._declare(argument, ports[name])
            else:
                params[name] = argument.size(self._sizes) if isinstance(argument, Dim) else argument
        return bound, params

    def _add(self, kernel: KernelSpec, bound: dict[str, Buffer], params: dict[str, float], when: str | None) -> None:
        names = {port: buffer.name for port, buffer in bound.items()}
        self._steps.append(Step(kernel, names, params, self._layer, when or self._condition, self._phase))

    def _declare(self, item: Buffer | Weight | State | Stash, port: Port) -> Buffer:
        if isinstance(item, State | Stash):
            role = Role.STATE if isinstance(item, State) else Role.STASH
            item = Buffer(self._scoped(item.name), role, port.dtypes[0], item.shape, self._layer)
        elif isinstance(item, Weight):
            item = self._weight(item)
        self._buffers[item.name] = item
        return item

    def _weight(self, weight: Weight) -> Buffer:
        name, layer = (weight.name, None) if weight.shared else (self._scoped(weight.name), self._layer)
        if weight.alias_of:
            return replace(self._buffers[weight.alias_of], name=name, alias_of=weight.alias_of)
        if not (tensor := self._tensors.get(name)):
            raise ModelError(f"the checkpoint has no tensor for {name}; it may be cut short, so fetch it again")
        buffer = Buffer(name, Role.WEIGHT, tensor.dtype, weight.shape, layer)
        if tensor.shape != (expected := buffer.extents(self._sizes)):
            raise ModelError(
                f"the tensor {tensor.origin} has the shape {list(tensor.shape)}, "
                f"but the model's configuration needs {list(expected)}"
            )
        return buffer


def _dim(term: str, dims: Mapping[str, Dim], params: Mapping[str, float]) -> Dim:
    """An input's dimension, which the term may multiply by a parameter."""
    name, _, factor = term.partition("*")
    return dims[name] * int(params[factor]) if factor else dims[name]
