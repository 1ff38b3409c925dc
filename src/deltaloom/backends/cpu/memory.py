"""A program's memory, and the order in which each buffer's elements lie in it."""

import mmap
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deltaloom.backends.cpu.isa import Isa
from deltaloom.backends.cpu.panels import panels_of
from deltaloom.backends.cpu.tiling import STRIP
from deltaloom.errors import OptionError
from deltaloom.formats.tensor import NUMPY_TYPES
from deltaloom.plan.arena import ALIGNMENT, Arena
from deltaloom.plan.buffers import Buffer, Layout, Role, Storage
from deltaloom.plan.contract import Port
from deltaloom.plan.plan import Plan

HUGE_PAGE = 2 << 20


def allocate(nbytes: int, *, huge: bool = False) -> NDArray[np.uint8]:
    """Zeroed, page-aligned memory that becomes resident as it is touched."""
    private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
    try:
        block = mmap.mmap(-1, nbytes + HUGE_PAGE * huge or 1, **private)
    except (OSError, OverflowError) as error:
        raise OptionError(f"cannot reserve {nbytes / 2**30:.1f} GiB of memory; try a smaller --context") from error
    memory = np.frombuffer(block, np.uint8)
    if huge and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # The system may have been built without them.
            block.madvise(mmap.MADV_HUGEPAGE)
        memory = memory[-memory.ctypes.data % HUGE_PAGE :]
    return memory[:nbytes]


@dataclass(frozen=True)
class Arrangement:
    """A buffer as kernels see it. Transposed by `to_plan`, its elements are in the order of the plan's shape."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    to_plan: tuple[int, ...] | None = None

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape, dtype=object)) * self.dtype.itemsize


def in_panels(port: Port) -> bool:
    return len(port.dtypes) > 1


def arrange(isa: Isa, buffer: Buffer, extents: tuple[int, ...], port: Port) -> Arrangement:
    if in_panels(port):
        rows, depth = extents
        panel_bytes = depth // buffer.dtype.block * panels_of(isa, buffer.dtype).record_bytes
        return Arrangement((-(-rows // isa.panel), panel_bytes), np.dtype(np.uint8))
    if buffer.dtype not in NUMPY_TYPES:
        return Arrangement((extents[0], buffer.dtype.size(extents[1])), np.dtype(np.uint8))
    dtype = NUMPY_TYPES[buffer.dtype]
    match port.name, extents:
        case "keys", (pages, tokens, heads, dim):
            return Arrangement((heads, pages, tokens // isa.panel, dim, isa.panel), dtype, (1, 2, 4, 0, 3))
        case "values", (pages, tokens, heads, dim):
            return Arrangement((heads, pages, dim // isa.panel, tokens, isa.panel), dtype, (1, 3, 0, 2, 4))
        case "state", (slots, heads, key_dim, value_dim):
            return Arrangement((slots, heads, value_dim // STRIP, key_dim, STRIP), dtype, (0, 1, 3, 2, 4))
        case "weight", (channels, taps):
            return Arrangement((taps, channels), dtype, (1, 0))
    return Arrangement(extents, dtype)


class Memory:
    """Every buffer of a plan. Weights and activations, which are used whole, share one block of huge pages."""

    def __init__(self, isa: Isa, plan: Plan, arena: Arena) -> None:
        self.ports = {plan.owner(name).name: port for step in plan.steps for port, name in step.bound()}
        self._arrangements = {
            name: arrange(isa, buffer, buffer.extents(plan.sizes), self.ports[name])
            for name, buffer in plan.used.items()
        }
        offsets, end = {name: place.offset for name, place in arena.placements.items()}, arena.nbytes
        for name, buffer in plan.used.items():
            if buffer.role is Role.WEIGHT:
                offsets[name] = end
                end += -(-self._arrangements[name].nbytes // ALIGNMENT) * ALIGNMENT
        block = allocate(end + ALIGNMENT, huge=True)  # `embed` reads a little past a record.
        self.arrays: Mapping[str, NDArray[Any]] = {
            name: np.ndarray(
                how.shape,
                how.dtype,
                block[offsets[name] :] if name in offsets else allocate(how.nbytes, huge=self._streamed(name)),
            )
            for name, how in self._arrangements.items()
        }

    def view(self, name: str) -> NDArray[Any]:
        return self.arrays[name].transpose(order) if (order := self._arrangements[name].to_plan) else self.arrays[name]

    def _streamed(self, name: str) -> bool:
        """KV gains nothing from huge pages, and would become resident 2 MiB at a time for each head."""
        whole = self.ports[name].state == (Layout.BOUNDARY, Storage.CONTIGUOUS)
        return whole and self._arrangements[name].nbytes >= HUGE_PAGE
