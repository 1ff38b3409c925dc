"""BPE merges for thousands of words at once, by token id, where Python's time for each merge would add up."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

from deltaloom.formats.text.strings import PREFIX, StringArray, StringIndex, search

Integers = NDArray[np.int64]

_BORDER = (1 << 31) - 1  # The id that stands between words, and the rank of a pair that does not merge.
_GONE = -1
_MERGES_AT_ONCE = 1 << 14  # While the table is built, to bound the memory.


@dataclass(frozen=True, eq=False)
class MergeTable:
    """16 bytes for each merge."""

    letters: Integers  # Each byte's token, or _GONE.
    pairs: Integers  # In order, each with the left id in its upper half.
    ranks: NDArray[np.int32]  # Of those pairs.
    products: NDArray[np.int32]  # By rank.

    @classmethod
    def of(cls, letters: Sequence[int | None], tokens: StringIndex, merges: StringArray) -> Self | None:
        """Nothing unless every merge makes a token of two tokens."""
        pairs, products = np.empty(len(merges), np.int64), np.empty(len(merges), np.int32)
        for first in range(0, len(merges), _MERGES_AT_ONCE):
            part = slice(first, first + _MERGES_AT_ONCE)
            if (ids := _parts(tokens, merges.data, merges.bounds[first : part.stop + 1])).min() < 0:
                return None
            pairs[part], products[part] = ids[0] << 32 | ids[1], ids[2]
        if not len(pairs):
            return None
        ranks = np.argsort(pairs, kind="stable").astype(np.int32)  # Of a pair that is listed twice, the first counts.
        return cls(np.array([_GONE if token is None else token for token in letters]), pairs[ranks], ranks, products)

    def word_ids(self, words: Sequence[bytes]) -> list[list[int]]:
        """Each round makes the best merge of every word. Give the longest last, as those that are done drop out."""
        lengths = np.fromiter(map(len, words), np.int64, len(words))
        pieces = self.letters[np.frombuffer(b"".join(words), np.uint8)]
        pieces = np.insert(pieces, np.append(0, np.cumsum(lengths)), _BORDER)
        pieces = pieces[pieces != _GONE]
        before, after = np.arange(-1, len(pieces) - 1), np.arange(1, len(pieces) + 1)

        def offers_at(places: Integers) -> Integers:
            """The rank above the place, so that the least is the leftmost of the best."""
            pairs = pieces[places] << 32 | pieces[after[places]]
            found = search(self.pairs, pairs)
            return np.where(self.pairs[found] == pairs, self.ranks[found], np.int64(_BORDER)) << 32 | places

        offers, unfinished = offers_at(before[1:]), np.flatnonzero(pieces == _BORDER)[:-1]
        while len(unfinished):
            best = np.minimum.reduceat(offers, unfinished)
            merging = best < _BORDER << 32
            best, unfinished = best[merging], unfinished[merging]
            left = best & 0xFFFFFFFF
            right = after[left]
            pieces[left], pieces[right], offers[right] = self.products[best >> 32], _GONE, _BORDER << 32
            after[left], before[after[right]] = after[right], left
            changed = np.concatenate((before[left], left))
            offers[changed] = offers_at(changed)
        pieces = pieces[pieces != _GONE]
        ids = pieces.tolist()
        return [ids[start + 1 : end] for start, end in pairwise(np.flatnonzero(pieces == _BORDER).tolist())]


def _parts(tokens: StringIndex, data: bytes, bounds: NDArray[np.int32]) -> Integers:
    """The ids of these merges' left parts, right parts and products, as three rows. -1 is for what is no token."""
    text, edges = np.frombuffer(data, np.uint8)[bounds[0] : bounds[-1]], bounds.astype(np.int64) - bounds[0]
    starts, ends = edges[:-1] + PREFIX, edges[1:]
    spaces = np.append(np.flatnonzero(text == ord(" ")), len(text))
    gaps = spaces[np.searchsorted(spaces, starts)]
    if (gaps >= ends).any():
        return np.full((3, len(starts)), -1)
    apart, joined, earlier = text.tobytes(), np.delete(text, gaps).tobytes(), np.arange(len(gaps))
    spans = (apart, starts, gaps), (apart, gaps + 1, ends), (joined, starts - earlier, ends - earlier - 1)
    return np.array([tokens.find_all(*span) for span in spans])
