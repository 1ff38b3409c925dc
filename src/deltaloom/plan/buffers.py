"""Buffer specs: what a plan stores, in symbolic shapes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import Self

from deltaloom.formats.dtypes import DType

Sizes = Mapping[str, int]


@dataclass(frozen=True)
class Dim:
    """A named size, times and over an integer, rounded up to a multiple of `align`."""

    name: str
    times: int = 1
    over: int = 1
    align: int = 1

    def __mul__(self, factor: int) -> Self:
        return replace(self, times=self.times * factor)

    def __floordiv__(self, divisor: int) -> Self:
        return replace(self, over=self.over * divisor)

    def aligned(self, multiple: int) -> Self:
        return replace(self, align=multiple)

    def size(self, sizes: Sizes) -> int:
        return -(-sizes[self.name] * self.times // (self.over * self.align)) * self.align


class Role(StrEnum):
    INPUT = auto()  # Written by the host before each step.
    OUTPUT = auto()  # Read by the host after it.
    ACTIVATION = auto()  # Written once by one step, read by later ones.
    WEIGHT = auto()
    STATE = auto()  # Kept from one run of the plan to the next.
    STASH = auto()  # Kept too, but only for speculation: no checkpoint holds it.
    COUNTER = auto()  # Kept too, but only for a kernel's threads to meet by. It starts at zero.
    GRADIENT = auto()  # Of an activation, and as short-lived.
    GRADIENT_SUM = auto()  # One that runs add to, until the host clears it.


# Those that hold something when a run starts.
KEPT_ROLES = Role.INPUT, Role.WEIGHT, Role.STATE, Role.STASH, Role.COUNTER, Role.GRADIENT_SUM


def gradient_of(name: str) -> str:
    """The name of the sum of a buffer's gradients."""
    return f"{name}.gradient"


class Layout(StrEnum):
    BOUNDARY = auto()  # The whole tensor at one position.
    PREFIX = auto()  # One row a token, of which only those before the sequence's length are valid.


class Storage(StrEnum):
    CONTIGUOUS = auto()  # The first axis is the slot.
    PAGED = auto()  # The first two axes are the page and the token in it.


@dataclass(frozen=True)
class Buffer:
    """A tensor of a plan.

    `layer` is its scope, and None when it is global. An optional buffer exists only if a step binds it. An alias
    shares the memory of the buffer that it names.
    """

    name: str
    role: Role
    dtype: DType
    shape: tuple[Dim, ...]
    layer: int | None = None
    optional: bool = False
    alias_of: str | None = None

    def extents(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple([dim.size(sizes) for dim in self.shape])

    def nbytes(self, sizes: Sizes) -> int:
        """The one size function, for whoever allocates and whoever predicts."""
        return self.dtype.size(math.prod(self.extents(sizes)))
