"""Finds which tokens suit the text at hand, from rows of logits, without taking the rows from where they lie."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

ROUND_ROWS = 16
MEMORY = 0.97  # What a round leaves of the scores.
MEAN_STRIDE = 61  # A sample of a row gives its mean.


class Tally(Protocol):
    """A token's score sums the square of how far its logit lies above the mean."""

    def add(self, rows: range) -> None:
        """Scores these rows of the last run's logits. Call it at most once with any rows between two runs."""

    def leaders(self) -> NDArray[np.bool_] | None:
        """Marks the best-scoring tokens, once for each round of rows. Ask at each step: a GPU answers some later."""


class HostTally:
    def __init__(self, logits_of: Callable[[int], NDArray[np.float32]], vocab: int, leaders: int) -> None:
        self._logits_of, self._count = logits_of, leaders
        self._scores = np.zeros(vocab, np.float32)
        self._excess = np.zeros(vocab, np.float32)
        self._leaders: NDArray[np.bool_] | None = None
        self._rows = 0

    def add(self, rows: range) -> None:
        for logits in map(self._logits_of, rows):
            excess, mean = self._excess, logits[::MEAN_STRIDE].mean()
            np.maximum(logits, mean, out=excess)
            excess -= mean
            self._scores += np.square(excess, out=excess)
            self._rows += 1
            if self._rows % ROUND_ROWS == 0:
                self._leaders = np.zeros(len(logits), np.bool_)
                self._leaders[np.argpartition(self._scores, -self._count)[-self._count :]] = True
                self._scores *= MEMORY

    def leaders(self) -> NDArray[np.bool_] | None:
        leaders, self._leaders = self._leaders, None
        return leaders
