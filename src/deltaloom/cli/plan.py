"""`deltaloom plan`: what would fit and how fast it would be, before anything is loaded."""

import json
from pathlib import Path
from typing import Annotated, cast

import typer

from deltaloom.cli.arguments import AsJson, Model, with_option_groups
from deltaloom.cli.loading import show_progress
from deltaloom.cli.terminal import printable
from deltaloom.errors import OptionError
from deltaloom.options import EngineOptions, TrainingOptions, check_options


def _writable(path: Path | None) -> Path | None:
    """A report may take minutes, so this is known first."""
    if path and not path.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {printable(str(path.parent))}")
    return path


def output_file(description: str) -> object:
    return typer.Option(metavar="FILE", dir_okay=False, writable=True, callback=_writable, help=description)


Html = Annotated[Path | None, output_file("Write the report as one self-contained page too.")]
Train = Annotated[bool, typer.Option("--train", help="Report on a pass of training, of --context tokens or 512.")]
Rank = Annotated[int | None, typer.Option(help="With --train: the adapter's rank. Default: 16.")]
Full = Annotated[bool, typer.Option("--full", help="With --train: every weight, in place of an adapter.")]


@with_option_groups
def plan(
    model: Model,
    *,
    steps: Annotated[bool, typer.Option("--steps", help="List every step, with its bindings and code.")] = False,
    speed: Annotated[bool, typer.Option(help="Probe this machine, for the speed to expect on its CPU.")] = True,
    html: Html = None,
    train: Train = False,
    rank: Rank = None,
    full: Full = False,
    as_json: AsJson = False,
    engine: EngineOptions,
) -> None:
    """Show memory, steps, operation counts and the speed to expect, without loading weights.

    MODEL may also be a bare config.json. --memory may be more than this machine has, to plan for another.
    """
    from deltaloom.report.limits import QUICK_PASSES, measure_limits
    from deltaloom.report.plan import report_plan
    from deltaloom.report.speed import speed_as_dict
    from deltaloom.report.steps import steps_as_dicts
    from deltaloom.report.text import plan_text, steps_text
    from deltaloom.report.training import report_training

    options, rank = checked(engine, train, rank, full)
    report, limits = report_training(model, options, rank) if train else report_plan(model, options), None
    if speed and report.fitted.device == "cpu":
        with show_progress() as progress:
            limits = measure_limits("cpu", report.fitted.threads, progress, QUICK_PASSES)
    if html:
        from deltaloom.report.page import page

        html.write_text(page(report, limits), "utf-8", "replace")
    if as_json:
        expected = limits and speed_as_dict(report, limits)
        print(json.dumps(report.as_dict() | {"speed": expected, "steps": steps_as_dicts(report)}))
    else:
        print(printable(plan_text(report, limits) + (f"\n\n{steps_text(report)}" if steps else "")))


def checked(engine: EngineOptions, train: bool, rank: int | None, full: bool) -> tuple[EngineOptions, int | None]:
    """The options, and the rank to train with, which is None for every weight."""
    from deltaloom.train.settings import RANK, check_conflicts

    if not train and (full or rank is not None):
        raise OptionError("--rank and --full go with --train")
    check_conflicts(
        check_options(TrainingOptions, {"rank": rank, "full": full, "quant": engine.get("quant")}, OptionError)
    )
    return cast(EngineOptions, check_options(EngineOptions, engine, OptionError)), None if full else rank or RANK
