"""What every workload runs on: one model, one set of options, and perhaps the peer."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from random import Random

from deltaloom.bench.client import Serving
from deltaloom.bench.peer import Peer
from deltaloom.bench.served import serve
from deltaloom.errors import OptionError
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.formats.locate import expanded, locate
from deltaloom.formats.tokenizer import Tokenizer
from deltaloom.llm import LLM
from deltaloom.machine import usable_cores
from deltaloom.options import Drafter, EngineOptions, GenerationOptions
from deltaloom.options.checks import check_options

Loader = Callable[[str, EngineOptions], LLM]

WORDS = ("red", "fox", "key", "map", "cave", "story", "name", "day")


def greedy(max_tokens: int | None = None) -> GenerationOptions:
    return {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}


def load_silently(model: str, options: EngineOptions) -> LLM:
    return LLM(model, **options)


class Rig:
    """Checks the model, the options and the peer, and loads no weights until a workload asks."""

    def __init__(
        self, model: str, options: EngineOptions, against: Path | None = None, loader: Loader = load_silently
    ) -> None:
        check_options(EngineOptions, options, OptionError)
        if against and (options.get("quant") or options.get("chat_template")):
            raise OptionError("--against runs one file as it is in both engines, so drop --quant and --chat-template")
        self.name, self.path = locate(model)
        if against and self.path.is_dir():
            raise OptionError(f"--against needs a GGUF file, which llama.cpp can read too, but {model} is safetensors")
        self.checkpoint = open_checkpoint(self.path, quant=options.get("quant"), mtp=options.get("mtp"))
        self.longest = min(options.get("context") or self.checkpoint.spec.max_context, self.checkpoint.spec.max_context)
        self.threads = options.get("threads") or usable_cores()
        self.slots = options.get("slots")
        self.kv = options.get("kv") or "f16"
        self.cache_dir = expanded(folder) if (folder := options.get("cache_dir")) else None
        self.has_template = bool(options.get("chat_template") or self.checkpoint.chat_template)
        self.peer = Peer(against, self.path, self.threads, self.kv, self.checkpoint.sidecar) if against else None
        self.random = Random()
        self._given = options.copy()
        self._given.pop("cache_dir", None)  # Only the workload that is about the disk may read or fill it.
        self._draft, self.drafter = self._given.pop("draft", None), self._given.pop("drafter", None)
        self._loader = loader

    def options(self, context: int, slots: int = 1) -> EngineOptions:
        """The user's options, with this context and these slots where they set none, and with drafting off."""
        return {"slots": slots, "context": context, **self._given, "threads": self.threads, "draft": "off"}

    def as_given(self) -> EngineOptions:
        """The user's options alone. By default the engine drafts, and takes the context and the slots that fit."""
        return {**self._given, "draft": self._draft, "drafter": self.drafter}

    def load(self, context: int, slots: int = 1, cache_dir: str | None = None, drafter: Drafter | None = None) -> LLM:
        """With a `drafter`, it drafts as deep as the user's options say."""
        options: EngineOptions = {**self.options(context, slots), **self._drafts(drafter), "cache_dir": cache_dir}
        return self._loader(str(self.path), options)

    def serve(self, context: int, slots: int = 1, drafter: Drafter | None = None) -> Serving:
        """`load`, in a `deltaloom serve` process."""
        return serve(self.path, self.options(context, slots) | self._drafts(drafter))

    def serve_as_given(self) -> Serving:
        return serve(self.path, self.as_given())

    def fresh_tokens(self, count: int) -> list[int]:
        return self.random.choices(range(self.checkpoint.spec.vocab), k=count)

    def fresh_text(self, tokens: int) -> str:
        token_ids = self.tokenizer.encode(" ".join(self.random.choices(WORDS, k=tokens)))
        return self.tokenizer.decode(token_ids[:tokens])

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.checkpoint.load_tokenizer()

    def _drafts(self, drafter: Drafter | None) -> EngineOptions:
        return {"draft": self._draft, "drafter": drafter} if drafter else {}
