"""Reads the body of one `<tool_call>`, in Qwen's XML or JSON form, and types its arguments by the tool's schema."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from deltaloom.chat.schemas import all_types, branches, child, type_name

_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)", re.DOTALL)
# A closing tag counts only before the next parameter or the end, so a value may quote one. Models also leave it out.
_PARAMETER = re.compile(
    r"<parameter=([^>\n]+)>(.*?)(?:</parameter>\s*(?=<parameter=|\Z)|(?<=\n)(?=<parameter=)|\Z)", re.DOTALL
)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # How templates show such arguments to the model.


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


def parse_call(body: str, schemas: Mapping[str, Any]) -> ToolCall | None:
    """The call between `<tool_call>` and `</tool_call>`, or None if the body is not a whole one."""
    body = body.strip()
    if body.startswith("{"):
        return _json_call(body)
    if not (function := _FUNCTION.fullmatch(body)) or not body.endswith(("</function>", "</parameter>")):
        return None
    name = function[1].strip()
    schema = schemas.get(name)
    properties = [node.get("properties") for node in branches(schema, schema)]
    arguments = {}
    for key, value in _PARAMETER.findall(function[2].removesuffix("</function>")):
        types = all_types({"anyOf": [child(each, key.strip()) for each in properties]}, schema)
        arguments[key.strip()] = _typed(value.removeprefix("\n").removesuffix("\n"), types)
    return ToolCall(name, arguments)


def _json_call(body: str) -> ToolCall | None:
    try:
        call = _loads(body)
        arguments = call.get("arguments") or {}
        arguments = _loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        return None
    name = call.get("name")
    return ToolCall(name, arguments) if isinstance(name, str) and isinstance(arguments, dict) else None


def _typed(text: str, types: set[str]) -> Any:
    """The text as a value of one of the JSON `types`, or of any if there are none. Failing that, it stays text."""
    try:
        value = _loads(_PYTHON_WORDS.get(text.strip(), text) if types else text)
    except ValueError:
        return text
    if isinstance(value, float) and value.is_integer() and "integer" in types and "number" not in types:
        return int(value)
    name = type_name(value)
    fits = name in types or (name == "integer" and "number" in types)
    return value if name != "string" and (fits or not types) else text


def _loads(text: str) -> Any:
    """Reads JSON that can be written again, so no NaN, infinity or lone surrogate. A string may have raw newlines."""
    try:
        value = json.loads(text, strict=False)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise ValueError("nested too deeply") from None
    return value
