"""The flags that `plan` and `profile` share, and the plan that they describe."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from deltaloom.cli.terminal import printable
from deltaloom.errors import OptionError
from deltaloom.options import EngineOptions, TrainingOptions
from deltaloom.options.checks import check_options

if TYPE_CHECKING:
    from deltaloom.report.blueprint import Blueprint


def _in_a_folder(path: Path | None) -> Path | None:
    """A report may take minutes, so this is known first."""
    if path and not path.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {printable(str(path.parent))}")
    return path


def output_file(description: str) -> object:
    return typer.Option(metavar="FILE", dir_okay=False, writable=True, callback=_in_a_folder, help=description)


Html = Annotated[Path | None, output_file("Write the report as one self-contained page too.")]
Train = Annotated[bool, typer.Option("--train", help="Report on a pass of training, of --context tokens or 512.")]
Rank = Annotated[int | None, typer.Option(help="With --train: the adapter's rank. Default: 16.")]
Full = Annotated[bool, typer.Option("--full", help="With --train: every weight, in place of an adapter.")]


def training_rank(engine: EngineOptions, train: bool, rank: int | None, full: bool) -> int | None:
    """The rank to train with, which is None for every weight. Refuses flags that do not go together."""
    from deltaloom.train.settings import RANK, check_conflicts

    if not train and (full or rank is not None):
        raise OptionError("--rank and --full go with --train")
    given = {"rank": rank, "full": full, "quant": engine.get("quant")}
    check_conflicts(check_options(TrainingOptions, given, OptionError))
    return None if full else rank or RANK


def make_blueprint(model: str, engine: EngineOptions, train: bool, rank: int | None) -> "Blueprint[Any]":
    from deltaloom.report.plan import report_plan
    from deltaloom.report.training import report_training

    return report_training(model, engine, rank) if train else report_plan(model, engine)
