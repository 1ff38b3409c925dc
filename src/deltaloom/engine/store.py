"""A program's state memory, addressed by sequence. It copies, and holds no policy."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from deltaloom.backends.program import Program, Span
from deltaloom.engine.ports import StatePort, state_buffers
from deltaloom.engine.stashes import Stashes
from deltaloom.errors import PlanError
from deltaloom.formats.dtypes import DType
from deltaloom.formats.tensor import NUMPY_TYPES
from deltaloom.plan.buffers import Layout, Storage
from deltaloom.plan.inputs import PAGE_TOKENS, pages_for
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
    """Any thread may read and write slots and pages that no step is using. Only the engine's thread may copy.

    A port's valid data is its boundary value, or the rows of its prefix before the place's length. A paged boundary
    value is the row of the last token. A running slot may have pending rows: `copy_slot` flushes them first, and
    `read` leaves that to its caller. A snapshot has none.
    """

    def __init__(self, program: Program, plan: Plan) -> None:
        """`plan` is the unfused plan that the program was made from."""
        self._program, self._sizes = program, plan.sizes
        self.stashes = Stashes(program)
        self._names = state_buffers(plan)
        self._strides = {name: math.prod(plan.buffers[name].extents(plan.sizes)[1:]) for name in self._names.values()}
        for name in self._strides:  # A program that refuses a state's memory does so now, and not amid a request.
            program.read(Span(name, 0, 0))
        self.ports = tuple(self._names)
        self.context = plan.sizes["context"]
        self._slotted = [port for port in self.ports if port.storage is Storage.CONTIGUOUS]
        self._paged = [port for port in self.ports if port.storage is Storage.PAGED]

    def copy_slot(self, source: int, target: int, tokens: int | None = None) -> None:
        """Copies what a slot holds. `tokens`, the sequence's length, spares the reserve of a contiguous prefix."""
        self._check_indices("slots", (source, target))
        self.stashes.flush([source])
        self.stashes.discard(target)
        rows = {Layout.BOUNDARY: 1, Layout.PREFIX: self.context if tokens is None else tokens}
        self._program.copy(self._move(port, source, target, 0, rows[port.layout]) for port in self._slotted)

    def copy_page(self, source: int, target: int, tokens: int) -> None:
        """Copies the first `tokens` rows of a page."""
        self._check_indices("pages", (source, target))
        if not 0 <= tokens <= PAGE_TOKENS:
            raise PlanError(f"a page does not hold {tokens} tokens")
        first = {Layout.BOUNDARY: max(tokens - 1, 0), Layout.PREFIX: 0}
        self._program.copy(self._move(port, source, target, first[port.layout], tokens) for port in self._paged)

    def read(self, place: Place, ports: Iterable[StatePort], start: int = 0) -> Iterator[bytes]:
        """The valid data of each port in turn, in the plan's element order, with prefixes from token `start` on.

        Each piece is a copy of at most PIECE_BYTES, made when it is asked for.
        """
        for span, _ in self._pieces(place, ports, start):
            yield self._program.read(span).tobytes()

    def write(self, place: Place, ports: Iterable[StatePort], take: Callable[[int], bytes], start: int = 0) -> None:
        """The reverse of `read`. `take(count)` gives the next `count` bytes. A refused place is left as it was."""
        for span, dtype in self._pieces(place, ports, start):
            count = span.stop - span.start
            self._program.write(span, np.ndarray(count, NUMPY_TYPES[dtype], take(dtype.size(count))))

    def check(self, place: Place) -> None:
        count = pages_for(place.length)
        if not 0 < place.length <= self.context:
            raise PlanError(f"a place of {place.length} tokens is empty, or outside the context")
        if len(set(place.pages[:count])) < count:
            raise PlanError(f"a place of {place.length} tokens needs {count} different pages")
        self._check_indices("slots", (place.slot,))
        self._check_indices("pages", place.pages[:count])

    def _check_indices(self, kind: str, indices: tuple[int, ...]) -> None:
        if min(indices) < 0 or max(indices) >= self._sizes[kind]:
            raise PlanError(f"one of the {kind} {indices} is out of range")

    def _span(self, port: StatePort, index: int, first: int, last: int) -> Span:
        """Rows [first, last) of a slot or page."""
        name, row = self._names[port], math.prod(port.shape)
        base = index * self._strides[name]
        return Span(name, base + first * row, base + last * row)

    def _move(self, port: StatePort, source: int, target: int, first: int, last: int) -> tuple[Span, int]:
        span = self._span(port, source, first, last)
        return span, span.start + (target - source) * self._strides[span.name]

    def _pieces(self, place: Place, ports: Iterable[StatePort], start: int) -> Iterator[tuple[Span, DType]]:
        self.check(place)
        for port in ports:
            most = PIECE_BYTES // port.dtype.block_bytes
            for run in _runs(port, place, start):
                name, first, last = self._span(port, *run)
                for offset in range(first, last, most):
                    yield Span(name, offset, min(offset + most, last)), port.dtype


def _runs(port: StatePort, place: Place, start: int) -> Iterator[tuple[int, int, int]]:
    """Each slot or page that holds valid rows, with the first of them and the one after the last."""
    if port.storage is Storage.CONTIGUOUS:
        yield (place.slot, start, place.length) if port.layout is Layout.PREFIX else (place.slot, 0, 1)
        return
    start = start if port.layout is Layout.PREFIX else place.length - 1
    for base in range(start - start % PAGE_TOKENS, place.length, PAGE_TOKENS):
        yield place.pages[base // PAGE_TOKENS], max(start - base, 0), min(place.length - base, PAGE_TOKENS)
