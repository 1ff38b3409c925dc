"""`deltaloom bench`: this machine's speeds, and llama.cpp's beside them."""

import json
import signal
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from deltaloom.cli.arguments import AsJson, Model, with_option_groups
from deltaloom.cli.loading import load_model
from deltaloom.cli.terminal import note, printable
from deltaloom.options import EngineOptions

if TYPE_CHECKING:
    from deltaloom.bench.figures import Figure
    from deltaloom.bench.runner import Report

QUICK_WORKLOADS = ("prefill", "decode", "start")
WORKLOAD_HELP = (
    "prefill, decode and start by default. On request: single (the first two, with fewer loads), long (a prompt of "
    "8,192 tokens, and decode after it), memory (the peak with that context full), busy (decode beside another busy "
    "process), streams (8 at once), conversation, cached (a long prompt again, from memory and from disk) and pause "
    "(in a stream, as a long prompt arrives). These draft, each against plain decoding: drafting (with the MTP head, "
    "unless --drafter says otherwise), editing (a passage repeated with small edits), drafting-streams and "
    "drafting-prefill. Through a server: http (against the Python API), http-single, http-streams, http-conversation, "
    "http-drafting, http-schema (the cost of a JSON schema), http-agent (the wait before a cached turn), "
    "http-sampling and http-tokenize. With the engine's defaults, drafting among them: run (the whole command), "
    "default-streams and default-conversation. prefill:N, single:N and long:N set the prompt's length, and "
    "default-streams:N the streams. Repeatable."
)
ADVANTAGE_NOTE = "Medians. The advantage is the median of each round's ratio, and above 1 where deltaloom does better."


@with_option_groups
def bench(
    model: Model,
    *,
    against: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also run llama.cpp, from the programs in this folder.")
    ] = None,
    workload: Annotated[list[str] | None, typer.Option(metavar="NAME", help=WORKLOAD_HELP)] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Timed rounds of each workload, after a warm-up.")] = 3,
    as_json: AsJson = False,
    engine: EngineOptions,
) -> None:
    """Measure speed and memory, alone or against llama.cpp.

    Both engines get the same file and threads, and take turns. Unless told otherwise, a workload gets one slot and
    the context that it needs. Leave the machine idle meanwhile.
    """
    from deltaloom.bench.rig import Rig
    from deltaloom.bench.runner import run_workloads

    _unwind_when_killed()
    report = run_workloads(Rig(model, engine, against, load_model), workload or QUICK_WORKLOADS, rounds, note)
    print(json.dumps(asdict(report)) if as_json else printable(format_report(report)))


def format_report(report: "Report") -> str:
    from deltaloom.report.text import table

    rows = [["", "", "", "deltaloom", "llama.cpp", "advantage", "range"]]
    for name, figures in report.workloads.items():
        rows += [["" if index else name, *_cells(figure)] for index, figure in enumerate(figures)]
    heading = f"{report.model} | {report.cpu} | threads: {report.threads} | deltaloom {report.version}"
    if report.peer_build is None:
        rows, footing = [[*row[:4], ""] for row in rows], ""
    else:
        heading, footing = f"{heading}\nllama.cpp {report.peer_build}", ADVANTAGE_NOTE
    measured = table(rows, left=3) if report.workloads else ""
    skipped = "\n".join(f"{name} was skipped: {reason}" for name, reason in report.skipped.items())
    return "\n\n".join(filter(None, [heading, measured, skipped, footing]))


def _cells(figure: "Figure") -> list[str]:
    digits = {"s": 2, "x": 2, "MiB": 0}.get(figure.unit, 1)
    ours, peer = ("" if value is None else f"{value:,.{digits}f}" for value in (figure.ours, figure.peer))
    ratios = [each.ratio for each in figure.rounds if each.ratio is not None]
    advantage = f"{figure.ratio:.2f}x" if ratios else ""
    spread = f"{min(ratios):.2f}-{max(ratios):.2f}" if len(ratios) > 1 else ""
    return [figure.name, figure.unit, ours, peer, advantage, spread]


def _unwind_when_killed() -> None:
    """By default these signals end Python on the spot, which would leave its children running."""
    for name in "SIGTERM", "SIGHUP":
        if (number := getattr(signal, name, None)) and signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
