"""A weight that is read from its file only when asked for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from deltaloom.formats.dtypes import BF16, F16, F32, I8, I32, DType
from deltaloom.formats.packing import decode

NUMPY_TYPES: dict[DType, np.dtype[np.generic]] = {
    I8: np.dtype(np.int8),
    I32: np.dtype(np.int32),
    F32: np.dtype(np.float32),
    F16: np.dtype(np.float16),
}


def dequantize(dtype: DType, stored: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Rows of ggml's blocks, as rows of weights, for a type that has no layout."""
    import gguf  # Slow to import.

    return gguf.dequantize(stored, gguf.GGMLQuantizationType[dtype.name])


@dataclass(frozen=True)
class Tensor:
    """A vector or a matrix, with its shape in torch's order. A vector counts as one row.

    `read(start, stop)` gives those rows as stored: C-contiguous bytes of shape [stop - start, row_bytes]. It may be
    called from several threads at once, and keeps nothing resident.
    """

    origin: str  # The name in the file, for messages.
    dtype: DType
    shape: tuple[int, ...]
    read: Callable[[int, int], NDArray[np.uint8]]

    @classmethod
    def of(cls, origin: str, values: NDArray[np.floating]) -> Self:
        """An F32 tensor over values in memory."""
        return cls.holding(origin, F32, values)

    @classmethod
    def holding(cls, origin: str, dtype: DType, values: NDArray[np.generic]) -> Self:
        """The same in any of NumPy's types."""
        rows = np.ascontiguousarray(np.atleast_2d(values), NUMPY_TYPES[dtype]).view(np.uint8)
        return cls(origin, dtype, values.shape, lambda start, stop: rows[start:stop])

    @property
    def rows(self) -> int:
        return self.shape[0] if len(self.shape) > 1 else 1

    @property
    def row_bytes(self) -> int:
        return self.dtype.size(self.shape[-1])

    def floats(self, start: int, stop: int) -> NDArray[np.float32]:
        """Rows [start, stop), decoded."""
        stored = self.read(start, stop)
        if self.dtype == BF16:  # The top half of a float32. ml_dtypes would add 0.6 s to every start.
            return np.left_shift(stored.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
        if self.dtype in NUMPY_TYPES:
            return stored.view(NUMPY_TYPES[self.dtype]).astype(np.float32)
        return decode(self.dtype, stored) if self.dtype.layout else dequantize(self.dtype, stored)

    def array(self) -> NDArray[np.float32]:
        """The whole tensor, decoded."""
        return self.floats(0, self.rows).reshape(self.shape)
