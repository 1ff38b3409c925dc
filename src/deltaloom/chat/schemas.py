"""Reads JSON schemas, as far as typing arguments and writing grammars need. A malformed part says nothing."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from deltaloom.errors import RequestError

MOST_SCHEMA_BYTES = 256 << 10
MOST_SCHEMA_DEPTH = 64

_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


def check_schema(schema: object, what: str) -> dict[str, Any]:
    """A plain copy of a schema, which may come as JSON text. One past the limits is refused."""
    too_deep = RequestError(f"{what} is nested more than {MOST_SCHEMA_DEPTH} levels deep")
    try:
        plain = json.loads(schema) if isinstance(schema, str) else schema
        data = json.dumps(plain, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
    except RecursionError:
        raise too_deep from None
    except (TypeError, ValueError) as error:
        raise RequestError(f"{what} is not JSON: {error}") from None
    if len(data) > MOST_SCHEMA_BYTES:
        raise RequestError(f"{what} takes {len(data)} bytes, and the limit is {MOST_SCHEMA_BYTES}")
    if not isinstance(copy := json.loads(data), dict):
        raise RequestError(f'{what} must be a JSON object, such as {{"type": "object"}}')
    level: list[Any] = [copy]
    for _ in range(MOST_SCHEMA_DEPTH):
        inner = (item for node in level for item in (node.values() if isinstance(node, dict) else node))
        level = [item for item in inner if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return copy


def branches(schema: object, root: object) -> Iterator[Mapping[str, Any]]:
    """A schema, and all those that it combines or refers to within `root`."""
    pending, seen = [schema], set()
    for node in pending:
        if not isinstance(node, Mapping) or id(node) in seen:
            continue
        seen.add(id(node))
        yield node
        pending += (option for key in ("anyOf", "oneOf", "allOf") for option in items(node.get(key)))
        if isinstance(reference := node.get("$ref"), str):
            target = root
            for key in reference.split("/")[1:]:
                target = child(target, key)
            pending.append(target)


def own_types(node: Mapping[str, Any]) -> set[str]:
    """The names of the JSON types that one branch allows."""
    declared = node.get("type")
    names = {name for name in [declared, *items(declared)] if isinstance(name, str)}
    return names | set(map(type_name, constants(node)))


def all_types(schema: object, root: object) -> set[str]:
    return {name for node in branches(schema, root) for name in own_types(node)}


def constants(node: Mapping[str, Any]) -> list[object]:
    return [node["const"]] if "const" in node else items(node.get("enum"))


def type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "string")


def child(node: object, key: str) -> object:
    return node.get(key) if isinstance(node, Mapping) else None


def items(node: object) -> list[object]:
    return list(node) if isinstance(node, list | tuple) else []
