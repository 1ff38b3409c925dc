"""Turns a request's sampling settings into the draw for each of its steps."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from deltaloom.backends.step import Draw, Edits
from deltaloom.options import SamplingOptions

# Below this, a temperature or top-p leaves only the best token, and dividing by it could overflow float32.
NEGLIGIBLE = 1e-6


class Sampler:
    """`draw` is for the sequence's next token, and is valid until `accept` is called. A missing setting is off.

    Each edited token has one row in the arrays below, so a new token changes or adds one row and no more.
    """

    def __init__(self, settings: SamplingOptions, prompt: Sequence[int], room: int) -> None:
        """`room` is the most tokens that will be accepted."""
        top_p, seed = settings.get("top_p"), settings.get("seed")
        top_p = 1.0 if top_p is None else top_p
        temperature = settings.get("temperature") or 0.0
        self.draw = Draw(
            temperature if min(temperature, top_p) >= NEGLIGIBLE else 0.0,
            settings.get("top_k") or 0,
            top_p,
            settings.get("min_p") or 0.0,
            int.from_bytes(os.urandom(8)) if seed is None else seed,
        )
        self._repetition = settings.get("repetition_penalty") or 1.0
        self._presence = settings.get("presence_penalty") or 0.0
        self._frequency = settings.get("frequency_penalty") or 0.0
        self._bias = settings.get("logit_bias") or {}
        self._penalised = (self._repetition, self._presence, self._frequency) != (1, 0, 0)
        self._counts: dict[int, int] = {}

        repeated = dict.fromkeys(prompt if self._repetition != 1 else ())
        self._rows = {token: row for row, token in enumerate(repeated | dict.fromkeys(self._bias))}
        size = len(self._rows) + room * self._penalised
        self._tokens = np.zeros(size, np.int32)
        self._penalties = np.ones(size, np.float32)
        self._biases = np.zeros(size, np.float32)
        self._tokens[: len(self._rows)] = list(self._rows)
        self._penalties[: len(repeated)] = self._repetition
        self._biases[[self._rows[token] for token in self._bias]] = list(self._bias.values())
        if self._rows:
            self._publish()

    def accept(self, token: int) -> None:
        if not self._penalised:
            return
        count = self._counts[token] = self._counts.get(token, 0) + 1
        if token not in self._rows:
            self._tokens[len(self._rows)] = token
            self._rows[token] = len(self._rows)
            self._publish()
        row = self._rows[token]
        self._penalties[row] = self._repetition
        self._biases[row] = self._bias.get(token, 0.0) - self._presence - self._frequency * count

    def _publish(self) -> None:
        used = len(self._rows)
        self.draw = replace(self.draw, edits=Edits(self._tokens[:used], self._penalties[:used], self._biases[:used]))
