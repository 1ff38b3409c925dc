"""Reads weights into a program's memory, on all threads and a piece at a time, so that one copy is ever resident."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from deltaloom.backends.cpu import library
from deltaloom.backends.cpu.isa import Isa
from deltaloom.backends.cpu.launches import variant
from deltaloom.backends.cpu.memory import Memory, in_panels
from deltaloom.backends.cpu.panels import panels_of
from deltaloom.formats.tensor import Tensor
from deltaloom.progress import Progress

TASK = "Loading weights"
PIECE_BYTES = 2 << 20
ENCODER_BYTES = 5 << 20  # The temporaries of quantising a piece.
MOST_THREADS = 8  # Each keeps some heap for good.


def loader_bytes(weight_bytes: int, threads: int, *, quantising: bool) -> int:
    """What loading takes from the heap, which may keep it: about two pieces for each thread, and an encoder's."""
    threads = min(threads, MOST_THREADS)
    return min(2 * PIECE_BYTES * threads, weight_bytes) + quantising * ENCODER_BYTES * threads


def load_weights(isa: Isa, memory: Memory, tensors: Mapping[str, Tensor], threads: int, progress: Progress) -> None:
    """`tensors` has just the plan's weights."""

    def load(name: str, start: int, stop: int) -> int:
        tensor = tensors[name]
        if in_panels(memory.ports[name]):
            repack = library.function(isa, variant("weights.repack", panels_of(isa, tensor.dtype)))
            panels = memory.arrays[name][start // isa.panel :]
            repack(0, stop - start, stored=tensor.read(start, stop), weight=panels, depth=tensor.shape[1])
        else:
            memory.view(name)[...] = tensor.array()
        return (stop - start) * tensor.row_bytes

    pieces = []
    for name, tensor in tensors.items():
        rows = (
            -(-PIECE_BYTES // (tensor.row_bytes * isa.panel)) * isa.panel
            if in_panels(memory.ports[name])
            else tensor.rows
        )
        pieces += [(name, start, min(start + rows, tensor.rows)) for start in range(0, tensor.rows, rows)]
    done, total = 0, sum(tensor.rows * tensor.row_bytes for tensor in tensors.values())
    pool = ThreadPoolExecutor(min(threads, MOST_THREADS))
    try:
        for nbytes in pool.map(lambda piece: load(*piece), pieces):
            progress(TASK, done := done + nbytes, total)
    finally:
        pool.shutdown(cancel_futures=True)
