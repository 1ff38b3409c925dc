"""Reads the body of one `<tool_call>`, in Qwen's XML or JSON form, and types its arguments by the tool's schema."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)", re.DOTALL)
# A closing tag counts only before the next parameter or the end, so a value may quote one. Models also leave it out.
_PARAMETER = re.compile(
    r"<parameter=([^>\n]+)>(.*?)(?:</parameter>\s*(?=<parameter=|\Z)|(?<=\n)(?=<parameter=)|\Z)", re.DOTALL
)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # How templates show such arguments to the model.
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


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
    arguments = {}
    for key, value in _PARAMETER.findall(function[2].removesuffix("</function>")):
        types = _types(_child(_child(schema, "properties"), key.strip()), schema)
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
    name = _TYPE_NAMES.get(type(value))
    fits = name in types or (name == "integer" and "number" in types)
    return value if name and (fits or not types) else text


def _types(schema: object, root: object) -> set[str]:
    """The names of the JSON types that a schema allows. References are followed within `root`."""
    types: set[str] = set()
    pending, seen = [schema], set()
    while pending:
        if not isinstance(node := pending.pop(), Mapping) or id(node) in seen:
            continue
        seen.add(id(node))
        declared = node.get("type")
        types.update(name for name in [declared, *_items(declared)] if isinstance(name, str))
        constants = [node["const"]] if "const" in node else _items(node.get("enum"))
        types.update(_TYPE_NAMES.get(type(constant), "string") for constant in constants)
        pending += (option for key in ("anyOf", "oneOf", "allOf") for option in _items(node.get(key)))
        if isinstance(reference := node.get("$ref"), str):
            target = root
            for key in reference.split("/")[1:]:
                target = _child(target, key)
            pending.append(target)
    return types


def _child(node: object, key: str) -> object:
    return node.get(key) if isinstance(node, Mapping) else None


def _items(node: object) -> list[object]:
    return list(node) if isinstance(node, list | tuple) else []


def _loads(text: str) -> Any:
    """Reads JSON that can be written again, so no NaN or infinity. Raw newlines in strings are let through."""
    try:
        return json.loads(text, strict=False, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError("not finite")
    return value
