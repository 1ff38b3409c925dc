"""One GPU: its memory, its queue, and its failure."""

import platform
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import wgpu
from numpy.typing import NDArray
from wgpu.backends.wgpu_native._ffi import lib

from deltaloom.backends.vulkan import heaps
from deltaloom.backends.vulkan.choice import best_adapter, is_software
from deltaloom.backends.vulkan.lifeline import Lifeline
from deltaloom.backends.vulkan.passes import MOST_QUERIES, Queries, encode
from deltaloom.backends.vulkan.tuning import HARDWARE, MOST_THREADS, SOFTWARE, Tuning
from deltaloom.errors import DeviceError

STAGING_BYTES = 4 << 20  # Each of the buffers that reads and copies pass through.
PASSING_BYTES = STAGING_BYTES - 16  # At once. The rest is for the number of a read.
UNSENT_BYTES = 32 << 20  # wgpu keeps a copy of what is written until the GPU has taken it.
MOST_BINDING_BYTES = 2**32 - 1  # A Metal shader is told a buffer's size in 32 bits.
LEAST_LIMITS = {
    "max-compute-invocations-per-workgroup": MOST_THREADS,
    "max-compute-workgroup-storage-size": 32 << 10,
    "max-storage-buffers-per-shader-stage": 24,
}


class Range(NamedTuple):
    buffer: Any
    offset: int
    size: int


@dataclass(frozen=True)
class Block:
    """Bytes on the device. More than one binding may hold are split into shards, of one power of two but the last."""

    shards: tuple[Range, ...]

    @property
    def stride(self) -> int:
        """The bytes from one shard to the next, or 0 if there is just one."""
        return self.shards[0].size * (len(self.shards) > 1)

    def ranges(self, start: int, stop: int, most: int = sys.maxsize) -> Iterator[Range]:
        """Where bytes [start, stop) lie, in pieces of at most `most`."""
        while start < stop:
            index, within = divmod(start, self.shards[0].size)
            buffer, offset, size = self.shards[index]
            yield Range(buffer, offset + within, size := min(size - within, stop - start, most))
            start += size

    def free(self) -> None:
        for shard in self.shards:
            shard.buffer.destroy()


class Dispatch(NamedTuple):
    pipeline: Any
    bindings: Any
    grid: tuple[int, ...]


def padded(nbytes: int) -> int:
    """What a block of that many bytes takes: whole vectors, and never none."""
    return max(-(-nbytes // 16), 1) * 16


class Gpu:
    """Any thread may use it. Offsets and sizes are multiples of four. After one failure it refuses all work."""

    def __init__(self, adapter: Any, tuning: Tuning | None = None, binding_bytes: int = MOST_BINDING_BYTES) -> None:
        """`tuning` and `binding_bytes` let one device stand in for another."""
        self._info, limits = adapter.info, adapter.limits
        self.name: str = self._info["device"]
        self.has_budget: bool = self._info["backend_type"] == "Vulkan" and not is_software(adapter)
        self.is_discrete: bool = self.has_budget and self._info["adapter_type"] == "DiscreteGPU"
        for limit, least in LEAST_LIMITS.items():
            if limits[limit] < least:
                raise DeviceError(f"{self.name} cannot be used: its {limit} is {limits[limit]}, and {least} is needed")
        self.tuning = _possible(tuning or (SOFTWARE if is_software(adapter) else HARDWARE), adapter)
        system = f"{platform.system()} {platform.release()}"  # Metal's compiler comes with it, and names no version.
        self.identity = f"{self.name} ({self._info['description']}) {system} wgpu {wgpu.__version__} {self.tuning}"
        self.most_bindings: int = limits["max-storage-buffers-per-shader-stage"]
        self._binding_bytes: int = min(
            binding_bytes, limits["max-storage-buffer-binding-size"], limits["max-buffer-size"]
        )
        self._lock = threading.RLock()  # For the two staging buffers.
        self._unsent = self._reads = 0
        self._failure: str | None = None
        features = ["subgroup"] * self.tuning.subgroups + ["timestamp-query"] * ("timestamp-query" in adapter.features)
        with self.working():
            self.device = adapter.request_device_sync(required_features=features)
        self._lifeline = Lifeline(self.device)
        self._readable, self._bounce = self.readable(STAGING_BYTES), self._buffer(STAGING_BYTES, "COPY_SRC|COPY_DST")

    def free_bytes(self) -> int:
        """What the driver will still give, where `has_budget` says that it can be asked."""
        return heaps.free_bytes(self._info["vendor_id"], self._info["device_id"])

    @contextmanager
    def working(self) -> Iterator[None]:
        """Around each use of wgpu. Whatever went wrong, the device's memory can no longer be trusted."""
        try:
            if not self._failure:
                yield
                return
        except (wgpu.GPUError, RuntimeError) as error:
            self._failure = " ".join(str(error).split())
        raise DeviceError(f"the GPU {self.name} has failed ({self._failure}); start again, or use --device cpu")

    def allocate(self, nbytes: int) -> Block:
        """Zeroed."""
        nbytes = padded(nbytes)
        shard = nbytes if nbytes <= self._binding_bytes else 1 << self._binding_bytes.bit_length() - 1
        sizes = (min(shard, nbytes - start) for start in range(0, nbytes, shard))
        return Block(tuple(Range(self._buffer(size, "STORAGE|UNIFORM|COPY_SRC|COPY_DST"), 0, size) for size in sizes))

    def readable(self, nbytes: int) -> Any:
        """A buffer for `record` to copy to and for `fetch` to read."""
        return self._buffer(padded(nbytes), "MAP_READ|COPY_DST")

    def queries(self) -> Queries:
        if "timestamp-query" not in self.device.features:
            raise DeviceError(f"the GPU {self.name} has no timestamp queries, so its kernels cannot be timed")
        resolved, readable = self._buffer(8 * MOST_QUERIES, "QUERY_RESOLVE|COPY_SRC"), self.readable(8 * MOST_QUERIES)
        with self.working():
            period = lib.wgpuQueueGetTimestampPeriod(self.device.queue._internal)  # wgpu has no wrapper for it.
            return Queries(
                self.device.create_query_set(type="timestamp", count=MOST_QUERIES), resolved, readable, period
            )

    def send(self, block: Block, start: int, values: NDArray[Any]) -> None:
        """The values arrive with the next submission, before any of its work."""
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        with self.working():
            for buffer, offset, size in block.ranges(start, start + len(data)):
                self.device.queue.write_buffer(buffer, offset, data[:size])
                data = data[size:]

    def write(self, block: Block, start: int, values: NDArray[Any]) -> None:
        """`send`, for one piece after another: it waits when much is on its way."""
        with self._lock:
            self.send(block, start, values)
            self._unsent += values.nbytes
            if self._unsent > UNSENT_BYTES:
                self.read(block, start, start + 4)

    def read(self, block: Block, start: int, stop: int) -> NDArray[np.uint8]:
        data, done = np.empty(stop - start, np.uint8), 0
        for piece in block.ranges(start, stop, PASSING_BYTES):
            data[done : done + piece.size] = self._read_piece(piece)
            done += piece.size
        return data

    def copy(self, moves: Iterable[tuple[Block, int, int, int]]) -> None:
        """Copies bytes [start, stop) of each block to another start in it. A failure is left for the next step."""
        with suppress(DeviceError), self.working():
            encoder = self.device.create_command_encoder()
            for block, start, stop, target in moves:
                for source in block.ranges(start, stop, PASSING_BYTES):  # WebGPU copies no buffer to itself.
                    encoder.copy_buffer_to_buffer(source.buffer, source.offset, self._bounce, 0, source.size)
                    done = 0
                    for buffer, offset, size in block.ranges(target, target + source.size):
                        encoder.copy_buffer_to_buffer(self._bounce, done, buffer, offset, size)
                        done += size
                    target += done
            self.submit(encoder.finish())

    def record(
        self,
        dispatches: Sequence[Dispatch],
        results: Sequence[Range] = (),
        readable: Any = None,
        at: int = 0,
        queries: Queries | None = None,
    ) -> Any:
        """Commands, good for one submission, that dispatch in order and then copy `results` side by side from `at`."""
        with self.working():
            encoder = self.device.create_command_encoder()
            encode(encoder, dispatches, queries)
            for buffer, offset, size in results:
                encoder.copy_buffer_to_buffer(buffer, offset, readable, at, size)
                at += size
            return encoder.finish()

    def submit(self, *commands: Any) -> None:
        with self.working():
            self._lifeline.call(lambda: self.device.queue.submit(commands))

    def fetch(self, readable: Any, nbytes: int) -> NDArray[np.uint8]:
        """Waits for the submitted commands that fill it."""

        def read() -> NDArray[np.uint8]:
            readable.map_async("READ_NOSYNC", 0, nbytes).sync_wait()  # Plain READ would make an empty submission first.
            data = np.frombuffer(readable.read_mapped(), np.uint8)
            readable.unmap()
            return data

        with self.working():
            return self._lifeline.call(read)

    def _read_piece(self, piece: Range) -> NDArray[np.uint8]:
        """A new number is copied after it, since a lost device may report success and leave an earlier read's bytes."""
        with self._lock, self.working():
            self._reads = self._reads % 2**31 + 1
            number = self._reads.to_bytes(4)
            self.device.queue.write_buffer(self._bounce, PASSING_BYTES, number)
            self.submit(self.record((), [piece, Range(self._bounce, PASSING_BYTES, 4)], self._readable))
            data = self.fetch(self._readable, piece.size + 4)
            if data[piece.size :].tobytes() != number:
                raise RuntimeError("it did not finish a read")
            self._unsent = 0
            return data[: piece.size]

    def _buffer(self, size: int, usage: str) -> Any:
        with self.working():
            try:
                return self.device.create_buffer(size=size, usage=usage)
            except wgpu.GPUError as error:  # This one failure harms nothing.
                raise DeviceError(f"the GPU {self.name} is out of memory; try a smaller --context") from error


def _possible(tuning: Tuning, adapter: Any) -> Tuning:
    """As much of it as the device can do."""
    threads = min(adapter.limits[f"max-compute-{limit}"] for limit in ("invocations-per-workgroup", "workgroup-size-x"))
    if adapter.info["backend_type"] == "Metal":  # A shader's registers lower its limit, and past that it is not run.
        threads = MOST_THREADS
    subgroups = tuning.subgroups and "subgroup" in adapter.features
    return replace(tuning, subgroups=subgroups, sampler_threads=min(tuning.sampler_threads, threads))


@cache
def default_gpu() -> Gpu:
    """The one that all of a process's models share."""
    return Gpu(best_adapter())
