"""The public Python API, which the command line uses too."""

import os
import weakref
from collections.abc import Callable, Generator, Sequence
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self, Unpack, cast

import numpy as np
from numpy.typing import NDArray

from deltaloom.backends.backend import load_program
from deltaloom.backends.timeline import Timeline
from deltaloom.call import Call, receive
from deltaloom.chat.messages import Message
from deltaloom.chat.reply import Piece, Reply
from deltaloom.engine.adapters import load_adapters
from deltaloom.engine.checkpoint import Checkpoint
from deltaloom.engine.engine import Engine
from deltaloom.engine.fingerprint import fingerprint
from deltaloom.engine.request import Outcome, Request, Status, check_prompt, check_tokens
from deltaloom.engine.sizing import Fit, fit, fit_cpu_instead
from deltaloom.errors import DeviceError, ModelError, OptionError, RequestError
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.options import EngineOptions, RawSettings, Settings
from deltaloom.options.checks import check_options
from deltaloom.plan.cost import Cost
from deltaloom.preparer import Prepared, Preparer, integers, read_template
from deltaloom.progress import Progress, silent

Tokens = Sequence[int] | NDArray[np.integer]

DEFAULT_CACHE_SIZE = 8 << 30


class LLM:
    """A loaded model. It is thread-safe, and calls from several threads share steps.

    `model` is a GGUF file, a safetensors folder, a hub name or "demo". `deltaloom.options` lists the options.
    A request uses the first of any `adapters`, unless its `adapter` names another, or is "none".
    """

    context: int
    slots: int
    snapshots: int
    threads: int
    memory_bytes: int
    adapters: tuple[str, ...]

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        progress: Progress = silent,
        before_weights: Callable[["LLM"], object] = lambda _: None,
        **options: Unpack[EngineOptions],
    ) -> None:
        """`before_weights` may use `tokenize`, `chat_tokens` and `check_prompt`, to fail before the slow part.

        It is called again if `auto` cannot load the model on a GPU and takes the CPU, where the context may differ.
        """
        if not isinstance(model, str | os.PathLike):
            raise ModelError(f"a model is a path or a name, not {type(model).__name__}")
        given = cast(EngineOptions, check_options(EngineOptions, options, OptionError))
        template = read_template(Path(path)) if (path := given.get("chat_template")) else None
        source = open_checkpoint(os.fspath(model), quant=given.get("quant"), mtp=given.get("mtp"))
        spec, tensors = source.spec, source.tensors
        self.name: str = source.name
        self.vocab: int = spec.vocab

        def start(fitted: Fit) -> Engine:
            plan, capacity = fitted.plan, fitted.capacity
            disk = _disk(given, capacity.snapshots)
            self.context, self.slots, self.snapshots = capacity.context, capacity.slots, capacity.snapshots
            self.threads, self.memory_bytes = fitted.threads, fitted.memory.total_bytes
            weights, adapters = load_adapters(fitted.adapters, fitted.base, spec, tensors)
            self.adapters, self._preparer = tuple(adapters), Preparer(source, self.context, template, adapters)
            self._tokenizer, self.sampling = self._preparer.tokenizer, self._preparer.sampling
            before_weights(self)
            program = load_program(fitted.device, plan, weights, self.threads, progress, fitted.compiler_bytes)
            identify = partial(fingerprint, spec, tensors, fitted.base, program.numerics)
            ranks = [adapter.ranks for adapter in fitted.adapters]
            return Engine(program, fitted.base, capacity, identify, disk, fitted.drafting, fitted.most_effort, ranks)

        chosen, refusal = fit(spec, tensors, given), ""
        try:
            self._engine = start(chosen)
        except DeviceError as error:
            if not chosen.card or given.get("device") == chosen.device:
                raise
            refusal = str(error)
        if refusal:  # Only now, as the error's frames held on to the GPU's memory.
            self._engine = start(fit_cpu_instead(spec, tensors, given, refusal))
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
        return self._preparer.tokenize(text)

    def detokenize(self, token_ids: Tokens) -> str:
        checked = integers(token_ids)
        check_tokens(checked, self.vocab)
        return self._tokenizer.decode(checked)

    def token_bytes(self, token: int) -> bytes:
        """What a token stands for, which may be part of a character."""
        (checked,) = integers([token])
        check_tokens([checked], self.vocab)
        return self._tokenizer.vocabulary.token_bytes(checked)

    def chat_tokens(self, messages: Sequence[Message], **settings: Unpack[Settings]) -> list[int]:
        """The ids of the prompt that `chat` would use."""
        return self._preparer.chat_tokens(messages, settings)

    def check_prompt(self, prompt: str | Tokens | Sequence[Message], **settings: Unpack[Settings]) -> None:
        """Raises the `RequestError` that `stream` would for a prompt, its template or its grammar."""
        request, _ = self._preparer.either(prompt, settings)
        check_prompt(request.prompt, self.context, self.vocab, room=int(request.max_tokens != 0))

    def logits(self, prompt: str | Tokens, *, adapter: str | None = None) -> NDArray[np.float32]:
        """The logits after each token of the prompt, of shape [tokens, vocab]."""
        token_ids = self._preparer.token_ids(prompt)
        check_prompt(token_ids, self.context, self.vocab, room=0)
        logits = np.empty((len(token_ids), self.vocab), np.float32)
        self._complete(token_ids, adapter, logits=logits)
        return logits

    def checkpoint(self, prompt: str | Tokens, *, adapter: str | None = None) -> Checkpoint:
        """The model's state after a raw prompt, to save or to fork. Only what is not cached is computed."""
        checkpoint = self._complete(self._preparer.token_ids(prompt), adapter, capture=True).checkpoint
        assert checkpoint
        return checkpoint

    def fork(self, checkpoint: Checkpoint, more: str | Tokens, **options: Unpack[RawSettings]) -> Reply:
        """`generate` for the checkpoint's tokens and then `more`, computing only that. The adapter must be the same."""
        if not isinstance(checkpoint, Checkpoint):
            raise RequestError(f"only a Checkpoint can be forked, not {type(checkpoint).__name__}")
        added = self._tokenizer.encode(more) if isinstance(more, str) else integers(more)
        return self._call(self._preparer.raw([*checkpoint.token_ids, *added], options, checkpoint)).reply()

    def generate(self, prompt: str | Tokens, **options: Unpack[RawSettings]) -> Reply:
        """Continues a raw prompt. All of the output is text."""
        return self._call(self._preparer.raw(prompt, options)).reply()

    def chat(self, messages: Sequence[Message], **settings: Unpack[Settings]) -> Reply:
        """The assistant's next turn."""
        return self._call(self._preparer.chat(messages, settings)).reply()

    def stream(
        self, prompt: str | Tokens | Sequence[Message], **settings: Unpack[Settings]
    ) -> Generator[Piece, None, None]:
        """`generate` for a prompt or `chat` for messages, as a piece for each token and a last one with the reply.

        Work starts when the first piece is asked for. Closing or dropping the generator cancels it.
        """
        return self.prepare(prompt, **settings).pieces()

    def prepare(self, prompt: str | Tokens | Sequence[Message], **settings: Unpack[Settings]) -> Call:
        """Does all that can refuse a request, on this thread, and runs nothing."""
        return self._call(self._preparer.either(prompt, settings))

    def status(self) -> Status:
        return self._engine.status()

    def cost(self) -> Cost:
        """The sum over all requests that have ended, in whatever way. It is a copy."""
        return self._engine.cost()

    def time_kernels(self, work: Callable[[], object]) -> Timeline:
        """What `deltaloom profile` reads. `work` must wait for its calls, and no others may be in flight."""
        return self._engine.time(work)

    def _call(self, prepared: Prepared) -> Call:
        request, reader = prepared
        self._engine.check(request)
        return Call(request, reader, self._submit)

    def _submit(self, request: Request) -> None:
        """A call holds this method, and so keeps the model from being collected."""
        self._engine.submit(request)

    def _complete(self, token_ids: list[int], adapter: str | None, **task: Any) -> Outcome:
        """Runs a request that generates nothing."""
        events: SimpleQueue[Outcome | Exception] = SimpleQueue()
        request = Request(token_ids, events.put, max_tokens=0, adapter=self._preparer.adapter(adapter), **task)
        try:
            self._submit(request)
            return receive(events)
        finally:
            request.cancel()


def _disk(given: EngineOptions, snapshots: int) -> tuple[Path, int] | None:
    if not (folder := given.get("cache_dir")):
        return None
    if not snapshots:
        raise OptionError("a cache folder is written from snapshots, and there are none; allow some, or more memory")
    return Path(folder).expanduser(), int(given.get("cache_size") or DEFAULT_CACHE_SIZE)
