"""Prepared calls, and what their settings do to a real model's reply."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import jsonschema
import numpy as np
import pytest

from deltaloom import LLM, ContextError, RequestError
from tests.chat.steering import tool
from tests.formats.files import SHARED

HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = [{"role": "user", "content": "What is the weather in Paris for 3 days?"}]
# A toy that is made to call a tool would never end a free string.
CITY, DAYS = {"enum": ["Paris", "Oslo"]}, {"type": "integer", "minimum": 1, "maximum": 9}
TOOLS = [tool("get_weather", {"days": DAYS, "city": CITY}, required=["city"]), tool("read_file")]
SCHEMA = TOOLS[0]["function"]["parameters"] | {"additionalProperties": False}


@pytest.fixture(scope="module")
def llm():
    with LLM("demo", context=4096, slots=4) as llm:
        yield llm


@pytest.fixture(scope="module", params=["its own", "qwen3_5_nothink", "qwen3_5_think", "qwen3_6", "qwen3_8"])
def templated(request, llm):
    if request.param == "its own":
        yield llm
        return
    if not (path := SHARED / "templates" / f"{request.param}.jinja").exists():
        pytest.skip("Qwen's templates are not in the repository")
    with LLM("demo", context=4096, slots=1, chat_template=path) as other:
        yield other


def events_of(call):
    events = SimpleQueue()
    call.start(events.put)
    pieces = [events.get(timeout=60)]
    while not pieces[-1].reply:
        pieces.append(events.get(timeout=60))
    return pieces


def test_a_started_call_reports_progress_then_tokens_then_its_reply(llm):
    call = llm.prepare(" red fox" * 700, max_tokens=3, ignore_eos=True)
    *progress, first, second, third, last = events_of(call)
    computed, totals = zip(*(piece.progress for piece in progress), strict=True)
    assert len(computed) > 1 and list(computed) == sorted(set(computed)) and set(totals) == {len(call.token_ids)}
    assert first.token_ids + second.token_ids + third.token_ids == last.reply.token_ids
    with pytest.raises(RequestError, match="only once"):
        call.start(print)


def test_a_cancelled_call_still_ends_with_a_reply(llm):
    call = llm.prepare(HELLO)
    call.cancel()
    assert [piece.reply.finish_reason for piece in events_of(call)] == ["cancelled"]


def test_scores_are_the_log_softmax_of_the_logits(llm):
    prompt = llm.tokenize("Once there was")
    *pieces, last = llm.stream(prompt, max_tokens=3, logprobs=2, score_prompt=True, seed=0)
    tokens, scores = prompt + last.reply.token_ids, last.reply.prompt_scores + last.reply.scores
    logits = llm.logits(tokens[:-1])
    expected = logits[range(len(logits)), tokens[1:]] - np.logaddexp.reduce(logits, axis=1)
    np.testing.assert_allclose([score.logprob for score in scores], expected, atol=1e-4)
    assert [score for piece in pieces for score in piece.scores] == last.reply.scores
    assert llm.generate(prompt, max_tokens=0, logprobs=2, score_prompt=True).prompt_scores == last.reply.prompt_scores


def test_a_reply_names_its_stop_string_and_counts_its_reasoning(llm):
    reply = llm.chat(HELLO, think=True, temperature=0, stop=["never", "tiny"])
    assert reply.stop_string == "tiny"
    assert b"".join(map(llm.token_bytes, reply.token_ids[: reply.reasoning_tokens])) == b"A greeting.\n</think>"


def test_a_model_that_never_stops_thinking_answers_after_its_budget(templated):
    endless = dict.fromkeys(templated.tokenize("</think><|im_end|><|endoftext|>"), -1000)
    reply = templated.chat(HELLO, think=True, thinking_budget=8, logit_bias=endless, max_tokens=20, temperature=0)
    assert templated.detokenize(reply.token_ids[8:11]) == "\n</think>\n\n"
    assert reply.reasoning and reply.text


def test_reasoning_is_free_under_a_schema_and_the_answer_validates(llm):
    reply = llm.chat(HELLO, think=True, json_schema=SCHEMA, temperature=0)
    assert (reply.reasoning, reply.finish_reason) == ("A greeting.", "stop")
    jsonschema.validate(json.loads(reply.text), SCHEMA)


@pytest.mark.parametrize("think", [False, True])
@pytest.mark.parametrize("choice", ["required", {"name": "get_weather"}, {"name": "read_file"}], ids=str)
def test_a_call_that_is_asked_for_is_made(templated, choice, think):
    settings = {"think": think, "thinking_budget": 20, "parallel_tool_calls": False, "seed": 0}
    reply = templated.chat(HELLO, tools=TOOLS, tool_choice=choice, **settings)
    (call,) = reply.tool_calls
    assert (reply.text, reply.finish_reason) == ("", "tool_calls")
    assert choice in ("required", {"name": call.name})
    jsonschema.validate(call.arguments, SCHEMA if call.name == "get_weather" else {"const": {}})


def test_a_grammar_leaves_a_call_that_is_right_as_it_is_though_its_arguments_are_in_another_order(llm):
    free, required = (llm.chat(WEATHER, tools=TOOLS, tool_choice=way, temperature=0) for way in ("auto", "required"))
    assert required.token_ids == free.token_ids
    assert list(required.tool_calls[0].arguments.items()) == [("city", "Paris"), ("days", 3)]


def test_tool_choice_none_keeps_the_prompt_and_starts_no_call(llm):
    call = llm.prepare(WEATHER, tools=TOOLS, tool_choice="none", temperature=0, max_tokens=30)
    assert call.token_ids == llm.chat_tokens(WEATHER, tools=TOOLS)
    assert "<tool_call>" not in llm.detokenize(call.reply().token_ids)


def test_a_last_message_is_continued(llm):
    messages = [{"role": "user", "content": "Count to 5."}, {"role": "assistant", "content": "1, 2,"}]
    assert llm.chat(messages, continue_final=True, temperature=0).text == " 3, 4, 5."


def test_guided_requests_share_steps_and_get_what_they_would_alone(llm):
    def ask(seed):
        return llm.generate("Once there was", regex=rf"( [a-z]{{1,6}}){{{seed + 1}}}\.", seed=seed).text

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(ask, range(4)))
    assert together == list(map(ask, range(4)))
    assert all(re.fullmatch(rf"( [a-z]+){{{seed + 1}}}\.", text) for seed, text in enumerate(together))


@pytest.mark.parametrize("settings", [{"json_schema": SCHEMA}, {"tools": TOOLS, "tool_choice": "required"}, {}])
def test_drafting_changes_no_guided_reply(settings):
    replies = []
    for draft in "off", 3:
        with LLM("demo", context=512, draft=draft) as llm:
            replies.append(llm.chat(WEATHER, think=True, thinking_budget=3, max_tokens=60, seed=1, **settings))
    assert replies[0].token_ids == replies[1].token_ids
    assert replies[1].usage.accepted_tokens > 0


def test_a_prompt_past_the_context_is_refused_with_both_lengths(llm):
    messages = [{"role": "user", "content": " fox" * 5000}]
    with pytest.raises(ContextError, match=f"{len(llm.chat_tokens(messages))} tokens .* context of 4096"):
        llm.prepare(messages)


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        (HELLO, {"effort": "heroic"}, "effort must be one of none, minimal, low"),
        (HELLO, {"thinking_budget": -1}, "thinking_budget"),
        (HELLO, {"regex": 1}, "regex must be a string"),
        (HELLO, {"json_schema": {"type": "wizard"}}, "wizard"),
        ([*HELLO, {"role": "assistant", "content": "{"}], {"continue_final": True, "regex": "a"}, "continue_final"),
        ("Hello", {"effort": "low"}, "need messages"),
    ],
)
def test_a_bad_setting_is_refused_before_anything_runs(llm, prompt, settings, message):
    with pytest.raises(RequestError, match=message):
        llm.prepare(prompt, **settings)
