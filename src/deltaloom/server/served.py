"""A model as it is served: what is checked and prepared at the start, and what is announced."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from deltaloom.errors import OptionError, RequestError
from deltaloom.llm import LLM
from deltaloom.options.text import size_text


@dataclass(frozen=True)
class Served:
    name: str
    context: int
    slots: int
    threads: int
    memory_bytes: int
    adapters: tuple[str, ...]

    @classmethod
    def of(cls, llm: LLM) -> Self:
        return cls(llm.name, llm.context, llm.slots, llm.threads, llm.memory_bytes, llm.adapters)

    def banner(self, url: str, replicas: int | None) -> str:
        sizes = f"context: {self.context:,} tokens | slots: {self.slots} | memory: {size_text(self.memory_bytes)}"
        if replicas:
            sizes = f"replicas: {replicas}, each with threads: {self.threads} | {sizes}"
        banner = f"Serving {self.name} at {url} | {sizes}"
        if self.adapters:
            banner += f"\nA request gets an adapter by giving its name as the model: {', '.join(self.adapters)}"
        return banner


def check_model(llm: LLM) -> None:
    """A template that is not Jinja stops the start. A model with none can still serve completions."""
    if llm.name in llm.adapters:
        raise OptionError(f"an adapter cannot be served under the model's own name, {llm.name}; name it with NAME=DIR")
    with suppress(RequestError):
        llm.chat_tokens([{"role": "user", "content": "?"}])


def warm_up(llm: LLM) -> None:
    """A model's first grammar would hold up every stream for a second."""
    with suppress(RequestError):
        llm.prepare([0], regex="a")
