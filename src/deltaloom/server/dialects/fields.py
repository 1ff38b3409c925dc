"""What the dialects' bodies share. Unknown fields are ignored, and `LLM.prepare` checks the ranges of numbers."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, AliasChoices, BaseModel, Field
from pydantic_core import to_json

from deltaloom.chat.schemas import MOST_SCHEMA_BYTES
from deltaloom.errors import RequestError
from deltaloom.llm import LLM
from deltaloom.options import SamplingOptions
from deltaloom.server.job import Job, Json

LONGEST_LIST = 8192  # Of messages, of a message's parts, or of tools.
MOST_STOPS, LONGEST_STOP = 64, 1024


def _small(schema: Json) -> Json:
    """For tools, whose schemas `LLM.prepare` measures only when a grammar needs them."""
    if (size := len(to_json(schema))) > MOST_SCHEMA_BYTES:
        raise ValueError(f"the schema takes {size} bytes, and the limit is {MOST_SCHEMA_BYTES}")
    return schema


Item = TypeVar("Item")
Many = Annotated[list[Item], Field(max_length=LONGEST_LIST, fail_fast=True)]
Schema = Annotated[Json, AfterValidator(_small)]
Stop = Annotated[str, Field(max_length=LONGEST_STOP)]
Stops = Annotated[list[Stop], Field(max_length=MOST_STOPS)]
TokenIds = Annotated[list[Annotated[int, Field(strict=True)]], Field(fail_fast=True)]


def _unused(value: Any) -> None:
    if value:
        raise ValueError("this field is not supported")


Unsupported = Annotated[Any, AfterValidator(_unused)]  # A field whose neglect would change the answer in silence.


class QueryBody(BaseModel):
    """A request that generates nothing."""

    @abstractmethod
    def answer(self, llm: LLM) -> Json: ...


class GenerationBody(BaseModel):
    """Every dialect takes every sampling setting, also those that its API lacks."""

    model: Annotated[str, Field(max_length=1024)] | None = None
    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    logit_bias: Annotated[dict[int, float], Field(max_length=LONGEST_LIST)] | None = None
    seed: int | None = None
    stop: Stops | Stop | None = None
    ignore_eos: bool | None = None
    moderation: Unsupported = None

    @abstractmethod
    def job(self, llm: LLM) -> Job: ...

    def sampling(self) -> Json:
        settings = {name: getattr(self, name) for name in (*SamplingOptions.__annotations__, "ignore_eos")}
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        # For vLLM and llama.cpp, -1 means all tokens, and any seed.
        top_k, seed = 0 if self.top_k == -1 else self.top_k, None if self.seed == -1 else self.seed
        return settings | {"top_k": top_k, "seed": seed, "stop": [stop for stop in stops if stop]}


class TemplateFields(BaseModel):
    chat_template_kwargs: Json | None = None

    def template(self, think: bool | None, effort: str | None) -> Json:
        """The settings for the template. What the client says to the template itself has the last word."""
        variables = dict(self.chat_template_kwargs or {})
        think, effort = variables.pop("enable_thinking", think), variables.pop("reasoning_effort", effort)
        return {"think": think, "effort": effort, "template_kwargs": variables or None}


class Part(BaseModel):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None

    def as_text(self) -> str:
        if self.type not in ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"):
            raise RequestError(f"content of type {self.type!r} is not supported: this server reads only text")
        if (text := self.refusal if self.text is None else self.text) is None:
            raise RequestError(f'content of type {self.type!r} needs a "text"')
        return text


Content = Many[Part] | str


class Format(BaseModel):
    """The shape that an answer must have."""

    type: Literal["text", "json_object", "json_schema"]
    schema_: Json | None = Field(None, alias="schema")

    def json_schema_setting(self) -> Json | None:
        if self.type == "json_schema" and self.schema_ is None:
            raise RequestError('a format of type json_schema needs a "schema"')
        return None if self.type == "text" else {"type": "object"} if self.schema_ is None else self.schema_


def text_of(content: Sequence[Part] | str | None, between: str = "") -> str:
    return content if isinstance(content, str) else between.join(part.as_text() for part in content or ())
