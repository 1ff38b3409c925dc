"""A program's memory, and the order in which each buffer's elements lie in it."""

import math
import mmap
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deltaloom.backends.cpu.isa import Isa
from deltaloom.backends.cpu.panels import panels_of
from deltaloom.backends.cpu.tiling import STRIP
from deltaloom.backends.footprint import ports_of
from deltaloom.errors import OptionError
from deltaloom.formats.tensor import NUMPY_TYPES
from deltaloom.machine import map_memory
from deltaloom.plan.arena import ALIGNMENT, ARENA_ROLES, Arena, lay_out, stages
from deltaloom.plan.buffers import Buffer, Layout, Role, Sizes, Storage
from deltaloom.plan.contract import Port
from deltaloom.plan.plan import Plan

HUGE_PAGE = 2 << 20


def whole_pages(nbytes: int, huge: bool = False) -> int:
    """The most of an allocation that can become resident."""
    page = HUGE_PAGE if huge else mmap.PAGESIZE
    return max(-(-nbytes // page), 1) * page


def allocate(nbytes: int, huge: bool = False) -> NDArray[np.uint8]:
    """Zeroed, page-aligned memory that becomes resident as it is touched. Huge pages take one more, for alignment."""
    try:
        block = map_memory(whole_pages(nbytes, huge) + HUGE_PAGE * huge, huge=huge)
    except (OSError, OverflowError) as error:
        raise OptionError(f"cannot reserve {nbytes / 2**30:.1f} GiB of memory; try a smaller --context") from error
    memory = np.frombuffer(block, np.uint8)
    if huge:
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
        return math.prod(self.shape) * self.dtype.itemsize


def in_panels(port: Port) -> bool:
    return len((port.gradient_of or port).dtypes) > 1


def arrange(isa: Isa, buffer: Buffer, extents: tuple[int, ...], port: Port) -> Arrangement:
    if in_panels(port):
        rows, depth = extents
        panel_bytes = depth // buffer.dtype.block * panels_of(isa, buffer.dtype).record_bytes
        return Arrangement((-(-rows // isa.panel), panel_bytes), np.dtype(np.uint8))
    if buffer.dtype not in NUMPY_TYPES:
        return Arrangement((extents[0], buffer.dtype.size(extents[1])), np.dtype(np.uint8))
    dtype = NUMPY_TYPES[buffer.dtype]
    match (port.gradient_of or port).name, extents:
        case "keys", (pages, tokens, heads, dim):
            return Arrangement((heads, pages, tokens // isa.panel, dim, isa.panel), dtype, (1, 2, 4, 0, 3))
        case "values", (pages, tokens, heads, dim):
            return Arrangement((heads, pages, dim // isa.panel, tokens, isa.panel), dtype, (1, 3, 0, 2, 4))
        case "key_scales" | "value_scales", (pages, tokens, heads, blocks):
            return Arrangement((heads, pages, blocks, tokens), dtype, (1, 3, 0, 2))
        case "state", (slots, heads, key_dim, value_dim):
            return Arrangement((slots, heads, value_dim // STRIP, key_dim, STRIP), dtype, (0, 1, 3, 2, 4))
        case "weight", (channels, taps):
            return Arrangement((taps, channels), dtype, (1, 0))
    return Arrangement(extents, dtype)


class MemoryMap:
    """The blocks that hold a plan's buffers, at any capacity. Each is its bytes, and whether its pages are huge.

    Weights and activations, which are used whole, share one block. Every other buffer has its own.
    """

    def __init__(self, isa: Isa, plan: Plan) -> None:
        self.ports, self.stages = ports_of(plan), stages(plan)
        self.isa, self._plan = isa, plan
        self._arenas: dict[tuple[int, int], Arena] = {}
        self._weight_offsets: dict[str, int] = {}
        self.weight_bytes = 0
        alike: dict[object, list[str]] = defaultdict(list)  # Fitting asks for many capacities, and layers repeat.
        for name, buffer in plan.used.items():
            if buffer.role is Role.WEIGHT:
                self._weight_offsets[name] = self.weight_bytes
                self.weight_bytes += -(-self.arrangement(name, plan.sizes).nbytes // ALIGNMENT) * ALIGNMENT
            elif buffer.role not in ARENA_ROLES:
                alike[buffer.dtype, buffer.shape, self.ports[name].name, in_panels(self.ports[name])].append(name)
        self._alike = list(alike.values())

    def arrangement(self, name: str, sizes: Sizes) -> Arrangement:
        buffer = self._plan.used[name]
        return arrange(self.isa, buffer, buffer.extents(sizes), self.ports[name])

    def shared_block(self, sizes: Sizes) -> tuple[int, bool]:
        return self.arena(sizes).nbytes + self.weight_bytes + ALIGNMENT, True  # `embed` reads a little past a record.

    def shared_offsets(self, sizes: Sizes) -> dict[str, int]:
        arena = self.arena(sizes)
        weights = {name: arena.nbytes + offset for name, offset in self._weight_offsets.items()}
        return {name: place.offset for name, place in arena.placements.items()} | weights

    def own_blocks(self, sizes: Sizes) -> dict[str, tuple[int, bool]]:
        """KV gains nothing from huge pages, and would become resident 2 MiB at a time for each head."""
        blocks = {}
        for names in self._alike:
            nbytes = self.arrangement(names[0], sizes).nbytes
            port = self.ports[names[0]]
            streamed = in_panels(port) or port.state == (Layout.BOUNDARY, Storage.CONTIGUOUS)
            blocks.update(dict.fromkeys(names, (nbytes, streamed and nbytes >= HUGE_PAGE)))
        return blocks

    def arena(self, sizes: Sizes) -> Arena:
        if (batch := (sizes["rows"], sizes["outputs"])) not in self._arenas:
            self._arenas[batch] = lay_out(self._plan.resized(sizes), self.stages)
        return self._arenas[batch]


class Memory:
    """Every buffer of a plan, allocated as its map says."""

    def __init__(self, blocks: MemoryMap, sizes: Sizes) -> None:
        self.ports, self._lanes = blocks.ports, blocks.isa.panel
        shared = allocate(*blocks.shared_block(sizes))
        memory = {name: shared[offset:] for name, offset in blocks.shared_offsets(sizes).items()}
        memory |= {name: allocate(*block) for name, block in blocks.own_blocks(sizes).items()}
        self._arrangements = {name: blocks.arrangement(name, sizes) for name in memory}
        self.arrays: Mapping[str, NDArray[Any]] = {
            name: np.ndarray(how.shape, how.dtype, memory[name]) for name, how in self._arrangements.items()
        }

    def view(self, name: str) -> NDArray[Any]:
        """A matrix must be F32."""
        array = self.arrays[name]
        if in_panels(self.ports[name]):
            return array.view(np.float32).reshape(len(array), -1, self._lanes).swapaxes(1, 2)
        return array.transpose(order) if (order := self._arrangements[name].to_plan) else array
