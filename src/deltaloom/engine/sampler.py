"""Turns a request's sampling settings into the draw for each of its rows."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from deltaloom.backends.step import Draw, Edits
from deltaloom.engine.request import Guide
from deltaloom.errors import RequestError
from deltaloom.options import SamplingOptions

# Below this, a temperature or top-p leaves only the best token, and dividing by it could overflow float32.
NEGLIGIBLE = 1e-6


class Sampler:
    """`draws[i]` is for the token after the first i `drafts`, exactly as if they had been sampled.

    A missing setting is off.
    """

    def __init__(self, settings: SamplingOptions, prompt: Sequence[int], guide: Guide | None = None) -> None:
        top_p, seed = settings.get("top_p"), settings.get("seed")
        top_p = 1.0 if top_p is None else top_p
        temperature = settings.get("temperature") or 0.0
        self._repetition = settings.get("repetition_penalty") or 1.0
        self._presence = settings.get("presence_penalty") or 0.0
        self._frequency = settings.get("frequency_penalty") or 0.0
        self._bias = settings.get("logit_bias") or {}
        self._penalised = (self._repetition, self._presence, self._frequency) != (1, 0, 0)
        self._counts: Counter[int] = Counter()
        self._guide = guide

        repeated = dict.fromkeys(prompt if self._repetition != 1 else (), self._repetition)
        edited = list(repeated | dict(self._bias))
        edits = Edits(
            np.array(edited, np.int32),
            np.array([repeated.get(token, 1) for token in edited], np.float32),
            np.array([self._bias.get(token, 0) for token in edited], np.float32),
        )
        first = Draw(
            temperature if min(temperature, top_p) >= NEGLIGIBLE else 0.0,
            settings.get("top_k") or 0,
            top_p,
            settings.get("min_p") or 0.0,
            int.from_bytes(os.urandom(8)) if seed is None else seed,
            edits if edited else None,
            guide.mask() if guide else None,
        )
        self.draws = [first]
        self.drafts: list[int] = []

    def propose(self, token: int) -> bool:
        """Adds a draft, unless the guide forbids it or cannot go on from it. A guess never fails a request."""
        mask = self.draws[-1].mask
        if mask is not None and not mask[token // 32] >> token % 32 & 1:
            return False
        try:
            self.draws.append(self._after(self.draws[-1], token))
        except RequestError:
            return False
        self.drafts.append(token)
        return True

    def accept(self, drafts: int, token: int) -> None:
        """Keeps that many of the drafts, and the token that was sampled after them."""
        if rejected := self.drafts[drafts:]:
            self._counts.subtract(rejected if self._penalised else ())
            if self._guide:
                self._guide.rollback(len(rejected))
        self.draws, self.drafts = [self._after(self.draws[drafts], token)], []

    def _after(self, draw: Draw, token: int) -> Draw:
        if self._guide:
            self._guide.advance(token)
            try:
                draw = replace(draw, mask=self._guide.mask())
            except RequestError:
                self._guide.rollback(1)
                raise
        if self._penalised:
            self._counts[token] += 1
            bias = self._bias.get(token, 0.0) - self._presence - self._frequency * self._counts[token]
            draw = replace(draw, edits=(draw.edits or Edits.none()).setting(token, self._repetition, bias))
        return draw
