"""The speed to expect, from a plan's counts and this machine's limits. No weight is read.

Each step must move its bytes and do its arithmetic. The two overlap, but not wholly, so their times add as the sides of
a right triangle. The shares were read off `deltaloom profile`, and `scripts/check_forecast.py` tests them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from deltaloom.report.blueprint import Blueprint, Workload
from deltaloom.report.limits import Limits
from deltaloom.report.sections import Row, sum_rows

BANDWIDTH_SHARE = 0.97  # The limit is the best of several passes, which the kernels nearly match in the mean.
PEAK_SHARE = 0.62  # The rest goes on scales, on unpacking, and on the ends of tiles.
STEP_SECONDS = 2e-6  # Claims and barrier waits.
RUN_SECONDS = 4e-4  # Python.


@dataclass(frozen=True)
class Forecast:
    name: str
    tokens: int
    rows: Sequence[Row]
    wall_seconds: float

    @property
    def rate(self) -> float:
        return self.tokens / self.wall_seconds


def forecasts(report: Blueprint[Any], limits: Limits) -> list[Forecast]:
    return [_forecast(report, name, workload, limits) for name, workload in report.workloads.items()]


def speed_as_dict(report: Blueprint[Any], limits: Limits) -> dict[str, Any]:
    rates = {f"{each.name}_tokens_per_second": each.rate for each in forecasts(report, limits)}
    return {"limits": limits.as_dict(), **rates}


def _forecast(report: Blueprint[Any], name: str, workload: Workload, limits: Limits) -> Forecast:
    calls = []
    for extent in workload.runs:
        for step in (step for step in report.fused.steps if step.phase == extent.phase):
            if done := report.work(step, extent):
                kernel, cost = done
                memory = cost.total_bytes / (BANDWIDTH_SHARE * limits.read_bytes)
                arithmetic = cost.total_ops / (PEAK_SHARE * limits.peak(kernel.code.int8))
                calls.append(Row(kernel, 1, cost, math.hypot(memory, arithmetic) + STEP_SECONDS))
    seconds = sum(call.seconds for call in calls) + RUN_SECONDS * len(workload.runs)
    return Forecast(name, workload.tokens, sum_rows(calls), seconds)
