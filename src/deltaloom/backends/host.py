"""The part of a `Program` that is the same for all whose buffers are in the host's memory."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deltaloom.backends.program import Span
from deltaloom.backends.tally import HostTally
from deltaloom.errors import PlanError
from deltaloom.formats.tensor import NUMPY_TYPES
from deltaloom.plan.buffers import Role
from deltaloom.plan.plan import Plan


class HostProgram(ABC):
    plan: Plan

    @abstractmethod
    def view(self, name: str) -> NDArray[Any]:
        """The memory of any buffer. Its axes may be split, but its elements come in the plan's order.

        Zeros may follow those of a trained matrix, and its gradient lies in memory just as it does.
        """

    def drawn(self, outputs: int) -> tuple[list[int], list[float]]:
        tokens, logits = self.view("sampled")[:outputs].tolist(), self.view("logits")
        return tokens, [logits.item(row, token) for row, token in enumerate(tokens)]

    def tally(self, leaders: int) -> HostTally:
        return HostTally(lambda row: self.view("logits")[row], self.plan.sizes["vocab"], leaders)

    def read(self, span: Span) -> NDArray[Any]:
        return read_flat(self._checked_view(span.name), span.start, span.stop)

    def write(self, span: Span, values: NDArray[Any]) -> None:
        write_flat(self._checked_view(span.name), span.start, values)

    def copy(self, spans: Iterable[tuple[Span, int]]) -> None:
        for (name, start, stop), target in spans:
            view = self._checked_view(name)
            for old, new in zip(_parts(view, start, stop), _parts(view, target, target + stop - start), strict=True):
                new[...] = old

    @cached_property
    def _unchecked(self) -> set[str]:
        return {name for name, buffer in self.plan.used.items() if buffer.role is Role.STATE}

    def _checked_view(self, name: str) -> NDArray[Any]:
        """Refuses a state whose memory is not the plan's tensor, with neither gaps nor overlaps."""
        view = self.view(name)
        if name in self._unchecked:
            buffer = self.plan.buffers[name]
            extents = buffer.extents(self.plan.sizes)
            if (view.dtype, len(view), view.size) != (NUMPY_TYPES[buffer.dtype], extents[0], math.prod(extents)):
                raise PlanError(f"the program's {name} does not have the plan's type and shape")
            if not view.transpose(np.argsort(view.strides)).flags.f_contiguous:
                raise PlanError(f"the program's {name} is not one contiguous component")
            self._unchecked.discard(name)
        return view


def read_flat(view: NDArray[Any], start: int, stop: int) -> NDArray[Any]:
    """`view.flat[start:stop]`, but quick, and with no copy where the view is contiguous."""
    if view.flags.c_contiguous:
        return view.reshape(-1)[start:stop]
    values = np.empty(stop - start, view.dtype)
    for part, flat in _beside(view, start, values):
        flat[...] = part
    return values


def write_flat(view: NDArray[Any], start: int, values: NDArray[Any]) -> None:
    for part, flat in _beside(view, start, values):
        part[...] = flat


def _beside(view: NDArray[Any], start: int, values: NDArray[Any]) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """Each part of the view from `start` on, and its share of a vector in the same shape."""
    for part in _parts(view, start, start + len(values)):
        yield part, values[: part.size].reshape(part.shape)
        values = values[part.size :]


def _parts(array: NDArray[Any], start: int, stop: int) -> Iterator[NDArray[Any]]:
    """A few views that hold `array.flat[start:stop]` in order, however the array's axes are split."""
    inner = array.size // len(array) or 1  # A window may have no rows.
    (first, head), (last, tail) = divmod(start, inner), divmod(stop, inner)
    if head:
        yield from _parts(array[first], head, tail if first == last else inner)
        first += 1
    if first < last:
        yield array[first:last]
    if tail and first <= last:
        yield from _parts(array[last], 0, tail)
