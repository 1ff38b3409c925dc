"""A program's blocks on the device, and the host's copy of its inputs."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deltaloom.backends.program import Span
from deltaloom.backends.vulkan.device import Block, Range
from deltaloom.backends.vulkan.footprint import LARGE_TABLES, PIECE_BYTES, VulkanFootprint
from deltaloom.backends.vulkan.panels import PANEL
from deltaloom.backends.vulkan.shaders import COUNTS
from deltaloom.errors import DeviceError
from deltaloom.formats.tensor import NUMPY_TYPES, Tensor
from deltaloom.plan.buffers import Role, Sizes
from deltaloom.plan.inputs import EDIT_COUNT, MASKED
from deltaloom.progress import Progress

TASK = "Loading weights"


class Memory:
    def __init__(self, footprint: VulkanFootprint, sizes: Sizes) -> None:
        self._footprint, self._gpu, self._buffers = footprint, footprint.gpu, footprint.fused.used
        offsets, table_bytes = footprint.tables(sizes)
        self._tables, self._host_tables = self._gpu.allocate(table_bytes), np.zeros(table_bytes, np.uint8)
        if len(self._tables.shards) > 1:
            raise DeviceError(f"the GPU {self._gpu.name} cannot bind the tables of so many slots and pages")
        self._own = {name: self._gpu.allocate(nbytes) for name, nbytes in footprint.blocks(sizes).items()}
        self.scratch = {port: self._gpu.allocate(nbytes) for port, nbytes in footprint.scratch(sizes).items()}
        self.blocks = {name: self._own[home] for name, home in footprint.homes.items()}
        self.counts = Range(self._tables.shards[0].buffer, 0, 4 * len(COUNTS))
        self.views: dict[str, NDArray[Any]] = {}
        for name in footprint.inputs:
            shape, dtype = self._buffers[name].extents(sizes), footprint.held_type(name)
            if name in LARGE_TABLES:
                self.views[name] = np.zeros(shape, dtype)
            else:
                self.views[name] = np.ndarray(shape, dtype, self._host_tables, offsets[name])
                self.blocks[name] = Block((Range(self.counts.buffer, offsets[name], footprint.nbytes(name, sizes)),))

    def load(self, tensors: Mapping[str, Tensor], progress: Progress) -> None:
        """A piece at a time, so that no matrix is ever whole in the host's memory."""
        weights = {name: tensors[name] for name, buffer in self._buffers.items() if buffer.role is Role.WEIGHT}
        done, total = 0, sum(tensor.rows * tensor.row_bytes for tensor in weights.values())
        for name, tensor in weights.items():
            panels = self._footprint.panels(name)
            rows = -(-PIECE_BYTES // (tensor.row_bytes * PANEL)) * PANEL if panels else tensor.rows
            for start in range(0, tensor.rows, rows):
                stored = tensor.read(start, min(start + rows, tensor.rows))
                at = panels.nbytes(start, tensor.shape[1]) if panels else 0
                self._gpu.write(self.blocks[name], at, panels.repack(stored) if panels else stored)
                progress(TASK, done := done + stored.nbytes, total)

    def send_inputs(self, counts: Mapping[str, int], *, shortlist: bool) -> None:
        self._host_tables[: self.counts.size].view(np.uint32)[:] = [counts[name] for name in COUNTS]
        self._gpu.send(self._tables, 0, self._host_tables)
        if shortlist:
            self._gpu.send(self.blocks["shortlist"], 0, self.views["shortlist"])
        draws = self.views["draw_counts"][: counts["outputs"]].tolist() if "draw_counts" in self.views else []
        for row, draw in enumerate(draws):
            edits, words = draw[EDIT_COUNT], None if draw[MASKED] else 0
            for name, used in ("edit_tokens", edits), ("edit_amounts", edits), ("masks", words):
                if used != 0:
                    self._gpu.send(self.blocks[name], row * self.views[name][0].nbytes, self.views[name][row, :used])

    def read(self, span: Span) -> NDArray[Any]:
        held = self._gpu.read(*self._bytes(span)).view(self._footprint.held_type(span.name))
        return held.astype(NUMPY_TYPES[self._buffers[span.name].dtype], copy=False)

    def write(self, span: Span, values: NDArray[Any]) -> None:
        block, start, _ = self._bytes(span)
        self._gpu.write(block, start, values.astype(self._footprint.held_type(span.name), copy=False))

    def copy(self, spans: Iterable[tuple[Span, int]]) -> None:
        self._gpu.copy((*self._bytes(span), at * self._footprint.held_type(span.name).itemsize) for span, at in spans)

    def free(self) -> None:
        for block in self._tables, *self._own.values(), *self.scratch.values():
            block.free()

    def _bytes(self, span: Span) -> tuple[Block, int, int]:
        size = self._footprint.held_type(span.name).itemsize
        return self.blocks[span.name], span.start * size, span.stop * size
