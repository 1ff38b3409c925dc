"""What each thread of a program did and when, while the program was timed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from deltaloom.backends.footprint import Footprint
from deltaloom.options import Device
from deltaloom.plan.inputs import Extent
from deltaloom.plan.plan import Plan, Step

# What a thread does when it is in no kernel.
WAITING = -1  # For others to finish a stage. On a GPU, the time between two dispatches.
CLAIMING = -2  # Taking a share of a step, opening the next stage, and waking sleepers.
DRIVER = -3  # The host waits for a GPU, before its first dispatch or after its last.
PYTHON = -4  # Between runs.


class Run(NamedTuple):
    """`steps` are those that had any work."""

    extent: Extent
    steps: Sequence[Step]


class Track(NamedTuple):
    """From `times[i]`, in nanoseconds, until the next time, the thread did `doing[i]`.

    That is one of the constants above, or an index into the steps of the run that was in progress.
    """

    name: str
    times: NDArray[np.int64]
    doing: NDArray[np.int64]


@dataclass(frozen=True)
class Timeline:
    """`plan` is the fused one. The first track ends each run, and only that, with PYTHON."""

    device: Device
    footprint: Footprint
    plan: Plan
    runs: Sequence[Run]
    tracks: Sequence[Track]

    def bounds(self) -> NDArray[np.int64]:
        """Each run's start and end, in a row."""
        _, times, doing = self.tracks[0]
        ends = np.flatnonzero(doing == PYTHON)
        return np.column_stack([times[np.append(0, ends[:-1] + 1)], times[ends]])
