"""What a round measures, and what the rounds come to."""

from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import TypeVar

RATE = "tokens/s"
RATIO = "x"

Way = TypeVar("Way")


@dataclass(frozen=True)
class Reading:
    """One quantity in one round. `details` holds the counts that a reader needs to check it."""

    name: str
    unit: str
    ours: float
    peer: float | None = None
    lower_is_better: bool = False
    details: Mapping[str, int] = field(default_factory=dict)

    @property
    def ratio(self) -> float | None:
        """Above 1 where we do better."""
        if not (self.peer and self.ours):
            return None
        return self.peer / self.ours if self.lower_is_better else self.ours / self.peer


Rounds = Generator[list[Reading], None, None]


def in_turn(turn: int, *ways: Way) -> tuple[Way, ...]:
    """Which goes first alternates, so that the machine's drift favours neither."""
    return ways[::-1] if turn % 2 else ways


def speed_kept(name: str, rates: Mapping[str, float]) -> list[Reading]:
    """The rates of two named ways to do something, and the second's over the first's."""
    plain, other = rates.values()
    readings = [Reading(f"{name}: {way}", RATE, rate) for way, rate in rates.items()]
    return [*readings, Reading(f"{name}: speed kept", RATIO, other / plain)]


@dataclass(frozen=True)
class Round:
    ours: float
    peer: float | None
    ratio: float | None


@dataclass(frozen=True)
class Figure:
    """A quantity's medians. `ratio` is the median of the rounds' ratios, in which the machine's drift cancels."""

    name: str
    unit: str
    lower_is_better: bool
    ours: float
    peer: float | None
    ratio: float | None
    rounds: list[Round]
    details: Mapping[str, int]


def summarize(readings: Iterable[Reading]) -> list[Figure]:
    """A figure for each name, in the order of first appearance."""
    by_name: dict[str, list[Reading]] = {}
    for reading in readings:
        by_name.setdefault(reading.name, []).append(reading)
    return [_figure(series) for series in by_name.values()]


def _figure(series: list[Reading]) -> Figure:
    last = series[-1]
    return Figure(
        name=last.name,
        unit=last.unit,
        lower_is_better=last.lower_is_better,
        ours=median(reading.ours for reading in series),
        peer=_median_of_known(reading.peer for reading in series),
        ratio=_median_of_known(reading.ratio for reading in series),
        rounds=[Round(reading.ours, reading.peer, reading.ratio) for reading in series],
        details=last.details,
    )


def _median_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None
