"""How often one sequence's drafts are right, measured as it goes."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

MEMORY = 0.98  # What each new draft leaves of the weight of those before it.
RESTING_MEMORY = 0.99  # The same for a step without one. So a drafter that misses is tried every 30 steps or so.
PASSED_ON = 3

# What is expected at first. The MTP head's first guess in a step reads the model's own hidden row, and is the better.
HEAD_CHANCES = 0.75, 0.7
COPY_CHANCES = 0.15, 0.4, 0.65, 0.8, 0.9  # After 1, 2 to 3, 4 to 7, 8 to 15, and 16 matching tokens.


@dataclass
class _Tally:
    expected: float  # Counts as one draft.
    right: float = 0.0
    tried: float = 0.0

    @property
    def chance(self) -> float:
        return (self.right + self.expected) / (self.tried + 1)

    def fade(self, share: float) -> None:
        self.right, self.tried = self.right * share, self.tried * share


class Odds:
    """A drafter's record, by kind of draft. A kind past the last counts as the last."""

    def __init__(self, expected: Sequence[float]) -> None:
        self._tallies = [_Tally(chance) for chance in expected]

    def passed_on(self) -> "Odds":
        """A start for the next sequence: the same chances, with the weight of a few drafts."""
        odds = copy.deepcopy(self)
        for tally in odds._tallies:
            tally.fade(PASSED_ON / max(tally.tried, PASSED_ON))
        return odds

    def prospects(self, kinds: Iterable[int]) -> list[float]:
        """For each of a run of drafts, the chance that it and all before it are right."""
        return list(accumulate((self._tally(kind).chance for kind in kinds), mul))

    def record(self, kinds: Iterable[int], drafts: Sequence[int], sampled: Sequence[int]) -> None:
        """Compares one step's drafts, whether it verified them or not, with the tokens that came."""
        for tally in self._tallies:
            tally.fade(RESTING_MEMORY)
        for tally, draft, token in zip(map(self._tally, kinds), drafts, sampled, strict=False):
            tally.fade(MEMORY)
            tally.right += draft == token
            tally.tried += 1
            if draft != token:
                break

    def _tally(self, kind: int) -> _Tally:
        return self._tallies[min(kind, len(self._tallies) - 1)]
