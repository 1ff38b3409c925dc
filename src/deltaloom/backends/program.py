"""What a back end gives the engine."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from deltaloom.backends.tally import Tally
from deltaloom.backends.timeline import Timeline
from deltaloom.plan.inputs import Extent
from deltaloom.plan.plan import Plan


class Span(NamedTuple):
    """Elements [start, stop) of a buffer, counted in the order of the plan's shape."""

    name: str
    start: int
    stop: int


class Program(Protocol):
    """A plan that is ready to run. One thread runs it; others may `read` and `write` what no step is writing.

    Only its inputs need be in the host's memory. Outputs, states and stashes are reached by span.
    """

    plan: Plan
    numerics: str  # Differs between two programs of one plan whenever their states might differ in any bit.

    def view(self, name: str) -> NDArray[Any]:
        """The memory of an input, at full capacity."""

    def run(self, extent: Extent) -> None:
        """Runs every step. It trusts the input tables, which is why `step.run_step` checks them."""

    def time(self, work: Callable[[], object]) -> Timeline:
        """Calls `work`, and times the kernels of every run meanwhile. No run may be in progress before or after."""

    def drawn(self, outputs: int) -> tuple[list[int], list[float]]:
        """The tokens that the last run sampled, and the unedited logit of each."""

    def tally(self, leaders: int) -> Tally:
        """Starts the one tally of a program that has a shortlist. It marks that many tokens, which is not all."""

    def read(self, span: Span) -> NDArray[Any]:
        """A contiguous vector, which may change when the span does."""

    def write(self, span: Span, values: NDArray[Any]) -> None:
        """`values` is a vector of the span's length and type."""

    def copy(self, spans: Iterable[tuple[Span, int]]) -> None:
        """Copies each span to the given start: the same place in another slot or page of its buffer."""

    def close(self) -> None:
        """Stops the program's threads and frees its memory."""
