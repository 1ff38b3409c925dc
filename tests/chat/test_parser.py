import json
import random

import pytest

from deltaloom.chat.calls import ToolCall
from deltaloom.chat.parser import Parts, ReplyParser

SCHEMAS = {"f": {"properties": {"p": {"type": "string"}}}}
XML = "<tool_call>\n<function=f>\n<parameter=p>\n1\n</parameter>\n</function>\n</tool_call>"
JSON = '<tool_call>\n{"name": "f", "arguments": {"p": "1"}}\n</tool_call>'
UNDECLARED = XML.replace("=f>", "=g>")
CALL = ToolCall("f", {"p": "1"})


def parse(pieces, thinking, schemas=SCHEMAS, cut=False, **settings):
    parser = ReplyParser(thinking, schemas, **settings)
    parts = [*map(parser.feed, pieces), parser.finish(cut=cut)]
    calls = [call for part in parts for call in part.tool_calls]
    return Parts("".join(part.reasoning for part in parts), "".join(part.text for part in parts), calls)


@pytest.mark.parametrize(
    ("thinking", "output", "expected"),
    [
        (True, "Hm.\n</think>\n\nHi.\n", Parts("Hm.", "Hi.\n")),
        (True, "Never ends </thi", Parts("Never ends </thi")),
        (False, "\n<think>\nHm.\n</think>\n\nHi.", Parts("Hm.", "Hi.")),
        (False, "  Use <think> or </think>.", Parts("", "  Use <think> or </think>.")),
        (False, XML, Parts("", "", [CALL])),
        (True, f"Hm.</think>Let me see.\n\n{JSON}\n{XML}\n", Parts("Hm.", "Let me see.", [CALL, CALL])),
        (False, f"Before.\n{XML}\nAfter.", Parts("", "Before.\nAfter.", [CALL])),
        (True, f"I will call it.\n{XML}\n", Parts("I will call it.", "", [CALL])),
        (True, f"Hm.\n{UNDECLARED}", Parts(f"Hm.\n{UNDECLARED}")),
        (True, f"Like\n{XML}\nbut no.</think>No.", Parts(f"Like\n{XML}\nbut no.", "No.")),
        (True, "No <tool_call> now.</think>A <tool_call> tag.", Parts("No <tool_call> now.", "A <tool_call> tag.")),
        (False, XML.replace("</parameter>\n", ""), Parts("", "", [CALL])),
        (False, XML.removesuffix("</tool_call>") * 2, Parts("", "", [CALL, CALL])),
        (False, XML.replace("1", "a</tool_call>"), Parts("", "", [ToolCall("f", {"p": "a</tool_call>"})])),
        (False, f"<tool_call>{{oops</tool_call>\n{XML}", Parts("", "<tool_call>{oops</tool_call>", [CALL])),
    ],
)
def test_output_splits_the_same_wherever_it_is_cut(thinking, output, expected):
    assert parse(output, thinking) == expected
    for at in range(len(output) + 1):
        assert parse([output[:at], output[at:]], thinking) == expected


def test_a_call_that_a_limit_cut_short_stays_text():
    for end in range(len(XML)):
        assert parse([XML[:end]], False, cut=True) == Parts(text=XML[:end])


def test_without_tools_a_call_is_text():
    assert parse(XML, False, schemas={}) == Parts(text=XML)


def test_plain_text_is_passed_on_at_once():
    parser = ReplyParser(True, SCHEMAS)
    parts = [parser.feed(piece) for piece in ("a <", "b", "</think>", "c <tool_call>", " d")]
    assert parts == [Parts("a"), Parts(" <b"), Parts(), Parts("", "c"), Parts("", " <tool_call> d")]


@pytest.mark.parametrize(
    ("thinking", "output", "expected"),
    [
        (True, "Hm.\n</think>\n\n\n a ", Parts("Hm.", "\n a ")),
        (False, "<think>a</think>", Parts("", "<think>a</think>")),
        (False, f'"{XML}"', Parts("", f'"{XML}"')),
        (True, f"</think>\n\n{XML}\n{XML}", Parts("", "", [CALL, CALL])),
    ],
)
def test_an_answer_that_a_grammar_shaped_is_calls_or_else_exact_text(thinking, output, expected):
    assert parse(output, thinking, verbatim=True) == parse([output], thinking, verbatim=True) == expected


@pytest.mark.parametrize("thinking", [False, True])
def test_only_the_first_call_counts_unless_there_may_be_several(thinking):
    assert parse(f"{XML}\n{JSON}", thinking, several=False) == Parts(tool_calls=[CALL])


@pytest.mark.parametrize("seed", range(10))
def test_streamed_equals_whole_on_random_markup(seed, monkeypatch):
    monkeypatch.setattr("deltaloom.chat.parser._MOST_QUOTED_TAGS", 2 + seed)
    rng = random.Random(seed)
    tags = ["think", "/think", "tool_call", "/tool_call", "function=f", "/function", "parameter=p", "/parameter"]
    words = [
        *(f"<{tag}>" for tag in tags),
        XML,
        JSON,
        UNDECLARED,
        *'<>{}[]"\\\n x\0\u2028',
        "\n\n",
        "1e999",
        "9" * 5000,
    ]
    for _ in range(400):
        cuts = [call[rng.randrange(len(call)) :][: rng.randrange(80)] for call in (XML, JSON)]
        output = "".join(rng.choices([*words, *cuts, XML[:30], JSON[:40]], k=rng.randint(0, 12)))
        settings = {name: rng.random() < 0.3 for name in ("thinking", "cut", "verbatim")}
        settings |= {"several": rng.random() < 0.8, "schemas": rng.choice([SCHEMAS, SCHEMAS, {"f": None}, {}])}
        whole = parse([output], **settings)
        json.dumps([call.arguments for call in whole.tool_calls], allow_nan=False)
        for size in 1 + len(output) // 1000, rng.randint(2, 15):
            pieces = [output[at : at + size] for at in range(0, len(output), size)]
            assert parse(pieces, **settings) == whole, (output, settings)


@pytest.mark.parametrize("thinking", [False, True])
def test_a_model_that_repeats_a_broken_call_costs_each_repeat_a_bounded_number_of_readings(thinking, monkeypatch):
    readings = []
    monkeypatch.setattr("deltaloom.chat.parser.parse_call", lambda body, _: readings.append(body))
    pieces = ["<tool_call>{oops}</tool_call>"] * 1000
    parts = parse(pieces, thinking)
    assert parts.text + parts.reasoning == "".join(pieces)
    assert len(readings) < 100 * len(pieces)


def test_a_long_call_is_not_read_again_for_each_token(monkeypatch):
    value = "<p>a line</p>\n" * 15_000
    output = XML.replace("1", value)
    readings, real = [], ReplyParser._call
    monkeypatch.setattr(ReplyParser, "_call", lambda parser: readings.append(1) or real(parser))
    parts = parse([output[at : at + 4] for at in range(0, len(output), 4)], False)
    assert parts == Parts(tool_calls=[ToolCall("f", {"p": value})])
    assert len(readings) < 5


def test_a_call_is_passed_on_with_its_last_character():
    parser = ReplyParser(False, SCHEMAS)
    assert [parser.feed(character).tool_calls for character in XML][-1] == [CALL]
