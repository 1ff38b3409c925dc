"""Fine-tuning. `deltaloom.train` is the function below, so importing this package must stay quick."""

from __future__ import annotations

from typing import TYPE_CHECKING

from deltaloom.progress import silent

if TYPE_CHECKING:
    from collections.abc import Callable
    from os import PathLike
    from typing import Unpack

    from deltaloom.options import TrainingOptions
    from deltaloom.progress import Progress
    from deltaloom.train.history import History


def train(
    model: str | PathLike[str],
    data: str | PathLike[str],
    out: str | PathLike[str],
    *,
    progress: Progress = silent,
    watch: Callable[[History], object] = lambda _: None,
    **options: Unpack[TrainingOptions],
) -> History:
    """Fine-tunes a model on a file of JSON records, and leaves an adapter, or with `full` a model, in the folder `out`.

    `watch` is called before the first step and after each. `deltaloom.options.TrainingOptions` lists the options.
    On the main thread, Ctrl-C and SIGTERM take effect once the run has been saved.
    """
    from deltaloom.train.run import run_training

    return run_training(model, data, out, options, progress, watch)
