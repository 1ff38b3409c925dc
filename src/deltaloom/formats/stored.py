"""Tensors as they lie in a file of either container."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from deltaloom.errors import ModelError
from deltaloom.formats.dtypes import F32, DType
from deltaloom.formats.tensor import Tensor

Floats = NDArray[np.float32]


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Turns the system's refusal to read a file into a ModelError, which names `source` if the system names none."""
    try:
        yield
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or source}: {error.strerror or error}") from error


@dataclass(frozen=True)
class Listed:
    """A tensor that a header lists. `tensor()` checks its type and shape, so one that is skipped may have any."""

    path: Path
    name: str
    tensor: Callable[[], Tensor]

    def error(self, problem: str) -> ModelError:
        return ModelError(f"{self.path}: tensor {self.name} {problem}")


@dataclass(frozen=True)
class WeightFile:
    """A file as it was when its header was read. It is opened anew for each read, so nothing needs closing."""

    path: Path
    size: int
    modified: int

    @classmethod
    def at(cls, path: Path) -> "WeightFile":
        status = path.stat()
        return cls(path.absolute(), status.st_size, status.st_mtime_ns)

    def check_holds(self, name: str, offset: int, size: int) -> None:
        if offset + size > self.size:
            raise ModelError(
                f"{self.path} is cut short: it has {self.size:,} bytes, but tensor {name} ends at "
                f"{offset + size:,}. Download or copy it again."
            )

    def open(self) -> BinaryIO:
        return self.path.open("rb")

    def read_into(self, target: NDArray[np.uint8], offset: int) -> None:
        with reading(self.path), self.path.open("rb") as file:
            file.seek(offset)
            count = file.readinto(target.reshape(-1).data)
            status = os.fstat(file.fileno())
        if (count, status.st_size, status.st_mtime_ns) != (target.size, self.size, self.modified):
            raise ModelError(f"{self.path} has changed since it was opened. Load the model again.")

    def tensor(self, name: str, dtype: DType, shape: tuple[int, ...], offset: int) -> Tensor:
        """The vector or matrix whose rows start at `offset`. A stack of matrices is one matrix of all their rows."""
        if len(shape) not in (1, 2, 3) or min(shape) < 1:
            raise ModelError(f"{self.path}: tensor {name} has shape {list(shape)}, and should be a vector or a matrix")
        if shape[-1] % dtype.block:
            raise ModelError(
                f"{self.path}: tensor {name} has rows of {shape[-1]}, which {dtype} blocks of {dtype.block} cannot fill"
            )
        rows, row_bytes = math.prod(shape[:-1]), dtype.size(shape[-1])
        self.check_holds(name, offset, rows * row_bytes)

        def read(start: int, stop: int) -> NDArray[np.uint8]:
            if not 0 <= start <= stop <= rows:
                raise ModelError(f"{self.path}: tensor {name} has {rows} rows, so none from {start} to {stop}")
            stored = np.empty((stop - start, row_bytes), np.uint8)
            self.read_into(stored, offset + start * row_bytes)
            return stored

        return Tensor(name, dtype, shape if len(shape) == 1 else (rows, shape[-1]), read)


def as_floats(tensor: Tensor, change: Callable[[Floats], Floats] = np.asarray) -> Tensor:
    """The tensor in F32, after an elementwise change."""

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        with np.errstate(all="ignore"):
            return change(tensor.floats(start, stop)).view(np.uint8)

    return Tensor(tensor.origin, F32, tensor.shape, read)
