"""The public Python API, which the command line uses too."""

import operator
import os
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from functools import cached_property, partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

import numpy as np
from numpy.typing import NDArray

from deltaloom.backends.load import load_program
from deltaloom.backends.program import Progress, silent
from deltaloom.chat.messages import Message, Tool
from deltaloom.chat.parser import ReplyParser
from deltaloom.chat.reply import Piece, Reply, ReplyReader
from deltaloom.engine.checkpoint import Checkpoint
from deltaloom.engine.engine import Engine
from deltaloom.engine.fingerprint import fingerprint
from deltaloom.engine.policy import Outline
from deltaloom.engine.request import Outcome, Request, check_prompt, check_tokens
from deltaloom.engine.sizing import fit
from deltaloom.errors import ModelError, OptionError, RequestError
from deltaloom.formats.checkpoint import ModelFiles, open_checkpoint
from deltaloom.options import EngineOptions, GenerationOptions, SamplingOptions, check_options

if TYPE_CHECKING:
    from deltaloom.chat.prompt import Prompt, PromptEncoder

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
        before_weights(self)

        program = load_program(fitted.device, plan, tensors, self.threads, progress, fitted.compiler_bytes)
        identify = partial(fingerprint, spec, tensors, plan, program.numerics)
        self._engine = Engine(program, plan, capacity, identify, disk)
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

    def chat_tokens(
        self, messages: Sequence[Message], *, think: bool | None = None, tools: Sequence[Tool] | None = None
    ) -> list[int]:
        """The ids of the prompt that `chat` would use."""
        return self._encoder.encode(messages, tools, think).token_ids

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
        return _whole(self._answer([*checkpoint.token_ids, *added], options, checkpoint=checkpoint))

    def generate(self, prompt: str | Tokens, **options: Unpack[GenerationOptions]) -> Reply:
        """Continues a raw prompt. All of the output is text."""
        return _whole(self._answer(self._token_ids(prompt), options))

    def chat(
        self,
        messages: Sequence[Message],
        *,
        think: bool | None = None,
        tools: Sequence[Tool] | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Reply:
        """The assistant's next turn. `think=None` leaves thinking to the model's template."""
        return _whole(self._answer(self._encoder.encode(messages, tools, think), options))

    def stream(
        self,
        prompt: str | Tokens | Sequence[Message],
        *,
        think: bool | None = None,
        tools: Sequence[Tool] | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Generator[Piece, None, None]:
        """`generate` for a prompt or `chat` for messages, as a piece for each token and a last one with the reply.

        Work starts when the first piece is asked for. Closing or dropping the generator cancels it.
        """
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            messages = cast(Sequence[Message], prompt)
            return self._answer(self._encoder.encode(messages, tools, think), options, streamed=True)
        if think is not None or tools:
            raise RequestError("think and tools need messages, not a raw prompt")
        return self._answer(self._token_ids(prompt), options, streamed=True)

    @cached_property
    def _encoder(self) -> "PromptEncoder":
        from deltaloom.chat.prompt import PromptEncoder  # Jinja is slow to import, and a raw prompt needs none.
        from deltaloom.chat.template import ChatTemplate

        if not self._template:
            raise RequestError(f"{self.name} has no chat template; give it one, or use a raw prompt")
        return PromptEncoder(ChatTemplate(self._template, self._template_tokens), self._tokenizer)

    def _token_ids(self, prompt: str | Iterable[Any]) -> list[int]:
        return self.tokenize(prompt) if isinstance(prompt, str) else _integers(prompt)

    def _complete(self, token_ids: list[int], **task: Any) -> Outcome:
        """Runs a request that generates nothing."""
        events: SimpleQueue[Outcome | Exception] = SimpleQueue()
        (outcome,) = self._events(Request(token_ids, events.put, max_tokens=0, **task), events)
        assert isinstance(outcome, Outcome)
        return outcome

    def _answer(
        self,
        prompt: "list[int] | Prompt",
        options: GenerationOptions,
        *,
        streamed: bool = False,
        checkpoint: Checkpoint | None = None,
    ) -> Generator[Piece, None, None]:
        """Checks the request now, and runs it when iterated. Unless `streamed`, the caller sleeps until the end."""
        if isinstance(prompt, list):
            token_ids, outline, parser = prompt, Outline(), None
        else:
            token_ids, outline, parser = prompt.token_ids, prompt.outline, ReplyParser(prompt.thinking, prompt.schemas)
        given = check_options(GenerationOptions, options, RequestError)
        stop_tokens = () if given.pop("ignore_eos", False) else self._tokenizer.stop_tokens
        reader = ReplyReader(self._tokenizer, stop_tokens, given.pop("stop", ()), parser)
        events: SimpleQueue[Piece | Outcome | Exception] = SimpleQueue()

        def on_token(token: int, _: object) -> bool:
            piece = reader.push(token)
            if streamed:
                events.put(piece)
            return reader.stopped

        max_tokens = given.pop("max_tokens", None)
        sampling = cast(SamplingOptions, self.sampling | given)
        request = Request(token_ids, events.put, on_token, max_tokens, sampling, outline=outline, checkpoint=checkpoint)
        self._engine.check(request)
        return _pieces(self._events(request, events), reader)

    def _events(self, request: Request, events: SimpleQueue[Any]) -> Generator[Piece | Outcome, None, None]:
        """Yields a request's pieces, then its outcome. However the caller leaves, the request's slot is freed."""
        try:
            self._engine.submit(request)
            while isinstance(event := _next_event(events), Piece):
                yield event
            if isinstance(event, Exception):
                raise event
            yield event
        finally:
            request.cancel()


def _pieces(events: Generator[Piece | Outcome, None, None], reader: ReplyReader) -> Generator[Piece, None, None]:
    with closing(events):
        for event in events:
            yield event if isinstance(event, Piece) else reader.finish(event)


def _next_event(events: SimpleQueue[Any]) -> Any:
    """Wakes now and then: an endless wait misses a Ctrl-C that comes just before it, and on Windows any."""
    while True:
        with suppress(Empty):
            return events.get(timeout=0.2)


def _whole(pieces: Iterable[Piece]) -> Reply:
    (last,) = pieces
    assert last.reply
    return last.reply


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
