"""What drafts cost on this machine, in plain steps of the same sequences.

A machine's speed drifts, and a step's time grows with the context. So a step counts only beside a plain one just
before it, and old ratios are forgotten.
"""

from collections import defaultdict, deque
from statistics import median

ROW_COST = 0.1  # Until measured: a further row, beside a step of one.
PASS_COST = 0.08  # Until measured: a run of the MTP head.
ENOUGH, KEPT = 3, 7  # Ratios, of which the median counts.
FRESH_STEPS = 12  # How long a plain step serves as the measure.
RENEWAL_STEPS = 96


class Costs:
    """For one number of sequences."""

    def __init__(self, sequences: int) -> None:
        self._row_cost = ROW_COST / (1 + ROW_COST * (sequences - 1))
        self._ratios: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=KEPT))
        self._passes: deque[float] = deque(maxlen=KEPT)
        self._plain_seconds = 0.0
        self._plain_age = RENEWAL_STEPS
        self._steps = 0
        self._known: dict[int, float] = {}

    def verify(self, drafts: int) -> float:
        """A step with that many drafts. The nearest count that is measured gives the cost of a row."""
        if not self._known:
            return 1 + self._row_cost * drafts
        nearest = min(self._known, key=lambda known: abs(known - drafts))
        return 1 + (self._known[nearest] - 1) * drafts / nearest

    @property
    def head_pass(self) -> float:
        return median(self._passes) if len(self._passes) >= ENOUGH else PASS_COST

    def wants_plain_step(self, drafts: int) -> bool:
        """Whether it needs a new measure before a step with that many drafts."""
        return self._plain_age >= (RENEWAL_STEPS if drafts in self._known else FRESH_STEPS)

    def record(self, drafts: int, seconds: float, pass_seconds: float | None) -> None:
        """`seconds` is the step's own time, and `pass_seconds` that of each run of the head before it."""
        self._steps += 1
        self._plain_age = self._plain_age + 1 if drafts else 0
        if not drafts:
            self._plain_seconds = seconds
        elif self._plain_age <= FRESH_STEPS:
            self._ratios[drafts].append(max(seconds / self._plain_seconds, 1))
            if pass_seconds is not None:
                self._passes.append(pass_seconds / self._plain_seconds)
        if not self._steps % RENEWAL_STEPS:  # So a count that noise made look dear is tried again.
            for ratios in filter(None, (*self._ratios.values(), self._passes)):
                ratios.popleft()
        self._known = {count: median(ratios) for count, ratios in self._ratios.items() if len(ratios) >= ENOUGH}
