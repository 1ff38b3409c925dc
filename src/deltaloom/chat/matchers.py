"""Compiles grammars with llguidance, over our own tokenizer."""

import re
from array import array

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from deltaloom.errors import RequestError
from deltaloom.formats.tokenizer import Tokenizer

# Inside a JSON string, whole slices of the vocabulary are allowed without a walk through them. On Qwen's, these two
# make masks as fast as the library's four do, with two thirds of the memory.
_SLICES = [rf'[^"\\\x00-\x1F\x7F]{{1,{length}}}' for length in (10, 30)]
# A lexer state takes about 500 bytes. Verbose errors would quote the answer so far, and errors reach logs.
_LIMITS = LLParserLimits(max_lexer_states=100_000, verbose_errors=False)
_LONGEST_ERROR = 400
_NOISE = re.compile(r"\Aat \d+\(\d+\): |\n +\d+ \|.*|\n<non-verbose/>", re.DOTALL)  # Of a grammar that no user wrote.


class Matcher:
    """Follows an answer through a grammar. It is a `Guide`, but must not advance over a stop token."""

    def __init__(self, tokenizer: LLTokenizer, grammar: str) -> None:
        self._words = -(-tokenizer.vocab_size // 32)
        self._matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
        self._start, self._tokens = self._matcher.deep_copy(), array("i")
        self.mask()  # Some faults show only here.

    def mask(self) -> NDArray[np.int32]:
        bits = self._matcher.compute_bitmask()
        self._check()
        return np.frombuffer(bits, np.int32, self._words)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()
        self._tokens.append(token)

    def rollback(self, count: int) -> None:
        self._matcher.rollback(count)
        del self._tokens[len(self._tokens) - count :]
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = _NOISE.sub("", self._matcher.get_error())[:_LONGEST_ERROR]
            reason = "no text fits it" if reason == "NoExtensionBias" else reason
            self._matcher = self._start.deep_copy()  # The library's errors are for good, and this may be a draft's.
            self._matcher.consume_tokens(self._tokens.tolist())
            raise RequestError(f"the schema or regex cannot be enforced: {reason}")


class Matchers:
    """A vocabulary as llguidance reads it, which is slow to build. Safe to share between threads.

    `overshooting` are the tokens that would end a tag which is spelt out, and go on past it.
    """

    def __init__(self, tokenizer: Tokenizer, vocab: int) -> None:
        if not (stops := sorted(tokenizer.stop_tokens)):
            raise RequestError("the model has no token that ends an answer, so it cannot follow a grammar")
        source = _Source(tokenizer, vocab, stops)
        self.overshooting = [token for token, data in enumerate(source.tokens) if data[:1] == b">" and len(data) > 1]
        self._tokenizer = LLTokenizer(TokenizerWrapper(source), eos_token=stops, slices=_SLICES)
        source.tokens.clear()  # The library has its own copy, and keeps `source` for as long as it lives.

    def compile(self, grammar: str) -> Matcher:
        return Matcher(self._tokenizer, grammar)


class _Source:
    """What `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab: int, stops: list[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = stops[0]
        self.special_token_ids = [*tokenizer.control_tokens.values(), *stops]
        self.tokens = list(map(tokenizer.vocabulary.token_bytes, range(vocab)))

    def __call__(self, data: bytes) -> list[int]:
        return self._tokenizer.encode(data.decode(), special=False)
