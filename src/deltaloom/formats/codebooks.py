"""Rewrites the blocks of ggml's codebook types as those of flat types, exactly.

Such a block picks four or eight weights at once from a large table, which no vector unit does quickly. Yet each weight
is a unit, times an odd scale, times one of a few levels. So its flat code is its rank among the table's values, under
one more bit: its sign or, in IQ1, that of its shift.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from deltaloom.formats import dtypes
from deltaloom.formats.dtypes import DType
from deltaloom.formats.packing import Bytes

Integers = NDArray[np.integer]

# Where seven signs are stored, the eighth makes the negative ones even in number.
_EVEN_SIGNS = np.array([signs | signs.bit_count() % 2 << 7 for signs in range(128)], np.uint8)


@dataclass(frozen=True)
class _Parts:
    """Of each block: its 32 or 64 entries of the table, 32 bytes of signs, 8 or 16 scales, and the f16 unit's bytes."""

    entries: Integers
    signs: Integers
    scales: Integers  # Each stands for 2 * scale + 1.
    unit: Integers


def _fields(words: Integers, bits: int, count: int) -> Integers:
    """Each word's lowest fields, in order."""
    fields: Integers = np.stack([words >> bits * index for index in range(count)], axis=-1) & 2**bits - 1
    return fields.astype(np.uint16).reshape(len(words), -1)


def _iq1_s(blocks: Bytes) -> _Parts:
    words = blocks[:, 34:].view("<u2")
    entries = blocks[:, 2:34] | _fields(words, 3, 4) << 8
    return _Parts(entries, (255 * (words >> 15)).repeat(4, axis=1), words >> 12 & 7, blocks[:, :2])


def _iq1_m(blocks: Bytes) -> _Parts:
    nibbles, scales = _fields(blocks[:, 32:48], 4, 2), _fields(blocks[:, 48:].view("<u2"), 3, 4)
    unit = blocks[:, 49::4] >> 4 | blocks[:, 51::4] & 0xF0  # In the nibble that each word of scales leaves.
    return _Parts(blocks[:, :32] | (nibbles & 7) << 8, 255 * (nibbles >> 3), scales, unit)


def _with_words(blocks: Bytes, entries: Integers, words: Integers) -> _Parts:
    """A word has the signs and the scale of 32 columns."""
    return _Parts(entries, _EVEN_SIGNS.take(_fields(words, 7, 4)), words >> 28, blocks[:, :2])


def _iq2_xxs(blocks: Bytes) -> _Parts:
    words = blocks[:, 2:].view("<u4")
    return _with_words(blocks, words[:, ::2].copy().view(np.uint8), words[:, 1::2])


def _iq2_xs(blocks: Bytes) -> _Parts:
    words = blocks[:, 2:66].view("<u2")
    return _Parts(words & 511, _EVEN_SIGNS.take(words >> 9), _fields(blocks[:, 66:], 4, 2), blocks[:, :2])


def _iq2_s(blocks: Bytes) -> _Parts:
    entries = blocks[:, 2:34] | _fields(blocks[:, 66:74], 2, 4) << 8
    return _Parts(entries, blocks[:, 34:66], _fields(blocks[:, 74:], 4, 2), blocks[:, :2])


def _iq3_xxs(blocks: Bytes) -> _Parts:
    return _with_words(blocks, blocks[:, 2:66], blocks[:, 66:].view("<u4"))


def _iq3_s(blocks: Bytes) -> _Parts:
    entries = blocks[:, 2:66] | _fields(blocks[:, 66:74], 1, 8) << 8
    return _Parts(entries, blocks[:, 74:106], _fields(blocks[:, 106:], 4, 2), blocks[:, :2])


# Each type's flat type, and its reader.
CODEBOOKS: dict[DType, tuple[DType, Callable[[Bytes], _Parts]]] = {
    dtypes.IQ1_S: (dtypes.IQ1_FLAT, _iq1_s),
    dtypes.IQ1_M: (dtypes.IQ1_FLAT, _iq1_m),
    dtypes.IQ2_XXS: (dtypes.IQ2_FLAT, _iq2_xxs),
    dtypes.IQ2_XS: (dtypes.IQ2_FLAT, _iq2_xs),
    dtypes.IQ2_S: (dtypes.IQ2_FLAT, _iq2_s),
    dtypes.IQ3_XXS: (dtypes.IQ3_XXS_FLAT, _iq3_xxs),
    dtypes.IQ3_S: (dtypes.IQ3_S_FLAT, _iq3_s),
}


@cache
def _rank_planes(dtype: DType) -> list[Bytes]:
    """For each bit of a rank, a byte for each entry of the table, which has that bit of each of the entry's weights."""
    import gguf  # Slow to import.

    codec = getattr(gguf.quants, dtype.name)
    codec.init_grid()
    values, ranks = np.unique(codec.grid, return_inverse=True)
    bits = (ranks.reshape(codec.grid_shape) >> bit & 1 for bit in range((len(values) - 1).bit_length()))
    return [np.packbits(plane, axis=1, bitorder="little").ravel() for plane in bits]


def flatten(dtype: DType, blocks: Bytes) -> Bytes:
    """[blocks, block_bytes] of a codebook type, as those of its flat type. It works on whole planes, for speed."""
    flat, read = CODEBOOKS[dtype]
    assert flat.layout
    parts, groups = read(blocks), flat.block // flat.layout.group
    planes: list[Integers] = [table.take(parts.entries) for table in _rank_planes(dtype)]
    if parts.entries.shape[1] > parts.signs.shape[1]:  # An entry fills half a byte.
        planes = [plane[:, ::2] | plane[:, 1::2] << 4 for plane in planes]
    scales = (2 * parts.scales + 1).repeat(groups // parts.scales.shape[1], axis=1)
    return np.hstack([*planes, parts.signs, scales, parts.unit], dtype=np.uint8, casting="unsafe")
