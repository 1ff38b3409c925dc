"""`deltaloom train`: fine-tuning."""

import json
import logging
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from time import monotonic
from typing import TYPE_CHECKING, Annotated

import typer

import deltaloom
from deltaloom.cli.arguments import AsJson, Model, with_option_groups
from deltaloom.cli.loading import show_progress
from deltaloom.cli.terminal import note, printable
from deltaloom.options import TrainingOptions

if TYPE_CHECKING:
    from deltaloom.train.history import History

LINE_SECONDS = 10  # Between two lines of progress, where there is no terminal.
SMOOTHED_STEPS = 10  # The loss that is shown is the mean of this many.


@with_option_groups
def train(
    model: Model,
    data: Annotated[
        Path,
        typer.Argument(
            metavar="DATA",
            help="JSON Lines or a JSON array: messages, prompt and completion, Alpaca, ShareGPT or text.",
        ),
    ],
    *,
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder for the adapter, or for the model with --full.")],
    as_json: AsJson = False,
    training: TrainingOptions,
) -> None:
    """Fine-tune a model on the CPU: a LoRA adapter, or every weight.

    Ctrl-C saves the run, and --resume continues it.
    """
    with _show_notes(), ExitStack() as loading, _show_steps(loading.close) as watch:
        progress = loading.enter_context(show_progress())
        history = deltaloom.train(model, data, out, progress=progress, watch=watch, **training)
    if as_json:
        print(json.dumps(asdict(history) | {"tokens_per_second": history.tokens_per_second}))
    elif history.finished:
        print(printable(_outcome(history, out)))
    raise typer.Exit(0 if history.finished else 128 + signal.SIGINT)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


@contextmanager
def _show_notes() -> Iterator[None]:
    log, handler = logging.getLogger("deltaloom.train"), _Notes()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


@contextmanager
def _show_steps(end_loading: Callable[[], None]) -> Iterator[Callable[["History"], None]]:
    """A bar on a terminal, in place of those for loading. Elsewhere, a line now and then."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    bar = Progress(BarColumn(16), TextColumn("{task.description}"), console=Console(stderr=True), redirect_stdout=False)
    task, on_terminal, due = bar.add_task(""), sys.stderr.isatty(), 0.0

    def watch(history: "History") -> None:
        nonlocal due
        end_loading()
        if on_terminal:
            bar.update(task, description=_status(history), completed=len(history.losses), total=history.steps)
            bar.start()
        elif history.losses and (monotonic() > due or len(history.losses) == history.steps):
            due = monotonic() + LINE_SECONDS
            note(_status(history))

    try:
        yield watch
    finally:
        if bar.live.is_started:
            bar.stop()


def _status(history: "History") -> str:
    done = len(history.losses)
    parts = [f"step {done}/{history.steps}"]
    if done:
        parts.append(f"loss {fmean(history.losses[-SMOOTHED_STEPS:]):.3f}")
    if held_out := history.held_out_losses:
        parts.append(f"held-out {held_out[max(held_out)]:.3f}")
    if done:
        parts.append(f"{timedelta(seconds=round(history.seconds / done * (history.steps - done)))} left")
    return " | ".join(parts)


def _outcome(history: "History", out: str) -> str:
    lines = [f"loss: {history.losses[0]:.3f} at the first step, {history.losses[-1]:.3f} at the last"]
    if held_out := history.held_out_losses:
        lines.append(f"held-out loss: {held_out[0]:.3f} before, {held_out[history.steps]:.3f} after")
    return "\n".join([*lines, f"speed: {history.tokens_per_second:,.0f} tokens/s", f"saved in {out}"])
