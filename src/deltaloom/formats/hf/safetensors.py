"""The safetensors container: where each tensor lies.

The `safetensors` package maps the whole file, does not tell offsets, and writes only what is all in memory. So the
header is read and written here.
"""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from deltaloom.errors import ModelError
from deltaloom.formats.dtypes import FLOAT_TYPES, DType
from deltaloom.formats.fields import Fields
from deltaloom.formats.stored import WeightFile
from deltaloom.formats.tensor import Tensor

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_TENSOR_TYPES = {dtype.name: dtype for dtype in FLOAT_TYPES}
_MOST_HEADER_BYTES = 100_000_000  # The format's own limit.


@dataclass(frozen=True)
class TensorEntry:
    file: WeightFile
    name: str
    type_name: str
    shape: tuple[int, ...]
    offset: int
    size: int

    def error(self, problem: str) -> ModelError:
        return ModelError(f"{self.file.path}: tensor {self.name} {problem}")

    def tensor(self) -> Tensor:
        if (dtype := _TENSOR_TYPES.get(self.type_name)) is None:
            raise self.error(f"has type {self.type_name}; only {', '.join(_TENSOR_TYPES)} and FP8 E4M3 are supported")
        return self.tensor_of(dtype)

    def tensor_of(self, dtype: DType) -> Tensor:
        if dtype.size(math.prod(self.shape)) != self.size:
            raise self.error(f"has {self.size:,} bytes, which do not fit {self.type_name} of shape {list(self.shape)}")
        return self.file.tensor(self.name, dtype, self.shape, self.offset)


def shard_names(folder: Path) -> list[str]:
    """The files that hold a folder's weights. As in transformers, a single file wins over an index that omits it."""
    if not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    index = Fields.load(folder / INDEX_FILE)
    files = Fields(index.source, index.get("weight_map", dict))
    names = sorted({files.get(tensor, str) for tensor in files.values})
    if SINGLE_FILE not in names and (folder / SINGLE_FILE).exists():
        return [SINGLE_FILE]
    for name in names:
        if Path(name).name != name or not name.isprintable():
            raise index.error(f"the shard {name!r} is not a plain file name")
    return names


def read_safetensors(path: Path) -> list[TensorEntry]:
    return read_header(path)[0]


def read_header(path: Path) -> tuple[list[TensorEntry], Fields]:
    """The tensors and the metadata. Checks that the file is long enough for its tensors."""
    file = WeightFile.at(path)
    with path.open("rb") as stream:
        header_bytes = int.from_bytes(stream.read(8), "little")
        if header_bytes > _MOST_HEADER_BYTES:
            raise ModelError(f"{path} is not a safetensors file. If it is a Git LFS pointer, run `git lfs pull`.")
        if 8 + header_bytes > file.size:
            raise ModelError(f"{path} is cut short, inside its header. Download or copy it again.")
        header = Fields.parse(path, stream.read(header_bytes))
    entries = []
    for name in header.values:
        if name == "__metadata__":
            continue
        match header.values[name]:
            case {"dtype": str(type_name), "shape": [*shape], "data_offsets": [start, stop]} if len(shape) <= 8 and all(
                type(n) is int and 0 <= n < 1 << 63 for n in (*shape, start, stop)
            ):
                entries.append(TensorEntry(file, name, type_name, tuple(shape), 8 + header_bytes + start, stop - start))
            case _:
                raise header.wrong(name, "a tensor's dtype, shape and data_offsets")
    end = 0
    for entry in sorted(entries, key=lambda entry: (entry.offset, entry.size)):
        if entry.offset < end or entry.size < 0:
            raise header.error(f"tensor {entry.name} overlaps another. Download or copy the file again.")
        file.check_holds(entry.name, entry.offset, entry.size)
        end = entry.offset + entry.size
    return entries, header.section("__metadata__")


@dataclass(frozen=True)
class Outgoing:
    """A tensor to write. Its `size` bytes come in `pieces`, which are asked for only when their turn comes."""

    type_name: str
    shape: tuple[int, ...]
    size: int
    pieces: Iterable[NDArray[np.generic]]


def write_safetensors(path: Path, tensors: Mapping[str, Outgoing], metadata: Mapping[str, str]) -> None:
    """Writes a new file. Wider types go first, so that every tensor is aligned for readers that map it."""
    names = sorted(tensors, key=lambda name: -tensors[name].size / max(math.prod(tensors[name].shape), 1))
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name in names:
        tensor = tensors[name]
        header[name] = {"dtype": tensor.type_name, "shape": tensor.shape, "data_offsets": (end, end + tensor.size)}
        end += tensor.size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("xb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.writelines(np.ascontiguousarray(piece).data for piece in tensors[name].pieces)
