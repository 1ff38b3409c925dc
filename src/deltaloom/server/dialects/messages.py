"""/v1/messages and its token count: the request."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from deltaloom.errors import RequestError
from deltaloom.llm import LLM
from deltaloom.server.dialects.fields import (
    Content,
    Format,
    GenerationBody,
    Many,
    Part,
    QueryBody,
    Schema,
    Stops,
    TemplateFields,
    Unsupported,
    text_of,
)
from deltaloom.server.dialects.messages_writer import MessagesWriter
from deltaloom.server.dialects.tools import function_tool, in_call_order, past_call
from deltaloom.server.job import Job, Json

BETWEEN_BLOCKS = "\n\n"

# Claude Code opens its system prompt with this line, and a new hash in it each time would defeat the cache.
BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class Block(Part):
    """Any kind of content block. Each uses a few of these fields."""

    thinking: str = ""
    id: str | None = None
    name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: str | None = None
    is_error: bool | None = None
    status: str | None = None
    content: Annotated[Content | Json | None, Field(union_mode="left_to_right")] = None


class Turn(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Many[Block] | str

    @property
    def blocks(self) -> list[Block]:
        return [Block(text=self.content)] if isinstance(self.content, str) else self.content


class MessagesTool(BaseModel):
    """One with a type of Anthropic's own, such as web search, has no schema to show the model."""

    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: Schema | None = None
    strict: bool | None = None

    @property
    def hosted(self) -> bool:
        return self.type not in (None, "custom")


class MessagesChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def settings(self) -> Json:
        choices: dict[str, Any] = {"any": "required", "tool": {"name": self.name}}
        parallel = False if self.disable_parallel_tool_use else None
        return {"tool_choice": choices.get(self.type, self.type), "parallel_tool_calls": parallel}


class Thinking(BaseModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None


class OutputConfig(BaseModel):
    effort: str | None = None
    format: Format | None = None


class Thread(BaseModel):
    type: str


class Conversation(TemplateFields):
    """The fields that decide the prompt."""

    messages: Annotated[Many[Turn], Field(min_length=1)]
    system: Content | None = None
    tools: Many[MessagesTool] | None = None
    tool_choice: MessagesChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None

    def prompt(self) -> tuple[list[Json], Json]:
        """The messages, and their settings. As in Anthropic's API, the model thinks only when it is asked to."""
        system = BILLING.sub("", text_of(self.system, BETWEEN_BLOCKS))
        messages = [{"role": "system", "content": system}] if system else []
        messages += in_call_order(list(_messages(self.messages)))
        tools = [tool for tool in self.tools or () if not tool.hosted]
        if not all(tool.name for tool in tools):
            raise RequestError('each tool needs a "name"')
        settings = {
            "tools": [function_tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in tools],
            "continue_final": self.messages[-1].role == "assistant" and not messages[-1].get("tool_calls"),
        }
        think = self.thinking is not None and self.thinking.type != "disabled"
        settings |= self.template(think, self.output_config.effort if self.output_config else None)
        return messages, settings | (self.tool_choice.settings() if self.tool_choice else {})


class MessagesBody(GenerationBody, Conversation):
    """Anthropic's messages."""

    max_tokens: int | None = None
    stop_sequences: Stops | None = None
    output_format: Format | None = None
    thread: Thread | None = None
    compaction: Unsupported = None

    def job(self, llm: LLM) -> Job:
        if self.thread and self.thread.type == "continue":
            raise RequestError("a thread cannot be continued: nothing is stored, so send the whole conversation")
        messages, settings = self.prompt()
        shape = (self.output_config and self.output_config.format) or self.output_format
        settings |= self.sampling() | {
            "max_tokens": self.max_tokens,
            "thinking_budget": self.thinking.budget_tokens if self.thinking else None,
            "json_schema": shape.json_schema_setting() if shape else None,
        }
        settings["stop"] += filter(None, self.stop_sequences or ())
        skipped = [str(tool.type) for tool in self.tools or () if tool.hosted]
        writer = MessagesWriter(self.model or llm.name, self.max_tokens)
        return Job([messages], settings, writer, bool(self.stream), skipped_tools=skipped)


class CountBody(QueryBody, Conversation):
    """The length of the prompt that these messages make, even if that is past the context."""

    def answer(self, llm: LLM) -> Json:
        messages, settings = self.prompt()
        return {"input_tokens": len(llm.chat_tokens(messages, **settings))}


def _messages(turns: Sequence[Turn]) -> Iterator[Json]:
    """Neighbouring turns of the assistant's are one, as at Anthropic. Others stay apart, which keeps their prefix."""
    for is_assistant, run in groupby(turns, lambda turn: turn.role == "assistant"):
        if is_assistant:
            yield _assistant_message([block for turn in run for block in turn.blocks])
        else:
            yield from (message for turn in run for message in _results_and_texts(turn))


def _results_and_texts(turn: Turn) -> Iterator[Json]:
    for is_result, blocks in groupby(turn.blocks, lambda block: block.type == "tool_result"):
        if is_result:
            yield from map(_tool_message, blocks)
        else:
            yield {"role": turn.role, "content": text_of(list(blocks), BETWEEN_BLOCKS)}


def _assistant_message(blocks: list[Block]) -> Json:
    spoken = [block for block in blocks if block.type not in ("thinking", "redacted_thinking", "tool_use")]
    return {
        "role": "assistant",
        "content": text_of(spoken),
        "reasoning_content": "".join(block.thinking for block in blocks) or None,
        "tool_calls": [past_call(block.id, block.name, block.input) for block in blocks if block.type == "tool_use"],
    }


def _tool_message(block: Block) -> Json:
    if isinstance(block.content, dict):
        raise RequestError("the content of a tool_result must be a string or a list of text blocks")
    opening = "Error: " if block.is_error or block.status == "failed" else ""  # Templates have no field for it.
    content = opening + text_of(block.content, BETWEEN_BLOCKS)
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
