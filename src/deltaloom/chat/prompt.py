"""Messages and settings to a prompt, through the model's own template."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from deltaloom.chat.dialect import probe
from deltaloom.chat.messages import Message, ToolUse, check_messages, tool_use
from deltaloom.chat.parser import THINK
from deltaloom.chat.template import ChatTemplate
from deltaloom.chat.tokens import TurnTokenizer, new_mark
from deltaloom.engine.policy import Outline
from deltaloom.errors import RequestError
from deltaloom.formats.tokenizer import Tokenizer
from deltaloom.options import ChatOptions

_OWN_VARIABLES = {"messages", "tools", "add_generation_prompt"}


@dataclass(frozen=True)
class Prompt:
    """`thinking` says that it ends inside a think block."""

    token_ids: list[int]
    thinking: bool
    tools: ToolUse
    outline: Outline


class PromptEncoder:
    """Safe to share between threads."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, context: int) -> None:
        self._template, self._dialect = template, probe(template)
        self._turns = TurnTokenizer(tokenizer, context)
        self._controls = set(tokenizer.control_tokens.values())
        self._end = new_mark()
        # Qwen's templates do not take a user's turn in these tags for a new question, and so keep the reasoning.
        self._late = f"<tool_response>{new_mark()}", f"{new_mark()}</tool_response>"

    def encode(self, messages: Sequence[Message], settings: ChatOptions) -> Prompt:
        """The prompt for the assistant's next turn, or for the rest of its last one."""
        tools, continued = settings.get("tools") or None, bool(settings.get("continue_final"))
        use, checked = tool_use(settings, self._dialect.xml_calls), check_messages(messages)
        try:
            variables = self._turns.marked({"documents": None, **self._variables(settings), "tools": tools})
            turns = self._placed(self._turns.marked(checked))
        except RecursionError:
            raise RequestError("the messages or tools are nested too deeply") from None
        if continued:
            text = self._render_open(turns, variables)
        else:
            text = self._render(turns, variables | {"add_generation_prompt": True})
        token_ids = self._turns.encode(text)
        roles = [message["role"] for message in checked]
        outline = self._outline(token_ids, roles[:-1] if continued else roles, bool(tools))
        return Prompt(token_ids, text.rstrip().endswith(THINK), use, outline)

    def _variables(self, settings: ChatOptions) -> dict[str, Any]:
        think, effort, given = settings.get("think"), settings.get("effort"), settings.get("template_kwargs") or {}
        if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
            raise RequestError("template_kwargs must be a mapping of names to values")
        if taken := _OWN_VARIABLES & given.keys():
            raise RequestError(f"template_kwargs cannot set {min(taken)}")
        variables: dict[str, Any] = {}
        if effort:
            variables["enable_thinking"] = effort != "none"
        if effort and effort != "none":
            variables["reasoning_effort"] = self._dialect.nearest_effort(effort)
        if think is not None:
            variables["enable_thinking"] = think
        return {**variables, **given}

    def _placed(self, messages: list[Message]) -> list[Message]:
        """Puts the system and developer messages that the template would refuse, or drop, in a form that it takes.

        Those that open the conversation join into one. A later one goes as a user's turn, which `_render` renames.
        """
        placed: list[Message] = []
        for message in messages:
            role, content = message["role"], message["content"]
            if role in self._dialect.late_roles or role not in ("system", "developer"):
                placed.append(message)
            elif not placed or "system" in self._dialect.late_roles:
                placed.append({**message, "role": "system"})
            elif placed[-1]["role"] == "system":
                placed[-1] = {**placed[-1], "content": f"{placed[-1]['content']}\n\n{content}"}
            else:
                placed.append({"role": "user", "content": content.strip().join(self._late)})
        return placed

    def _render(self, turns: list[Message], variables: Mapping[str, Any]) -> str:
        text = self._template.render({**variables, "messages": turns})
        opening, closing = self._late
        return text.replace(f"user\n{opening}", "system\n").replace(opening, "").replace(closing, "")

    def _render_open(self, turns: list[Message], variables: Mapping[str, Any]) -> str:
        """The conversation up to the end of the last message's text."""
        *earlier, last = turns
        if last["role"] != "assistant" or "tool_calls" in last:
            raise RequestError("continue_final needs a last message from the assistant, with no tool calls")
        turns = [*earlier, {**last, "content": f"{last['content']}{self._end} "}]
        text, found, rest = self._render(turns, {**variables, "add_generation_prompt": False}).partition(self._end)
        if not found:
            raise RequestError("the chat template does not show the last message, so it cannot be continued")
        # A template that took the space from after the mark would have trimmed the message.
        return text if rest.startswith(" ") or not last["content"].strip() else text.rstrip()

    def _outline(self, token_ids: list[int], roles: list[str], has_tools: bool) -> Outline:
        """Finds the turns by the generation prompt's last control token, which every turn's header has.

        Later prompts are likely to part where the system block ends, where the last question does (templates drop
        the reasoning after it once there is a newer one), and at the generation prompt.
        """
        header = next((token for token in reversed(token_ids) if token in self._controls), None)
        starts = [at for at, token in enumerate(token_ids) if token == header]
        # Neighbouring tool results share a turn.
        turns = [role for role, before in zip(roles, [None, *roles], strict=False) if not role == before == "tool"]
        since_question = len(list(takewhile("user".__ne__, reversed(turns))))
        system_end = starts[1:2] if has_tools or roles[:1] in (["system"], ["developer"]) else []
        return Outline(starts, [*system_end, *starts[-1 - since_question :][:1], *starts[-1:]])
