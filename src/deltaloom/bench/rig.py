"""What every workload runs on: one model, one set of options, and perhaps the peer."""

import random
from collections.abc import Callable
from pathlib import Path

from deltaloom.bench.peer import Peer
from deltaloom.engine.machine import usable_cores
from deltaloom.errors import OptionError
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.formats.locate import locate
from deltaloom.llm import LLM
from deltaloom.options import EngineOptions, check_options

Loader = Callable[[str, EngineOptions], LLM]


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
        self.checkpoint = open_checkpoint(self.path, quant=options.get("quant"))
        self.longest = min(options.get("context") or self.checkpoint.spec.max_context, self.checkpoint.spec.max_context)
        self.threads = options.get("threads") or usable_cores()
        self.peer = Peer(against, self.path, self.threads) if against else None
        self.random = random.Random()
        self._given = options
        self._loader = loader

    def options(self, context: int) -> EngineOptions:
        """The user's options, with one slot and this context where they set none."""
        return {"slots": 1, "context": context, **self._given, "threads": self.threads}

    def load(self, context: int) -> LLM:
        return self._loader(str(self.path), self.options(context))

    def fresh_tokens(self, count: int) -> list[int]:
        return self.random.choices(range(self.checkpoint.spec.vocab), k=count)
