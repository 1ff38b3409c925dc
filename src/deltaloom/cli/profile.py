"""`deltaloom profile`: where the time goes, kernel by kernel."""

import json
from pathlib import Path
from typing import Annotated

import typer

from deltaloom.cli.arguments import AsJson, Model, checked, with_option_groups
from deltaloom.cli.loading import show_progress
from deltaloom.cli.reporting import Full, Html, Rank, Train, make_blueprint, output_file, training_rank
from deltaloom.cli.terminal import printable
from deltaloom.errors import OptionError
from deltaloom.options import EngineOptions


@with_option_groups
def profile(
    model: Model,
    *,
    tokens: Annotated[
        int | None, typer.Option(min=2, help="Tokens of the prompt, or of a pass with --train. Default: 512.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Tokens to decode after it, and then again with drafts. Default: 32.")
    ] = None,
    trace: Annotated[Path | None, output_file("Write a trace for ui.perfetto.dev.")] = None,
    html: Html = None,
    train: Train = False,
    rank: Rank = None,
    full: Full = False,
    as_json: AsJson = False,
    engine: EngineOptions,
) -> None:
    """Time each kernel, against this machine's limits.

    It times prefill, decode and verify, or else training.
    Verify has 3 drafts unless --draft gives a number, and --draft off leaves it out.
    """
    from deltaloom.report.plan import PREFILL_TOKENS
    from deltaloom.report.profile import DECODE_STEPS, report_profile
    from deltaloom.report.profile_text import profile_text
    from deltaloom.report.trace import write_trace
    from deltaloom.report.training_profile import profile_training

    options, rank = checked(engine), training_rank(engine, train, rank, full)
    if train and steps:
        raise OptionError("--steps has no part in training, so it cannot go with --train")
    if train and tokens and options.setdefault("context", tokens) != tokens:
        raise OptionError("with --train, --tokens and --context are both the length of the pass; give one")
    planned = html and make_blueprint(model, options, train, rank)
    with show_progress() as progress:
        if train:
            report = profile_training(model, options, rank, progress)
        else:
            report = report_profile(model, options, tokens or PREFILL_TOKENS, steps or DECODE_STEPS, progress)
    if trace:
        with trace.open("w", encoding="utf-8") as file:
            write_trace(report.sections, file)
    if html and planned:
        from deltaloom.report.page import page

        html.write_text(page(planned, report.limits, report), "utf-8", "replace")
    print(json.dumps(report.as_dict()) if as_json else printable(profile_text(report)))
