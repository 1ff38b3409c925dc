"""The part of a `Program` that is the same for all whose buffers are in the host's memory."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deltaloom.backends.program import Span


class HostProgram(ABC):
    @abstractmethod
    def view(self, name: str) -> NDArray[Any]:
        """The memory of any buffer. A state's axes may be split, but its elements come in the plan's order."""

    def drawn(self, outputs: int) -> tuple[list[int], list[float]]:
        tokens, logits = self.view("sampled")[:outputs].tolist(), self.view("logits")
        return tokens, [logits.item(row, token) for row, token in enumerate(tokens)]

    def read(self, span: Span) -> NDArray[Any]:
        view = self.view(span.name)
        if view.flags.c_contiguous:
            return view.reshape(-1)[span.start : span.stop]
        values = np.empty(span.stop - span.start, view.dtype)
        for part, flat in _beside(view, span, values):
            flat[...] = part
        return values

    def write(self, span: Span, values: NDArray[Any]) -> None:
        for part, flat in _beside(self.view(span.name), span, values):
            part[...] = flat

    def copy(self, spans: Iterable[tuple[Span, int]]) -> None:
        for (name, start, stop), target in spans:
            view = self.view(name)
            for old, new in zip(_parts(view, start, stop), _parts(view, target, target + stop - start), strict=True):
                new[...] = old


def _beside(view: NDArray[Any], span: Span, values: NDArray[Any]) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """Each part of a span, and its share of a vector in the same shape."""
    for part in _parts(view, span.start, span.stop):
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
