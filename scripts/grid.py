"""Times a grid of models and workloads beside llama.cpp, and prints it as a Markdown table. Leave the machine idle.

scripts/setup_bench.sh DIR grid
python scripts/grid.py DIR RESULTS.json                       # every cell that has no result yet
python scripts/grid.py DIR RESULTS.json 9B 'streams-*' long=3 # these cells again, the last with three rounds
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import reduce
from itertools import pairwise
from operator import or_
from pathlib import Path
from statistics import geometric_mean
from time import perf_counter
from typing import Annotated, Any

import typer

from deltaloom.bench.bandwidth import step_reads
from deltaloom.bench.launch import DELTALOOM
from deltaloom.bench.workloads import WORKLOADS
from deltaloom.engine.fitter import full_capacity
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.models.decoder import build_plan
from deltaloom.plan.inputs import Extent
from deltaloom.progress import silent
from deltaloom.report.limits import measure_limits

LEAST_RATIO = 1.5
LIMIT_READINGS = 8  # The best counts. A host may give a virtual machine two halves of one core for a while.
ENOUGH_SHARE = 85  # Percent of the machine's limit, at which a cell may stay under that ratio.

Report = dict[str, Any]  # As `deltaloom bench --json` prints it, and perhaps a prefill_limit.


@dataclass(frozen=True)
class Cell:
    """One `deltaloom bench` command. One that is not `in_mean` need only be as fast as llama.cpp."""

    label: str
    workload: str
    model: str = "0.8B-Q4_K_M"
    flags: tuple[str, ...] = ()
    rounds: int = 3
    in_mean: bool = True


# The slowest come last, so that a run that is cut short loses the fewest.
CELLS = {
    "prompt-7": Cell("0.8B", "prefill:7"),
    "prompt-33": Cell("0.8B", "prefill:33"),
    "run": Cell("0.8B, `run`", "run", in_mean=False),
    "tokenize": Cell("0.8B over HTTP, without drafts", "http-tokenize", in_mean=False),
    "sampling": Cell("0.8B over HTTP, without drafts", "http-sampling", in_mean=False),
    "smol": Cell("SmolLM2-360M", "single:200", "smol-Q4_K_M"),
    **{kind: Cell(f"0.8B {kind}", "single:200", f"0.8B-{kind}") for kind in ("Q4_0", "Q6_K", "Q8_0", "BF16")},
    "one-thread": Cell("0.8B, one thread", "single:200", flags=("--threads=1",)),
    "MoE": Cell("35B-A3B, first 4 layers", "single:200", "35B-A3B-4L-Q4_K_M"),
    **{size: Cell(size, "single:200", f"{size}-Q4_K_M") for size in ("2B", "4B", "9B")},
    **{f"streams-{count}": Cell("0.8B over HTTP", f"default-streams:{count}") for count in (1, 2, 4, 16, 32)},
    "conversation": Cell("0.8B over HTTP, the conversation", "default-conversation"),
    "long": Cell("0.8B", "long:32768", rounds=1),
}


@dataclass(frozen=True)
class Row:
    """A figure that has llama.cpp's beside it. `share` is its percentage of the machine's limit."""

    cell: Cell
    figure: dict[str, Any]
    share: float | None

    @property
    def name(self) -> str:
        return f"{self.cell.label}: {self.figure['name']}"

    @property
    def ratio(self) -> float:
        return self.figure["ratio"]

    def __str__(self) -> str:
        unit, ratios = self.figure["unit"], [each["ratio"] for each in self.figure["rounds"]]
        columns = [
            self.cell.label,
            f"{self.figure['name']}, {unit}",
            *(f"{self.figure[engine]:,.{2 if unit == 's' else 1}f}" for engine in ("ours", "peer")),
            f"{self.ratio:.2f}x" + ("" if self.cell.in_mean else " †"),
            f"{len(ratios)}" + (f" ({min(ratios):.2f}-{max(ratios):.2f})" if len(ratios) > 1 else ""),
            "" if self.share is None else f"{self.share:.0f}%",
        ]
        return f"| {' | '.join(columns)} |"


def rows(cell: Cell, report: Report) -> Iterator[Row]:
    """Speeds and times, but not counts of tokens. Decode's share of the bandwidth is the percentage that follows it."""
    (figures,) = report["workloads"].values()
    kept = [figure for figure in figures if figure["unit"] in ("tokens/s", "s", "%")]
    for figure, following in pairwise([*kept, None]):
        if figure["name"].startswith("prefill") and "prefill_limit" in report:
            yield Row(cell, figure, 100 * figure["ours"] / report["prefill_limit"])
        elif figure["ratio"]:
            yield Row(cell, figure, following["ours"] if following and following["unit"] == "%" else None)


def table(results: dict[str, Report]) -> str:
    found = [row for name, cell in CELLS.items() if name in results for row in rows(cell, results[name])]
    counted, apart = ([row for row in found if row.cell.in_mean == wanted] for wanted in (True, False))
    under = [row for row in counted if row.ratio < LEAST_RATIO]
    at_limit = [row for row in under if (row.share or 0) >= ENOUGH_SHARE]
    lines = [
        *sorted({f"{report['cpu']}; llama.cpp {report['peer_build']}\n" for report in results.values()}),
        "| model | workload | deltaloom | llama.cpp | advantage | rounds (range) | share of the limit |",
        "|---|---|--:|--:|--:|--:|--:|",
        *map(str, counted + apart),
        "",
        "- `run`, the streams and the conversation have each engine's default drafting: on in ours, off in llama.cpp.",
    ]
    if counted:
        mean = geometric_mean(row.ratio for row in counted)
        lines.append(f"- Geometric mean of the {len(counted)} rows without †: {mean:.2f}x.")
    for heading, listed in (
        (f"Under {LEAST_RATIO}x", [row for row in under if row not in at_limit]),
        (f"Under {LEAST_RATIO}x, but at {ENOUGH_SHARE}% of the limit or more", at_limit),
        ("With †, and slower than llama.cpp", [row for row in apart if row.ratio < 1]),
    ):
        lines.append(f"- {heading}: {'; '.join(f'{row.name} ({row.ratio:.2f}x)' for row in listed) or 'none'}.")
    if missing := [name for name in CELLS if name not in results]:
        lines.append(f"- Not run: {', '.join(missing)}.")
    return "\n".join(lines)


def choose(words: list[str]) -> dict[str, Cell]:
    chosen = {}
    for word in words:
        pattern, equals, rounds = word.partition("=")
        names = [name for name in CELLS if fnmatchcase(name, pattern)]
        if not names or (equals and not (rounds.isdecimal() and int(rounds))):
            raise typer.BadParameter(f"{word!r} is not CELL or CELL=ROUNDS; the cells are {', '.join(CELLS)}")
        chosen |= {name: replace(CELLS[name], rounds=int(rounds or CELLS[name].rounds)) for name in names}
    return chosen


def measure(folder: Path, cell: Cell) -> Report | None:
    """In a process of its own, which tells why if it fails."""
    flags = [f"--against={folder / 'bin'}", f"--workload={cell.workload}", f"--rounds={cell.rounds}", *cell.flags]
    model = folder / "models" / f"{cell.model}.gguf"
    bench = subprocess.run([*DELTALOOM, "bench", model, *flags, "--json"], stdout=subprocess.PIPE)
    if bench.returncode:
        return None
    report, (kind, _, size) = json.loads(bench.stdout), cell.workload.partition(":")
    if WORKLOADS[kind].sized == "tokens":
        report["prefill_limit"] = prefill_limit(model, int(size), report["threads"], int8="BF16" not in cell.model)
    return report


def prefill_limit(model: Path, tokens: int, threads: int, *, int8: bool) -> float:
    """Tokens a second, if nothing took time but the arithmetic at its peak, or else one read of the weights."""
    readings = (measure_limits("cpu", threads, silent, passes=1) for _ in range(LIMIT_READINGS))
    checkpoint, limits = open_checkpoint(model), reduce(or_, readings)
    plan = build_plan(checkpoint.spec, checkpoint.tensors, full_capacity(tokens, slots=1), "f16")
    cost = plan.cost(Extent(rows=tokens, sequences=1, outputs=1, longest=tokens, attended=tokens * (tokens + 1) // 2))
    computing = cost.matmul_ops / limits.peak(int8) + (cost.attention_ops + cost.recurrence_ops) / limits.float_ops
    return tokens / max(computing, step_reads(checkpoint, 1).weights / limits.read_bytes)


def main(
    folder: Annotated[Path, typer.Argument(help="As setup_bench.sh has filled it.")],
    file: Annotated[Path, typer.Argument(help="The JSON file that keeps each cell's result as it ends.")],
    cells: Annotated[list[str] | None, typer.Argument(help=f"CELL or CELL=ROUNDS, of {', '.join(CELLS)}.")] = None,
    run: Annotated[bool, typer.Option(help="Without it, only print the table.")] = True,
) -> None:
    results = json.loads(file.read_text()) if file.exists() else {}
    chosen = choose(cells or [name for name in CELLS if name not in results]) if run else {}
    failed = []
    for name, cell in chosen.items():
        start = perf_counter()
        if report := measure(folder, cell):
            results[name] = report
            file.write_text(json.dumps(results, indent=1))
            print(*rows(cell, report), f"{name} took {perf_counter() - start:.0f} s", sep="\n", file=sys.stderr)
        else:
            failed.append(name)
    print(table(results))
    if failed:
        sys.exit(f"These cells failed, and keep any earlier result: {', '.join(failed)}")


if __name__ == "__main__":
    typer.run(main)
