"""What OpenAI's two completion APIs share: a list of choices, streamed as chunks."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Annotated, ClassVar

from pydantic import AliasChoices, BaseModel, Field

from deltaloom.chat.reply import Reply
from deltaloom.llm import LLM
from deltaloom.server.dialects.fields import Format, GenerationBody, Unsupported
from deltaloom.server.failures import ApiError
from deltaloom.server.job import Event, Json, Writer, new_id

MOST_COPIES = 128  # Choices in one request.


class NamedSchema(BaseModel):
    schema_: Json | None = Field(None, alias="schema")


class ResponseFormat(Format):
    json_schema: NamedSchema | None = None

    def json_schema_setting(self) -> Json | None:
        if self.type == "json_schema" and self.json_schema and self.json_schema.schema_ is not None:
            return self.json_schema.schema_
        return super().json_schema_setting()


class StructuredOutputs(BaseModel):
    """vLLM's field."""

    json_: Json | None = Field(None, alias="json")
    regex: str | None = None
    choice: Unsupported = None
    grammar: Unsupported = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChoicesBody(GenerationBody):
    n: Annotated[int, Field(ge=1, le=MOST_COPIES)] | None = None
    max_tokens: int | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    json_schema: Json | None = Field(None, validation_alias=AliasChoices("json_schema", "guided_json"))
    regex: str | None = Field(None, validation_alias=AliasChoices("regex", "guided_regex"))
    guided_choice: Unsupported = None
    guided_grammar: Unsupported = None
    grammar: Unsupported = None

    def answer_format(self) -> Json:
        structured = self.structured_outputs or StructuredOutputs(json=None)
        formatted = self.response_format.json_schema_setting() if self.response_format else None
        schemas = [schema for schema in (formatted, self.json_schema, structured.json_) if schema is not None]
        return {"json_schema": schemas[0] if schemas else None, "regex": self.regex or structured.regex}


class ChoicesWriter(Writer):
    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, llm: LLM, body: ChoicesBody) -> None:
        self._llm, self._copies = llm, body.n or 1
        self._usage_wanted = bool(body.stream_options and body.stream_options.include_usage)
        self._head = {"id": new_id(self.ID_PREFIX), "created": int(time.time()), "model": body.model or llm.name}

    @abstractmethod
    def _choice(self, index: int, prompt: Sequence[int], reply: Reply) -> Json: ...

    def whole(self, prompts: Sequence[Sequence[int]], replies: Sequence[Reply]) -> Json:
        choices = [self._choice(index, prompts[index], reply) for index, reply in enumerate(replies)]
        return {**self._head, "object": self.WHOLE_OBJECT, "choices": choices, **self._totals(replies)}

    def closing(self, replies: Sequence[Reply]) -> Iterable[Event]:
        if self._usage_wanted:
            yield {**self._chunk(), **self._totals(replies)}
        yield "[DONE]"

    def failure(self, error: ApiError) -> Iterable[Event]:
        return [error.as_openai()]

    def _chunk(self, *choices: Json) -> Json:
        usage = {"usage": None} if self._usage_wanted else {}
        return {**self._head, "object": self.CHUNK_OBJECT, "choices": choices, **usage}

    def _totals(self, replies: Sequence[Reply]) -> Json:
        """`timings` is as llama.cpp has it, for the first choice. Its clients show speeds from it."""
        usage, timings = replies[0].usage, replies[0].timings
        counts = {"prompt_n": usage.prompt_tokens - usage.cached_tokens, "predicted_n": usage.completion_tokens}
        times = {"prompt_ms": 1000 * timings.prefill_seconds, "predicted_ms": 1000 * timings.decode_seconds}
        return {"usage": self._usage(replies), "timings": {"cache_n": usage.cached_tokens, **counts, **times}}

    def _usage(self, replies: Sequence[Reply]) -> Json:
        """A prompt counts once, however many choices it has."""
        each, firsts = [reply.usage for reply in replies], [reply.usage for reply in replies[:: self._copies]]
        prompt, completion = sum(one.prompt_tokens for one in firsts), sum(one.completion_tokens for one in each)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(one.cached_tokens for one in firsts)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(reply.reasoning_tokens for reply in replies),
                "drafted_tokens": sum(one.drafted_tokens for one in each),
                "accepted_tokens": sum(one.accepted_tokens for one in each),
            },
        }
