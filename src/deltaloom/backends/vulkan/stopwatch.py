"""Times a GPU's dispatches with timestamp queries, and puts them on the host's clock."""

from collections.abc import Sequence
from time import perf_counter_ns

import numpy as np
from numpy.typing import NDArray

from deltaloom.backends.timeline import DRIVER, PYTHON, WAITING, Run, Track
from deltaloom.backends.vulkan.device import Gpu
from deltaloom.plan.inputs import Extent
from deltaloom.plan.plan import Step


class Stopwatch:
    """Its `queries` go to `Gpu.record`."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self.queries = gpu, gpu.queries()
        self.runs: list[Run] = []
        self._times: list[int] = []
        self._doing: list[int] = []

    def read(self, dispatches: int) -> NDArray[np.int64]:
        """The start and end of each of the last submission's first dispatches, in nanoseconds since the first."""
        ticks = self._gpu.fetch(self.queries.readable, 16 * dispatches).view(np.int64)
        return np.array((ticks - ticks[0]) * self.queries.period, np.int64)

    def note(self, extent: Extent, steps: Sequence[Step], submitted: int) -> None:
        """Takes in the run that has just ended, given the step of each dispatch.

        The two clocks have no common zero, so the first dispatch is taken to start with the submission.
        """
        indices = {step: index for index, step in enumerate(dict.fromkeys(steps))}
        doing = [code for step in steps for code in (indices[step], WAITING)]
        times, ended = submitted + self.read(len(steps)), perf_counter_ns()
        self.runs.append(Run(extent, list(indices)))
        self._times += *np.maximum.accumulate(times).clip(max=ended).tolist(), ended  # Passes may overlap.
        self._doing += *doing[:-1], DRIVER, PYTHON

    def track(self) -> Track:
        return Track(self._gpu.name, np.array(self._times), np.array(self._doing))
