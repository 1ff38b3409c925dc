"""A program's state memory, addressed by sequence. It copies, and holds no policy."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deltaloom.backends.program import Program
from deltaloom.engine.ports import StatePort, state_buffers
from deltaloom.engine.stashes import Stashes
from deltaloom.errors import PlanError
from deltaloom.formats.tensor import NUMPY_TYPES
from deltaloom.plan.buffers import Layout, Storage
from deltaloom.plan.inputs import PAGE_TOKENS
from deltaloom.plan.plan import Plan

PIECE_BYTES = 256 << 10  # A piece stays in L2 while it is read, hashed and rearranged.


@dataclass(frozen=True)
class Place:
    """Where the state after `length` tokens lies. Pages past that length are reserved, and never touched."""

    slot: int
    pages: tuple[int, ...]
    length: int

    def require_length(self, tokens: int) -> None:
        if tokens != self.length:
            raise PlanError(f"a place of {self.length} tokens does not go with {tokens} token ids")


class StateStore:
    """Any thread may use it, on slots and pages that no step is writing.

    A port's valid data is its boundary value, or the rows of its prefix before the place's length. A paged boundary
    value is the row of the last token. Reading or copying a running slot, which only the engine's thread may do,
    flushes its pending rows first.
    """

    def __init__(self, program: Program, plan: Plan) -> None:
        """`plan` is the unfused plan that the program was made from."""
        self._sizes = plan.sizes
        self.stashes = Stashes(program)
        self._views = {port: _checked_view(program, plan, port, name) for port, name in state_buffers(plan).items()}
        self.ports = tuple(self._views)
        self.context = plan.sizes["context"]
        self._slotted = [(port, view) for port, view in self._views.items() if port.storage is Storage.CONTIGUOUS]
        self._paged = [(port, view) for port, view in self._views.items() if port.storage is Storage.PAGED]

    def copy_slot(self, source: int, target: int, tokens: int | None = None) -> None:
        """Copies what a slot holds. `tokens`, the sequence's length, spares the reserve of a contiguous prefix."""
        self._check_indices("slots", (source, target))
        self.stashes.flush([source])
        self.stashes.discard(target)
        for port, view in self._slotted:
            if port.layout is Layout.BOUNDARY or tokens is None:
                view[target] = view[source]
            else:
                _copy(view, source, target, 0, tokens * math.prod(port.shape))

    def copy_page(self, source: int, target: int, tokens: int) -> None:
        """Copies the first `tokens` rows of a page."""
        self._check_indices("pages", (source, target))
        if not 0 <= tokens <= PAGE_TOKENS:
            raise PlanError(f"a page does not hold {tokens} tokens")
        for port, view in self._paged:
            row, first = math.prod(port.shape), 0 if port.layout is Layout.PREFIX else max(tokens - 1, 0)
            _copy(view, source, target, first * row, tokens * row)

    def read(self, place: Place, ports: Iterable[StatePort], start: int = 0) -> Iterator[bytes]:
        """The valid data of each port in turn, in the plan's element order, with prefixes from token `start` on.

        Each piece is a copy of at most PIECE_BYTES, made when it is asked for.
        """
        for piece in self._pieces(place, ports, start):
            yield np.ascontiguousarray(piece).tobytes()  # `tobytes` alone walks a strided array element by element.

    def write(self, place: Place, ports: Iterable[StatePort], take: Callable[[int], bytes], start: int = 0) -> None:
        """The reverse of `read`. `take(count)` gives the next `count` bytes. A refused place is left as it was."""
        for piece in self._pieces(place, ports, start):
            piece[...] = np.ndarray(piece.shape, piece.dtype, take(piece.nbytes))

    def check(self, place: Place) -> None:
        count = -(-place.length // PAGE_TOKENS)
        if not 0 < place.length <= self.context:
            raise PlanError(f"a place of {place.length} tokens is empty, or outside the context")
        if len(set(place.pages[:count])) < count:
            raise PlanError(f"a place of {place.length} tokens needs {count} different pages")
        self._check_indices("slots", (place.slot,))
        self._check_indices("pages", place.pages[:count])

    def _check_indices(self, kind: str, indices: tuple[int, ...]) -> None:
        if min(indices) < 0 or max(indices) >= self._sizes[kind]:
            raise PlanError(f"one of the {kind} {indices} is out of range")

    def _pieces(self, place: Place, ports: Iterable[StatePort], start: int) -> Iterator[NDArray[Any]]:
        self.check(place)
        self.stashes.flush([place.slot])
        for port in ports:
            view, row = self._views[port], math.prod(port.shape)
            most = PIECE_BYTES // view.itemsize
            for index, first, last in _runs(port, place, start):
                for offset in range(first * row, last * row, most):
                    yield from _span(view[index], offset, min(offset + most, last * row))


def _runs(port: StatePort, place: Place, start: int) -> Iterator[tuple[int, int, int]]:
    """Each slot or page that holds valid rows, with the first of them and the one after the last."""
    if port.storage is Storage.CONTIGUOUS:
        yield (place.slot, start, place.length) if port.layout is Layout.PREFIX else (place.slot, 0, 1)
        return
    start = start if port.layout is Layout.PREFIX else place.length - 1
    for base in range(start - start % PAGE_TOKENS, place.length, PAGE_TOKENS):
        yield place.pages[base // PAGE_TOKENS], max(start - base, 0), min(place.length - base, PAGE_TOKENS)


def _span(array: NDArray[Any], start: int, stop: int) -> Iterator[NDArray[Any]]:
    """A few views that hold `array.flat[start:stop]` in order, however the array's axes are split."""
    inner = array.size // len(array)
    (first, head), (last, tail) = divmod(start, inner), divmod(stop, inner)
    if head:
        yield from _span(array[first], head, tail if first == last else inner)
        first += 1
    if first < last:
        yield array[first:last]
    if tail and first <= last:
        yield from _span(array[last], 0, tail)


def _copy(view: NDArray[Any], source: int, target: int, start: int, stop: int) -> None:
    for old, new in zip(_span(view[source], start, stop), _span(view[target], start, stop), strict=True):
        new[...] = old


def _checked_view(program: Program, plan: Plan, port: StatePort, name: str) -> NDArray[Any]:
    view, extents = program.view(name), plan.buffers[name].extents(plan.sizes)
    if (view.dtype, len(view), view.size) != (NUMPY_TYPES[port.dtype], extents[0], math.prod(extents)):
        raise PlanError(f"the program's {name} does not have the plan's type and shape")
    if not view.transpose(np.argsort(view.strides)).flags.f_contiguous:
        raise PlanError(f"the program's {name} is not one contiguous component")
    return view if view.ndim > 1 else view[:, None]
