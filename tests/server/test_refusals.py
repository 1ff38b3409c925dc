"""Bad requests get their status, their cause and their API's shape."""

import json
import select
import socket

import anthropic
import openai
import pytest

from deltaloom.engine.budget import body_bytes
from deltaloom.server.app import GENERATIONS, QUERIES
from tests.server.talk import CONTEXT, Messages, Responses, takes, user, words

BAD_REQUEST = openai.BadRequestError, anthropic.BadRequestError
HELLO = {"messages": [user("Hello")], "input": "Hello", "prompt": "Hello", "max_tokens": 1, "max_output_tokens": 1}


def refusal(response, status):
    """The message, once the status and the shape are seen to be right."""
    body = response.json()
    assert response.status_code == status, body
    if response.url.path.startswith("/v1/messages"):
        assert (body["type"], body["error"].keys()) == ("error", {"type", "message"})
        if status != 413:  # Anthropic documents its type, which its client lacks.
            anthropic.types.ErrorResponse.model_validate(body, strict=True)
    else:
        assert (body.keys(), body["error"].keys()) == ({"error"}, {"message", "type", "param", "code"})
        openai.types.ErrorObject.model_validate(body["error"], strict=True)
    return body["error"]["message"]


@pytest.mark.parametrize("path", [*GENERATIONS, *QUERIES])
@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "not valid JSON"),
        (b'{"a": "\xff"}', 400, "not valid JSON"),
        (b'{"a": "\\ud800"}', 400, "not valid JSON"),
        (b'{"temperature": NaN}', 400, "not valid JSON"),
        (b"[]", 400, "the body"),
        (b"[" * 65 + b"]" * 65, 400, "nested more than 64"),
        (b"[" * 1_000_000, 400, "nested more than 64"),
        (b"[" + b"{}," * 20_000 + b"0]", 400, "objects and arrays"),
        (b"[" + b"0," * 100_000 + b"0]", 400, "keys and values"),
        (b'[{"arguments": "[' + b"{}," * 20_000 + b'0]"}]', 400, "objects and arrays"),
        (b'"' * 1_000_000, 400, "keys and values"),
        (b" " * (body_bytes(CONTEXT) + 1), 413, f"{body_bytes(CONTEXT)} bytes"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_body_that_cannot_be_read(server, path, body, status, cause):
    assert cause in refusal(server.http.post(path, content=body), status)


def test_brackets_in_strings_are_not_nesting(server):
    text = '\\"[{' * 100 + "\\"
    assert server.post("/tokenize", prompt=text, other=text)["count"] > 0


def test_a_body_of_no_stated_length_is_cut_off_at_the_limit(server):
    refusal(server.http.post("/v1/messages", content=(b" " * 65_536 for _ in range(100))), 413)


@pytest.mark.parametrize("path", GENERATIONS)
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"temperature": -1}, "temperature"),
        ({"top_p": "high"}, "top_p"),
        ({"logit_bias": {"99999": 1}}, "99999"),
        ({"max_tokens": -5, "max_output_tokens": -5}, "max_tokens"),
        ({"stop": ["a"] * 65}, "at most 64"),
        ({"messages": [], "input": [], "prompt": []}, ""),
    ],
)
def test_a_setting_out_of_range_is_refused_before_a_stream_begins(server, path, fields, cause):
    assert cause in refusal(server.http.post(path, json=HELLO | fields | {"stream": True}), 400)


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        ("/v1/chat/completions", {"messages": [user("a"), {"role": "robot"}]}, "messages.1.role"),
        ("/v1/chat/completions", {"tool_choice": "any"}, "an object; or: Input should be 'auto'"),
        ("/v1/chat/completions", {"n": 129}, "128"),
        ("/v1/chat/completions", {"functions": [{"name": "f"}]}, "functions"),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "assistant", "function_call": {"name": "f"}}]},
            "function_call",
        ),
        ("/v1/chat/completions", {"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "0.audio"),
        ("/v1/chat/completions", {"modalities": ["text", "audio"]}, "modalities"),
        ("/v1/chat/completions", {"audio": {"voice": "a", "format": "wav"}}, "audio"),
        ("/v1/chat/completions", {"moderation": {"model": "a"}}, "moderation"),
        ("/v1/chat/completions", {"tool_choice": {"type": "allowed_tools"}}, "tool_choice.type"),
        ("/v1/chat/completions", {"response_format": {"type": "json_schema"}}, "schema"),
        ("/v1/chat/completions", {"grammar": 'root ::= "a"'}, "grammar"),
        ("/v1/chat/completions", {"structured_outputs": {"choice": ["a"]}}, "choice"),
        ("/v1/completions", {"prompt": [1] * 16_000, "echo": True, "logprobs": 20}, "fewer at a time"),
        ("/v1/completions", {"n": 128, "json_schema": takes(**dict.fromkeys(map(str, range(99)), "string"))}, "fewer"),
        ("/v1/completions", {"prompt": ["a", "b"], "n": 65}, "128"),
        ("/v1/completions", {"prompt": [1, -1]}, "out of range"),
        ("/v1/completions", {"prompt": [1] * 16_000, "n": 128}, "fewer at a time"),
        ("/v1/completions", {"best_of": 3, "n": 2}, "best_of"),
        ("/v1/messages", {"thread": {"type": "continue"}}, "whole conversation"),
        ("/v1/messages", {"compaction": {"type": "summarize"}}, "compaction"),
        ("/v1/responses", {"prompt": {"id": "pmpt_1"}}, "saved prompt"),
        ("/v1/responses", {"moderation": {"model": "a"}}, "moderation"),
        ("/v1/responses", {"previous_response_id": "resp_1"}, "whole conversation"),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "1"}]}, "item_reference"),
        ("/tokenize", {"messages": None, "prompt": "a " * 200_000}, "in parts"),
        ("/detokenize", {"tokens": [10**30]}, "out of range"),
    ],
)
def test_what_one_api_cannot_do_is_named(server, path, fields, cause):
    assert cause in refusal(server.http.post(path, json=HELLO | fields), 400)


def test_unknown_paths_and_methods(server):
    refusal(server.http.get("/v1/embeddings"), 404)
    refusal(server.http.get("/v1/messages"), 405)


def test_a_prompt_past_the_context_gives_the_limit_and_its_length(server, cold, dialect, stream):
    text = words(1, CONTEXT)
    length = len(cold.chat_tokens([user(text)], think=False))
    with pytest.raises(BAD_REQUEST, match=f"{length} tokens.*{CONTEXT}") as refused:
        dialect(server, stream).ask(text)
    assert ("prompt is too long" if dialect is Messages else "context_length_exceeded") in refused.value.response.text


def test_an_image_is_refused_and_not_fetched(server, dialect):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/a"
        image = {
            Messages: {"type": "image", "source": {"type": "url", "url": url}},
            Responses: {"type": "input_image", "image_url": url},
        }.get(dialect, {"type": "image_url", "image_url": {"url": url}})
        talk = dialect(server)
        with pytest.raises(BAD_REQUEST, match=r"image.*only text"):
            talk.ask([image])
        talk.history = [user("Hello")]
        talk.result("1", [image])
        with pytest.raises(BAD_REQUEST, match=r"image.*only text"):
            talk.go()
        with pytest.raises(BAD_REQUEST):
            dialect(server).ask("Hello", schema={"$ref": url})
        assert not select.select([bait], [], [], 0)[0]


def test_a_schema_past_its_limit(server, dialect):
    schema = takes() | {"description": "long " * 60_000}
    with pytest.raises(BAD_REQUEST, match="the limit is 262144"):
        dialect(server).ask("Hello", schema=schema)
    with pytest.raises(BAD_REQUEST, match="the limit is 262144"):
        dialect(server, tools={"big": schema}).ask("Hello")


def test_five_efforts_work_and_nonsense_does_not(either_template, dialect):
    for effort in "low", "medium", "high", "xhigh", "max":
        assert dialect(either_template, think=True).ask("Hello", effort=effort, max_tokens=1).completion_tokens == 1
    with pytest.raises(BAD_REQUEST, match="effort"):
        dialect(either_template, think=True).ask("Hello", effort="nonsense")


def test_a_failure_of_ours_is_a_500_or_ends_the_stream_with_an_error(scripted, dialect):
    body = HELLO | {"max_tokens": 9, "max_output_tokens": 9, "chat_template_kwargs": {"script": "fox"}}
    assert "its log" in refusal(scripted.http.post(dialect.path, json=body), 500)
    last = scripted.http.post(dialect.path, json=body | {"stream": True}).text.rpartition("data: ")[2]
    assert "its log" in json.loads(last).get("response", json.loads(last))["error"]["message"]
    assert "IndexError" in scripted.log and "out of range" not in scripted.log  # A message may quote the prompt.
    assert dialect(scripted).ask("Hello").text == "Hello! I am a tiny test model."
