"""The cost of some steps as a function of the batch, derived once so that no step is walked when one runs."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import mul

import numpy as np
from numpy.typing import NDArray

from deltaloom.plan.cost import Cost
from deltaloom.plan.inputs import OUTPUTS, Extent
from deltaloom.plan.plan import Plan, Step

Use = Sequence[int]  # Rows, sequences, outputs and attended tokens: the parts of an extent that add up over a batch.

_AMPLE = 1 << 16  # Rows whose routes meet every expert.
_ONE, _FAR = (1, 1, 1, 1), (_AMPLE,) * 4
_ONE_FURTHER = np.add(_FAR, np.eye(4, dtype=int)).tolist()  # In each part of a use.


class Tariff:
    """A batch costs `own` of each of its sequences' use, and then `shared_bytes` of weights that all of them read."""

    def __init__(self, plan: Plan, steps: Iterable[Step]) -> None:
        self._plan = plan
        rates = np.zeros((len(vars(Cost())), len(_FAR)), object)  # Of Python's integers.
        self._fixed_bytes = [0, 0]  # As `shared_bytes` gives them.
        self._growing = []  # The experts' products read more of their weights as a batch grows.
        for step, count in Counter(plan.exemplars[step] for step in steps).items():
            far = self._counts(step, _FAR)
            slopes = np.array([self._counts(step, use) - far for use in _ONE_FURTHER]).T
            rates += slopes * count
            on_outputs = plan.buffers[step.writes[-1][1]].shape[0].name == OUTPUTS.name
            if (fixed := Cost(*far - slopes @ _FAR).memory_read_bytes) == self._beyond(step, slopes, _ONE):
                self._fixed_bytes[on_outputs] += fixed * count
            else:
                self._growing.append((step, slopes, count, on_outputs))
        self._rates = rates.tolist()
        self.shared_bytes = lru_cache(1024)(self._shared_bytes)

    def own(self, use: Use) -> Cost:
        return Cost(*(sum(map(mul, rates, use)) for rates in self._rates))

    def _shared_bytes(self, rows: int, outputs: int) -> tuple[int, int]:
        """Of the steps that take every row, and of those that take only output rows, and so may not run."""
        shared = self._fixed_bytes.copy()
        for step, slopes, count, on_outputs in self._growing:
            shared[on_outputs] += count * self._beyond(step, slopes, (rows, 1, outputs, rows))
        return shared[0], shared[1] * bool(outputs)

    def _beyond(self, step: Step, slopes: NDArray[np.object_], use: Use) -> int:
        """The bytes that a step reads beyond those that are in proportion to its use."""
        return Cost(*self._counts(step, use) - slopes @ use).memory_read_bytes

    def _counts(self, step: Step, use: Use) -> NDArray[np.object_]:
        rows, sequences, outputs, attended = use
        cost = self._plan.step_cost(step, Extent(rows, sequences, outputs, attended, attended, step.phase))
        return np.array(list(vars(cost).values()), object)
