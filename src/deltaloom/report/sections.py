"""Sums a timeline into a table: a row for each kernel, and one for each other use of a thread's time."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deltaloom.backends.timeline import CLAIMING, DRIVER, PYTHON, WAITING, Timeline
from deltaloom.plan.cost import Cost
from deltaloom.report.limits import Limits
from deltaloom.report.work import Kernel, Work

OVERHEADS = {WAITING: "barrier waits", CLAIMING: "claiming work", DRIVER: "driver", PYTHON: "Python"}


@dataclass(frozen=True)
class Row:
    """A kernel's calls in one section. `seconds` is the mean over the threads, so that rows add up to wall time."""

    kernel: Kernel
    calls: int
    cost: Cost
    seconds: float

    @property
    def byte_rate(self) -> float:
        return self.cost.total_bytes / self.seconds if self.seconds else 0.0

    @property
    def op_rate(self) -> float:
        return self.cost.total_ops / self.seconds if self.seconds else 0.0

    def shares(self, limits: Limits) -> tuple[float, float]:
        """Of the read bandwidth, and of the peak for its kind of arithmetic."""
        return self.byte_rate / limits.read_bytes, self.op_rate / limits.peak(self.kernel.code.int8)

    def as_dict(self, limits: Limits) -> dict[str, Any]:
        memory, arithmetic = self.shares(limits)
        return {
            **self.kernel.as_dict(),
            "calls": self.calls,
            "seconds": self.seconds,
            **asdict(self.cost),
            "bytes_per_second": self.byte_rate,
            "ops_per_second": self.op_rate,
            "share_of_bandwidth": memory,
            "share_of_peak": arithmetic,
        }


@dataclass(frozen=True)
class Section:
    """Some of a timeline's runs. `wall_seconds` is from a clock of the caller's, which no row depends on."""

    name: str
    timeline: Timeline
    runs: range
    tokens: int  # The rows of the model's own runs.
    steps: int
    wall_seconds: float
    rows: Sequence[Row]
    overheads: dict[str, float]

    @property
    def rate(self) -> float:
        return self.tokens / self.wall_seconds

    @property
    def measured_seconds(self) -> float:
        return sum(row.seconds for row in self.rows) + sum(self.overheads.values())

    @property
    def cost(self) -> Cost:
        return sum((row.cost for row in self.rows), Cost())

    def as_dict(self, limits: Limits) -> dict[str, Any]:
        return {
            "tokens": self.tokens,
            "steps": self.steps,
            "wall_seconds": self.wall_seconds,
            "measured_seconds": self.measured_seconds,
            "tokens_per_second": self.rate,
            "kernels": [row.as_dict(limits) for row in self.rows],
            "overhead_seconds": self.overheads,
        }


def sum_rows(calls: Iterable[Row]) -> list[Row]:
    """One row for each kernel, the slowest first."""
    rows: dict[Kernel, Row] = {}
    for call in calls:
        row = rows.get(call.kernel) or Row(call.kernel, 0, Cost(), 0)
        rows[call.kernel] = Row(row.kernel, row.calls + call.calls, row.cost + call.cost, row.seconds + call.seconds)
    return sorted(rows.values(), key=lambda row: -row.seconds)


def section(name: str, timeline: Timeline, runs: range, wall_seconds: float) -> Section:
    """Python's time before a run belongs to that run. That before the timeline's first has no mark, and no row."""
    bounds, work = timeline.bounds(), Work(timeline.footprint, timeline.plan)
    spent = _seconds(timeline)
    calls = []
    for run in runs:
        extent, steps = timeline.runs[run]
        for step, seconds in zip(steps, spent[run].tolist(), strict=False):
            if done := work(step, extent):
                calls.append(Row(done.kernel, 1, done.cost, seconds))
    spent[1:, PYTHON] = (bounds[1:, 0] - bounds[:-1, 1]) / 1e9
    totals = spent[runs].sum(axis=0).tolist()
    extents = [extent for run in runs if (extent := timeline.runs[run].extent).phase == "model" and extent.rows]
    return Section(
        name,
        timeline,
        runs,
        sum(extent.rows for extent in extents),
        len(extents),
        wall_seconds,
        sum_rows(calls),
        {label: totals[code] for code, label in OVERHEADS.items() if totals[code]},
    )


def _seconds(timeline: Timeline) -> NDArray[np.float64]:
    """The threads' mean time within each run, by what they did. The overheads, being negative, index from the end."""
    bounds = timeline.bounds()
    spent = np.zeros((len(bounds), max(len(run.steps) for run in timeline.runs) + len(OVERHEADS)))
    for _, times, doing in timeline.tracks:
        edges = np.union1d(times, bounds)  # A wait that spans two runs is cut at their ends.
        done = np.append(WAITING, doing)[times.searchsorted(edges[:-1], "right")]  # It may be slow to start.
        run, between = np.divmod(bounds.ravel().searchsorted(edges[:-1], "right") - 1, 2)
        inside = between == 0
        np.add.at(spent, (run[inside], done[inside]), np.diff(edges)[inside])
    return spent / (1e9 * len(timeline.tracks))
