"""The way into a back end. Each is a package here, named in `options.Device`, whose `backend.py` has a `BACKEND`."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Protocol

from deltaloom.backends.footprint import Footprint
from deltaloom.backends.program import Program
from deltaloom.formats.tensor import Tensor
from deltaloom.options import Device
from deltaloom.plan.plan import Plan
from deltaloom.progress import Progress, silent


@dataclass(frozen=True)
class Card:
    """A GPU that works. `free_bytes` is None if its driver cannot be asked."""

    name: str
    free_bytes: int | None
    is_discrete: bool  # Any other uses the host's memory.


class Backend(Protocol):
    """One that computes on the host's processor needs only the first three methods."""

    def describe(self) -> str:
        """The hardware, and what selects the code for it."""

    def footprint(self, plan: Plan, threads: int) -> Footprint:
        """Loads and compiles nothing."""

    def load(
        self, plan: Plan, tensors: Mapping[str, Tensor], threads: int, progress: Progress, compiler_bytes: int | None
    ) -> Program:
        """`compiler_bytes` limits the memory of the processes that compile kernels on a first start."""

    def open_card(self, *, insist: bool) -> Card | None:
        """Raises a `DeviceError` that says why there is none. `insist` tries even one whose self-test once crashed."""
        return None

    def card_rates(self) -> tuple[float, float, float] | None:
        """The most bytes that the card reads in a second, and its most int8 and float operations, as measured now."""
        return None


def backend(device: Device) -> Backend:
    """Only the one that is chosen is imported. Raises a `DeviceError` if it lacks a library."""
    chosen: Backend = import_module(f"deltaloom.backends.{device}.backend").BACKEND
    return chosen


def load_program(
    device: Device,
    plan: Plan,
    tensors: Mapping[str, Tensor],
    threads: int,
    progress: Progress = silent,
    compiler_bytes: int | None = None,
) -> Program:
    return backend(device).load(plan, tensors, threads, progress, compiler_bytes)
