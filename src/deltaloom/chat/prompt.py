"""Messages and settings to a prompt, through the model's own template."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import takewhile
from typing import Any

from deltaloom.chat.dialect import probe
from deltaloom.chat.messages import Message, ToolUse, check_messages, check_tools, tool_use
from deltaloom.chat.parser import THINK, THINK_END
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
        use, checked = tool_use(settings, self._dialect.xml_calls), check_messages(messages)
        turns, variables = self._inputs(checked, settings)
        if continued := settings.get("continue_final"):
            text = self._render_open(turns, variables)
        else:
            text = self._render(turns, variables | {"add_generation_prompt": True})
        token_ids = self._turns.encode(text)
        roles = [message["role"] for message in checked]
        outline = self._outline(token_ids, roles[:-1] if continued else roles, bool(variables["tools"]))
        return Prompt(token_ids, text.rstrip().endswith(THINK), use, outline)

    def exchanges(
        self, messages: Sequence[Message], settings: ChatOptions, today: datetime
    ) -> Iterator[tuple[list[int], list[int]]]:
        """For each answer in a conversation: the prompt that `encode` gives for it, and the rest of its turn.

        Thinking is on for an answer that has reasoning. A greeting before the first question is no answer, nor is a
        message whose `weight` is 0.
        """
        checked = check_messages(messages)
        turns, variables = self._inputs(
            [*map(_split_reasoning, checked)] if self._dialect.reasons else checked, settings
        )
        asked = False
        for at, turn in enumerate(turns):
            asked |= turn["role"] == "user"
            if asked and turn["role"] == "assistant" and turn.get("weight", 1):
                thinking = bool(turn.get("reasoning_content", "").strip())
                given = {"enable_thinking": thinking, "strftime_now": today.strftime, **variables}
                prompt = self._render(turns[:at], given | {"add_generation_prompt": True})
                whole = self._render(turns[: at + 1], given | {"add_generation_prompt": False})
                yield self._turns.encode(prompt), self._turns.encode(_answer(turn, prompt, whole))

    def _inputs(self, checked: list[Message], settings: ChatOptions) -> tuple[list[Message], dict[str, Any]]:
        """The messages and the variables, as the template gets them."""
        tools = check_tools(settings.get("tools"))
        variables = {"documents": None, **self._variables(settings), "tools": tools or None}
        try:
            return self._placed(self._turns.marked(checked)), self._turns.marked(variables)
        except RecursionError:
            raise RequestError("the messages or tools are nested too deeply") from None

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


def _split_reasoning(message: Message) -> Message:
    """A think block that opens an answer's text, taken out as the parser would have when the model wrote it."""
    text = message["content"].lstrip()
    if message["role"] != "assistant" or message.get("reasoning_content") or not text.startswith(THINK):
        return message
    reasoning, closed, answer = text.removeprefix(THINK).partition(THINK_END)
    if not closed:
        raise RequestError(f"an answer opens with {THINK}, and has no {THINK_END}")
    return {**message, "reasoning_content": reasoning.strip(), "content": answer.lstrip()}


def _answer(turn: Message, prompt: str, whole: str) -> str:
    """What `whole`, the conversation up to the turn's end, has after the turn's prompt."""
    calls = [call["function"]["name"] for call in turn.get("tool_calls", ())]
    if not (calls or turn["content"].strip()):
        raise RequestError("an answer is empty")
    if not whole.startswith(prompt):
        raise RequestError(
            f"the chat template does not write an answer after its own prompt for it. Is there a stray {THINK_END}?"
        )
    answer = whole[len(prompt) :]
    for what, texts in ("reasoning", [turn.get("reasoning_content", "").strip()]), ("tool calls", calls):
        if not all(text in answer for text in texts):
            raise RequestError(f"an answer has {what}, which the chat template leaves out")
    return answer
