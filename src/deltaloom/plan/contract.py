"""The types in which a kernel's contract is written. The contracts themselves are in `kernels`."""

from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from enum import Flag, auto
from fractions import Fraction
from functools import cached_property

from deltaloom.formats.dtypes import F32, DType
from deltaloom.plan.buffers import Layout, Sizes, Storage
from deltaloom.plan.cost import Cost


class Access(Flag):
    READ = auto()
    WRITE = auto()
    UPDATE = READ | WRITE


@dataclass(frozen=True)
class Port:
    """Where a kernel meets a buffer.

    `shape` has a term for each axis, such as "rows heads*dim". A variable has one value in all ports of a step.
    `dtypes` lists what the port takes, the default first. `state` makes it a state port. `touched` gives the
    elements that one run reads and writes, for a port that uses only part of its buffer. A gradient lies in memory
    as the buffer at the port that it is the `gradient_of` does.
    """

    name: str
    access: Access
    shape: str
    dtypes: tuple[DType, ...] = (F32,)
    optional: bool = False
    state: tuple[Layout, Storage] | None = None
    touched: Callable[[Sizes], tuple[int, int]] | None = None
    gradient_of: "Port | None" = None


@dataclass(frozen=True)
class Backward:
    """One of a kernel's backward kernels. It takes the same parameters, and the same dtypes at the same ports.

    It reads `dy`, the gradient of y, and the forward values at the ports that it `keeps`. For each port p of
    `gradients` it writes dp or, if it `adds`, adds to it. `in_place` lets dp take the memory of p. It costs `work`
    times the forward kernel's operations.
    """

    name: str
    gradients: tuple[str, ...]
    keeps: tuple[str, ...] = ()
    adds: bool = False
    in_place: bool = False
    work: float = 1


@dataclass(frozen=True, eq=False)
class KernelSpec:
    """`operations` counts one run from the shape variables. `params` names the constants that a step must give.

    The gradient at the ports that it `passes` is that of y itself. `backward` gives those of the rest.
    """

    name: str
    ports: tuple[Port, ...]
    operations: Callable[[Sizes], Cost]
    params: tuple[str, ...] = ()
    backward: tuple[Backward, ...] = ()
    passes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return self.name

    @property
    def typed_port(self) -> Port:
        """The port whose dtype selects the code: the one that takes the most."""
        return max(self.ports, key=lambda port: len(port.dtypes))

    @property
    def dtypes(self) -> tuple[DType, ...]:
        """Those that the kernel takes, the default first."""
        return self.typed_port.dtypes

    @cached_property
    def backward_kernels(self) -> tuple["KernelSpec", ...]:
        """The contract of each kernel that `backward` names."""
        return tuple(map(self._backward_kernel, self.backward))

    def _backward_kernel(self, rule: Backward) -> "KernelSpec":
        ports = {port.name: port for port in self.ports}
        kept = (replace(ports[name], access=Access.READ) for name in rule.keeps)
        gradients = (_gradient(ports[name], Access.UPDATE if rule.adds else Access.WRITE) for name in rule.gradients)

        def operations(n: Sizes) -> Cost:
            return Cost(*(int(Fraction(rule.work) * count) for count in astuple(self.operations(n))))

        return KernelSpec(rule.name, (*kept, _gradient(ports["y"], Access.READ), *gradients), operations, self.params)


def _gradient(port: Port, access: Access) -> Port:
    def touched(n: Sizes) -> tuple[int, int]:
        assert port.touched
        return (max(port.touched(n)),) * 2

    return Port(f"d{port.name}", access, port.shape, touched=touched if port.touched else None, gradient_of=port)


def reads(name: str, shape: str, *dtypes: DType, optional: bool = False) -> Port:
    return Port(name, Access.READ, shape, dtypes or (F32,), optional)


def writes(name: str, shape: str, *dtypes: DType) -> Port:
    return Port(name, Access.WRITE, shape, dtypes or (F32,))
