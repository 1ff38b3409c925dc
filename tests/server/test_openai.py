"""What is particular to OpenAI's three APIs."""

import json
import re

import numpy as np
import pytest

from tests.server.talk import CONTEXT, TOOLS, WEATHER, streamed_response, user, words

PLAIN = {"model": "any", "temperature": 0, "extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits.astype(np.float64), axis=-1, keepdims=True)


def test_every_sampling_field_reaches_the_model(server, cold):
    settings = {"temperature": 3, "top_k": 50, "top_p": 0.99, "min_p": 0.001, "seed": 5, "ignore_eos": True}
    settings |= {"presence_penalty": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.1, "logit_bias": {468: 4}}
    answer = server.post("/v1/completions", prompt="Once there", max_tokens=80, **settings)
    assert answer["choices"][0]["text"] == cold.generate("Once there", max_tokens=80, **settings).text


def test_fields_that_real_clients_add_are_let_through(server):
    extras = {"user": "x", "store": False, "metadata": {"a": "b"}, "prompt_cache_key": "k", "top_k": -1, "stop": []}
    extras |= {"tools": [], "seed": None, "stream_options": None, "keep_alive": "5m", "max_completion_tokens": 3}
    extras |= {"functions": [], "grammar": "", "modalities": ["text"], "audio": None, "temperature": 0}
    message = user([{"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}}])
    assert server.post("/v1/chat/completions", messages=[message], **extras)["usage"]["completion_tokens"] == 3


def test_web_search_is_skipped_with_a_warning(server):
    start = len(server.log)
    server.openai.chat.completions.create(messages=[user("Hello")], web_search_options={}, max_tokens=1, **PLAIN)
    assert server.logged(r"WARNING /v1/chat/completions 200 .* skipped_tools=web_search\n", start)


def test_a_past_refusal_is_what_the_assistant_said(server):
    def tokens(**said):
        return server.post("/tokenize", messages=[user("?"), {"role": "assistant", **said}, user("?")])["tokens"]

    assert tokens(content=None, refusal="No.") == tokens(content="No.")


def test_fields_that_are_always_there_at_openai_are_null_and_not_absent(server):
    (choice,) = server.post("/v1/chat/completions", messages=[user("Hello")], logprobs=True, max_tokens=1)["choices"]
    assert choice["message"]["refusal"] is choice["logprobs"]["refusal"] is None
    response = server.post("/v1/responses", input="Hello", max_output_tokens=1)
    assert {response[name] for name in ("instructions", "metadata", "temperature", "top_p", "error")} == {None}


def test_prewarming_fills_the_cache_and_generates_nothing(server):
    body = PLAIN | {"input": words("prewarm", 200)}
    warm = server.openai.responses.create(prompt_cache_options={"prewarm": True}, **body)
    assert (warm.output, warm.usage.output_tokens) == ([], 0)
    assert server.openai.responses.create(max_output_tokens=1, **body).usage.input_tokens_details.cached_tokens >= 200


def test_n_choices_count_up_from_the_seed_and_pay_for_one_prompt(server, cold, stream):
    story, texts = [user("Tell me a story about a fox.")], ["", "", ""]
    body = PLAIN | {"messages": story, "n": 3, "seed": 7, "temperature": 1.5, "max_tokens": 30}
    if stream:
        *chunks, last = server.openai.chat.completions.create(**body, stream=True, stream_options={"include_usage": 1})
        for chunk in chunks:
            texts[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    else:
        last = server.openai.chat.completions.create(**body)
        texts = [choice.message.content for choice in last.choices]
    expected = [cold.chat(story, think=False, seed=seed, temperature=1.5, max_tokens=30) for seed in (7, 8, 9)]
    assert texts == [reply.text for reply in expected] and len(set(texts)) == 3
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (expected[0].usage.prompt_tokens, 90)


def test_a_seed_of_minus_one_is_a_random_one(server):
    body = {"prompt": "Once", "seed": -1, "temperature": 100, "ignore_eos": True}
    assert server.post("/v1/completions", **body)["choices"] != server.post("/v1/completions", **body)["choices"]


def test_a_stop_string_ends_the_text_before_it(server):
    (choice,) = server.openai.chat.completions.create(messages=[user("Count to 7.")], stop=", 4", **PLAIN).choices
    assert (choice.message.content, choice.finish_reason) == ("1, 2, 3", "stop")


def test_usage_counts_reasoning_and_drafts(server):
    story = [user("Tell me a story about a fox.")]
    usage = server.post("/v1/chat/completions", messages=story, reasoning_effort="low", temperature=0)["usage"]
    details = usage["completion_tokens_details"]
    assert 0 < details["reasoning_tokens"] < usage["completion_tokens"]
    assert 0 < details["accepted_tokens"] <= details["drafted_tokens"]


def test_json_mode_and_a_regex_shape_the_answer(server):
    def text(**fields):
        answer = server.post("/v1/chat/completions", messages=[user("Hello")], reasoning_effort="none", **fields)
        return answer["choices"][0]["message"]["content"]

    (brace,) = server.post("/tokenize", prompt="}")["tokens"]
    assert json.loads(text(response_format={"type": "json_object"}, logit_bias={brace: 100})) == {}
    assert re.fullmatch(r"[0-9]{3}-(red|grey)", text(structured_outputs={"regex": "[0-9]{3}-(red|grey)"}))


def test_chat_logprobs_are_the_models_own_streamed_or_not(server, cold):
    body = PLAIN | {"messages": [user("Hello")], "logprobs": True, "top_logprobs": 3}
    whole = server.openai.chat.completions.create(**body).choices[0].logprobs.content
    choices = [chunk.choices[0] for chunk in server.openai.chat.completions.create(**body, stream=True)]
    streamed = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    assert [entry.to_dict() for entry in whole] == [entry.to_dict() for entry in streamed]
    first = np.sort(log_softmax(cold.logits(cold.chat_tokens(body["messages"], think=False))[-1]))[::-1]
    assert [rival.logprob for rival in whole[0].top_logprobs] == pytest.approx(first[:3], abs=1e-4)
    assert (whole[0].token, bytes(whole[0].bytes)) == ("Hello", b"Hello")


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_each_token_of_a_batch_of_prompts_as_lm_eval_reads_them(server, cold, max_tokens):
    prompts = [cold.tokenize("Once there was a grey fox"), cold.tokenize("The key is in 日本")]
    answer = server.post("/v1/completions", prompt=prompts, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0)
    for prompt, choice in zip(prompts, answer["choices"], strict=True):
        expected, scores, end = log_softmax(cold.logits(prompt))[:-1], choice["logprobs"], len(prompt)
        assert {len(column) for column in scores.values()} == {end + max_tokens}
        assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
        assert scores["token_logprobs"][1:end] == pytest.approx(expected[range(end - 1), prompt[1:]], abs=1e-4)
        best = [max(table.values()) for table in scores["top_logprobs"][1:end]]
        assert best == pytest.approx(expected.max(axis=1), abs=1e-4)
        assert choice["text"].startswith(cold.detokenize(prompt))
    assert answer["choices"][0]["logprobs"]["text_offset"][:3] == [0, len("Once"), len("Once there")]


@pytest.mark.parametrize("extra", [{}, {"echo": True}, {"logprobs": 2}, {"echo": True, "logprobs": 0}])
def test_streamed_completions_add_up_to_whole_ones(server, extra):
    body = {"prompt": ["Once there", "The fox"], "temperature": 0, **extra}
    lines = server.http.post("/v1/completions", json=body | {"stream": True}).text.splitlines()
    *events, done = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
    parts = [json.loads(event)["choices"][0] for event in events]
    for whole in server.post("/v1/completions", **body)["choices"]:
        own = [part for part in parts if part["index"] == whole["index"]]
        assert "".join(part["text"] for part in own) == whole["text"]
        assert [part["finish_reason"] for part in own if part["finish_reason"]] == [whole["finish_reason"]]
        for name, column in (whole["logprobs"] or {}).items():
            assert [cell for part in own if part["logprobs"] for cell in part["logprobs"][name]] == column
    assert done == "[DONE]"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_completion_has_sixteen_tokens_unless_told(server, cold):
    answer = server.openai.completions.create(model="any", prompt=cold.tokenize("Once there"), temperature=0)
    assert answer.choices[0].text == cold.generate("Once there", max_tokens=16, temperature=0).text


def test_both_clients_list_the_model(server):
    assert [model.id for model in server.openai.models.list()] == ["demo"]
    assert [(model.id, model.max_input_tokens) for model in server.anthropic.models.list()] == [("demo", CONTEXT)]
    assert server.openai.models.retrieve("owner/any").id == "demo"


def test_text_goes_to_tokens_and_back_under_either_name(server, cold):
    tokens = server.post("/tokenize", content="Né fox")["tokens"]
    assert tokens == server.post("/tokenize", prompt="Né fox")["tokens"] == cold.tokenize("Né fox")
    assert server.post("/detokenize", tokens=tokens) == {"prompt": "Né fox", "content": "Né fox"}


@pytest.mark.parametrize(
    ("question", "choice", "expected"),
    [
        (WEATHER, "auto", {"type": "function_call", "name": "get_weather", "namespace": "sky"}),
        ("Read map.txt", "auto", {"type": "custom_tool_call", "name": "read_file", "input": "map.txt"}),
        ("Hello", {"name": "ring"}, {"type": "function_call", "name": "ring", "namespace": None}),
        ("Hello", {"name": "ring", "namespace": "sky"}, {"type": "function_call", "name": "ring", "namespace": "sky"}),
    ],
)
def test_responses_calls_each_kind_of_tool_in_its_own_form(server, stream, question, choice, expected):
    ring = {"type": "function", "name": "ring", "parameters": {"type": "object", "additionalProperties": False}}
    members = [{"type": "function", "name": "get_weather", "parameters": TOOLS["get_weather"]}]
    tools = [{"type": "namespace", "name": "sky", "description": "Above.", "tools": members}]
    tools += [{"type": "custom", "name": "read_file"}, {"type": "web_search"}]
    if choice != "auto":
        members.append(ring)
        tools, choice = [*tools, ring], {"type": "function", **choice}
    notes = [{"role": "developer", "content": text} for text in ("The key is in the cave.", "Be brief.")]
    body = PLAIN | {"instructions": "You are a helpful assistant.", "tools": tools, "parallel_tool_calls": False}
    send = (lambda **body: streamed_response(server, **body)) if stream else server.openai.responses.create
    start = len(server.log)
    first = send(input=[*notes, user(question)], tool_choice=choice, max_output_tokens=60, **body)
    (item,) = first.output
    assert {name: getattr(item, name) for name in expected} == expected
    assert server.logged(r"WARNING /v1/responses 200 .* skipped_tools=web_search\n", start)

    result = {"type": f"{item.type}_output", "call_id": item.call_id, "output": "sunny"}
    second = send(input=[*notes, user(question), item, result], max_output_tokens=5, **body)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 7  # The generation prompt.


@pytest.mark.parametrize("effort", ["none", "low"])
def test_responses_scores_the_same_tokens_streamed_or_not(server, effort):
    body = {"model": "any", "temperature": 0, "input": "Count to 3.", "reasoning": {"effort": effort}}
    body |= {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    for answer in streamed_response(server, **body), server.openai.responses.create(**body):
        entries = answer.output[-1].content[0].logprobs
        assert "".join(entry.token for entry in entries).lstrip() == "1, 2, 3.<|im_end|>"
        assert {len(entry.top_logprobs) for entry in entries} == {2}


def test_a_response_repeats_its_tools_whole_and_marks_the_item_that_was_cut(server, stream):
    shape = {"type": "grammar", "syntax": "regex", "definition": "a+"}
    tools = [{"type": "custom", "name": "a", "format": shape}, {"type": "function", "name": "b", "strict": True}]
    body = PLAIN | {"input": "Count to 7.", "tools": tools, "tool_choice": "none", "max_output_tokens": 2}
    answer = streamed_response(server, **body) if stream else server.openai.responses.create(**body)
    assert [tool.to_dict(exclude_none=True) for tool in answer.tools] == tools
    assert answer.status == answer.output[0].status == "incomplete"
