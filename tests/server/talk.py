"""One conversation in each of the three chat dialects, through the official clients.

As users do, each puts the very objects that its client returned back into the history.
"""

import json
import random
from dataclasses import dataclass, field
from pathlib import Path

from openai.lib.streaming.chat import ChatCompletionStreamState

CONTEXT = 16_384
TEMPLATES = Path(__file__).parents[3] / "shared" / "data" / "templates"
WORDS = "red", "fox", "key", "river", "snowy", "bell", "cave", "map"
WEATHER = "What is the weather in Paris for 3 days?"


def takes(**types):
    return {
        "type": "object",
        "properties": {name: {"type": kind} for name, kind in types.items()},
        "required": [*types],
    }


TOOLS = {"get_weather": takes(city="string", days="integer"), "read_file": takes(path="string")}


def words(seed, count):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def user(text):
    return {"role": "user", "content": text}


@dataclass
class Said:
    text: str
    reasoning: str
    calls: list
    finish: str
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = field(compare=False)
    call_ids: list = field(compare=False)


class Talk:
    def __init__(self, server, stream=False, tools=None, system=None, think=False, strict=False):
        self.server, self.stream, self.tools, self.system, self.think = server, stream, tools or {}, system, think
        self.history, self.strict = [], {"strict": True} if strict else {}

    def declared(self, schema_field):
        return [{"name": name, schema_field: schema, **self.strict} for name, schema in self.tools.items()]

    def ask(self, text, **settings):
        self.history.append(user(text))
        return self.go(**settings)

    def go(self, max_tokens=100, choice=None, schema=None, effort=None, script=None, **extra):
        extra = {"temperature": 0, "chat_template_kwargs": {"script": script}} | extra
        return self.send(max_tokens, choice, schema, effort, extra)


class Chat(Talk):
    path = "/v1/chat/completions"

    def result(self, call_id, text):
        self.history.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def send(self, max_tokens, choice, schema, effort, extra):
        extra["chat_template_kwargs"]["enable_thinking"] = self.think
        system = [{"role": "system", "content": self.system}] if self.system else []
        body = {"model": "any", "messages": system + self.history, "max_tokens": max_tokens, "extra_body": extra}
        body["reasoning_effort"] = effort
        if self.tools:
            body["tools"] = [{"type": "function", "function": tool} for tool in self.declared("parameters")]
        if choice:
            body["tool_choice"] = {"type": "function", "function": {"name": choice}} if choice in self.tools else choice
        if schema:
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        if self.stream:
            state = ChatCompletionStreamState()
            for chunk in self.server.openai.chat.completions.create(
                **body, stream=True, stream_options={"include_usage": True}
            ):
                state.handle_chunk(chunk)
            answer = state.current_completion_snapshot
        else:
            answer = self.server.openai.chat.completions.create(**body)
        (choice,), usage = answer.choices, answer.usage
        message, calls = choice.message, choice.message.tool_calls or []
        self.history.append(message)
        return Said(
            message.content or "",
            getattr(message, "reasoning_content", ""),
            [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            choice.finish_reason,
            usage.prompt_tokens,
            usage.completion_tokens,
            usage.prompt_tokens_details.cached_tokens,
            [call.id for call in calls],
        )


class Responses(Talk):
    path = "/v1/responses"

    def result(self, call_id, text):
        self.history.append({"type": "function_call_output", "call_id": call_id, "output": text})

    def send(self, max_tokens, choice, schema, effort, extra):
        extra["chat_template_kwargs"]["enable_thinking"] = self.think
        body = {"model": "any", "input": self.history, "instructions": self.system, "max_output_tokens": max_tokens}
        body |= {"extra_body": extra, "reasoning": {"effort": effort}}
        body["tools"] = [{"type": "function", **tool} for tool in self.declared("parameters")]
        if choice:
            body["tool_choice"] = {"type": "function", "name": choice} if choice in self.tools else choice
        if schema:
            body["text"] = {"format": {"type": "json_schema", "name": "answer", "schema": schema}}
        answer = streamed_response(self.server, **body) if self.stream else self.server.openai.responses.create(**body)
        self.history = [*self.history, *answer.output]
        calls = [item for item in answer.output if item.type == "function_call"]
        return Said(
            answer.output_text,
            "".join(part.text for item in answer.output if item.type == "reasoning" for part in item.content),
            [(call.name, json.loads(call.arguments)) for call in calls],
            "length" if answer.status == "incomplete" else "tool_calls" if calls else "stop",
            answer.usage.input_tokens,
            answer.usage.output_tokens,
            answer.usage.input_tokens_details.cached_tokens,
            [call.call_id for call in calls],
        )


def streamed_response(server, **body):
    """The last event's response, once the deltas are seen to add up to it."""
    with server.openai.responses.stream(**body) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert events[-1].type == f"response.{response.status}"
    for index, item in enumerate(response.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert (own[0].type, own[-1].type) == ("response.output_item.added", "response.output_item.done")
        whole = getattr(item, "arguments", None) or getattr(item, "input", None) or item.content[0].text
        assert "".join(event.delta for event in own if event.type.endswith(".delta")) == whole
    return response


class Messages(Talk):
    path = "/v1/messages"

    def result(self, call_id, text):
        self.history.append(user([{"type": "tool_result", "tool_use_id": call_id, "content": text}]))

    def send(self, max_tokens, choice, schema, effort, extra):
        body = {"model": "any", "messages": self.history, "max_tokens": max_tokens, "extra_body": extra}
        body["tools"] = self.declared("input_schema")
        body["output_config"] = {"effort": effort, "format": schema and {"type": "json_schema", "schema": schema}}
        if self.system:
            body["system"] = self.system
        if budget := extra.pop("thinking_budget", None):
            body["thinking"] = {"type": "enabled", "budget_tokens": budget}
        elif self.think:
            body["thinking"] = {"type": "adaptive"}
        if choice:
            kinds = {"required": {"type": "any"}, "none": {"type": "none"}}
            body["tool_choice"] = kinds.get(choice, {"type": "tool", "name": choice})
        if self.stream:
            with self.server.anthropic.messages.stream(**body) as stream:
                answer = stream.get_final_message()
        else:
            answer = self.server.anthropic.messages.create(**body)
        self.history.append({"role": "assistant", "content": answer.content})
        calls, usage = [block for block in answer.content if block.type == "tool_use"], answer.usage
        return Said(
            "".join(block.text for block in answer.content if block.type == "text"),
            "".join(block.thinking for block in answer.content if block.type == "thinking"),
            [(call.name, call.input) for call in calls],
            {"end_turn": "stop", "max_tokens": "length", "tool_use": "tool_calls"}[answer.stop_reason],
            usage.input_tokens + usage.cache_read_input_tokens,
            usage.output_tokens,
            usage.cache_read_input_tokens,
            [call.id for call in calls],
        )


DIALECTS = Chat, Responses, Messages
