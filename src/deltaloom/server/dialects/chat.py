"""/v1/chat/completions."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

from pydantic import AliasChoices, BaseModel, Field

from deltaloom.chat.calls import ToolCall
from deltaloom.chat.reply import Piece, Reply
from deltaloom.engine.scores import Score
from deltaloom.errors import RequestError
from deltaloom.llm import LLM
from deltaloom.server.dialects.choices import ChoicesBody, ChoicesWriter
from deltaloom.server.dialects.fields import Content, Many, Schema, TemplateFields, Unsupported, text_of
from deltaloom.server.dialects.scores import ScoreEntries
from deltaloom.server.dialects.tools import arguments_text, in_call_order
from deltaloom.server.job import Event, Job, Json, new_id


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Many[Json] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None
    function_call: Unsupported = None
    audio: Unsupported = None

    def as_message(self) -> Json:
        return vars(self) | {"content": self.refusal if self.content is None else text_of(self.content)}


def chat_messages(messages: Sequence[ChatMessage]) -> list[Json]:
    return in_call_order([message.as_message() for message in messages])


class Named(BaseModel):
    name: str


class NamedChoice(BaseModel):
    type: Literal["function"] = "function"
    function: Named


class ChatPrompt(TemplateFields):
    """The fields that decide the prompt."""

    tools: Many[Schema] | None = None  # As they were sent: templates show a tool's JSON, in its order.
    reasoning_effort: str | None = None
    continue_final_message: bool | None = None

    def prompt_settings(self) -> Json:
        if any(tool.get("type", "function") != "function" for tool in self.tools or ()):
            raise RequestError('only tools of type "function" are supported here')
        settings = {"tools": self.tools, "continue_final": self.continue_final_message}
        return settings | self.template(None, self.reasoning_effort)


class ChatBody(ChoicesBody, ChatPrompt):
    """OpenAI's chat completions."""

    messages: Annotated[Many[ChatMessage], Field(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tool_choice: NamedChoice | Literal["auto", "none", "required"] | None = None
    parallel_tool_calls: bool | None = None
    thinking_budget: int | None = Field(None, validation_alias=AliasChoices("thinking_budget", "thinking_token_budget"))
    functions: Unsupported = None  # The form before `tools`.
    web_search_options: Json | None = None
    modalities: Many[Literal["text"]] | None = None
    audio: Unsupported = None

    def job(self, llm: LLM) -> Job:
        choice = self.tool_choice
        settings = {
            "max_tokens": self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            "logprobs": (self.top_logprobs or 0) if self.logprobs else None,
            "tool_choice": {"name": choice.function.name} if isinstance(choice, NamedChoice) else choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "thinking_budget": self.thinking_budget,
        }
        settings |= self.sampling() | self.answer_format() | self.prompt_settings()
        messages, skipped = chat_messages(self.messages), [] if self.web_search_options is None else ["web_search"]
        return Job([messages], settings, ChatWriter(llm, self), bool(self.stream), self.n or 1, skipped_tools=skipped)


class ChatWriter(ChoicesWriter):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, llm: LLM, body: ChatBody) -> None:
        super().__init__(llm, body)
        self._scored = bool(body.logprobs)
        self._calls_sent: Counter[int] = Counter()

    def opening(self, prompts: Sequence[Sequence[int]]) -> Iterable[Event]:
        return [self._delta(index, {"role": "assistant", "content": ""}) for index in range(len(prompts))]

    def piece(self, index: int, piece: Piece) -> Iterable[Event]:
        delta: Json = {}
        if piece.reasoning:
            delta["reasoning_content"] = piece.reasoning
        if piece.text:
            delta["content"] = piece.text
        if piece.tool_calls:
            numbered = enumerate(piece.tool_calls, self._calls_sent[index])
            delta["tool_calls"] = [{"index": number, **_call(call)} for number, call in numbered]
            self._calls_sent[index] += len(piece.tool_calls)
        if delta or piece.scores:
            yield self._delta(index, delta, self._logprobs(piece.scores))
        if piece.reply:
            yield self._delta(index, {}, finish=piece.reply.finish_reason)

    def ping(self) -> Iterable[Event]:
        return [self._delta(0, {})]

    def _delta(self, index: int, delta: Json, logprobs: Json | None = None, finish: str | None = None) -> Json:
        return self._chunk({"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish})

    def _choice(self, index: int, prompt: Sequence[int], reply: Reply) -> Json:
        message = reply.message | {"refusal": None}
        if reply.tool_calls:
            message |= {"content": reply.text or None, "tool_calls": [_call(call) for call in reply.tool_calls]}
        logprobs = self._logprobs(reply.scores)
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": reply.finish_reason}

    def _logprobs(self, scores: Sequence[Score]) -> Json | None:
        return {"content": ScoreEntries(self._llm, scores), "refusal": None} if self._scored else None


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": arguments_text(call)}
    return {"id": new_id("call_"), "type": "function", "function": function}
