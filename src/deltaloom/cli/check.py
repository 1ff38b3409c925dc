"""`deltaloom check`: is this file whole, and does this machine compute it right?"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from deltaloom.cli.arguments import AsJson, Model, checked, with_option_groups
from deltaloom.cli.loading import show_progress
from deltaloom.cli.terminal import printable
from deltaloom.options import EngineOptions


@with_option_groups
def check(
    model: Model,
    *,
    text: Annotated[Path | None, typer.Option(metavar="FILE", help="Measure perplexity on this UTF-8 text.")] = None,
    as_json: AsJson = False,
    engine: EngineOptions,
) -> None:
    """Check that a model is whole, and is computed right here.

    Exits with 1 if not.
    """
    from deltaloom.check.report import check_model
    from deltaloom.check.text import check_text

    with show_progress() as progress:
        report = check_model(model, checked(engine), text, progress)
    if as_json:  # JSON has no NaN, which a broken kernel may give.
        print(json.dumps(json.loads(json.dumps(asdict(report)), parse_constant=str) | {"passed": report.passed}))
    else:
        print(printable(check_text(report)))
    raise typer.Exit(0 if report.passed else 1)
