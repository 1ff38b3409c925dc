"""The one request that every dialect becomes, and the way back."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from deltaloom.chat.reply import Piece, Reply
from deltaloom.server.failures import ApiError

Json = dict[str, Any]  # In an answer, any iterable stands for an array.
Event = Json | str  # The data of a server-sent event. One with a "type" is named after it.


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class Writer(ABC):
    """Writes one answer, either `whole` or as `opening`, pieces and pings, and then `closing` or `failure`.

    `prompts` and `replies` have an entry for each choice, and `index` counts those.
    """

    @abstractmethod
    def whole(self, prompts: Sequence[Sequence[int]], replies: Sequence[Reply]) -> Json: ...

    @abstractmethod
    def opening(self, prompts: Sequence[Sequence[int]]) -> Iterable[Event]: ...

    @abstractmethod
    def piece(self, index: int, piece: Piece) -> Iterable[Event]: ...

    @abstractmethod
    def ping(self) -> Iterable[Event]:
        """Events that add nothing. A comment will not do: some clients' idle timers never see one."""

    @abstractmethod
    def closing(self, replies: Sequence[Reply]) -> Iterable[Event]: ...

    @abstractmethod
    def failure(self, error: ApiError) -> Iterable[Event]: ...


@dataclass(frozen=True)
class Job:
    """`copies` choices for each prompt, which is text, token ids or messages. `settings` are for `LLM.prepare`."""

    prompts: Sequence[Any]
    settings: Mapping[str, Any]
    writer: Writer
    stream: bool
    copies: int = 1
    skipped_tools: Sequence[str] = ()  # The types of those that only the API's own host could run.
    echo: bool = False

    @property
    def bulky(self) -> bool:
        """Its answer can take so long to write that other clients would notice."""
        return self.echo or self.settings.get("logprobs") is not None

    def choices(self) -> Iterable[tuple[Any, Mapping[str, Any]]]:
        """A prompt and its settings for each choice. Copies of a seeded request count up from its seed."""
        seed = self.settings.get("seed")
        for prompt in self.prompts:
            for copy in range(self.copies):
                yield prompt, self.settings if seed is None else {**self.settings, "seed": seed + copy}
