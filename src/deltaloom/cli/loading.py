"""Loads a model for a command, with its progress on stderr."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from deltaloom.options import EngineOptions

if TYPE_CHECKING:
    from deltaloom.llm import LLM
    from deltaloom.progress import Progress


def load_model(model: str, options: EngineOptions, check: Callable[["LLM"], object] = lambda _: None) -> "LLM":
    """`check` is called before the weights load, to refuse what it can without that wait."""
    from deltaloom.llm import LLM

    with show_progress() as progress:
        return LLM(model, progress=progress, before_weights=check, **options)


@contextmanager
def show_progress() -> Iterator["Progress"]:
    """Bars on a terminal. Elsewhere, one line for a compile, which is slow enough to look like a hang."""
    if not sys.stderr.isatty():
        yield _announce_compiles()
        return
    from rich.console import Console
    from rich.progress import BarColumn, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn
    from rich.progress import Progress as Bars

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    bars = Bars(*columns, console=console, transient=True, redirect_stdout=False)
    tasks: dict[str, TaskID] = {}

    def update(task: str, done: int, total: int) -> None:
        if task not in tasks:
            tasks[task] = bars.add_task(task, total=total)
            bars.start()  # Not sooner: a download before this draws bars of its own.
        bars.update(tasks[task], completed=done, total=total)

    try:
        yield update
    finally:
        if tasks:
            bars.stop()


def _announce_compiles() -> "Progress":
    announced = set()

    def announce(task: str, done: int, total: int) -> None:
        if task.startswith("Compiling") and task not in announced:
            announced.add(task)
            print(f"{task}...", file=sys.stderr, flush=True)

    return announce
