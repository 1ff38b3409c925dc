"""Steers a reply as it is generated: free reasoning, up to a budget, and then an answer that follows a grammar."""

import math
import threading
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray

from deltaloom.chat.messages import ToolUse
from deltaloom.chat.parser import ANSWER_GAP, CALL, THINK, THINK_END
from deltaloom.errors import RequestError
from deltaloom.formats.tokenizer import Tokenizer
from deltaloom.options import MOST_DRAFTS, Settings

if TYPE_CHECKING:
    from deltaloom.chat.matchers import Matcher, Matchers

Mask = NDArray[np.int32]

_OPENING, _CLOSING = THINK.encode(), THINK_END.encode()


@dataclass(frozen=True)
class _Answer:
    """A grammar, and the fixed masks that lead a reply to its start and from its end."""

    matcher: "Matcher"
    reasoning: Mask  # Anything but a control token: the turn must not end before its answer.
    closing: Mask  # The same, for the last character of a `</think>` that is spelt out.
    ended: Mask
    opening: Mask | None  # A call's own token. A model that would rather not call spells the tag out, and is lost.
    trigger: int | None  # For strict tools: the reply is free until this token opens a call in its answer.


@dataclass(frozen=True, slots=True)
class _State:
    phase: Literal["start", "reasoning", "answer", "ended"]
    forced: tuple[int, ...] = ()  # What must come next.
    spent: int = 0  # Tokens of reasoning.
    tail: bytes = b""  # The end of the reasoning. The parser reads text, so the closing tag may be in pieces.
    matched: int = 0  # Tokens that the grammar has taken.


class ReplyGuide:
    """A `Guide` that keeps its state after each token that may be a draft, so that to roll back is to forget some."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, thinking: bool, budget: float, answer: _Answer | None) -> None:
        self._vocab, self._budget, self._answer = vocab, budget, answer
        self._token_bytes, self._stop_tokens = tokenizer.vocabulary.token_bytes, tokenizer.stop_tokens
        self._gap = tuple(tokenizer.encode(ANSWER_GAP))
        self._ending = (*tokenizer.encode(f"\n{THINK_END}"), *self._gap)
        self._shaped = answer is not None and answer.trigger is None  # From its first token.
        first = self._reasoning(0) if thinking else _State("answer" if self._shaped else "start")
        self._states = deque([first], MOST_DRAFTS + 2)
        self.grammar_bytes = answer.matcher.held_bytes if answer else 0

    def mask(self) -> Mask | None:
        state, answer = self._states[-1], self._answer
        if state.forced:
            return mask_of(state.forced[:1], self._vocab)
        if not (answer and (self._shaped or state.matched)):
            return None
        if state.phase == "reasoning":
            return answer.closing if state.tail.endswith(_CLOSING[:-1]) else answer.reasoning
        if state.phase == "ended":
            return answer.ended
        return answer.matcher.mask() if state.matched or answer.opening is None else answer.opening

    def advance(self, token: int) -> None:
        self._states.append(self._after(self._states[-1], token))

    def rollback(self, count: int) -> None:
        matched = self._states[-1].matched
        for _ in range(count):
            self._states.pop()
        if self._answer and (taken := matched - self._states[-1].matched):
            self._answer.matcher.rollback(taken)

    def _after(self, state: _State, token: int) -> _State:
        if state.phase == "start":  # Where the template leaves the think block to the model.
            return self._reasoning(0) if self._token_bytes(token) == _OPENING else self._after(_State("answer"), token)
        if state.phase == "reasoning":
            if _CLOSING in (text := state.tail + self._token_bytes(token)):
                return _State("answer", self._gap if self._shaped or state.forced else ())
            return self._reasoning(state.spent + 1, text[-len(_CLOSING) :], state.forced[1:])
        if state.forced:
            return replace(state, forced=state.forced[1:])
        if not self._answer or not (state.matched or self._shaped or token == self._answer.trigger):
            return state
        if token in self._stop_tokens:
            return replace(state, phase="ended")
        self._answer.matcher.advance(token)
        return _State("answer", matched=state.matched + 1)

    def _reasoning(self, spent: int, tail: bytes = b"", forced: tuple[int, ...] = ()) -> _State:
        return _State("reasoning", self._ending if spent == self._budget else forced, spent, tail)


class Guides:
    """Makes the guides for one model. Safe to share between threads. Only a grammar loads llguidance."""

    def __init__(self, tokenizer: Tokenizer, vocab: int) -> None:
        self._tokenizer, self._vocab = tokenizer, vocab
        self._lock = threading.Lock()
        self._matchers: Matchers | None = None

    @cached_property
    def call_token(self) -> list[int]:
        """The token that opens a tool call, or nothing if the vocabulary has none for that."""
        return token_ids if len(token_ids := self._tokenizer.encode(CALL)) == 1 else []

    def make(self, settings: Settings, thinking: bool, tools: ToolUse) -> ReplyGuide | None:
        """None if the reply is free. `thinking` says that the prompt has opened a think block."""
        budget, shaped = settings.get("thinking_budget"), tools.required or is_formatted(settings)
        try:
            answer = self._answer(settings, tools, shaped) if shaped or tools.strict else None
        except UnicodeEncodeError:
            raise RequestError("the regex or a tool's name is not valid Unicode: it has a lone surrogate") from None
        if budget is None and not answer:
            return None
        return ReplyGuide(self._tokenizer, self._vocab, thinking, math.inf if budget is None else budget, answer)

    def _answer(self, settings: Settings, tools: ToolUse, shaped: bool) -> _Answer:
        """Unless the answer is `shaped` from its start, only its calls follow the grammar, and only strict schemas."""
        from deltaloom.chat.grammar import Grammar
        from deltaloom.chat.matchers import Matchers

        if not (shaped or self.call_token):
            raise RequestError(f"strict tools need a token for {CALL}, and this model has none; leave strict out")
        grammar, schema, regex = Grammar(), settings.get("json_schema"), settings.get("regex")
        if schema is not None and regex is not None:
            raise RequestError("json_schema and regex cannot go together")
        if schema is not None and not tools.required:
            grammar.allow_json(schema)
        if regex is not None and not tools.required:
            grammar.allow_regex(regex)
        if tools.schemas:
            loose = () if shaped else tools.schemas.keys() - tools.strict
            grammar.allow_calls(tools.schemas, loose, xml=tools.xml, several=tools.several)
        with self._lock:
            matchers = self._matchers = self._matchers or Matchers(self._tokenizer, self._vocab)
        opening = mask_of(self.call_token, self._vocab) if tools.required and self.call_token else None
        return _Answer(matchers.compile(str(grammar)), *self._masks, opening, None if shaped else self.call_token[0])

    @cached_property
    def _masks(self) -> tuple[Mask, Mask, Mask]:
        """`_Answer`'s for the reasoning, its close and the end, which all requests share."""
        assert self._matchers
        stops = self._tokenizer.stop_tokens
        reasoning = mask_of([*stops, *self._tokenizer.control_tokens.values()], self._vocab, allowed=False)
        closing = reasoning & mask_of(self._matchers.overshooting, self._vocab, allowed=False)
        return reasoning, closing, mask_of(stops, self._vocab)


def is_formatted(settings: Settings) -> bool:
    return settings.get("json_schema") is not None or settings.get("regex") is not None


def mask_of(tokens: Iterable[int], vocab: int, *, allowed: bool = True) -> Mask:
    """The mask that allows only these tokens, or all but these."""
    flags = np.zeros(-(-vocab // 32) * 32, bool)
    flags[:vocab] = not allowed
    flags[[token for token in tokens if token < vocab]] = allowed
    return np.packbits(flags, bitorder="little").view(np.int32)
