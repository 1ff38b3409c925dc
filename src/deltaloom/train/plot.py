"""A run's losses as an SVG picture."""

import math
from collections.abc import Iterable

import numpy as np

from deltaloom.train.history import History

_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 696, 40, 360
_MOST_POINTS = 640  # One for each pixel. More steps are averaged.
_TRAINED, _HELD_OUT = "#0072b2", "#d55e00"


def loss_plot(history: History) -> str:
    """The history has at least one step."""
    parts = min(len(history.losses), _MOST_POINTS)
    steps, losses = (np.array_split(values, parts) for values in (range(len(history.losses)), history.losses))
    trained = [(float(step.mean()), float(loss.mean())) for step, loss in zip(steps, losses, strict=True)]
    held_out = sorted(history.held_out_losses.items())
    highest = max(loss for _, loss in [*trained, *held_out]) * 1.05 or 1.0

    def x(step: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * step / history.steps:.1f}"

    def y(loss: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * loss / highest:.1f}"

    def line(points: Iterable[tuple[float, float]], colour: str) -> str:
        path = " ".join(f"{x(step)},{y(loss)}" for step, loss in points)
        return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>'

    shapes = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 408" font-family="sans-serif" font-size="13">',
        "<title>Loss by step</title>",
        '<rect width="720" height="408" fill="white"/>',
        f'<text x="{_LEFT}" y="24" fill="{_TRAINED}">training loss</text>',
        f'<text x="{(_LEFT + _RIGHT) // 2}" y="398" text-anchor="middle">steps done</text>',
    ]
    for loss in _ticks(highest):
        shapes.append(f'<path d="M{_LEFT} {y(loss)}H{_RIGHT}" stroke="#ddd"/>')
        shapes.append(f'<text x="{_LEFT - 8}" y="{y(loss)}" dy="4" text-anchor="end">{loss:g}</text>')
    whole = (step for step in _ticks(history.steps) if step.is_integer())
    shapes += (f'<text x="{x(step)}" y="{_BOTTOM + 18}" text-anchor="middle">{step:,.0f}</text>' for step in whole)
    shapes.append(line(trained, _TRAINED))
    if held_out:
        shapes += f'<text x="{_LEFT + 110}" y="24" fill="{_HELD_OUT}">held-out loss</text>', line(held_out, _HELD_OUT)
        shapes += (f'<circle cx="{x(step)}" cy="{y(loss)}" r="3" fill="{_HELD_OUT}"/>' for step, loss in held_out)
    return "\n".join([*shapes, "</svg>\n"])


def _ticks(most: float) -> list[float]:
    """Round numbers from zero up to `most`."""
    unit = 10.0 ** math.floor(math.log10(most / 4))
    gap = next(unit * times for times in (1, 2, 5, 10) if most / (unit * times) <= 8)
    return [gap * index for index in range(int(most / gap) + 1)]
