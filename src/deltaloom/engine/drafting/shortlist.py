"""The tokens that the MTP head chooses from, so that a draft reads a fifth of the LM head. Verifying reads it all.

The list starts with the lowest ids, which suits English and code. A token that occurs in a sequence enters it at once.
The rest is learnt from the model's own logits: each row shows which of all tokens suit the text at hand.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from deltaloom.backends.tally import Tally

SHARE = 5
LEAST_TOKENS = 8192
RECENT_SHARE = 32  # Of the list, for tokens that have occurred and are not among the learnt ones.
# Rows are studied for some tokens after each miss, so a list that serves costs nothing. For fewer, while its rivals
# miss more than it does.
ALERT_TOKENS, CALM_TOKENS = 16, 3
MOST_BEHIND = 4  # Misses that rivals can have to make up for.


def shortlist_size(vocab: int) -> int:
    return min(vocab, max(vocab // SHARE, LEAST_TOKENS))


class Shortlist:
    """`tokens` is the list, in which a token keeps its place. `changed` is for its reader to clear."""

    def __init__(self, vocab: int, size: int) -> None:
        self.tokens = np.arange(size, dtype=np.int32)
        self.changed = True
        self.learnt_count = size - max(size // RECENT_SHARE, 1)
        self._next_recent = 0
        self._learnt = np.arange(vocab) < self.learnt_count
        self._recent = (np.arange(vocab) < size) & ~self._learnt
        # The best-scoring tokens of the last round. They are adopted only if they go on to miss less than the list.
        self._rivals, self._rivals_lead = self._learnt, 0
        self._alert = 0

    def notice(self, tokens: Sequence[int]) -> None:
        """Lists tokens of a sequence, in place of those that were listed longest ago."""
        ring, given = self.tokens[self.learnt_count :], np.asarray(tokens, np.int32)
        missing = given[~(self._learnt[given] | self._recent[given])]
        for token in list(dict.fromkeys(missing[::-1].tolist()))[: len(ring)][::-1]:
            self._recent[ring[self._next_recent]], self._recent[token] = False, True
            ring[self._next_recent] = token
            self._next_recent = (self._next_recent + 1) % len(ring)
            self.changed = True

    def learn(self, sampled: Sequence[int], tally: Tally, rows: range) -> None:
        """Takes in tokens that the model has sampled, and any rows of logits that there is time to tally."""
        for token in sampled:
            self._rivals_lead += int(self._rivals[token]) - int(self._learnt[token])
            self._alert -= 1
            if not (self._learnt[token] or self._recent[token]):
                self._alert = CALM_TOKENS if self._rivals_lead < -1 else ALERT_TOKENS
                self.notice([token])
        if self._alert > 0:
            tally.add(rows)
        if (best := tally.leaders()) is not None:
            self._end_round(best)

    def _end_round(self, best: NDArray[np.bool_]) -> None:
        if self._rivals_lead > 0:
            learnt = self.tokens[: self.learnt_count]
            learnt[~best[learnt]] = np.flatnonzero(best & ~self._learnt)
            self._learnt, self.changed = best, True
        self._rivals, self._rivals_lead = best, min(max(self._rivals_lead, -MOST_BEHIND), 0)
