"""The public Python API, which the command line uses too."""

import operator
import os
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

import numpy as np
from numpy.typing import NDArray

from deltaloom.backends.load import load_program
from deltaloom.backends.program import Progress, silent
from deltaloom.call import Call, receive
from deltaloom.chat.guide import Guides, is_formatted
from deltaloom.chat.messages import Message, ToolUse
from deltaloom.chat.parser import ReplyParser
from deltaloom.chat.reply import Piece, Reply, ReplyReader
from deltaloom.chat.tokens import refuse_far_too_long
from deltaloom.engine.checkpoint import Checkpoint
from deltaloom.engine.engine import Engine
from deltaloom.engine.fingerprint import fingerprint
from deltaloom.engine.request import Outcome, Request, Status, check_prompt, check_tokens
from deltaloom.engine.sizing import fit
from deltaloom.errors import ModelError, OptionError, RequestError
from deltaloom.formats.checkpoint import ModelFiles, open_checkpoint
from deltaloom.options import (
    LARGEST_BIAS,
    ChatOptions,
    EngineOptions,
    GenerationOptions,
    SamplingOptions,
    Settings,
    check_options,
    describe,
)

if TYPE_CHECKING:
    from deltaloom.chat.prompt import PromptEncoder

Tokens = Sequence[int] | NDArray[np.integer]

# For the settings that a model's files leave open. Small Qwen3.5 models ship none.
DEFAULT_SAMPLING = SamplingOptions(temperature=0.7, top_k=20, top_p=0.95)
DEFAULT_CACHE_SIZE = 8 << 30


class LLM:
    """A loaded model. It is thread-safe, and calls from several threads share steps.

    `model` is a GGUF file, a safetensors folder, a hub name or "demo". `deltaloom.options` lists the options.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        progress: Progress = silent,
        before_weights: Callable[["LLM"], object] = lambda _: None,
        **options: Unpack[EngineOptions],
    ) -> None:
        """`before_weights` may use `tokenize`, `chat_tokens` and `check_prompt`, to fail before the slow part."""
        if not isinstance(model, str | os.PathLike):
            raise ModelError(f"a model is a path or a name, not {type(model).__name__}")
        given = cast(EngineOptions, check_options(EngineOptions, options, OptionError))
        template = _read_template(Path(path)) if (path := given.get("chat_template")) else None
        source = open_checkpoint(os.fspath(model), quant=given.get("quant"), mtp=given.get("mtp"))
        spec, tensors = source.spec, source.tensors
        fitted = fit(spec, tensors, given)
        plan, capacity = fitted.plan, fitted.capacity
        disk = _disk(given, capacity.snapshots)
        self.name: str = source.name
        self.vocab: int = spec.vocab
        self.context: int = capacity.context
        self.slots: int = capacity.slots
        self.snapshots: int = capacity.snapshots
        self.threads: int = fitted.threads
        self.memory_bytes: int = fitted.memory.total_bytes
        self.sampling = _default_sampling(source)
        self._template = source.chat_template if template is None else template
        self._template_tokens = source.template_tokens
        self._tokenizer = source.load_tokenizer()
        self._guides = Guides(self._tokenizer, self.vocab)
        before_weights(self)

        program = load_program(fitted.device, plan, tensors, self.threads, progress, fitted.compiler_bytes)
        identify = partial(fingerprint, spec, tensors, plan, program.numerics)
        self._engine = Engine(program, plan, capacity, identify, disk, fitted.drafting)
        self._finalizer = weakref.finalize(self, self._engine.close)  # Also runs when the interpreter exits.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the model. Requests in flight, and any later ones, raise `RequestError`."""
        self._finalizer()

    def tokenize(self, text: str) -> list[int]:
        """The ids of a raw prompt: control tokens in it are recognised, and any BOS that the model wants is added."""
        if not isinstance(text, str):
            raise RequestError(f"only a string can be tokenised, not {type(text).__name__}")
        token_ids, bos = self._tokenizer.encode(text), self._tokenizer.bos
        return token_ids if bos is None or token_ids[:1] == [bos] else [bos, *token_ids]

    def detokenize(self, token_ids: Tokens) -> str:
        checked = _integers(token_ids)
        check_tokens(checked, self.vocab)
        return self._tokenizer.decode(checked)

    def token_bytes(self, token: int) -> bytes:
        """What a token stands for, which may be part of a character."""
        (checked,) = _integers([token])
        check_tokens([checked], self.vocab)
        return self._tokenizer.vocabulary.token_bytes(checked)

    def chat_tokens(self, messages: Sequence[Message], **settings: Unpack[Settings]) -> list[int]:
        """The ids of the prompt that `chat` would use."""
        return self._encoder.encode(messages, _checked(settings)).token_ids

    def check_prompt(self, prompt: str | Tokens) -> None:
        """Raises the `RequestError` that `generate` would, for a prompt that is empty, too long or out of range."""
        check_prompt(self._token_ids(prompt), self.context, self.vocab, room=1)

    def logits(self, prompt: str | Tokens) -> NDArray[np.float32]:
        """The logits after each token of the prompt, of shape [tokens, vocab]."""
        token_ids = self._token_ids(prompt)
        check_prompt(token_ids, self.context, self.vocab, room=0)
        logits = np.empty((len(token_ids), self.vocab), np.float32)
        self._complete(token_ids, logits=logits)
        return logits

    def checkpoint(self, prompt: str | Tokens) -> Checkpoint:
        """The model's state after a raw prompt, to save or to fork. Only what is not cached is computed."""
        checkpoint = self._complete(self._token_ids(prompt), capture=True).checkpoint
        assert checkpoint
        return checkpoint

    def fork(self, checkpoint: Checkpoint, more: str | Tokens, **options: Unpack[GenerationOptions]) -> Reply:
        """`generate` for the checkpoint's tokens followed by `more`, without computing the former."""
        if not isinstance(checkpoint, Checkpoint):
            raise RequestError(f"only a Checkpoint can be forked, not {type(checkpoint).__name__}")
        added = self._tokenizer.encode(more) if isinstance(more, str) else _integers(more)
        return self._prepare_raw([*checkpoint.token_ids, *added], options, checkpoint).reply()

    def generate(self, prompt: str | Tokens, **options: Unpack[GenerationOptions]) -> Reply:
        """Continues a raw prompt. All of the output is text."""
        return self._prepare_raw(self._token_ids(prompt), options).reply()

    def chat(self, messages: Sequence[Message], **settings: Unpack[Settings]) -> Reply:
        """The assistant's next turn."""
        return self._prepare_chat(messages, settings).reply()

    def stream(
        self, prompt: str | Tokens | Sequence[Message], **settings: Unpack[Settings]
    ) -> Generator[Piece, None, None]:
        """`generate` for a prompt or `chat` for messages, as a piece for each token and a last one with the reply.

        Work starts when the first piece is asked for. Closing or dropping the generator cancels it.
        """
        return self.prepare(prompt, **settings).pieces()

    def prepare(self, prompt: str | Tokens | Sequence[Message], **settings: Unpack[Settings]) -> Call:
        """Does all that can refuse a request, on this thread, and runs nothing."""
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            return self._prepare_chat(cast(Sequence[Message], prompt), settings)
        return self._prepare_raw(self._token_ids(prompt), settings)

    def status(self) -> Status:
        return self._engine.status()

    @cached_property
    def _encoder(self) -> "PromptEncoder":
        from deltaloom.chat.prompt import PromptEncoder  # Jinja is slow to import, and a raw prompt needs none.
        from deltaloom.chat.template import ChatTemplate

        if not self._template:
            raise RequestError(f"{self.name} has no chat template; give it one, or use a raw prompt")
        return PromptEncoder(ChatTemplate(self._template, self._template_tokens), self._tokenizer, self.context)

    def _token_ids(self, prompt: str | Iterable[Any]) -> list[int]:
        if not isinstance(prompt, str):
            return _integers(prompt)
        refuse_far_too_long(prompt, self._tokenizer, self.context)
        return self.tokenize(prompt)

    def _prepare_chat(self, messages: Sequence[Message], settings: Settings) -> Call:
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
        return self._call(prompt.token_ids, given, parser, guide=guide, outline=prompt.outline)

    def _prepare_raw(
        self, token_ids: list[int], settings: GenerationOptions, checkpoint: Checkpoint | None = None
    ) -> Call:
        given = _checked(settings)
        if for_chat := given.keys() & describe(ChatOptions).keys():
            raise RequestError(f"settings such as {min(for_chat)} need messages, not a raw prompt")
        guide = self._guides.make(given, False, ToolUse())
        return self._call(token_ids, given, None, guide=guide, checkpoint=checkpoint)

    def _call(self, token_ids: list[int], given: Settings, parser: ReplyParser | None, **task: Any) -> Call:
        sampling = self.sampling | {name: value for name, value in given.items() if name in describe(SamplingOptions)}
        request = Request(
            token_ids,
            on_finish=lambda _: None,
            max_tokens=given.get("max_tokens"),
            sampling=cast(SamplingOptions, sampling),
            logprobs=given.get("logprobs"),
            score_prompt=bool(given.get("score_prompt")),
            **task,
        )
        self._engine.check(request)
        stop_tokens = () if given.get("ignore_eos") else self._tokenizer.stop_tokens
        return Call(request, ReplyReader(self._tokenizer, stop_tokens, given.get("stop") or (), parser), self._submit)

    def _submit(self, request: Request) -> None:
        """A call holds this method, and so keeps the model from being collected."""
        self._engine.submit(request)

    def _complete(self, token_ids: list[int], **task: Any) -> Outcome:
        """Runs a request that generates nothing."""
        events: SimpleQueue[Outcome | Exception] = SimpleQueue()
        request = Request(token_ids, events.put, max_tokens=0, **task)
        try:
            self._submit(request)
            return receive(events)
        finally:
            request.cancel()


def _checked(settings: Mapping[str, Any]) -> Settings:
    return cast(Settings, check_options(Settings, settings, RequestError))


def _integers(token_ids: Iterable[Any]) -> list[int]:
    if isinstance(token_ids, bytes | bytearray):
        raise RequestError("a prompt is text or token ids, not bytes; decode them first")
    try:
        return list(map(operator.index, token_ids))
    except TypeError:
        raise RequestError("token ids must be a list of integers") from None


def _disk(given: EngineOptions, snapshots: int) -> tuple[Path, int] | None:
    if not (folder := given.get("cache_dir")):
        return None
    if not snapshots:
        raise OptionError("a cache folder is written from snapshots, and there are none; allow some, or more memory")
    return Path(folder).expanduser(), int(given.get("cache_size") or DEFAULT_CACHE_SIZE)


def _default_sampling(source: ModelFiles) -> SamplingOptions:
    try:
        return cast(SamplingOptions, DEFAULT_SAMPLING | check_options(SamplingOptions, source.sampling, ModelError))
    except ModelError as error:
        raise ModelError(f"the sampling defaults in {source.name} cannot be used: {error}") from None


def _read_template(path: Path) -> str:
    try:
        return path.read_text("utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise OptionError(f"cannot read the chat template {path}: {error}") from None
