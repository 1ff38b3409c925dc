"""Reads JSON schemas, as far as typing arguments and writing grammars need. A malformed part says nothing."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from deltaloom.errors import RequestError

MOST_SCHEMA_BYTES = 256 << 10
MOST_SCHEMA_DEPTH = 64
# llguidance follows references by recursion, and a stack overflow there ends the process. No chain of them is deeper
# than the depths at which they stand, added up.
MOST_REFERENCE_DEPTH = 800
MOST_PROPERTIES = 1000  # Of one object. The time to compile grows with the square, as it does for a regex.
MOST_REGEX_CHARACTERS = 4096

_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


def check_schema(schema: object, what: str) -> dict[str, Any]:
    """A plain copy of a schema, which may come as JSON text. One past the limits is refused."""
    try:
        plain = json.loads(schema.removeprefix("\ufeff")) if isinstance(schema, str) else schema
        data = json.dumps(plain, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
    except RecursionError:
        raise RequestError(f"{what} is nested more than {MOST_SCHEMA_DEPTH} levels deep") from None
    except (TypeError, ValueError) as error:
        raise RequestError(f"{what} is not JSON: {error}") from None
    if len(data) > MOST_SCHEMA_BYTES:
        raise RequestError(f"{what} takes {len(data)} bytes, and the limit is {MOST_SCHEMA_BYTES}")
    if not isinstance(copy := json.loads(data), dict):
        raise RequestError(f'{what} must be a JSON object, such as {{"type": "object"}}')
    references = {}
    for depth, node in _objects(copy, what):
        if isinstance(reference := node.get("$ref"), str):
            references[reference] = depth
        if isinstance(pattern := node.get("pattern"), str):
            check_regex(pattern, f"a pattern in {what}")
        if isinstance(properties := node.get("properties"), dict) and len(properties) > MOST_PROPERTIES:
            raise RequestError(f"{what} has an object with more than the limit of {MOST_PROPERTIES} properties")
    if (total := sum(references.values())) > MOST_REFERENCE_DEPTH:
        raise RequestError(
            f"{what} has too many references: their depths add up to {total}, and the limit is {MOST_REFERENCE_DEPTH}"
        )
    return copy


def check_regex(pattern: str, what: str) -> None:
    if len(pattern) > MOST_REGEX_CHARACTERS:
        raise RequestError(f"{what} has {len(pattern)} characters, and the limit is {MOST_REGEX_CHARACTERS}")
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # llguidance would drop it in silence.
        raise RequestError(f"{what} ends in a lone backslash")


def close_objects(schema: dict[str, Any]) -> None:
    """Makes each object that lists its properties take no others, unless it says so: models invent more without end.

    A schema that intersects objects is left as it is, since each part would then forbid the others' properties.
    """
    nodes = [node for _, node in _objects(schema, "the schema")]
    for node in nodes:
        alternatives, own = node.keys() & {"anyOf", "$ref"}, node.keys() & {"properties", "required"}
        if node.keys() & {"allOf", "oneOf"} or (alternatives and own):
            return
    for node in nodes:
        if node.get("type") == "object" and isinstance(listed := node.get("properties"), dict) and listed:
            unlisted = [name for name in items(node.get("required")) if str(name) not in listed]
            if not unlisted and not node.keys() & {"patternProperties", "minProperties"}:
                node.setdefault("additionalProperties", False)


def _objects(schema: dict[str, Any], what: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each JSON object in a schema with its depth, the shallowest first."""
    level: list[Any] = [schema]
    for depth in range(1, MOST_SCHEMA_DEPTH + 1):
        yield from ((depth, node) for node in level if isinstance(node, dict))
        inner = (item for node in level for item in (node.values() if isinstance(node, dict) else node))
        level = [item for item in inner if isinstance(item, dict | list)]
    if level:
        raise RequestError(f"{what} is nested more than {MOST_SCHEMA_DEPTH} levels deep")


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
