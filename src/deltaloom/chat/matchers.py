"""Compiles grammars with llguidance, over our own tokenizer."""

import re
from array import array
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from deltaloom.engine.budget import LEXER_STATES
from deltaloom.errors import RequestError
from deltaloom.formats.tokenizer import Tokenizer

# Inside a JSON string, whole slices of the vocabulary are allowed without a walk through them. On Qwen's, these two
# make masks as fast as the library's four do, with two thirds of the memory.
_SLICES = [rf'[^"\\\x00-\x1F\x7F]{{1,{length}}}' for length in (10, 30)]
# llguidance does not say what a grammar holds, and a short one can be huge. So it is compiled under rising limits on
# its symbols, and counted at the first that it fits. The bytes are the most seen, over schemas, regexes and tools.
_SYMBOL_LIMITS = [128 << step for step in range(8)]
_FUEL_A_SYMBOL, _MOST_FUEL = 8, 1_000_000
_SYMBOL_BYTES, _CHARACTER_BYTES = 900, 16
_FULL = re.compile("too many states|doesn't satisfy")  # Only a full lexer refuses a token that its mask allowed.
_LONGEST_ERROR = 400
_NOISE = re.compile(r"\Aat \d+\(\d+\): |\n +\d+ \|.*|\n<non-verbose/>", re.DOTALL)  # Of a grammar that no user wrote.

Result = TypeVar("Result")


class Matcher:
    """Follows an answer through a grammar. It is a `Guide`, but must not advance over a stop token."""

    def __init__(self, tokenizer: LLTokenizer, grammar: str) -> None:
        self._tokenizer, self._grammar, self._tokens = tokenizer, grammar, array("i")
        self._words = -(-tokenizer.vocab_size // 32)
        for self._symbols in _SYMBOL_LIMITS:
            self._fuel = _FUEL_A_SYMBOL * self._symbols
            self._start = self._compiled()
            if "limit for this grammar" not in self._start.get_error():
                break
        else:
            raise RequestError(f"the schemas or the regex make a grammar past the limit of {self._symbols} symbols")
        if "fuel exhausted" in self._start.get_error():  # It fits. Checking its patterns takes time, but little room.
            self._fuel = _MOST_FUEL
            self._start = self._compiled()
        self.held_bytes = _SYMBOL_BYTES * self._symbols + _CHARACTER_BYTES * len(grammar)
        self._matcher = self._start.deep_copy()
        self.mask()  # Some faults show only here.

    def mask(self) -> NDArray[np.int32]:
        return np.frombuffer(self._do(LLMatcher.compute_bitmask), np.int32, self._words)

    def advance(self, token: int) -> None:
        self._do(lambda matcher: matcher.consume_token(token))
        self._tokens.append(token)

    def rollback(self, count: int) -> None:
        self._do(lambda matcher: matcher.rollback(count))
        del self._tokens[len(self._tokens) - count :]

    def _compiled(self) -> LLMatcher:
        limits = LLParserLimits(
            initial_lexer_fuel=self._fuel,
            max_grammar_size=self._symbols,
            max_lexer_states=LEXER_STATES,
            precompute_large_lexemes=False,  # A request that waits would hold the states.
            verbose_errors=False,  # They would quote the answer so far.
        )
        return LLMatcher(self._tokenizer, self._grammar, log_level=0, limits=limits)

    def _do(self, action: Callable[[LLMatcher], Result], *, retry: bool = True) -> Result:
        """After an error the matcher is as it was: the library's errors are for good, and this may be a draft's."""
        result = action(self._matcher)
        if not self._matcher.is_error():
            return result
        reason = _NOISE.sub("", self._matcher.get_error())[:_LONGEST_ERROR]
        if full := _FULL.search(reason):  # Most states are of text that was not taken. Copies share them.
            self._start = self._compiled()
        self._matcher = self._start.deep_copy()
        self._matcher.consume_tokens(self._tokens.tolist())
        if full and retry:
            return self._do(action, retry=False)
        if full:
            reason = f"the answer needs more than the limit of {LEXER_STATES} states; lower maxLength and counts"
        elif reason == "NoExtensionBias":
            reason = "no text fits it"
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
