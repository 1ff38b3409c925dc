"""/v1/responses, without stored state: the request."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel

from deltaloom.errors import RequestError
from deltaloom.llm import LLM
from deltaloom.server.dialects.fields import Content, Format, GenerationBody, Many, TemplateFields, text_of
from deltaloom.server.dialects.responses_tools import INPUT, ResponsesTool, Toolbox
from deltaloom.server.dialects.responses_writer import ResponsesWriter
from deltaloom.server.dialects.tools import in_call_order, past_call
from deltaloom.server.job import Job, Json

BETWEEN_PARTS = "\n\n"


class InputItem(BaseModel):
    """Any kind of item. Each uses a few of these fields."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    summary: Content | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Json | str = ""
    input: str = ""
    output: Content | None = None
    tools: Many[ResponsesTool] = []


class ResponsesChoice(BaseModel):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class Reasoning(BaseModel):
    effort: str | None = None


class TextOptions(BaseModel):
    format: Format | None = None


class CacheOptions(BaseModel):
    prewarm: bool | None = None


class ResponsesBody(GenerationBody, TemplateFields):
    """OpenAI's responses. Nothing is stored, so each request carries the whole conversation."""

    input: Many[InputItem] | str
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Many[ResponsesTool] | None = None
    tool_choice: ResponsesChoice | Literal["auto", "none", "required"] | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning | None = None
    thinking_budget: int | None = None
    text: TextOptions | None = None
    include: Many[str] | None = None
    top_logprobs: int | None = None
    metadata: Json | None = None
    prompt_cache_options: CacheOptions | None = None
    prompt: Json | str | None = None  # An object names a saved one.
    previous_response_id: str | None = None
    conversation: Json | str | None = None
    background: bool | None = None

    def job(self, llm: LLM) -> Job:
        self._check_stateless()
        items = [InputItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        toolbox = Toolbox([*(self.tools or ()), *(tool for item in items for tool in item.tools)])
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages += in_call_order(_messages(items, toolbox))
        if not messages:
            raise RequestError("the input is empty")
        choice: Json | str | None = None
        if isinstance(self.tool_choice, ResponsesChoice):
            choice = {"name": toolbox.shown_name(self.tool_choice.name, self.tool_choice.namespace)}
        scored = "message.output_text.logprobs" in (self.include or ())
        prewarm = self.prompt_cache_options and self.prompt_cache_options.prewarm
        settings = {
            "max_tokens": 0 if prewarm else self.max_output_tokens,
            "logprobs": (self.top_logprobs or 0) if scored else None,
            "tools": toolbox.functions,
            "tool_choice": choice or self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "thinking_budget": self.thinking_budget,
            "json_schema": self.text.format.json_schema_setting() if self.text and self.text.format else None,
        }
        settings |= self.sampling() | self.template(None, self.reasoning.effort if self.reasoning else None)
        writer = ResponsesWriter(llm, self._echo(llm), toolbox)
        return Job([messages], settings, writer, bool(self.stream), skipped_tools=toolbox.skipped)

    def _check_stateless(self) -> None:
        stored = {
            "previous_response_id": self.previous_response_id,
            "conversation": self.conversation,
            "background": self.background,
            "a saved prompt": isinstance(self.prompt, dict),
        }
        for name, used in stored.items():
            if used:
                raise RequestError(f"{name} is not supported: nothing is stored, so send the whole conversation")

    def _echo(self, llm: LLM) -> Json:
        """The fields that a response repeats."""
        defaults: Json = {"model": llm.name, "tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        defaults |= dict.fromkeys(["instructions", "max_output_tokens", "metadata", "temperature", "top_p"])
        return defaults | self.model_dump(include=set(defaults), exclude_none=True, exclude_unset=True)


def _messages(items: Sequence[InputItem], toolbox: Toolbox) -> list[Json]:
    """The reasoning, text and calls of one turn are separate items, and become one message."""
    messages: list[Json] = []

    def assistant() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "reasoning_content": [], "tool_calls": []})
        return messages[-1]

    for item in items:
        match item.type:
            case "message" if item.role == "assistant":
                assistant()["content"].append({"type": "text", "text": text_of(item.content)})
            case "message":
                content = None if item.content is None else text_of(item.content, BETWEEN_PARTS)
                messages.append({"role": item.role, "content": content})
            case "reasoning":
                assistant()["reasoning_content"].append({"type": "text", "text": text_of(item.content or item.summary)})
            case "function_call" | "custom_tool_call":
                name = toolbox.shown_name(item.name or "", item.namespace)
                arguments = item.arguments if item.type == "function_call" else {INPUT: item.input}
                assistant()["tool_calls"].append(past_call(item.call_id, name, arguments))
            case "function_call_output" | "custom_tool_call_output":
                content = text_of(item.output, BETWEEN_PARTS)
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
            case "additional_tools" | "web_search_call":
                pass  # The first is in the toolbox. The second, from another server's turn, holds no results.
            case _:
                raise RequestError(f"input items of type {item.type!r} are not supported")
    return messages
