"""What the engine is asked, and what it answers."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from deltaloom.engine.adapters import UNADAPTED, Adaptation
from deltaloom.engine.checkpoint import Checkpoint
from deltaloom.engine.policy import Outline
from deltaloom.engine.scores import Score
from deltaloom.errors import ContextError, RequestError
from deltaloom.options import SamplingOptions
from deltaloom.plan.cost import Cost

Reason = Literal["stop", "length", "cancelled"]


class Guide(Protocol):
    """Limits the tokens that a request may produce. It advances over drafts too, and takes back the wrong ones.

    At a dead end it raises `RequestError`, and stays as it was.
    """

    def mask(self) -> NDArray[np.int32] | None:
        """A bit for each token that may come next, 32 to a word, or None for all. Later calls leave it as it is."""

    def advance(self, token: int) -> None:
        """Moves past a token that the last mask allowed."""

    def rollback(self, count: int) -> None:
        """Takes back that many advances."""


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(frozen=True)
class Timings:
    """A request's wait for a slot, the time from there to its first token, and from that token to its last."""

    queue_seconds: float
    prefill_seconds: float
    decode_seconds: float


@dataclass(frozen=True)
class Outcome:
    """`token_ids` includes the token that stopped the request."""

    token_ids: list[int]
    finish_reason: Reason
    usage: Usage
    timings: Timings
    cost: Cost
    prompt_scores: list[Score] = field(default_factory=list)  # Of each token but the first.
    checkpoint: Checkpoint | None = None


@dataclass(eq=False)
class Request:
    """A prompt to continue. The callbacks run on the engine's thread between steps, so they must be quick.

    `on_token` gets each new token before it enters the model's state, and returns True to stop there. `on_finish` is
    called last, and once. With `max_tokens` 0, only the prompt is computed.
    """

    prompt: Sequence[int]
    on_finish: Callable[[Outcome | Exception], object]
    on_token: Callable[[int, Score | None], bool] = lambda *_: False
    max_tokens: int | None = None
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    guide: Guide | None = None
    on_progress: Callable[[int, int], object] = lambda *_: None  # The prompt's tokens that are done, and all of them.
    logprobs: int | None = None  # Gives each new token a score, with this many alternatives.
    score_prompt: bool = False
    logits: NDArray[np.float32] | None = None  # Of shape [len(prompt), vocab], to be filled.
    outline: Outline = field(default_factory=Outline)
    checkpoint: Checkpoint | None = None  # Of a prefix of the prompt, to start from.
    capture: bool = False  # Gives the outcome a checkpoint of all that was computed.
    adapter: Adaptation = UNADAPTED
    cancelled: bool = False

    def cancel(self) -> None:
        """Frees the request's slot before the next step. Any thread may call it, at any time."""
        self.cancelled = True


@dataclass(frozen=True)
class Status:
    """An engine's load at one moment. Snapshots and running requests share the pages."""

    running: int
    waiting: int
    pages_used: int
    pages: int
    snapshots_used: int
    snapshots: int
    alive: bool


def check_prompt(prompt: Collection[int], context: int, vocab: int, room: int) -> None:
    """`room` is the number of tokens that must fit after the prompt."""
    if not prompt:
        raise RequestError("the prompt is empty")
    if len(prompt) + room > context:
        fault = "is longer than" if len(prompt) > context else "leaves no room for an answer in"
        raise ContextError(
            f"the prompt of {len(prompt)} tokens {fault} the context of {context}; shorten it or raise the context"
        )
    check_tokens(prompt, vocab)


def check_tokens(tokens: Collection[int], vocab: int) -> None:
    for token in min(tokens, default=0), max(tokens, default=0):
        if not 0 <= token < vocab:
            raise RequestError(f"the token id {token} is out of range; ids go from 0 to {vocab - 1}")
