"""Log probabilities, of the model's own distribution: before temperature, penalties and masks."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_GROUPS = 512


@dataclass(frozen=True)
class Score:
    """`top` has the likeliest tokens at the same place, best first, each with its log probability."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


def score(logits: NDArray[np.float32], token: int, alternatives: int) -> Score:
    # The k-th largest peak of the groups is a floor for the k largest logits, which spares sorting the rest.
    peaks = np.sort(np.maximum.reduceat(logits, range(0, len(logits), -(-len(logits) // _GROUPS))))
    total = float(peaks[-1]) + float(np.log(np.exp(logits - peaks[-1]).sum()))
    near = np.flatnonzero(logits >= peaks[-alternatives:][0]) if alternatives else np.arange(0)
    best = near[np.argsort(-logits[near], kind="stable")[:alternatives]].tolist()
    return Score(token, float(logits[token]) - total, [(other, float(logits[other]) - total) for other in best])
