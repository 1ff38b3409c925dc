"""Writes what an answer may be, in llguidance's dialect of Lark: JSON, a regular expression, or tool calls."""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from deltaloom.chat.parser import CALL, CALL_END, FUNCTION
from deltaloom.chat.schemas import (
    MOST_SCHEMA_BYTES,
    all_types,
    branches,
    check_regex,
    check_schema,
    close_objects,
    constants,
    items,
    own_types,
)
from deltaloom.errors import RequestError

MOST_GRAMMAR_BYTES = 8 * MOST_SCHEMA_BYTES
LONGEST_COUNTED = 128  # Each character of a bare string with a limit on its length takes a walk of the vocabulary.
LARGEST_BOUND = 2**53  # Past this, a bound is that of a machine's type, and llguidance may fail to spell it.
MOST_REQUIRED = 63  # A rule's parameter has 64 bits, to say which arguments have come. The last is for all the rest.

# One space at most: indentation costs steps, and a model that is lost would write nothing else.
_ANSWER_STYLE = {"whitespace_pattern": "[ ]"}
# As templates write arguments. A tool's schema was not written for a grammar, so what cannot be enforced is let go.
_ARGUMENT_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": True,
    "coerce_one_of": True,
}
# Forcing looks ahead through all the text that must follow, which takes minutes for a long constant.
_OPTIONS = '%llguidance {"no_forcing": true}'
_ANY = "/(?s:.*)/"
_UNTAGGED = rf"({_ANY} & ~/(?s:.*)(<\/parameter>|<parameter=|<\/function>)(?s:.*)/)"  # The parser would end there.
_VALUE_END = "\n</parameter>\n"


class Grammar:
    """Each of the public methods adds one kind of answer. `str` gives the text."""

    def __init__(self) -> None:
        self._answers: list[str] = []
        self._lines: list[str] = []
        self._size = 0

    def __str__(self) -> str:
        return "\n".join([_OPTIONS, f"start: {' | '.join(self._answers)}", *self._lines])

    def allow_json(self, schema: object) -> None:
        close_objects(checked := check_schema(schema, "json_schema"))
        self._answers.append(self._json(checked, _ANSWER_STYLE))

    def allow_regex(self, pattern: str) -> None:
        check_regex(pattern, "the regex")
        self._answers.append(self._terminal(_regex(pattern)))

    def allow_calls(self, schemas: Mapping[str, Any], loose: Collection[str], *, xml: bool, several: bool) -> None:
        """Calls to these tools, whose arguments may come in any order. The `loose` among them take any arguments."""
        bodies = []
        for name, given in schemas.items():
            if name not in loose:
                checked = check_schema(given or {}, f"the schema of the tool {name}")
                bodies.append(self._body([name], json.loads(json.dumps(checked), object_hook=_enforceable), xml))
        if loose:
            bodies.append(self._body(sorted(loose), {"additionalProperties": True}, xml))
        call = self._rule(" ".join([_literal(f"{CALL}\n"), self._rule(*bodies), _literal(f"\n{CALL_END}")]))
        self._answers.append(rf'{call} ("\n" {call})*' if several else call)

    def _body(self, names: list[str], schema: dict[str, Any], xml: bool) -> str:
        """What is between a call's tags, for tools that share a schema."""
        openings = (f"{FUNCTION}{name}>\n" if xml else f'{{"name": {_literal(name)}, "arguments": ' for name in names)
        closing = "</function>" if xml else "}"
        return f"({' | '.join(map(_literal, openings))}) {self._arguments(schema, xml)} {_literal(closing)}"

    def _arguments(self, schema: dict[str, Any], xml: bool) -> str:
        nodes = list(branches(schema, schema))
        if shapes := [node for node in nodes if isinstance(node.get("properties"), dict) and node["properties"]]:
            lists = self._rule(*(self._any_order(shape, schema, xml) for shape in shapes))
            return lists if xml else f'"{{" {lists} "}}"'
        if not any(node.get(key) for node in nodes for key in ("additionalProperties", "patternProperties")):
            return '""' if xml else '"{}"'
        if xml:
            return rf'("<parameter=" /[^<>\s]+/ ">\n" {self._xml_value({}, schema)})*'
        return self._json({**schema, "type": "object"}, _ARGUMENT_STYLE)

    def _any_order(self, shape: Mapping[str, Any], root: dict[str, Any], xml: bool) -> str:
        """A rule whose parameter has a bit for each argument so far. It may end once all the required ones are set."""
        required = dict.fromkeys((name for name in items(shape.get("required")) if isinstance(name, str)), True)
        if len(required) > MOST_REQUIRED:
            raise RequestError(f"a tool requires {len(required)} arguments, and the limit is {MOST_REQUIRED}")
        arguments = [
            self._argument(name, schema, root, xml)
            for name, schema in (required | shape["properties"]).items()
            if schema is not False
        ]
        rule = f"order{len(self._lines)}"
        comma = "" if xml else f"{rule}_comma::_"
        options = [f'"" %if is_ones([0:{len(required)}])' if required else '""']
        for index, argument in enumerate(arguments):
            bit = min(index, MOST_REQUIRED)
            once = f" %if bit_clear({bit})" if index < MOST_REQUIRED else ""
            options.append(f"{comma} {argument} {rule}::set_bit({bit}){once}")
        self._add(f"{rule}::_ : " + "\n  | ".join(options))
        if comma:
            self._add(f'{comma} : "" %if is_zeros(_)\n  | ", " %if not(is_zeros(_))')
        return f"{rule}::0x0"

    def _argument(self, name: str, schema: object, root: dict[str, Any], xml: bool) -> str:
        if xml:
            return " ".join([_literal(f"<parameter={name}>\n"), self._xml_value(schema, root)])
        return " ".join([_literal(f"{_literal(name)}: "), self._json(_standalone(schema, root), _ARGUMENT_STYLE)])

    def _xml_value(self, schema: object, root: dict[str, Any]) -> str:
        """A string is written bare, and any other value as JSON."""
        types = all_types(schema, root)
        strings = [node for node in branches(schema, root) if "string" in own_types(node)] if types else [{}]
        options = [self._terminal(" | ".join(text for node in strings for text in _bare(node)))] if strings else []
        if others := sorted(types - {"string"}):
            narrowed = {"allOf": [schema, {"type": others}]} if strings else schema
            options.append(f"{self._json(_standalone(narrowed, root), _ARGUMENT_STYLE)} {_literal(_VALUE_END)}")
        return self._rule(*options)

    def _json(self, schema: Mapping[str, Any], style: Mapping[str, Any]) -> str:
        return self._rule(f"%json {json.dumps({**schema, 'x-guidance': style})}")

    def _rule(self, *options: str) -> str:
        self._add(f"{(name := f'rule{len(self._lines)}')}: {' | '.join(options)}")
        return name

    def _terminal(self, body: str) -> str:
        self._add(f"{(name := f'TEXT{len(self._lines)}')}: {body}")
        return name

    def _add(self, line: str) -> None:
        self._lines.append(line)
        self._size += len(line)
        if self._size > MOST_GRAMMAR_BYTES:
            raise RequestError(f"the schemas make a grammar of more than the limit of {MOST_GRAMMAR_BYTES} bytes")


def _bare(node: Mapping[str, Any]) -> Iterator[str]:
    """The ways to write a string that fits `node`, each with its closing tag."""
    if choices := [choice for choice in constants(node) if isinstance(choice, str)]:
        yield from (_literal(choice + _VALUE_END) for choice in choices)
        return
    limits = []
    low, high = (value if type(value := node.get(key)) is int else "" for key in ("minLength", "maxLength"))
    if low or high != "":
        limits.append(f"/(?s:.){{{low or 0},{high}}}/")
    if isinstance(pattern := node.get("pattern"), str):
        limits.append(_search(pattern))
    # Models sometimes leave out the newline before the tag, and would be lost if the tag were then refused.
    yield f"({' & '.join([_UNTAGGED, *limits])}) {_literal(_VALUE_END if limits else _VALUE_END[1:])}"


def _standalone(schema: object, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """A part of `root` as a schema of its own, with a copy of `root` for its references to point into."""
    if not isinstance(schema, dict):
        return {}
    if '"$ref": "#' not in json.dumps(schema):
        return schema
    whole = {**schema, "$defs": {"root": {key: value for key, value in root.items() if key != "$id"}}}
    moved: dict[str, Any] = json.loads(json.dumps(whole).replace('"$ref": "#', '"$ref": "#/$defs/root'))
    return moved


def _enforceable(node: dict[str, Any]) -> dict[str, Any]:
    """Part of a tool's schema, without what a grammar cannot follow: a pattern that looks ahead, or a huge limit."""
    for key in "minLength", "maxLength":
        if type(node.get(key)) is int and node[key] > LONGEST_COUNTED:
            del node[key]
    for key, sign in ("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1):
        if type(node.get(key)) in (int, float) and sign * node[key] > LARGEST_BOUND:
            del node[key]
    if isinstance(pattern := node.get("pattern"), str) and LLMatcher.validate_grammar(f"start: {_search(pattern)}"):
        del node["pattern"]
    return node


def _search(pattern: str) -> str:
    """A schema's pattern need not match the whole string."""
    return f"({_ANY * (pattern[:1] != '^')} {_regex(pattern)} {_ANY * (pattern[-1:] != '$')})"


def _regex(pattern: str) -> str:
    r"""As in JSON schemas, \d and \w are ASCII."""
    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
