"""Turns a prompt and its settings into a request for the engine. It needs no weights."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from deltaloom.chat.guide import Guides, is_formatted
from deltaloom.chat.messages import Message, ToolUse
from deltaloom.chat.parser import ReplyParser
from deltaloom.chat.reply import ReplyReader
from deltaloom.chat.tokens import refuse_far_too_long
from deltaloom.engine.adapters import UNADAPTED, Adaptation
from deltaloom.engine.checkpoint import Checkpoint
from deltaloom.engine.request import Request
from deltaloom.errors import ModelError, OptionError, RequestError
from deltaloom.formats.checkpoint import ModelFiles
from deltaloom.options import LARGEST_BIAS, NO_ADAPTER, ChatOptions, SamplingOptions, Settings
from deltaloom.options.checks import check_options, describe

if TYPE_CHECKING:
    from deltaloom.chat.prompt import PromptEncoder

# For the settings that a model's files leave open. Small Qwen3.5 models ship none.
DEFAULT_SAMPLING = SamplingOptions(temperature=0.7, top_k=20, top_p=0.95)

Prepared = tuple[Request, ReplyReader]


class Preparer:
    """Safe to share between threads. `template` is used in place of the model's own."""

    def __init__(
        self, source: ModelFiles, context: int, template: str | None, adapters: Mapping[str, Adaptation]
    ) -> None:
        self.sampling = _default_sampling(source)
        self.tokenizer = source.load_tokenizer()
        self._name, self._context = source.name, context
        self._template = source.chat_template if template is None else template
        self._template_tokens = source.template_tokens
        self._guides = Guides(self.tokenizer, source.spec.vocab)
        self._adapters = {**adapters, NO_ADAPTER: UNADAPTED}

    def adapter(self, name: str | None) -> Adaptation:
        """The first, unless one is named."""
        if name is None:
            return next(iter(self._adapters.values()))
        if not isinstance(name, str) or name not in self._adapters:
            raise RequestError(f"no adapter is called {name!r:.60}; the choices are {', '.join(self._adapters)}")
        return self._adapters[name]

    def tokenize(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise RequestError(f"only a string can be tokenised, not {type(text).__name__}")
        token_ids, bos = self.tokenizer.encode(text), self.tokenizer.bos
        return token_ids if bos is None or token_ids[:1] == [bos] else [bos, *token_ids]

    def token_ids(self, prompt: str | Iterable[Any]) -> list[int]:
        if not isinstance(prompt, str):
            return integers(prompt)
        refuse_far_too_long(prompt, self.tokenizer, self._context)
        return self.tokenize(prompt)

    def chat_tokens(self, messages: Sequence[Message], settings: Settings) -> list[int]:
        return self._encoder.encode(messages, _checked(settings)).token_ids

    def either(self, prompt: str | Iterable[Any], settings: Settings) -> Prepared:
        is_chat = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
        return self.chat(cast(Sequence[Message], prompt), settings) if is_chat else self.raw(prompt, settings)

    def chat(self, messages: Sequence[Message], settings: Settings) -> Prepared:
        given = _checked(settings)
        prompt = self._encoder.encode(messages, given)
        tools, formatted = prompt.tools, is_formatted(given)
        if formatted and given.get("continue_final"):
            raise RequestError("json_schema and regex shape a whole answer, so they cannot go with continue_final")
        # The tools stay in the prompt, so that the cache still hits, but the model cannot start a call.
        if given.get("tool_choice") == "none":
            banned = dict.fromkeys(self._guides.call_token, -LARGEST_BIAS)
            given["logit_bias"] = {**(given.get("logit_bias") or {}), **banned}
        parser = ReplyParser(prompt.thinking, tools.schemas, several=tools.several, verbatim=formatted)
        guide = self._guides.make(given, prompt.thinking, tools)
        return self._prepared(prompt.token_ids, given, parser, guide=guide, outline=prompt.outline)

    def raw(
        self, prompt: str | Iterable[Any], settings: Mapping[str, Any], checkpoint: Checkpoint | None = None
    ) -> Prepared:
        token_ids, given = self.token_ids(prompt), _checked(settings)
        if for_chat := given.keys() & describe(ChatOptions).keys():
            raise RequestError(f"settings such as {min(for_chat)} need messages, not a raw prompt")
        guide = self._guides.make(given, False, ToolUse())
        return self._prepared(token_ids, given, None, guide=guide, checkpoint=checkpoint)

    def _prepared(self, token_ids: list[int], given: Settings, parser: ReplyParser | None, **task: Any) -> Prepared:
        sampling = self.sampling | {name: value for name, value in given.items() if name in describe(SamplingOptions)}
        request = Request(
            token_ids,
            on_finish=lambda _: None,
            max_tokens=given.get("max_tokens"),
            sampling=cast(SamplingOptions, sampling),
            logprobs=given.get("logprobs"),
            score_prompt=bool(given.get("score_prompt")),
            adapter=self.adapter(given.get("adapter")),
            **task,
        )
        stop_tokens = () if given.get("ignore_eos") else self.tokenizer.stop_tokens
        return request, ReplyReader(self.tokenizer, stop_tokens, given.get("stop") or (), parser)

    @cached_property
    def _encoder(self) -> "PromptEncoder":
        from deltaloom.chat.prompt import PromptEncoder  # Jinja is slow to import, and a raw prompt needs none.
        from deltaloom.chat.template import ChatTemplate

        if not self._template:
            raise RequestError(f"{self._name} has no chat template; give it one, or use a raw prompt")
        return PromptEncoder(ChatTemplate(self._template, self._template_tokens), self.tokenizer, self._context)


def integers(token_ids: Iterable[Any]) -> list[int]:
    if isinstance(token_ids, bytes | bytearray):
        raise RequestError("a prompt is text or token ids, not bytes; decode them first")
    try:
        return list(map(operator.index, token_ids))
    except TypeError:
        raise RequestError("token ids must be a list of integers") from None


def read_template(path: Path) -> str:
    try:
        template = path.read_text("utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise OptionError(f"cannot read the chat template {path}: {error}") from None
    # Any text is valid Jinja, so another kind of file would be every request's prompt.
    if "messages" not in template:
        raise OptionError(f"{path} is not a chat template: it never uses the variable messages")
    # Blanks that an editor left after the last block would end every prompt.
    return template.rstrip() if template.rstrip().endswith("%}") else template


def _checked(settings: Mapping[str, Any]) -> Settings:
    return cast(Settings, check_options(Settings, settings, RequestError))


def _default_sampling(source: ModelFiles) -> SamplingOptions:
    try:
        return cast(SamplingOptions, DEFAULT_SAMPLING | check_options(SamplingOptions, source.sampling, ModelError))
    except ModelError as error:
        raise ModelError(f"the sampling defaults in {source.name} cannot be used: {error}") from None
