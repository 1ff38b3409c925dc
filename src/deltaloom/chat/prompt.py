"""Messages to token ids. Only the template can write a control token: one typed inside a message stays text."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from deltaloom.chat.messages import Message, Tool, check_messages, tool_schemas
from deltaloom.chat.parser import THINK
from deltaloom.chat.template import ChatTemplate
from deltaloom.engine.policy import Outline
from deltaloom.errors import RequestError
from deltaloom.formats.tokenizer import Tokenizer


@dataclass(frozen=True)
class Prompt:
    """`thinking` says that it ends inside a think block. `schemas` has each declared tool's schema, by name."""

    token_ids: list[int]
    thinking: bool
    schemas: Mapping[str, Any]
    outline: Outline


class PromptEncoder:
    """Breaks each typed control token with a mark before rendering, and takes the marks out when tokenising."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._template = template
        self._tokenizer = tokenizer
        self._mark = str(int.from_bytes(os.urandom(16)))  # Digits pass through every filter unchanged.
        controls = sorted(tokenizer.control_tokens, key=len, reverse=True)
        self._control = re.compile(f"({_any_of(controls)})")
        # The start of one at the end of a string counts too: the template or the next string could complete it.
        starts = sorted({control[:length] for control in controls for length in range(1, len(control))})
        self._typed = re.compile(rf"{_any_of(controls)}|(?:{_any_of(starts)})(?=\s*\Z)")

    def encode(self, messages: Sequence[Message], tools: Sequence[Tool] | None, think: bool | None) -> Prompt:
        """The prompt for the assistant's next turn. `think=None` leaves thinking to the template."""
        if not isinstance(think, bool | None):
            raise RequestError("think must be True, False or None")
        schemas = tool_schemas(tools)
        try:
            variables = self._marked({"messages": check_messages(messages), "tools": tools or None})
        except RecursionError:
            raise RequestError("the messages or tools are nested too deeply") from None
        variables |= {"documents": None, "add_generation_prompt": True}
        if think is not None:
            variables["enable_thinking"] = think
        text = self._template.render(variables)
        token_ids = self._tokenize(text)
        outline = self._outline(token_ids, [message["role"] for message in messages], bool(tools))
        return Prompt(token_ids, text.rstrip().endswith(THINK), schemas, outline)

    def _outline(self, token_ids: list[int], roles: list[str], has_tools: bool) -> Outline:
        """Finds the turns by the generation prompt's last control token, which every turn's header has.

        Later prompts are likely to part where the system block ends, where the last question does (templates drop
        the reasoning after it once there is a newer one), and at the generation prompt.
        """
        controls = set(self._tokenizer.control_tokens.values())
        header = next((token for token in reversed(token_ids) if token in controls), None)
        starts = [at for at, token in enumerate(token_ids) if token == header]
        # Neighbouring tool results share a turn.
        turns = [role for role, before in zip(roles, [None, *roles], strict=False) if not role == before == "tool"]
        since_question = len(list(takewhile("user".__ne__, reversed(turns))))
        system_end = starts[1:2] if has_tools or roles[0] == "system" else []
        return Outline(starts, [*system_end, *starts[-1 - since_question :][:1], *starts[-1:]])

    def _marked(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._typed.sub(lambda match: match[0][0] + self._mark + match[0][1:], value)
        if isinstance(value, Mapping):
            return {self._marked(key): self._marked(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._marked(item) for item in value]
        return value

    def _tokenize(self, text: str) -> list[int]:
        if self._mark not in text:
            return self._tokenizer.encode(text)
        token_ids = []
        for part in self._control.split(text):
            token_ids += self._tokenizer.encode(part.replace(self._mark, ""), special=self._mark not in part)
        return token_ids


def _any_of(texts: Sequence[str]) -> str:
    return "|".join(map(re.escape, texts)) or "(?!)"
