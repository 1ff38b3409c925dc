"""What drafts cost on this machine, in plain steps of the same sequences.

A machine's speed drifts, and a step's time grows with the context. So a step counts only beside the one just before
it, and only if the two differ in their number of drafts.
"""

from collections import deque
from statistics import median

ROW_COST = 0.08  # Until measured: a further row.
PASS_COST = 0.1  # Until measured: a run of the MTP head.
FIRST_TRIAL, TRIAL_STEPS = 4, 256  # Trials come at doubling intervals, and then at this one.


class Costs:
    """For one number of sequences. Each figure is a median, since a step now and then is far slower than the rest."""

    def __init__(self, sequences: int) -> None:
        self.row, self.head_pass = min(ROW_COST, 1 / sequences), PASS_COST
        self._rows, self._passes = deque([self.row] * 4, maxlen=64), deque([self.head_pass] * 2, maxlen=15)
        self._last: tuple[int, float] | None = None
        self._steps, self._next_trial = 0, FIRST_TRIAL

    @property
    def wants_trial(self) -> bool:
        """Whether the next step should draft if it would not, and not if it would, to give a new measure."""
        return self._steps == self._next_trial

    def verify(self, drafts: int) -> float:
        return 1 + self.row * drafts

    def record(self, drafts: int, seconds: float, pass_seconds: float | None) -> None:
        """`seconds` is the step's own time, and `pass_seconds` that of each run of the head before it."""
        if self._last and self._last[0] != drafts:
            (fewer, shorter), (more, longer) = sorted([self._last, (drafts, seconds)])
            self._rows += [self.verify(fewer) * (longer / shorter - 1) / (more - fewer)] * (more - fewer)
            self.row = max(median(self._rows), 0)
        if pass_seconds is not None:
            self._passes.append(self.verify(drafts) * pass_seconds / seconds)
            self.head_pass = median(self._passes)
        self._next_trial += min(self._steps, TRIAL_STEPS) * self.wants_trial
        self._last, self._steps = (drafts, seconds), self._steps + 1
