"""What a back end gives the engine."""

from collections.abc import Callable
from typing import Any, Protocol

from numpy.typing import NDArray

from deltaloom.plan.inputs import Extent
from deltaloom.plan.plan import Plan

# Told of slow work while a program is loaded: what is being done, and how much of how much is finished.
Progress = Callable[[str, int, int], None]


def silent(task: str, done: int, total: int) -> None:
    """The progress report that shows nothing."""


class Program(Protocol):
    """A plan that is ready to run. One thread uses it at a time."""

    plan: Plan
    numerics: str  # Differs between two programs of one plan whenever their states might differ in any bit.

    def view(self, name: str) -> NDArray[Any]:
        """The memory of an input, output or state buffer, at full capacity.

        A state's axes may be split, but its elements come in the order of the plan's shape.
        """

    def run(self, extent: Extent) -> None:
        """Runs every step. It trusts the input tables, which is why `step.run_step` checks them."""

    def close(self) -> None:
        """Stops the program's threads and frees its memory."""
