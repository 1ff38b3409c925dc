"""The page's charts, as shapes at their places. A template draws them, and a style sheet colours them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from deltaloom.plan.buffers import Role
from deltaloom.plan.inputs import Extent
from deltaloom.report.blueprint import Blueprint
from deltaloom.report.limits import Limits
from deltaloom.report.sections import Row, Section
from deltaloom.report.speed import Forecast
from deltaloom.report.steps import buffer_text
from deltaloom.report.work import kind_of

WIDTH, WIDE, HEIGHT = 560, 1160, 370
LEFT, RIGHT, TOP, BOTTOM = 62, 16, 14, 44  # Margins.
LABEL_WIDTH, LABEL_HEIGHT = 150, 13
MAPPED_LAYERS = 4  # One period of a hybrid model. The rest repeat it.
LEAST_SHARE, NAMED_SHARE = 0.002, 0.03  # Of a workload's time, for a kernel to have a dot, and a name beside that.

_UP = HEIGHT - BOTTOM, TOP


@dataclass(frozen=True)
class Axis:
    """Maps values from `low` to `high` on pixels from `start` to `stop`."""

    title: str
    low: float
    high: float
    start: int
    stop: int
    ticks: Mapping[Any, str]
    scale: Callable[[float], float] = math.log

    def __call__(self, value: float) -> float:
        share = (self.scale(value) - self.scale(self.low)) / (self.scale(self.high) - self.scale(self.low))
        return round(self.start + share * (self.stop - self.start), 1)

    @property
    def text_line(self) -> float:
        """The factor that clears a line of text, on a logarithmic axis."""
        return math.pow(self.high / self.low, 0.035)


class Line(NamedTuple):
    points: Sequence[tuple[float, float]]
    style: str


class Dot(NamedTuple):
    x: float
    y: float
    radius: float
    style: str
    tooltip: str


class Box(NamedTuple):
    left: float
    right: float
    low: float
    high: float
    style: str
    tooltip: str


class Label(NamedTuple):
    x: float
    y: float
    text: str
    anchor: str


@dataclass(frozen=True)
class Chart:
    """Its shapes are in the axes' units. `legend` has a style for each name."""

    x: Axis
    y: Axis
    legend: Mapping[str, str]
    lines: list[Line] = field(default_factory=list)
    dots: list[Dot] = field(default_factory=list)
    boxes: list[Box] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)

    @property
    def size(self) -> tuple[int, int]:
        return self.x.stop + RIGHT, HEIGHT

    def label(self, x: float, y: float, text: str) -> None:
        """Beside a point, towards the middle, unless another label is in the way."""
        gaps = ((abs(self.x(x) - self.x(other.x)), abs(self.y(y) - self.y(other.y))) for other in self.labels)
        if all(across > LABEL_WIDTH or up > LABEL_HEIGHT for across, up in gaps):
            self.labels.append(Label(x, y, text, "end" if self.x(x) > 0.8 * self.x.stop else "start"))


class _Spot(NamedTuple):
    """A kernel in a workload, with its share of the wall time, and its operations for each byte."""

    share: float
    intensity: float
    row: Row
    workload: str


def bytes_text(nbytes: float) -> str:
    power = min(int(math.log2(max(nbytes, 1))) // 10, 4)
    value = nbytes / 1024**power
    return f"{value:.{3 if value < 999 else 4}g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def roofline(workloads: Sequence[Section | Forecast], limits: Limits) -> Chart:
    """A dot's area is its kernel's share of the workload's wall time, as in a profile's table."""
    spots = [
        _Spot(row.seconds / each.wall_seconds, row.cost.total_ops / row.cost.total_bytes, row, each.name)
        for each in workloads
        for row in each.rows
        if row.op_rate
    ]
    spots = sorted((spot for spot in spots if spot.share >= LEAST_SHARE), key=lambda spot: -spot.share)
    peaks = {"int8": limits.int8_ops, "float": limits.float_ops}
    across = [spot.intensity for spot in spots] + [peak / limits.read_bytes for peak in peaks.values()]
    left, right = min(across) / 2, max(across) * 2
    up = [spot.row.op_rate for spot in spots] + [left * limits.read_bytes, *peaks.values()]
    x = _log_axis("operations for each byte", left, right, 10, lambda value: f"{value:g}", _across(WIDTH))
    y = _log_axis("Gop/s", min(up) / 1.3, max(up) * 2, 10, lambda value: f"{value / 1e9:,g}", _UP)
    chart = Chart(x, y, {each.name: f"series{index}" for index, each in enumerate(workloads)})
    for name, peak in peaks.items():
        roof = [(left, left * limits.read_bytes), (peak / limits.read_bytes, peak), (right, peak)]
        chart.lines.append(Line(roof, "roof"))
        chart.label(right, peak * y.text_line, f"{name} peak")
    named = set()
    for share, intensity, row, name in spots:
        rates = f"{share:.1%} of {name}, {row.byte_rate / 1e9:,.1f} GB/s, {row.op_rate / 1e9:,.1f} Gop/s"
        radius = round(2.5 + 13 * math.sqrt(share), 1)
        chart.dots.append(Dot(intensity, row.op_rate, radius, chart.legend[name], f"{row.kernel.label}\n{rates}"))
        if share >= NAMED_SHARE and (name, row.kernel.name) not in named:
            named.add((name, row.kernel.name))
            chart.label(intensity, row.op_rate, row.kernel.name)
    return chart


def memory_curves(report: Blueprint[Any]) -> Chart:
    curves, memory, context = report.curves(), report.fitted.memory, report.fitted.plan.sizes["context"]
    own, limit = memory.gpu_bytes or memory.total_bytes, report.fitted.limit_bytes
    tokens = [length for curve in curves.values() for length in curve]
    sizes = [own, *(nbytes for curve in curves.values() for nbytes in curve.values())]
    x = _log_axis("tokens of context", min(tokens), max(*tokens, 2), 2, _tokens_text, _across(WIDTH))
    y = _log_axis("", min(sizes) / 1.5, max(sizes) * 1.5, 2, bytes_text, _UP)
    chart = Chart(x, y, {name: f"series{index}" for index, name in enumerate(curves)})
    chart.lines.extend(Line(list(curve.items()), chart.legend[name]) for name, curve in curves.items())
    chart.dots.append(Dot(context, own, 5, "chosen", bytes_text(own)))
    chart.label(context, own / y.text_line, "this plan")
    if not memory.gpu_bytes and y.low < limit < y.high:
        chart.lines.append(Line([(x.low, limit), (x.high, limit)], "roof"))
        chart.label(x.low, limit * y.text_line, f"the limit, {bytes_text(limit)}")
    return chart


def memory_map(report: Blueprint[Any]) -> Chart:
    """Each activation's place in the arena, over the stages that need it. All of training's are shown."""
    plan, placements = report.fused, report.footprint.arena(report.fused.sizes).placements
    starts: dict[int, int] = {}
    for name, place in placements.items():
        if (layer := plan.buffers[name].layer) is not None:
            starts.setdefault(layer, place.first)
    stages = max(place.last for place in placements.values()) + 1
    stages = stages if plan.trained else starts.get(MAPPED_LAYERS, stages)
    writers = {name: step for step in reversed(plan.steps) for _, name in step.writes}
    boxes = []
    for name, place in placements.items():
        if place.first < stages:
            buffer, done = plan.buffers[name], report.work(writers[name], Extent(2, 1, 1, 2, 2, writers[name].phase))
            kind = "gradient" if buffer.role is Role.GRADIENT else kind_of(done.cost) if done else "copy"
            tooltip = f"{name}\n{buffer_text(plan, buffer)}, {bytes_text(place.nbytes)}"
            end = min(place.last + 1, stages)
            boxes.append(Box(place.first, end, place.offset, place.offset + place.nbytes, kind, tooltip))
    top = max(box.high for box in boxes)
    gap = 2 ** math.ceil(math.log2(top / 8))
    shown = {first: f"layer {layer}" for layer, first in starts.items() if first < stages}
    ticks = dict(list(shown.items())[:: -(-len(shown) // 8)])
    x = Axis("stages, in running order", 0, stages, *_across(WIDE), ticks, float)
    y = Axis("", 0, top, *_UP, {at: bytes_text(at) for at in range(0, int(top) + 1, gap)}, float)
    return Chart(x, y, {box.style: box.style for box in boxes}, boxes=boxes)


def _across(width: int) -> tuple[int, int]:
    return LEFT, width - RIGHT


def _log_axis(
    title: str, low: float, high: float, base: int, text: Callable[[float], str], pixels: tuple[int, int]
) -> Axis:
    powers = range(math.ceil(math.log(low, base) - 1e-9), math.floor(math.log(high, base) + 1e-9) + 1)
    ticks = {base**power: text(base**power) for power in powers[:: len(powers) // 11 + 1]}  # Eleven at the most.
    return Axis(title, low, high, *pixels, ticks)


def _tokens_text(tokens: float) -> str:
    return f"{tokens / 1024:g}K" if tokens >= 1024 else f"{tokens:g}"
