"""The forms that training records come in, to a conversation or a text. Keys that no form has are ignored."""

import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from deltaloom.chat.messages import Message
from deltaloom.errors import DataError
from deltaloom.options import ChatOptions

_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_response": "tool", "function": "tool"}
_MEDIA = "image", "images", "video", "videos", "audio", "audios"


@dataclass(frozen=True)
class Conversation:
    """Each of the assistant's messages carries loss, unless its `weight` is 0."""

    messages: list[Message]
    settings: ChatOptions = field(default_factory=ChatOptions)


@dataclass(frozen=True)
class Text:
    """Text that passes through no template. The completion carries loss."""

    prompt: str
    completion: str


def parse(value: object, *, raw: bool) -> Conversation | Text:
    """With `raw`, a prompt and a completion are a text. Otherwise they are a question and its answer."""
    if not isinstance(value, dict):
        raise DataError(f"a record must be a JSON object, not {reprlib.repr(value)}")
    record = {key.strip().lower(): item for key, item in value.items() if item is not None}
    if media := [key for key in _MEDIA if record.get(key)]:
        raise DataError(f'it has "{media[0]}", and only text can be trained on')
    # Published sets often keep a second form beside the first, such as `text` beside Alpaca's keys.
    if key := next((key for key in ("messages", "conversations", "conversation") if key in record), None):
        messages = _messages(record, key)
    elif "instruction" in record:
        messages = _alpaca(record)
    elif isinstance(record.get("prompt"), list):
        context = [{**message, "weight": 0} for message in _messages(record, "prompt")]
        messages = context + _messages(record, "completion")
    elif "prompt" in record or "completion" in record:
        prompt, completion = _string(record, "prompt", empty=raw), _string(record, "completion")
        if raw:
            return Text(prompt, completion)
        messages = _exchange(prompt, completion)
    elif "text" in record:
        return Text("", _string(record, "text"))
    else:
        raise DataError(
            'it needs "messages", "conversations", "instruction" and "output", "prompt" and "completion", or "text", '
            f"and has {reprlib.repr(list(record))}"
        )
    if record.get("system") and messages[0].get("role") != "system":
        messages.insert(0, {"role": "system", "content": _string(record, "system")})
    tools: Any = _decoded(record.get("tools") or record.get("functions") or [])
    return Conversation(messages, ChatOptions(tools=tools, template_kwargs=record.get("chat_template_kwargs")))


def _alpaca(record: Mapping[str, Any]) -> list[Message]:
    messages: list[Message] = []
    history = record.get("history") or []
    for pair in history if isinstance(history, list) else [None]:
        match pair:
            case [str(question), str(answer)]:
                messages += _exchange(question, answer)
            case _:
                raise DataError('"history" must be a list of [question, answer] pairs')
    given = _string({"input": "", **record}, "input", empty=True)
    parts = _string(record, "instruction", empty=bool(given.strip())).rstrip(), given
    return messages + _exchange("\n\n".join(part for part in parts if part.strip()), _string(record, "output"))


def _exchange(question: str, answer: str) -> list[Message]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _messages(record: Mapping[str, Any], key: str) -> list[Message]:
    items = _decoded(record.get(key))
    if not isinstance(items, list) or not items or not all(isinstance(item, dict) for item in items):
        raise DataError(f'"{key}" must be a list of messages, not {reprlib.repr(items)}')
    return [_message(item) for item in items]


def _message(item: Mapping[str, Any]) -> Message:
    """OpenAI's form or ShareGPT's, as the former. What serving checks is left to it."""
    names = {"from": "role", "value": "content", "thinking": "reasoning_content"}
    message = {names.get(key, key): value for key, value in item.items() if value is not None}
    role = str(message.get("role")).strip().lower()
    if role == "function_call":
        role, message["function_call"] = "assistant", _decoded(message.pop("content", ""))
    message["role"] = _ROLES.get(role, role)
    if (calls := message.pop("function_call", None)) is not None:
        message["tool_calls"] = calls if isinstance(calls, list) else [calls]
    if isinstance(calls := message.get("tool_calls"), list):
        message["tool_calls"] = [_call(call) for call in calls]
    if message.get("weight", 1) not in (0, 1):
        raise DataError(f"a message's weight must be 0 or 1, not {reprlib.repr(message['weight'])}")
    return message


def _call(call: object) -> object:
    """A bare call gets the wrapper that clients send, since templates print all of it.

    Serving forgives arguments that were cut short. A model should not learn to write them.
    """
    wrapped = {"type": "function", "function": call} if isinstance(call, dict) and "function" not in call else call
    match wrapped:
        case {"function": {"arguments": str(text)}} if text and not isinstance(_decoded(text), dict):
            raise DataError(f"a tool call's arguments must be a JSON object, not {reprlib.repr(text)}")
    return wrapped


def _decoded(value: object) -> object:
    """Tables keep a nested value as JSON in a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _string(record: Mapping[str, Any], key: str, *, empty: bool = False) -> str:
    if key not in record:
        raise DataError(f'it has no "{key}"')
    if not isinstance(value := record[key], str):
        raise DataError(f'"{key}" must be a string, not {reprlib.repr(value)}')
    if not empty and not value.strip():
        raise DataError(f'"{key}" is empty')
    return value
