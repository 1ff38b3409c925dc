"""Byte-level BPE that is ready in milliseconds.

`tokenizers` finds added tokens, normalises, and splits the text into words. The merges are applied here, from compact
arrays, because compiling Qwen's into that library takes over a second and 190 MB on every start. Long texts are
left to `merges.py`, whose table is built when the first of them comes.
"""

import heapq
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property, lru_cache
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import NDArray

from deltaloom.errors import ModelError
from deltaloom.formats.text.merges import MergeTable
from deltaloom.formats.text.strings import StringArray, StringIndex

# Tokens are spelled with one visible character for each byte.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = sorted(set(range(256)) - set(_VISIBLE))
_BYTES = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + index): byte for index, byte in enumerate(_INVISIBLE)}
_ALPHABET = sorted(_BYTES, key=_BYTES.__getitem__)

_CACHED_WORDS = 1 << 13  # About 2 MB. A long prompt holds a few thousand distinct words.
_LONGEST_CACHED_WORD = 64
_STRETCH = 1 << 12
_CACHED_PAIRS = 1 << 13  # For text whose words seldom repeat, such as Chinese, and for long runs of one character.
_LONG_TEXT = 1 << 16  # Bytes. From here on, merging word by word can take longer than building the table.
_BLOCK = 1 << 16  # Bytes whose words are merged together, in about 7 MB.
_LONGEST_TABLE_WORD = 256  # Each byte of a block's longest word may cost a round.

Word = bytes | int  # Text, or the splitter's code for an added token.


class BytePairs:
    """A `Vocabulary`. Each merge is two tokens with a space between, and its position is its rank.

    `pipeline` supplies the normaliser and the pre-tokenizer. With `whole_words`, a word that is a token skips the
    merges. `padding` ids have no text.
    """

    def __init__(
        self,
        source: Path,
        *,
        tokens: StringArray,
        merges: StringArray,
        added: Mapping[int, tokenizers.AddedToken],
        padding: Collection[int],
        pipeline: tokenizers.Tokenizer,
        whole_words: bool,
    ) -> None:
        self._source = source
        self._merges = merges
        self._tokens, self._added, self._padding, self._whole_words = tokens, added, padding, whole_words
        self._ids, self._rank = StringIndex(tokens), lru_cache(_CACHED_PAIRS)(StringIndex(merges).find)
        # A byte with no token is dropped, as `tokenizers` does.
        self._letters = [letter if self._ids.find(letter.encode()) is not None else "" for letter in _ALPHABET]
        self._cached_word_ids = lru_cache(_CACHED_WORDS)(self._word_ids)
        self._splitter = _word_splitter(pipeline, added.values())
        ids = {token.content: index for index, token in added.items()}
        self._added_ids = {code: ids[token.content] for code, token in self._splitter.added_tokens.items()}
        self.control_tokens = {token.content: index for index, token in added.items() if token.special}

    def encode(self, text: str, *, special: bool) -> list[int]:
        encoding = self._splitter.encode(text, encode_special_tokens=not special)
        codes = np.from_dlpack(encoding.ids_dlpack).view(np.int64)
        table = self._table if len(codes) >= _LONG_TEXT else None
        ids: list[int] = []
        for words in _words_in_blocks(codes):
            distinct = dict.fromkeys(words)
            known = self._merged_together(table, distinct) if table else {}
            known |= {word: self._any_word_ids(word) for word in distinct if word not in known}
            ids += chain.from_iterable(map(known.__getitem__, words))
        return ids

    def token_bytes(self, token: int) -> bytes:
        if token in self._added:
            return self._added[token].content.encode()
        if not 0 <= token < len(self._tokens) or token in self._padding:
            return b""
        try:
            return bytes(map(_BYTES.__getitem__, self._tokens[token].decode(errors="replace")))
        except KeyError:  # A token that is not spelled in the alphabet stands for itself.
            return self._tokens[token]

    @cached_property
    def _table(self) -> MergeTable | None:
        return MergeTable.of([self._ids.find(letter.encode()) for letter in _ALPHABET], self._ids, self._merges)

    def _merged_together(self, table: MergeTable, words: Collection[Word]) -> dict[Word, list[int]]:
        """Those of the words that the table suits."""
        texts = sorted((word for word in words if type(word) is bytes and len(word) <= _LONGEST_TABLE_WORD), key=len)
        return {word: self._whole(word) or ids for word, ids in zip(texts, table.word_ids(texts), strict=True)}

    def _any_word_ids(self, word: Word) -> list[int]:
        if isinstance(word, int):
            return [self._added_ids[word]]
        return (self._cached_word_ids if len(word) <= _LONGEST_CACHED_WORD else self._word_ids)(word)

    def _spelling(self, word: bytes) -> str:
        return word.decode("latin-1").translate(self._letters)

    def _whole(self, word: bytes) -> list[int]:
        """The word's own token, if that skips the merges."""
        token = self._ids.find(spelling.encode()) if self._whole_words and (spelling := self._spelling(word)) else None
        return [] if token is None else [token]

    def _word_ids(self, word: bytes) -> list[int]:
        if ids := self._whole(word):
            return ids
        for piece in _merged_in_stretches(self._spelling(word), self._rank):
            if (token := self._ids.find(piece)) is None:
                raise ModelError(f"{self._source} is corrupt: its merges make {piece!r}, which is not a token")
            ids.append(token)
        return ids


def _word_splitter(
    pipeline: tokenizers.Tokenizer, added: Collection[tokenizers.AddedToken]
) -> tokenizers.CompiledTokenizer:
    """Encodes text as its bytes, with 256 added to the last of each word, and added tokens from 512 up."""
    # The library tells where a word ends only by a suffix on its last token. These codes, with no merges, are that.
    suffix = "\0"
    spellings = [*_ALPHABET, *(letter + suffix for letter in _ALPHABET)]
    codes = {spelling: code for code, spelling in enumerate(spellings)}
    splitter = tokenizers.Tokenizer(tokenizers.models.BPE(codes, [], end_of_word_suffix=suffix, byte_level=True))
    splitter.normalizer = pipeline.normalizer
    splitter.piece_normalizer = pipeline.piece_normalizer
    splitter.pre_tokenizer = pipeline.pre_tokenizer
    splitter.add_tokens(list(added))
    return splitter.compile()


def _words_in_blocks(codes: NDArray[np.int64]) -> Iterator[list[Word]]:
    """From the splitter's codes. A block has the words that end in it."""
    data, start = codes.astype(np.uint8).tobytes(), 0
    for block in range(0, len(codes), _BLOCK):
        lasts = block + np.flatnonzero(codes[block : block + _BLOCK] >= 256)
        edges = [start, *(lasts + 1).tolist()]
        words: list[Word] = [data[begin:end] for begin, end in pairwise(edges)]
        for index in np.flatnonzero(codes[lasts] >= 512).tolist():
            words[index] = int(codes[lasts[index]])
        start = edges[-1]
        yield words


def _merged_in_stretches(spelling: str, rank_of: Callable[[bytes], int | None]) -> list[bytes]:
    """`_merged`, whose memory is some 200 bytes a letter, for a word of any length.

    Pieces are a word's merged form exactly if each two neighbours are that of their own text. So only a seam between
    stretches can be wrong, and it is mended by merging again from further back.
    """
    pieces = _merged(spelling[:_STRETCH], rank_of)
    for start in range(_STRETCH, len(spelling), _STRETCH):
        text = spelling[start : start + _STRETCH]
        added, back = _merged(text, rank_of), 1
        while pieces and _merged((pieces[-1] + added[0]).decode(), rank_of) != [pieces[-1], added[0]]:
            text = b"".join(pieces[-back:]).decode() + text
            del pieces[-back:]
            added, back = _merged(text, rank_of), 2 * back
        pieces += added
    return pieces


def _merged(spelling: str, rank_of: Callable[[bytes], int | None]) -> list[bytes]:
    """Joins neighbours, always the pair of lowest rank and the leftmost of those, until no pair has a rank."""
    pieces, count = list(map(str.encode, spelling)), len(spelling)
    before, after = list(range(-1, count - 1)), list(range(1, count + 1))
    offers: list[tuple[int, int, int, int]] = []

    def offer(left: int, right: int) -> None:
        if left >= 0 and right < count and (rank := rank_of(pieces[left] + b" " + pieces[right])) is not None:
            heapq.heappush(offers, (rank, left, right, after[right]))

    for left in range(count - 1):
        offer(left, left + 1)
    while offers:
        _, left, right, end = heapq.heappop(offers)
        if pieces[left] and after[left] == right and after[right] == end:  # Neither has changed since the offer.
            pieces[left], pieces[right] = pieces[left] + pieces[right], b""
            after[left] = end
            if end < count:
                before[end] = left
            offer(before[left], left)
            offer(left, end)
    return [piece for piece in pieces if piece]
