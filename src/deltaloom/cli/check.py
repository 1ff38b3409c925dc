"""`deltaloom check`: is this file whole, and does this machine compute it right?"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, cast

import typer

from deltaloom.cli.arguments import AsJson, Model, with_option_groups
from deltaloom.cli.loading import show_progress
from deltaloom.cli.terminal import printable
from deltaloom.errors import OptionError
from deltaloom.options import EngineOptions, check_options


@with_option_groups
def check(
    model: Model,
    *,
    text: Annotated[Path | None, typer.Option(metavar="FILE", help="Measure perplexity on this UTF-8 text.")] = None,
    as_json: AsJson = False,
    engine: EngineOptions,
) -> None:
    """Check that a model's file is whole, and that this machine computes it right. Exits with 1 if not."""
    from deltaloom.check.report import check_model
    from deltaloom.check.text import check_text

    with show_progress() as progress:
        report = check_model(
            model, cast(EngineOptions, check_options(EngineOptions, engine, OptionError)), text, progress
        )
    if as_json:  # JSON has no NaN, which a broken kernel may give.
        print(json.dumps(json.loads(json.dumps(asdict(report)), parse_constant=str) | {"passed": report.passed}))
    else:
        print(printable(check_text(report)))
    raise typer.Exit(int(not report.passed))
