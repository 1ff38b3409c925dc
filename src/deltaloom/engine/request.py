"""What the engine is asked, and what it answers."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from deltaloom.engine.checkpoint import Checkpoint
from deltaloom.engine.policy import Outline
from deltaloom.errors import RequestError
from deltaloom.options import SamplingOptions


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
    finish_reason: Literal["stop", "length", "cancelled"]
    usage: Usage
    timings: Timings
    checkpoint: Checkpoint | None = None


@dataclass(eq=False)
class Request:
    """A prompt to continue. The callbacks run on the engine's thread between steps, so they must be quick.

    `on_token` gets each new token before the model reads it, and returns True to stop there. `on_finish` is called
    last, and once. A request with `logits`, an array of shape [len(prompt), vocab], fills it and generates nothing.
    One with `capture` generates nothing either, and its outcome has a checkpoint of the prompt. `checkpoint` is of a
    prefix of the prompt, to start from.
    """

    prompt: Sequence[int]
    on_finish: Callable[[Outcome | Exception], object]
    on_token: Callable[[int], bool] = lambda _: False
    max_tokens: int | None = None
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    logits: NDArray[np.float32] | None = None
    outline: Outline = field(default_factory=Outline)
    checkpoint: Checkpoint | None = None
    capture: bool = False
    cancelled: bool = False

    def cancel(self) -> None:
        """Frees the request's slot before the next step. Any thread may call it, at any time."""
        self.cancelled = True


def check_prompt(prompt: Collection[int], context: int, vocab: int, room: int) -> None:
    """`room` is the number of tokens that must fit after the prompt."""
    if not prompt:
        raise RequestError("the prompt is empty")
    if len(prompt) + room > context:
        fault = "is longer than" if len(prompt) > context else "leaves no room for an answer in"
        raise RequestError(
            f"the prompt of {len(prompt)} tokens {fault} the context of {context}; shorten it or raise the context"
        )
    check_tokens(prompt, vocab)


def check_tokens(tokens: Collection[int], vocab: int) -> None:
    for token in min(tokens, default=0), max(tokens, default=0):
        if not 0 <= token < vocab:
            raise RequestError(f"the token id {token} is out of range; ids go from 0 to {vocab - 1}")
