"""Tokens to a reply, piece by piece."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from io import StringIO
from typing import Any, Literal

from deltaloom.chat.calls import ToolCall
from deltaloom.chat.parser import Parts, ReplyParser
from deltaloom.chat.stops import StopStrings
from deltaloom.engine.request import Outcome, Timings, Usage
from deltaloom.engine.scores import Score
from deltaloom.formats.tokenizer import Tokenizer
from deltaloom.plan.cost import Cost


@dataclass(frozen=True)
class Reply:
    """`token_ids` is all that was generated, with the token that ended it. `text` has no stop token or stop string.

    The first `reasoning_tokens` of them are the think block, with its tags. With `logprobs`, each has one of `scores`.
    With `score_prompt`, each token of the prompt but the first has one of `prompt_scores`. `cost` is its share of
    the steps that it was in.
    """

    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    token_ids: list[int]
    finish_reason: Literal["stop", "length", "tool_calls", "cancelled"]
    usage: Usage
    timings: Timings
    stop_string: str | None = None
    reasoning_tokens: int = 0
    scores: list[Score] = field(default_factory=list)
    prompt_scores: list[Score] = field(default_factory=list)
    cost: Cost = field(default_factory=Cost)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the assistant's message, to add to a conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [{"type": "function", "function": dict(vars(call))} for call in self.tool_calls]
        return message


@dataclass(frozen=True)
class Piece:
    """What a step adds to a reply. Its texts may be empty. The last piece has no tokens, and carries the whole.

    One with `progress` adds nothing: it tells how many of the prompt's tokens are computed, and how many there are.
    `thinking` says that its token is part of the think block.
    """

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    reply: Reply | None = None
    scores: list[Score] = field(default_factory=list)
    progress: tuple[int, int] | None = None
    thinking: bool = False


class ReplyReader:
    """Decodes tokens, watches for stops, and parses the rest. Without a parser, all output is text."""

    def __init__(
        self, tokenizer: Tokenizer, stop_tokens: Collection[int], stops: Sequence[str], parser: ReplyParser | None
    ) -> None:
        self._decoder = tokenizer.stream()
        self._stop_tokens = stop_tokens
        self._stops = StopStrings(stops)
        self._parser = parser
        self._text, self._reasoning = StringIO(), StringIO()
        self._calls: list[ToolCall] = []
        self._scores: list[Score] = []
        self._tokens = self._reasoning_tokens = 0
        self.stopped = False

    def push(self, token: int, score: Score | None = None) -> Piece:
        text = "" if token in self._stop_tokens else self._stops.feed(self._decoder.push(token))
        self.stopped = token in self._stop_tokens or self._stops.found is not None
        self._tokens += 1
        if parser := self._parser:
            was_thinking, parts = parser.thinking, parser.feed(text)
            if was_thinking or parser.thinking:
                self._reasoning_tokens = self._tokens
            self.stopped |= parser.done
        else:
            parts = Parts(text=text)
        scores, thinking = [score] if score else [], self._reasoning_tokens == self._tokens
        self._keep(parts)
        self._scores += scores
        return Piece(parts.text, parts.reasoning, parts.tool_calls, [token], scores=scores, thinking=thinking)

    def finish(self, outcome: Outcome) -> Piece:
        text = self._stops.feed(self._decoder.flush()) + self._stops.flush()
        cut = outcome.finish_reason != "stop"
        last = self._parser.finish(text, cut=cut) if self._parser else Parts(text=text)
        self._keep(last)
        reply = Reply(
            self._text.getvalue(),
            self._reasoning.getvalue(),
            self._calls,
            outcome.token_ids,
            "tool_calls" if self._calls and not cut else outcome.finish_reason,
            outcome.usage,
            outcome.timings,
            self._stops.found,
            self._reasoning_tokens,
            self._scores,
            outcome.prompt_scores,
            outcome.cost,
        )
        return Piece(last.text, last.reasoning, last.tool_calls, reply=reply)

    def _keep(self, parts: Parts) -> None:
        self._text.write(parts.text)
        self._reasoning.write(parts.reasoning)
        self._calls += parts.tool_calls
