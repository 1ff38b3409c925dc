"""`deltaloom plan`: what would fit and how fast it would be, before anything is loaded."""

import json
from typing import Annotated

import typer

from deltaloom.cli.arguments import AsJson, Model, checked, with_option_groups
from deltaloom.cli.loading import show_progress
from deltaloom.cli.reporting import Full, Html, Rank, Train, make_blueprint, training_rank
from deltaloom.cli.terminal import printable
from deltaloom.options import EngineOptions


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
    """Show what will fit, and how fast it will be.

    It gives memory, steps and operation counts, without loading weights. MODEL may also be a bare config.json.
    --memory may be more than this machine has, to plan for another.
    """
    from deltaloom.report.limits import QUICK_PASSES, measure_limits
    from deltaloom.report.speed import speed_as_dict
    from deltaloom.report.steps import steps_as_dicts
    from deltaloom.report.text import plan_text, steps_text

    report = make_blueprint(model, checked(engine), train, training_rank(engine, train, rank, full))
    limits = None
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
