import pytest

from deltaloom.chat.calls import ToolCall, parse_call

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        *((STRING, text, text) for text in ("\t\tpass\n", "\n", "", "007", "7", "true", "a < b && c", '"quoted"')),
        (STRING, "a</parameter> b", "a</parameter> b"),
        (INTEGER, "3.0", 3),
        (INTEGER, "3.5", "3.5"),
        (INTEGER, "soon", "soon"),
        (INTEGER, "true", "true"),
        ({"type": "number"}, "2.5", 2.5),
        ({"type": "number"}, "2", 2),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "object"}, {"type": "null"}]}, '{"a": [1]}', {"a": [1]}),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/loop"}, "12", "12"),
        pytest.param({"type": "array"}, "[" * 5000, "[" * 5000, id="deep"),
        (None, "3", 3),
        (None, "007", "007"),
    ],
)
def test_an_argument_loses_one_framing_newline_on_each_side_and_follows_its_schema(schema, text, value):
    parameters = {"properties": {"p": schema}, "$defs": {"loop": {"anyOf": [STRING, {"$ref": "#/$defs/loop"}]}}}
    call = parse_call(f"\n<function=f>\n<parameter=p>\n{text}\n</parameter>\n</function>\n", {"f": parameters})
    assert repr(call) == repr(ToolCall("f", {"p": value}))


def test_missing_closing_parameter_tags_lose_no_argument():
    body = "<function=f>\n<parameter=a>\nx\n<parameter=b>\ny\n</function>"
    assert parse_call(body, {}) == ToolCall("f", {"a": "x", "b": "y"})


@pytest.mark.parametrize("arguments", ['{"a": 1}', '"{\\"a\\": 1}"'])
def test_the_json_form_takes_arguments_as_an_object_or_as_its_text(arguments):
    assert parse_call(f'{{"name": "f", "arguments": {arguments}}}', {}) == ToolCall("f", {"a": 1})


@pytest.mark.parametrize("body", ["", "{}", '{"name": "f", "arguments": [1]}', '{"name": "f"', "<function=f>\n<par"])
def test_a_broken_body_is_no_call(body):
    assert parse_call(body, {}) is None
