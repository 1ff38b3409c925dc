"""Splits a model's output into reasoning, text and tool calls as it arrives. Any split gives the same result."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from deltaloom.chat.calls import ToolCall, parse_call
from deltaloom.chat.stops import partial_start

THINK, THINK_END = "<think>", "</think>"
ANSWER_GAP = "\n\n"  # After a think block.
CALL, CALL_END = "<tool_call>", "</tool_call>"
FUNCTION = "<function="
_TAG_TAIL = "tool_call>"
_CALL_START = re.compile(rf"{CALL}(?=\s*(?:{FUNCTION}|\{{))")  # The tag alone may be a mention in prose.
_CALL_END = re.compile(rf"{CALL_END}|(?<=</function>)(?=\s*{CALL})")  # The next call also ends one.
# A model that is stuck writes one broken call for ever, and all requests wait while the parser tries each reading.
_MOST_QUOTED_TAGS = 64
_MOST_CLOSING_CALLS = 32

_State = Callable[["ReplyParser"], bool]  # A bound method would be a cycle, left for the garbage collector.


@dataclass
class Parts:
    reasoning: str = ""
    text: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """A state machine. Each state takes what is certain from `_held`, and returns True if it handed over to another.

    Whitespace around reasoning and around calls is framing, and is dropped. Calls are looked for only if there are
    tools. What looks like a call but is cut short or malformed stays text.
    """

    def __init__(
        self, thinking: bool, schemas: Mapping[str, Any], *, several: bool = True, verbatim: bool = False
    ) -> None:
        """`thinking` says that the prompt has opened a think block. `schemas` has each declared tool's schema.

        Without `several`, the parser is `done` after the first call. A `verbatim` answer is one that a grammar has
        shaped: unless it opens with a call, all of it is text, whatever whitespace or tags it has.
        """
        self._schemas, self._several, self._verbatim = schemas, several, verbatim
        answer = ReplyParser._shaped if verbatim else ReplyParser._start
        self._state: _State = ReplyParser._reasoning if thinking else answer
        self._lead = ANSWER_GAP if thinking else ""  # What the guide puts before a verbatim answer.
        self._held = ""
        self._awaited = ""  # Nothing that is held can be passed on until this comes.
        self._trim = thinking  # Whitespace that comes next is framing.
        self._gap = ""  # What goes between the text so far and any that follows a call.
        self._has_text = self._ended = self._cut = False
        self._parts = Parts()

    @property
    def thinking(self) -> bool:
        return self._state is ReplyParser._reasoning

    @property
    def done(self) -> bool:
        return self._state is ReplyParser._done

    def feed(self, text: str) -> Parts:
        self._held += text
        self._parts = Parts()
        # Reading all of a long call again for each token would slow every step.
        if self._awaited not in self._held[-len(text + self._awaited) :] and not self._ended:
            return self._parts
        self._awaited = ""
        while True:
            if self._trim:
                self._held = self._held.lstrip()
                self._trim = not self._held
            if not self._state(self):
                return self._parts

    def finish(self, text: str = "", *, cut: bool = False) -> Parts:
        """Takes the last text. `cut` says that a limit ended the output, so that an open call may lack arguments."""
        self._ended, self._cut = True, cut
        return self.feed(text)

    def _start(self) -> bool:
        opening = self._held.lstrip()
        if opening.startswith(THINK):
            return self._enter(ReplyParser._reasoning, opening.removeprefix(THINK))
        if THINK.startswith(opening) and not self._ended:
            return False
        self._state = ReplyParser._text
        return True

    def _reasoning(self) -> bool:
        reasoning, closed, rest = self._held.partition(THINK_END)
        if closed:
            self._parts.reasoning += reasoning.rstrip()
            return self._enter(
                ReplyParser._shaped if self._verbatim else ReplyParser._text, rest, trim=not self._verbatim
            )
        if self._ended:
            end = self._take_closing_calls()
        else:  # A call here is a draft if the block closes after it, so it waits.
            end = min(self._call_start(), partial_start(self._held, [THINK_END]))
            self._awaited = THINK_END if self._schemas and _CALL_START.match(self._held, end) else ""
        self._parts.reasoning += self._take(len(self._held[:end].rstrip()))
        return False

    def _take_closing_calls(self) -> int:
        """Models may go from reasoning to calls with no `</think>`. Takes such calls, and returns where they start."""
        for match in list(_CALL_START.finditer(self._held))[-_MOST_CLOSING_CALLS:] if self._schemas else ():
            parts = ReplyParser(False, self._schemas).finish(self._held[match.start() :], cut=self._cut)
            if not parts.text and all(call.name in self._schemas for call in parts.tool_calls):
                self._parts.tool_calls += parts.tool_calls[: None if self._several else 1]
                return match.start()
        return len(self._held)

    def _shaped(self) -> bool:
        answer = self._held.removeprefix(self._lead)
        if self._schemas and answer.startswith(CALL):
            return self._enter(ReplyParser._text, answer)
        if not self._ended and (self._lead.startswith(self._held) or (self._schemas and CALL.startswith(answer))):
            return False
        return self._enter(ReplyParser._plain, answer, trim=False)

    def _plain(self) -> bool:
        self._say(self._take(len(self._held)))
        return False

    def _text(self) -> bool:
        start = self._call_start()
        is_call = bool(self._schemas and _CALL_START.match(self._held, start))
        may_call = is_call or (self._schemas and not self._ended)
        self._say(self._take(len(self._held[:start].rstrip() if may_call else self._held)))
        if is_call:
            self._state = ReplyParser._call
        return is_call

    def _call(self) -> bool:
        """`_held` is the whitespace before a call, and then the call."""
        gap, _, rest = self._held.partition(CALL)
        too_far = next(islice(re.finditer(_TAG_TAIL, rest), _MOST_QUOTED_TAGS, None), None)
        body = rest[: too_far.end()] if too_far else rest
        ends = [match.span() for match in _CALL_END.finditer(body)]  # An argument may quote the closing tag.
        if self._ended and not self._cut and body.rstrip().endswith(("</function>", "}")):
            ends.append((len(body), len(body)))
        for end, after in ends:
            if call := parse_call(body[:end], self._schemas):
                self._parts.tool_calls.append(call)
                self._gap = (self._gap or gap) if self._has_text else ""
                return self._enter(ReplyParser._text if self._several else ReplyParser._done, rest[after:])
        if not (self._ended or too_far):
            self._awaited = _TAG_TAIL
            return False
        self._say(self._take(len(gap) + len(CALL)))
        self._state = ReplyParser._text
        return True

    def _done(self) -> bool:
        return False

    def _call_start(self) -> int:
        """Where a call starts or may yet start, or the end of what is held."""
        held = self._held
        if not self._schemas:
            return len(held)
        if match := _CALL_START.search(held):
            return match.start()
        before, tag, after = held.rpartition(CALL)
        return len(before) if tag and FUNCTION.startswith(after.lstrip()) else partial_start(held, [CALL])

    def _enter(self, state: _State, rest: str, *, trim: bool = True) -> bool:
        self._state, self._held, self._trim = state, rest, trim
        return True

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken

    def _say(self, text: str) -> None:
        if text:
            self._parts.text += self._gap + text
            self._gap, self._has_text = "", True
