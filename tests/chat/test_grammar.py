import json
import random
import re
from functools import reduce
from itertools import permutations

import jsonschema
import pytest

from deltaloom.errors import RequestError
from tests.chat.steering import tool

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["fox", "cafe\u0301", None]}, "maxItems": 3},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
EDIT = tool(
    "edit",
    {
        "path": STRING,
        "mode": {"enum": ["a", "ab", 'x"y']},
        "line": {"type": "integer", "minimum": 1, "maximum": 99},
        "same": {"$ref": "#/properties/line"},
        "force": {"type": "boolean"},
        "owner": {"anyOf": [{"$ref": "#/$defs/person"}, {"type": "null"}]},
        "level": {"enum": ["low", 3, None]},
        "code": {"type": "string", "pattern": "^[a-f]{2}/\\d$"},
        "word": {"type": "string", "minLength": 2, "maxLength": 4},
        "never": False,
    },
    required=["line", "path"],
    additionalProperties=False,
    **{"$defs": {"person": PERSON}},
)
TOOLS = [EDIT, tool("now"), tool("no")]
FORMS = pytest.mark.parametrize("xml", [True, False], ids=["xml", "json"])


def written(name, arguments, xml):
    """A call as Qwen's templates write one. `arguments` are pairs, so that a name can come twice."""
    if xml:
        values = ((key, value if isinstance(value, str) else json.dumps(value)) for key, value in arguments)
        parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values)
        return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"
    fields = ", ".join(f'"{key}": {json.dumps(value, ensure_ascii=False)}' for key, value in arguments)
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{{fields}}}}}\n</tool_call>'


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("schema", [PERSON, {"type": "object"}, {"type": "number"}], ids=["person", "any", "number"])
def test_any_reply_under_a_json_schema_validates(steering, schema, thinking):
    for seed in range(10):
        parts = steering.babble(random.Random(seed), thinking, json_schema=schema)
        jsonschema.validate(json.loads(parts.text), schema)


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("pattern", [r"^(yes|no)/\d{2}$", r"\s{2}é\n", "<think>a</think>b", ""])
def test_any_reply_under_a_regex_matches_it(steering, pattern, thinking):
    for seed in range(5):
        assert re.fullmatch(pattern, steering.babble(random.Random(seed), thinking, regex=pattern).text)


@FORMS
@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("choice", ["required", {"name": "edit"}, {"name": "now"}], ids=str)
def test_any_reply_that_must_call_a_tool_makes_a_valid_call(steering, choice, thinking, xml):
    schemas = {each["function"]["name"]: each["function"].get("parameters", {"const": {}}) for each in TOOLS}
    for seed in range(8):
        parts = steering.babble(random.Random(seed), thinking, xml, tools=TOOLS, tool_choice=choice)
        assert parts.tool_calls and not parts.text
        assert choice == "required" or [call.name for call in parts.tool_calls] == [choice["name"]]
        for call in parts.tool_calls:
            jsonschema.validate(call.arguments, schemas[call.name])


@FORMS
def test_arguments_come_in_any_order_each_once_and_the_required_ones_always(tiny, xml):
    def accepts(*arguments):
        return tiny.accepts(written("edit", arguments, xml), xml=xml, tools=TOOLS, tool_choice="required")

    path, line = ("path", "\t\ta < b && c\n"), ("line", 3)
    for order in permutations([path, line, ("force", True), ("owner", {"name": "Ann", "age": 7})]):
        assert accepts(*order)
    assert accepts(line, path)
    for extra in line, ("other", 1), ("same", 100), ("mode", "abc"), ("code", "zz/1"), ("word", "a"), ("never", 1):
        assert not accepts(path, line, extra)
    assert not accepts(path)


@FORMS
def test_a_tool_may_have_more_optional_arguments_than_a_rule_has_bits(tiny, xml):
    tools = [tool("f", {f"p{index}": INTEGER for index in range(100)}, required=["p99"])]
    for names, valid in (["p98", "p99", "p0", "p70"], True), (["p98", "p0"], False):
        call = written("f", [(name, 1) for name in names], xml)
        assert tiny.accepts(call, xml=xml, tools=tools, tool_choice="required") == valid


@FORMS
@pytest.mark.parametrize(
    "parameters",
    [
        {"type": "object", "additionalProperties": True},
        {"$ref": "#/$defs/f", "$defs": {"f": {"properties": {"p": STRING}}}},
        {"anyOf": [{"properties": {"q": STRING}, "required": ["q"]}, {"properties": {"p": STRING}}]},
        {"properties": {"p": {"type": "string", "format": "odd", "pattern": "(?=x)", "not": {"const": "y"}}}},
        {"properties": {"p": {"type": "string", "minLength": 500, "maxLength": 9000}}},
        {"properties": {"q": STRING}, "required": ["p"]},
    ],
    ids=["open", "reference", "union", "unenforceable", "long", "undeclared"],
)
def test_tools_with_unusual_schemas_can_be_called(tiny, parameters, xml):
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    assert tiny.accepts(written("f", [("p", "x")], xml), xml=xml, tools=tools, tool_choice="required")


@pytest.mark.parametrize("several", [True, False])
def test_a_second_call_needs_parallel_tool_calls(tiny, several):
    calls = "\n".join(written(name, [], True) for name in ("now", "no"))
    assert tiny.accepts(calls, tools=TOOLS, tool_choice="required", parallel_tool_calls=several) == several


def test_with_a_schema_and_tools_the_model_may_answer_or_call(tiny):
    texts = '{"name": "Ann", "age": 7}', '{"name":"Ann","age":7}', written("now", [], True), "Hello"
    assert [tiny.accepts(text, tools=TOOLS, json_schema=PERSON) for text in texts] == [True, True, True, False]


@pytest.mark.parametrize(
    ("more", "is_open"),
    [
        ({}, False),
        ({"additionalProperties": True}, True),
        ({"required": ["a", "b"]}, True),
        ({"allOf": [{"type": "object", "properties": {"b": INTEGER}}]}, True),
        ({"$ref": "#/$defs/b", "$defs": {"b": {"type": "object", "properties": {"b": INTEGER}}}}, True),
    ],
)
def test_an_object_gets_no_unlisted_property_unless_its_schema_asks_for_one(tiny, more, is_open):
    schema = {"type": "object", "properties": {"a": INTEGER}, **more}
    assert tiny.accepts('{"a": 1, "b": 2}', json_schema=schema) == is_open


@pytest.mark.parametrize("space", [" ", "\n"])
def test_whitespace_cannot_go_on_for_ever(tiny, space):
    assert not tiny.write(tiny.guide(json_schema=PERSON), "{" + space * 2)


def nested(depth):
    return reduce(lambda inner, _: {"items": inner}, range(depth - 1), {"type": "string"})


def either(name):
    return {"anyOf": [{"type": "object", "properties": {name + end: INTEGER}} for end in "12"]}


def chain(links, depth):
    """Definitions that each refer to the next, from `depth` objects down."""

    def link(index):
        inner = {"$ref": f"#/$defs/{index + 1}"}
        return reduce(lambda inner, _: {"additionalProperties": inner}, range(depth), inner)

    return {"$ref": "#/$defs/0", "$defs": {**{str(index): link(index) for index in range(links)}, str(links): INTEGER}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"json_schema": "{"}, "json_schema is not JSON"),
        ({"json_schema": {"const": float("nan")}}, "not JSON"),
        ({"json_schema": {"const": "\ud800"}}, "not JSON"),
        ({"json_schema": [1]}, "must be a JSON object"),
        ({"json_schema": {"type": "wizard"}}, "cannot be enforced.*wizard"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be enforced"),
        ({"json_schema": nested(65)}, "more than 64 levels"),
        ({"json_schema": "[" * 10**5}, "more than 64 levels"),
        ({"json_schema": {"description": "x" * 2**18}}, "limit is 262144"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "a\\"}, "lone backslash"),
        ({"regex": r"(a)\1"}, "backreferences"),
        ({"regex": "\ud800"}, "Unicode"),
        ({"regex": "a" * 5000}, "limit is 4096"),
        ({"json_schema": {"pattern": "a" * 5000}}, "a pattern in json_schema"),
        ({"json_schema": {"properties": dict.fromkeys(map(str, range(1001)), True)}}, "1000 properties"),
        ({"json_schema": chain(2000, 1)}, "too many references"),
        ({"json_schema": {"allOf": [either(name) for name in "abcdefghijk"]}}, "limit of 16384 symbols"),
        ({"json_schema": {"$ref": "#"}}, "no text fits it"),
        ({"regex": "a", "json_schema": {}}, "cannot go together"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tool_choice": "any", "tools": TOOLS}, "tool_choice must be"),
        ({"tool_choice": {"name": "f"}, "tools": TOOLS}, "not among the tools"),
        ({"tool_choice": "required", "tools": [tool("f", {"p": nested(63)})]}, "the tool f is nested"),
    ],
)
def test_a_grammar_that_cannot_be_used_is_refused_with_its_cause(tiny, settings, message):
    with pytest.raises(RequestError, match=re.compile(message, re.DOTALL)):
        tiny.guide(**settings)


def test_the_deepest_schemas_that_are_allowed_compile(tiny):
    assert tiny.accepts('[["a"]]', json_schema=nested(64))
    assert tiny.accepts('{"a": {}}', json_schema=chain(199, 1))
    assert tiny.accepts('{"a": {}}', json_schema=chain(12, 61))


def test_a_long_constant_is_followed_token_by_token(tiny):
    assert tiny.write(tiny.guide(json_schema={"const": "ab" * 100_000}), '"abab')


def test_a_string_goes_on_after_its_lexer_has_filled(tiny, monkeypatch):
    monkeypatch.setattr("deltaloom.chat.matchers.LEXER_STATES", 1000)
    schema = {"type": "string", "maxLength": 5000}
    assert tiny.accepts(json.dumps("fox " * 200), json_schema=schema)
    with pytest.raises(RequestError, match="limit of 1000 states"):
        tiny.accepts(json.dumps("fox " * 300), json_schema=schema)


def test_a_schema_may_open_with_an_editors_bom(tiny):
    assert tiny.accepts("1", json_schema="\ufeff" + json.dumps(INTEGER))


def test_many_tools_with_patterns_and_lengths_compile(tiny):
    def address(low):
        return {"type": "string", "pattern": r"^\S+@\S+\.\w+$", "minLength": low, "maxLength": 100}

    tools = [tool(f"f{low}", {"to": address(low)}) for low in range(1, 21)]
    assert tiny.accepts(written("f3", [("to", "a@b.c")], True), tools=tools, tool_choice="required")
