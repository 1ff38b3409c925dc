"""Checks messages and tool definitions, and puts them in the one form that templates read."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from deltaloom.errors import RequestError
from deltaloom.options import ChatOptions

Message = Mapping[str, Any]

ROLES = "system", "developer", "user", "assistant", "tool"


@dataclass(frozen=True)
class ToolUse:
    """`schemas` has the parameters of each tool that may be called, by its name. `xml` is the form of a call.

    A call to one of the `strict` tools must fit its schema even where no call is required.
    """

    schemas: Mapping[str, Any] = field(default_factory=dict)
    required: bool = False
    several: bool = True
    xml: bool = True
    strict: frozenset[str] = frozenset()


def check_messages(messages: Sequence[Message]) -> list[Message]:
    """Copies of the messages, with reasoning under `reasoning_content` and call arguments as mappings."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError('messages must be a list such as [{"role": "user", "content": "Hello"}]')
    checked = []
    for index, message in enumerate(messages):
        try:
            checked.append(_message(message))
        except RequestError as error:
            raise RequestError(f"message {index}: {error}") from None
    return checked


def check_tools(tools: object) -> list[Mapping[str, Any]]:
    """The tools, each with its function under "function". One that has it there already is not changed."""
    if not isinstance(tools, list | tuple | None):
        raise RequestError("tools must be a list")
    checked = []
    for tool in tools or ():
        function = {key: value for key, value in _function(tool, "a tool").items() if key != "type"}
        checked.append(tool if "function" in tool else {"type": "function", "function": function})
    return checked


def tool_use(settings: ChatOptions, xml: bool) -> ToolUse:
    functions = [tool["function"] for tool in check_tools(settings.get("tools"))]
    schemas = {function["name"]: function.get("parameters") for function in functions}
    several = settings.get("parallel_tool_calls") is not False
    match settings.get("tool_choice"):
        case None | "auto":
            strict = frozenset(function["name"] for function in functions if function.get("strict") is True)
            return ToolUse(schemas, several=several, xml=xml, strict=strict)
        case "none":
            return ToolUse()
        case "required":
            if not schemas:
                raise RequestError("tool_choice requires a call, but there are no tools")
            return ToolUse(schemas, required=True, several=several, xml=xml)
        case {"name": str(name)} | {"function": {"name": str(name)}}:
            if name not in schemas:
                raise RequestError(f"tool_choice names {name!r}, which is not among the tools")
            return ToolUse({name: schemas[name]}, required=True, several=False, xml=xml)
    raise RequestError('tool_choice must be "auto", "none", "required" or {"name": ...}')


def _message(message: object) -> Message:
    if not isinstance(message, Mapping) or message.get("role") not in ROLES:
        raise RequestError(f"it must be a mapping whose role is one of {', '.join(ROLES)}")
    # Clients send null for what is absent, and templates ask only whether a key is there.
    checked = {key: value for key, value in message.items() if value is not None}
    if "content" not in checked and checked["role"] not in ("assistant", "tool"):
        raise RequestError('it has no "content"')
    checked["content"] = _text(checked.get("content", ""))
    if (reasoning := checked.get("reasoning_content", checked.get("reasoning"))) is not None:
        checked["reasoning_content"] = _text(reasoning)
    if calls := checked.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise RequestError("tool_calls must be a list")
        checked["tool_calls"] = [_call(call) for call in calls]
    return checked


def _text(content: object) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list | tuple) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        return "".join(part["text"] for part in content)
    raise RequestError("its content must be a string or a list of text parts; images and other media are not supported")


def _call(call: Any) -> Mapping[str, Any]:
    function = _function(call, "a tool call")
    arguments = function.get("arguments") or {}
    if isinstance(text := arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(text)
        # Clients keep a call that some server cut short, and to refuse it would end their conversation for good.
        arguments = arguments if isinstance(arguments, Mapping) else {"arguments": text}
    if not isinstance(arguments, Mapping):
        raise RequestError(f"the arguments of the call to {function['name']} must be a mapping or a JSON object")
    return {**call, "function": {**function, "arguments": arguments}}


def _function(item: object, what: str) -> Mapping[str, Any]:
    function = item.get("function", item) if isinstance(item, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f'{what} must look like {{"type": "function", "function": {{"name": ...}}}}')
    return function
