"""Many short strings in one buffer, laid out as in a GGUF file.

Qwen's tokens and merges are half a million strings. Making Python objects of them would be most of the time and
memory that opening a model takes, so NumPy finds and indexes them in place.
"""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self, TypeVar

import numpy as np
from numpy.typing import NDArray

PREFIX = 8  # A string is its length, as a little-endian u64, and then its UTF-8.

Key = TypeVar("Key", np.int64, np.uint64)

_MIXER = 0x9E3779B97F4A7C15


@dataclass(frozen=True, eq=False)
class StringArray:
    """String i, with its prefix, is `data[bounds[i]:bounds[i + 1]]`."""

    data: bytes = field(repr=False)
    bounds: NDArray[np.int32] = field(repr=False)

    @classmethod
    def of(cls, strings: Iterable[str]) -> Self:
        texts = list(map(str.encode, strings))
        lengths = np.fromiter(map(len, texts), "<u8", len(texts))
        bounds = np.append(0, np.cumsum(lengths.astype(np.intp) + PREFIX)).astype(np.int32)
        data = bytearray(PREFIX).join([b"", *texts])
        _words(data)[bounds[:-1]] = lengths
        return cls(bytes(data), bounds)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int) -> bytes:
        return self.data[self.bounds.item(index) + PREFIX : self.bounds.item(index + 1)]


def leading_ends(window: bytes) -> NDArray[np.intp]:
    """Where each of the strings that open `window` ends. It may stop early, and does at any of 0 or over 255 bytes."""
    data = np.frombuffer(window, np.uint8)
    zero = data == 0
    two = zero[:-1] & zero[1:]
    four = two[:-2] & two[2:]
    seven = four[:-3] & four[3:]
    # Text can look like a prefix too, so a guess counts only while each string starts where the last one ended.
    starts = np.flatnonzero(~zero[:-7] & seven[1:])
    ends = starts + PREFIX + data[starts]
    broken = np.flatnonzero(starts != np.append(0, ends[:-1]))
    return ends[: broken[0]] if broken.size else ends


class StringIndex:
    """Finds a string's position, in 12 bytes for each string. The key is a hash of its length and its two ends."""

    def __init__(self, strings: StringArray) -> None:
        words = _words(strings.data)
        starts, last = strings.bounds[:-1], strings.bounds[1:] - 8
        keys = (words[np.minimum(starts + PREFIX, last)] * _MIXER + words[last]) * _MIXER + words[starts]
        order = np.argsort(keys)
        self._strings = strings
        self._keys = keys[order].data
        self._positions = order.astype(np.int32).data

    def find(self, string: bytes) -> int | None:
        """The first position that holds `string`."""
        record = len(string).to_bytes(PREFIX, "little") + string
        first, last = int.from_bytes(record[:16][-8:], "little"), int.from_bytes(record[-8:], "little")
        key = ((first * _MIXER + last) * _MIXER + len(string)) % (1 << 64)
        found = None
        for at in range(bisect_left(self._keys, key), len(self._keys)):
            if self._keys[at] != key:
                break
            position = self._positions[at]
            if self._strings[position] == string and (found is None or position < found):
                found = position
        return found

    def find_all(self, data: bytes, starts: NDArray[np.int64], ends: NDArray[np.int64]) -> NDArray[np.int64]:
        """`find` for these spans of `data`, with -1 for None. Each starts 8 bytes or more into it."""
        words, lengths = _words(data), ends - starts
        unused = (8 * np.maximum(8 - lengths, 0)).astype(np.uint64)  # In a record, the prefix's zeros are there.
        first, last = (words[at] >> unused << unused for at in (np.minimum(starts, ends - 8), ends - 8))
        keys, known = (first * _MIXER + last) * _MIXER + lengths.astype(np.uint64), np.asarray(self._keys)
        places = search(known, keys)
        found = np.asarray(self._positions)[places].astype(np.int64)
        our_words, our_ends = _words(self._strings.data), self._strings.bounds[found + 1]
        sure = (our_ends - self._strings.bounds[found] - PREFIX == lengths) & (our_words[our_ends - 8] == last)
        sure &= (known[places] == keys) & (known.take(places + 1, mode="clip") != keys)
        longer, back = np.flatnonzero(sure), 8
        while len(longer := longer[lengths[longer] > back]):
            back += 8
            steps = np.minimum(lengths[longer], back)
            sure[longer] &= words[ends[longer] - steps] == our_words[our_ends[longer] - steps]
        for span in np.flatnonzero(~sure):
            position = self.find(data[starts[span] : ends[span]])
            found[span] = -1 if position is None else position
        return found


def search(ordered: NDArray[Key], keys: NDArray[Key]) -> NDArray[np.intp]:
    """Where each key first is in `ordered`, or some other place in it. Sorting the keys saves more than it costs."""
    order, places = np.argsort(keys), np.empty(len(keys), np.intp)
    places[order] = np.searchsorted(ordered[:-1], keys[order])
    return places


def _words(data: bytes | bytearray) -> NDArray[np.uint64]:
    """A view of the u64 that starts at each byte."""
    return np.ndarray((max(len(data) - 7, 0),), "<u8", data, strides=(1,))
