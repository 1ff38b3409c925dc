"""A turn as a request to each of the three chat APIs, and the answer in what comes back, streamed or whole.

This is written from the APIs, and shares no code with the server.
"""

import json
from collections.abc import Callable, Iterator
from typing import NamedTuple

from scripts.soak.turns import Answer, Json, Turn


class Dialect(NamedTuple):
    path: str
    fields: Callable[[Turn], Json]
    read: Callable[[list[Json]], Answer]  # From a stream's events, or from a list of one whole body.

    def body(self, turn: Turn) -> Json:
        common = {name: turn.settings[name] for name in ("temperature", "seed")}
        thinking = {"chat_template_kwargs": {"enable_thinking": turn.settings["think"]}}
        fields = {name: value for name, value in self.fields(turn).items() if value}
        return {"model": turn.settings["adapter"], **common, **thinking, **fields}


def _chat_fields(turn: Turn) -> Json:
    def message(said: Json) -> Json:
        calls = [call | {"function": _function(call)} for call in _calls(said)]
        return said | {"tool_calls": calls} if calls else said

    schema = turn.settings.get("json_schema")
    return {
        "messages": list(map(message, turn.messages)),
        "response_format": schema and {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}},
        **{name: turn.settings.get(name) for name in ("max_tokens", "tools", "tool_choice", "regex")},
    }


def _read_chat(events: list[Json]) -> Answer:
    choices = [choice for event in events for choice in event["choices"]]
    parts = [choice.get("message") or choice["delta"] for choice in choices]
    functions = [call["function"] for part in parts for call in _calls(part)]
    logprobs = [
        token["logprob"] for choice in choices if choice.get("logprobs") for token in choice["logprobs"]["content"]
    ]
    calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
    tokens = events[-1]["usage"]["completion_tokens"]
    return Answer(_joined(parts, "reasoning_content"), _joined(parts, "content"), calls, tokens, logprobs or None)


def _responses_fields(turn: Turn) -> Json:
    def items(said: Json) -> Iterator[Json]:
        if said["role"] == "tool":
            yield {"type": "function_call_output", "call_id": said["tool_call_id"], "output": said["content"]}
        else:
            yield {"role": said["role"], "content": said["content"]}
        yield from ({"type": "function_call", "call_id": call["id"], **_function(call)} for call in _calls(said))

    (system, *rest), schema = turn.messages, turn.settings.get("json_schema")
    return {
        "instructions": system["content"],
        "input": [item for said in rest for item in items(said)],
        "tools": [{"type": "function", **tool} for tool in _functions(turn)],
        "tool_choice": turn.settings.get("tool_choice"),
        "text": schema and {"format": {"type": "json_schema", "name": "answer", "schema": schema}},
        "max_output_tokens": turn.settings["max_tokens"],
    }


def _read_responses(events: list[Json]) -> Answer:
    if response := events[-1].get("response"):
        parts = [{event["type"]: event.get("delta")} for event in events]
        names = "response.reasoning_text.delta", "response.output_text.delta"
    else:
        (response,) = events
        parts = [{item["type"]: _joined(item.get("content", []), "text")} for item in response["output"]]
        names = "reasoning", "message"
    calls = [(item["name"], json.loads(item["arguments"])) for item in response["output"] if "arguments" in item]
    return Answer(*(_joined(parts, name) for name in names), calls, response["usage"]["output_tokens"], None)


def _messages_fields(turn: Turn) -> Json:
    def message(said: Json) -> Json:
        if said["role"] == "tool":
            result = {"type": "tool_result", "tool_use_id": said["tool_call_id"], "content": said["content"]}
            return {"role": "user", "content": [result]}
        return {
            "role": said["role"],
            "content": [{"type": "text", "text": said["content"]}, *map(_tool_use, _calls(said))],
        }

    (system, *rest), schema = turn.messages, turn.settings.get("json_schema")
    return {
        "system": system["content"],
        "messages": list(map(message, rest)),
        "tools": [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in _functions(turn)],
        "tool_choice": "tool_choice" in turn.settings and {"type": "any"},
        "output_config": schema and {"format": {"type": "json_schema", "schema": schema}},
        "max_tokens": turn.settings["max_tokens"],
    }


def _read_messages(events: list[Json]) -> Answer:
    if events[0]["type"] == "message":
        parts = events[0]["content"]
        calls = [(block["name"], block["input"]) for block in parts if block["type"] == "tool_use"]
    else:
        parts = [event.get("delta", {}) for event in events]
        names = {event["index"]: event["content_block"].get("name") for event in events if "content_block" in event}
        inputs = [{event.get("index"): part.get("partial_json")} for event, part in zip(events, parts, strict=True)]
        calls = [(name, json.loads(_joined(inputs, index))) for index, name in names.items() if name]
    *_, usage = (event["usage"] for event in events if "usage" in event)
    return Answer(_joined(parts, "thinking"), _joined(parts, "text"), calls, usage["output_tokens"], None)


def _functions(turn: Turn) -> list[Json]:
    return [tool["function"] for tool in turn.settings.get("tools", ())]


def _calls(message: Json) -> list[Json]:
    return message.get("tool_calls") or []


def _function(call: Json) -> Json:
    return call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}


def _tool_use(call: Json) -> Json:
    name, arguments = call["function"].values()
    return {"type": "tool_use", "id": call["id"], "name": name, "input": arguments}


def _joined(parts: list[Json], name: str) -> str:
    return "".join(part.get(name) or "" for part in parts)


CHAT = Dialect("/v1/chat/completions", _chat_fields, _read_chat)
RESPONSES = Dialect("/v1/responses", _responses_fields, _read_responses)
MESSAGES = Dialect("/v1/messages", _messages_fields, _read_messages)
