"""Messages to token ids. Only the template can write a control token: one typed inside a message stays text."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from deltaloom.chat.messages import Message, Tool, check_messages, tool_schemas
from deltaloom.chat.parser import THINK
from deltaloom.chat.template import ChatTemplate
from deltaloom.errors import RequestError
from deltaloom.formats.tokenizer import Tokenizer


@dataclass(frozen=True)
class Prompt:
    """`thinking` says that it ends inside a think block. `schemas` has each declared tool's schema, by name."""

    token_ids: list[int]
    thinking: bool
    schemas: Mapping[str, Any]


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
        return Prompt(self._tokenize(text), text.rstrip().endswith(THINK), schemas)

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
