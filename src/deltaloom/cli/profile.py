"""`deltaloom profile`: where the time goes, kernel by kernel."""

import json
from pathlib import Path
from typing import Annotated, cast

import typer

from deltaloom.cli.arguments import AsJson, Model, with_option_groups
from deltaloom.cli.loading import show_progress
from deltaloom.cli.terminal import printable
from deltaloom.errors import OptionError
from deltaloom.options import EngineOptions, check_options


@with_option_groups
def profile(
    model: Model,
    *,
    tokens: Annotated[int, typer.Option(min=1, help="Tokens of the prompt. Decode follows it.")] = 512,
    steps: Annotated[int, typer.Option(min=1, help="Tokens to decode, plainly and then with drafts.")] = 32,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Write a trace for ui.perfetto.dev.")
    ] = None,
    as_json: AsJson = False,
    engine: EngineOptions,
) -> None:
    """Time each kernel in prefill, decode and verify, against this machine's limits.

    Verify has 3 drafts unless --draft gives a number, and --draft off leaves it out.
    """
    from deltaloom.report.profile import report_profile
    from deltaloom.report.profile_text import profile_text
    from deltaloom.report.trace import write_trace

    options = cast(EngineOptions, check_options(EngineOptions, engine, OptionError))
    with show_progress() as progress:
        report = report_profile(model, options, tokens, steps, progress)
    print(json.dumps(report.as_dict()) if as_json else printable(profile_text(report)))
    if trace:
        with trace.open("w", encoding="utf-8") as file:
            write_trace(report.sections, file)
