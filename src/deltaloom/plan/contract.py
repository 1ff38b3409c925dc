"""The types in which a kernel's contract is written. The contracts themselves are in `kernels`."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Flag, auto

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
    elements that one run reads and writes, for a port that uses only part of its buffer.
    """

    name: str
    access: Access
    shape: str
    dtypes: tuple[DType, ...] = (F32,)
    optional: bool = False
    state: tuple[Layout, Storage] | None = None
    touched: Callable[[Sizes], tuple[int, int]] | None = None


@dataclass(frozen=True)
class Backward:
    """A kernel's backward rule: the ports that get a gradient, and those whose forward values that takes."""

    gradients: tuple[str, ...]
    keeps: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class KernelSpec:
    """`operations` counts one run from the shape variables. `params` names the constants that a step must give."""

    name: str
    ports: tuple[Port, ...]
    operations: Callable[[Sizes], Cost]
    params: tuple[str, ...] = ()
    backward: Backward | None = None

    def __repr__(self) -> str:
        return self.name

    @property
    def typed_port(self) -> Port:
        """The port whose dtype selects the code: the one that takes the most."""
        return max(self.ports, key=lambda port: len(port.dtypes))

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return self.typed_port.dtypes

    @property
    def default_dtype(self) -> DType:
        return self.dtypes[0]


def reads(name: str, shape: str, *dtypes: DType, optional: bool = False) -> Port:
    return Port(name, Access.READ, shape, dtypes or (F32,), optional)


def writes(name: str, shape: str, *dtypes: DType) -> Port:
    return Port(name, Access.WRITE, shape, dtypes or (F32,))
