"""The GGUF container: metadata, and where each tensor lies."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from deltaloom.errors import ModelError
from deltaloom.formats.convert import runnable
from deltaloom.formats.dtypes import TENSOR_TYPES
from deltaloom.formats.fields import Fields
from deltaloom.formats.stored import WeightFile
from deltaloom.formats.tensor import Tensor
from deltaloom.formats.text.strings import PREFIX, StringArray, leading_ends

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_FLOAT32, _STRING, _ARRAY = 6, 8, 9

# Each is several times the largest in a published file. They bound the time and memory that a corrupt one can take.
_MOST_HEADER_BYTES = 1 << 27
_MOST_NAME_BYTES = 1 << 10
_MOST_ENTRIES = 1 << 16
_MOST_ELEMENTS = 1 << 22

_WINDOW_BYTES = 1 << 16  # The scan's temporaries stay in the L2 cache.
_SINGLE_STEPS = 64


@dataclass(frozen=True)
class TensorEntry:
    type_code: int
    shape: tuple[int, ...]  # In torch's order.
    offset: int  # From the start of the tensor data.


@dataclass(frozen=True)
class GgufFile:
    """In `metadata`, an array is a `StringArray` or, if it holds numbers, a memoryview."""

    file: WeightFile
    metadata: Fields
    entries: dict[str, TensorEntry]
    data_offset: int

    def tensor(self, name: str) -> Tensor:
        entry = self.entries[name]
        if entry.type_code not in TENSOR_TYPES:
            raise self.metadata.error(
                f"tensor {name} has type {_type_name(entry.type_code)}, which is not supported. "
                "Download another quantisation of the model, such as Q4_K_M or Q8_0."
            )
        offset = self.data_offset + entry.offset
        return runnable(self.file.tensor(name, TENSOR_TYPES[entry.type_code], entry.shape, offset))


def read_gguf(path: Path) -> GgufFile:
    return parse_gguf(WeightFile.at(path))


def parse_gguf(file: WeightFile) -> GgufFile:
    """Reads the header, and checks that the file is long enough for its tensors."""
    path = file.path
    with file.open() as stream:
        if stream.read(4) != b"GGUF":
            raise ModelError(f"{path} is not a GGUF file. Give a GGUF file, or the folder of a safetensors model.")
        header = _Header(file, stream)
        if (version := header.integer(4)) not in (2, 3):
            raise ModelError(f"{path} has GGUF version {version}; only little-endian versions 2 and 3 are supported")
        tensor_count, key_count = header.count("tensors", _MOST_ENTRIES), header.count("keys", _MOST_ENTRIES)
        metadata = Fields(path, {header.name(): header.value() for _ in range(key_count)})
        entries = {header.name(): header.tensor_entry() for _ in range(tensor_count)}
        header_bytes = stream.tell()
    if (len(metadata.values), len(entries)) != (key_count, tensor_count):
        raise header.corrupt("the same name twice")
    alignment = metadata.integer("general.alignment", 32)
    data_offset = header_bytes + -header_bytes % alignment
    end = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].offset):
        if entry.offset < end or entry.offset % alignment:
            raise header.corrupt(f"tensor {name} misaligned, or overlapping another")
        if dtype := TENSOR_TYPES.get(entry.type_code):
            size = dtype.size(math.prod(entry.shape))
            file.check_holds(name, data_offset + entry.offset, size)
            end = entry.offset + size
    return GgufFile(file, metadata, entries, data_offset)


def _type_name(code: int) -> str:
    import gguf  # Slow to import.

    return {kind.value: kind.name for kind in gguf.GGMLQuantizationType}.get(code, f"number {code}")


class _Header:
    """Reads values from the stream's position, and trusts no count or length."""

    def __init__(self, file: WeightFile, stream: BinaryIO) -> None:
        self._file = file
        self._stream = stream
        self._strings_left = _MOST_ELEMENTS

    def corrupt(self, finding: str) -> ModelError:
        return ModelError(f"{self._file.path} is corrupt: its header has {finding}. Download or copy it again.")

    def take(self, size: int) -> bytes:
        end = self._stream.tell() + size
        if end > _MOST_HEADER_BYTES:
            raise self.corrupt(f"a value that ends at byte {end:,}")
        if end > self._file.size or len(data := self._stream.read(size)) < size:
            raise ModelError(f"{self._file.path} is cut short, inside its header. Download or copy it again.")
        return data

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, things: str, most: int, size: int = 8) -> int:
        if (count := self.integer(size)) > most:
            raise self.corrupt(f"a count of {count:,} {things}")
        return count

    def string(self, most: int) -> bytes:
        return self.take(self.count("bytes in a string", most))

    def name(self) -> str:
        try:
            return self.string(_MOST_NAME_BYTES).decode()
        except UnicodeDecodeError as error:
            raise self.corrupt("a name that is not UTF-8") from error

    def value(self) -> object:
        kind = self.integer(4)
        if kind == _STRING:  # llama-quantize records paths in the system's own encoding, and cuts them at any byte.
            return self.string(_MOST_HEADER_BYTES).decode(errors="replace")
        if kind == _ARRAY:
            return self.array()
        layout = self.layout(kind)
        (value,) = struct.unpack(layout, self.take(struct.calcsize(layout)))
        # The shortest decimal that rounds to a float32 is the number that its config.json held.
        return float(str(np.float32(value))) if kind == _FLOAT32 else value

    def layout(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise self.corrupt("an array of arrays" if kind == _ARRAY else f"a value of unknown type {kind}")
        return _SCALARS[kind]

    def array(self) -> object:
        kind = self.integer(4)
        if kind == _STRING:
            count = self.count("strings", self._strings_left)
            self._strings_left -= count
            return self.strings(count)
        dtype = np.dtype(self.layout(kind))
        return np.frombuffer(self.take(self.count("array elements", _MOST_ELEMENTS) * dtype.itemsize), dtype).data

    def strings(self, count: int) -> StringArray:
        start = self._stream.tell()
        bounds = np.zeros(count + 1, np.int32)
        done = 0
        while done < count:
            window = self._stream.read(min(_WINDOW_BYTES, 64 * (count - done)))
            ends = leading_ends(window)[: count - done]
            bounds[done + 1 : done + 1 + len(ends)] = bounds[done] + ends
            done += len(ends)
            self._stream.seek(start + bounds.item(done))
            # Steps over whatever stopped the scan, and far enough that a run of such strings costs few scans.
            for _ in range(min(_SINGLE_STEPS if len(ends) < _SINGLE_STEPS else 1, count - done)):
                self.take(self.integer(PREFIX))
                done += 1
                bounds[done] = self._stream.tell() - start
        self._stream.seek(start)
        return StringArray(self.take(bounds.item(count)), bounds)

    def tensor_entry(self) -> TensorEntry:
        sizes = [self.integer(8) for _ in range(self.count("dimensions", 8, size=4))]
        return TensorEntry(self.integer(4), tuple(reversed(sizes)), self.integer(8))
