"""Tokens to a reply, piece by piece."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from deltaloom.chat.calls import ToolCall
from deltaloom.chat.parser import Parts, ReplyParser
from deltaloom.chat.stops import StopStrings
from deltaloom.engine.request import Outcome, Timings, Usage
from deltaloom.formats.tokenizer import Tokenizer


@dataclass(frozen=True)
class Reply:
    """`token_ids` is all that was generated, with the token that ended it. `text` has no stop token or stop string."""

    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    token_ids: list[int]
    finish_reason: Literal["stop", "length", "tool_calls", "cancelled"]
    usage: Usage
    timings: Timings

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
    """What a step adds to a reply. Its texts may be empty. The last piece has no tokens, and carries the whole."""

    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    token_ids: list[int]
    reply: Reply | None = None


class ReplyReader:
    """Decodes tokens, watches for stops, and parses the rest. Without a parser, all output is text."""

    def __init__(
        self, tokenizer: Tokenizer, stop_tokens: Collection[int], stops: Sequence[str], parser: ReplyParser | None
    ) -> None:
        self._decoder = tokenizer.stream()
        self._stop_tokens = stop_tokens
        self._stops = StopStrings(stops)
        self._parser = parser
        self._parts: list[Parts] = []
        self.stopped = False

    def push(self, token: int) -> Piece:
        text = "" if token in self._stop_tokens else self._stops.feed(self._decoder.push(token))
        self.stopped = token in self._stop_tokens or self._stops.stopped
        return self._piece(self._parser.feed(text) if self._parser else Parts(text=text), [token])

    def finish(self, outcome: Outcome) -> Piece:
        text = self._stops.feed(self._decoder.flush()) + self._stops.flush()
        cut = outcome.finish_reason != "stop"
        last = self._parser.finish(text, cut=cut) if self._parser else Parts(text=text)
        whole = [*self._parts, last]
        calls = [call for parts in whole for call in parts.tool_calls]
        reply = Reply(
            "".join(parts.text for parts in whole),
            "".join(parts.reasoning for parts in whole),
            calls,
            outcome.token_ids,
            "tool_calls" if calls and not cut else outcome.finish_reason,
            outcome.usage,
            outcome.timings,
        )
        return Piece(last.text, last.reasoning, last.tool_calls, [], reply)

    def _piece(self, parts: Parts, token_ids: list[int]) -> Piece:
        self._parts.append(parts)
        return Piece(parts.text, parts.reasoning, parts.tool_calls, token_ids)
