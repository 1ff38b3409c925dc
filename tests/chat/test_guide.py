import random

import numpy as np
import pytest

from deltaloom.chat.parser import ReplyParser
from deltaloom.errors import RequestError
from tests.chat.steering import tool

CALLING = {"tools": [tool("f", {"p": {"enum": ["a", 1]}})], "tool_choice": "required"}
STRICT = {"tools": [{"function": each["function"] | {"strict": True}} for each in CALLING["tools"]]}


def test_a_free_reply_has_no_guide(tiny):
    assert tiny.guide(True, tools=CALLING["tools"]) is None


@pytest.mark.parametrize("budget", [0, 1, 5])
@pytest.mark.parametrize("opened", [True, False], ids=["by the prompt", "by the model"])
def test_a_model_that_never_stops_thinking_is_stopped_at_the_budget_and_then_free(tiny, budget, opened):
    guide, (word,), token_ids = tiny.guide(opened, thinking_budget=budget), tiny.tokenizer.encode("x"), []
    assert opened or tiny.write(guide, "<think>")
    for _ in range(budget + 5):
        allowed = tiny.allowed(guide)
        token_ids.append(word if allowed.all() else np.flatnonzero(allowed).item())
        guide.advance(token_ids[-1])
    assert tiny.tokenizer.decode(token_ids) == "x" * budget + "\n</think>\n\nxx"


@pytest.mark.parametrize(("thinking", "opening"), [(True, "a</think>"), (False, "a")])
def test_a_budget_leaves_the_answer_alone(tiny, thinking, opening):
    assert tiny.accepts(opening + "x" * 20, thinking=thinking, thinking_budget=3)


def test_under_a_grammar_reasoning_is_free_but_cannot_end_the_turn(steering):
    forbidden = np.flatnonzero(~steering.allowed(steering.guide(True, regex="a")))
    assert set(forbidden) == set(steering.tokenizer.control_tokens.values())


def test_a_closing_tag_that_is_spelt_out_starts_the_answer_and_takes_nothing_with_it(steering):
    guide, encode = steering.guide(True, regex="yes"), steering.tokenizer.encode
    for token in encode("So </think"):
        guide.advance(token)
    assert not steering.allowed(guide)[encode(">\n")].all()
    assert steering.write(guide, ">\n\nyes")
    assert set(np.flatnonzero(steering.allowed(guide))) == steering.tokenizer.stop_tokens
    assert ReplyParser(True, {}, verbatim=True).finish("So </think>\n\nyes").text == "yes"


def test_a_required_call_opens_with_its_own_token(tiny):
    allowed = np.flatnonzero(tiny.allowed(tiny.guide(**CALLING)))
    assert allowed.tolist() == tiny.tokenizer.encode("<tool_call>")


@pytest.mark.parametrize("opening", ["", "I look.\n\n", "<think>a <tool_call></think>\n\n"])
def test_with_a_strict_tool_text_is_free_and_a_call_is_not(tiny, opening):
    call = "<tool_call>\n<function=f>\n<parameter=p>\na\n</parameter>\n</function>\n</tool_call>"
    endings = "", call, call.replace("\na\n", "\nb\n"), call.replace("=f", "=g")
    assert [tiny.accepts(opening + ending, **STRICT) for ending in endings] == [True, True, False, False]


def test_with_a_strict_tool_reasoning_may_end_in_a_call(tiny):
    """Models leave out `</think>`. One that may not stop there can write its call again and again."""
    call = "<tool_call>\n<function=f>\n<parameter=p>\na\n</parameter>\n</function>\n</tool_call>"
    assert tiny.accepts(f"Hm.\n{call}", thinking=True, **STRICT)


@pytest.mark.parametrize(
    ("xml", "body"),
    [
        (True, "<function=NAME>\n<parameter=q>\n1\n</parameter>\n</function>"),
        (False, '{"name": "NAME", "arguments": {"q": 1}}'),
    ],
    ids=["xml", "json"],
)
def test_tools_beside_a_strict_one_take_any_arguments_whatever_their_schemas_and_number(tiny, xml, body):
    """As an agent sends the tools of its MCP servers."""
    loose = [tool("open"), *(tool(f"g{number}", {"p": {"type": "int"}}) for number in range(300))]
    settings = {"xml": xml, "tools": [*STRICT["tools"], *loose]}
    calls = (f"<tool_call>\n{body.replace('NAME', name)}\n</tool_call>" for name in ("open", "g29", "f", "absent"))
    assert [tiny.accepts(call, **settings) for call in calls] == [True, True, False, False]
    assert tiny.guide(**settings).grammar_bytes < 1 << 20


@pytest.mark.parametrize(("kind", "most"), [("integer", 2**63 - 1), ("number", 1.7976931348623157e308)])
def test_the_bounds_of_a_machines_number_type_are_let_go(tiny, kind, most):
    number = tool("f", {"p": {"type": kind, "minimum": -most - 1, "maximum": most}})["function"]
    calls = (f"<tool_call>\n<function=f>\n<parameter=p>\n{p}\n</parameter>\n</function>\n</tool_call>" for p in "7a")
    assert [tiny.accepts(call, tools=[number | {"strict": True}]) for call in calls] == [True, False]


def test_a_strict_tool_is_refused_where_no_token_opens_a_call(tiny, monkeypatch):
    monkeypatch.setattr(tiny.guides, "call_token", [])
    with pytest.raises(RequestError, match="leave strict out"):
        tiny.guide(**STRICT)


@pytest.mark.parametrize(
    "settings", [{}, {"regex": "[ab]{1,3}c?"}, {"json_schema": {"type": "boolean"}}, CALLING, STRICT]
)
def test_drafts_that_are_taken_back_leave_no_trace(tiny, settings):
    """Drafts cross the end of the reasoning and the end of the answer, as a drafter's do."""
    rng, tags = random.Random(0), tiny.tokenizer.encode("</think><tool_call>")

    def step(guide):
        allowed, tag = tiny.allowed(guide), rng.choice(tags)
        token = tag if allowed[tag] and rng.random() < 0.2 else int(rng.choice(np.flatnonzero(allowed)))
        guide.advance(token)
        return token

    for _ in range(10):
        drafting, plain = (tiny.guide(True, thinking_budget=4, **settings) for _ in range(2))
        for _ in range(30):
            drafts, kept = [step(drafting) for _ in range(6)], rng.randint(0, 6)
            drafting.rollback(6 - kept)
            for token in drafts[:kept]:
                plain.advance(token)
            assert np.array_equal(tiny.allowed(drafting), tiny.allowed(plain))
