"""What a stream sends while it has nothing to say, and when it fails."""

import json
import re
import threading

import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter
from starlette.testclient import TestClient

from deltaloom import LLM
from deltaloom.server.app import create_app
from deltaloom.server.dialects.chat import ChatWriter
from deltaloom.server.dialects.messages_writer import MessagesWriter
from deltaloom.server.dialects.responses_writer import ResponsesWriter
from deltaloom.server.generation import Generation
from tests.server import scripted as scripts
from tests.server.talk import TOOLS, Messages, Responses, user, words

CALL = "<tool_call>\n<function=read_file>\n<parameter=path>\na\n</parameter>\n</function>\n</tool_call>"


@pytest.fixture
def slowly(cold, monkeypatch):
    """Gives a request's stream from a model that, after each step, waits until the stream has been kept alive."""
    pinged, on_event = threading.Condition(), Generation._on_event

    def telling(ping):
        def tell(writer):
            with pinged:
                pinged.notify()
            return ping(writer)

        return tell

    def wait_after(generation, index, event):
        on_event(generation, index, event)
        with pinged:  # Twice, since one may have been under way.
            assert isinstance(event, Exception) or event.reply or (pinged.wait(30) and pinged.wait(30))

    for writer in ChatWriter, MessagesWriter, ResponsesWriter:
        monkeypatch.setattr(writer, "ping", telling(writer.ping))
    monkeypatch.setattr(Generation, "_on_event", wait_after)
    monkeypatch.setattr(LLM, "prepare", scripts.prepare)
    with TestClient(create_app(cold, keep_alive=0.002, period=0.001), "http://localhost") as client:
        yield lambda path, **body: client.post(path, json=body | {"stream": True}).text


def response_events(stream):
    adapter = TypeAdapter(ResponseStreamEvent)
    return [adapter.validate_json(data, strict=True) for data in re.findall("^data: (.*)", stream, re.MULTILINE)]


def test_a_long_prefill_sends_events_and_progress(slowly, dialect):
    text = words(1, 600)
    events = slowly(dialect.path, messages=[user(text)], input=text, max_tokens=1, max_output_tokens=1)
    assert len(set(re.findall(r"\n: prefill (\d+)/\d+\n(?:event: .*\n)?data: {", events))) > 1


def test_a_long_tool_call_sends_events_meanwhile(slowly):
    tools = [{"name": name, "input_schema": takes} for name, takes in TOOLS.items()]
    script = {"script": f"I look.\n\n{CALL}<|im_end|>"}
    events = slowly(Messages.path, messages=[user("?")], tools=tools, chat_template_kwargs=script)
    assert "event: ping" in events[events.rindex("text_delta") : events.index('"tool_use"')]


def test_a_response_that_is_kept_alive_repeats_all_that_was_sent(slowly):
    """OpenAI's JavaScript client takes each `response.in_progress` for its snapshot, and adds later deltas to that."""
    script = {"script": f"Hm.\n</think>\n\nI look.\n\n{CALL}<|im_end|>", "enable_thinking": True}
    tools = [{"type": "function", "name": "read_file"}]
    stream = slowly(Responses.path, input="?", tools=tools, chat_template_kwargs=script)
    sent, repeats = {}, []
    for event in response_events(stream):
        if event.type.endswith(".delta"):
            sent[event.item_id] = sent.get(event.item_id, "") + event.delta
        elif event.type == "response.in_progress":
            repeats.append(items := event.response.output)
            assert {item.id: getattr(item, "arguments", None) or item.content[0].text for item in items} == sent
    assert {items[-1].type for items in repeats if items} == {"reasoning", "message", "function_call"}


def test_a_failed_response_raises_in_the_client(scripted):
    script = {"chat_template_kwargs": {"script": "fox"}}
    with pytest.raises(openai.APIError, match="its log"):
        list(scripted.openai.responses.create(model="any", input="?", stream=True, extra_body=script))


def test_a_failed_response_ends_with_what_it_had(slowly):
    *_, error, failed = response_events(slowly(Responses.path, input="?", chat_template_kwargs={"script": "red fox"}))
    assert (error.type, failed.type, failed.sequence_number) == ("error", "response.failed", error.sequence_number + 1)
    assert [item.status for item in failed.response.output] == ["incomplete"]


def test_every_chunk_has_usage_if_it_is_asked_for(server):
    body = {"messages": [user("Hello")], "max_tokens": 2, "stream": True, "stream_options": {"include_usage": True}}
    chunks = re.findall("^data: ({.*)", server.http.post("/v1/chat/completions", json=body).text, re.MULTILINE)
    *earlier, last = (json.loads(chunk)["usage"] for chunk in chunks)
    assert set(earlier) == {None} and last["completion_tokens"] == 2
