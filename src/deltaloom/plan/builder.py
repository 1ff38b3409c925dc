"""Records a model function's calls as a plan."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

from deltaloom.errors import ModelError
from deltaloom.formats.tensor import Tensor
from deltaloom.plan.buffers import Buffer, Dim, Role, Sizes
from deltaloom.plan.contract import Access, KernelSpec, Port
from deltaloom.plan.inputs import TABLES
from deltaloom.plan.plan import Plan, Step


@dataclass(frozen=True)
class Weight:
    """A checkpoint's tensor, by its name in the current layer. It enters the plan when a step binds it."""

    name: str
    shape: tuple[Dim, ...]
    alias_of: str | None = None


@dataclass(frozen=True)
class State:
    """A state of the current layer. Its dtype, layout and storage are those of the port that it is bound to."""

    name: str
    shape: tuple[Dim, ...]


class Builder:
    def __init__(self, sizes: Sizes, tensors: Mapping[str, Tensor], conditions: Mapping[str, bool]) -> None:
        self._sizes = sizes
        self._tensors = tensors
        self._conditions = conditions
        self._buffers = dict(TABLES)
        self._steps: list[Step] = []
        self._layer: int | None = None

    def __call__(
        self,
        kernel: KernelSpec,
        *,
        when: str | None = None,
        width: Dim | None = None,
        output: str | None = None,
        **arguments: Buffer | Weight | State | Dim | float,
    ) -> Buffer:
        """Adds a step and returns the buffer that it writes.

        `arguments` are the kernel's ports and parameters; batch tables bind themselves. A step whose condition
        `when` does not hold is left out, and passes on its `x`. `width` is the result's last dimension, where no
        input has it. `output` names a result that the host reads.
        """
        if when and not self._conditions[when]:
            passed = arguments["x"]
            assert isinstance(passed, Buffer)
            return passed
        ports = {port.name: port for port in kernel.ports}
        bound = {name: TABLES[name] for name in ports.keys() & TABLES.keys()}
        params = {}
        for name, argument in arguments.items():
            if isinstance(argument, Buffer | Weight | State):
                bound[name] = self._declare(argument, ports[name])
            else:
                params[name] = argument.size(self._sizes) if isinstance(argument, Dim) else argument
        (port,) = (port for port in kernel.ports if port.access is Access.WRITE)
        dims = {
            term: dim
            for name, buffer in bound.items()
            for term, dim in zip(ports[name].shape.split(), buffer.shape, strict=False)
        }
        *leading, last = port.shape.split()
        shape = (*(dims[term] for term in leading), width or dims[last])
        name = output or self._scoped(f"{kernel.name}.{len(self._steps)}")
        result = Buffer(name, Role.OUTPUT if output else Role.ACTIVATION, port.dtypes[0], shape, self._layer)
        bound[port.name] = self._declare(result, port)
        self._steps.append(Step(kernel, {name: b.name for name, b in bound.items()}, params, self._layer, when))
        return result

    @contextmanager
    def layer(self, index: int) -> Iterator[None]:
        self._layer = index
        yield
        self._layer = None

    def plan(self) -> Plan:
        return Plan(self._sizes, self._buffers, tuple(self._steps), self._conditions)

    def _scoped(self, name: str) -> str:
        return name if self._layer is None else f"layers.{self._layer}.{name}"

    def _declare(self, item: Buffer | Weight | State, port: Port) -> Buffer:
        if isinstance(item, State):
            item = Buffer(self._scoped(item.name), Role.STATE, port.dtypes[0], item.shape, self._layer)
        elif isinstance(item, Weight):
            item = self._weight(item)
        self._buffers[item.name] = item
        return item

    def _weight(self, weight: Weight) -> Buffer:
        name = self._scoped(weight.name)
        if weight.alias_of:
            return replace(self._buffers[weight.alias_of], name=name, alias_of=weight.alias_of)
        if not (tensor := self._tensors.get(name)):
            raise ModelError(f"the checkpoint has no tensor for {name}; it may be cut short, so fetch it again")
        buffer = Buffer(name, Role.WEIGHT, tensor.dtype, weight.shape, self._layer)
        if tensor.shape != (expected := buffer.extents(self._sizes)):
            raise ModelError(
                f"the tensor {tensor.origin} has the shape {list(tensor.shape)}, "
                f"but the model's configuration needs {list(expected)}"
            )
        return buffer
