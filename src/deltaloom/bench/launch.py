"""A new process's way to its first token."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

from deltaloom.bench.processes import spawn
from deltaloom.options import EngineOptions


@dataclass(frozen=True)
class Question:
    """With `chat`, the text is a user's message, which goes through the model's template with thinking off."""

    text: str
    chat: bool


@dataclass(frozen=True)
class Launch:
    """From before the process exists until its first token has been read, and its peak memory by then."""

    seconds: float
    peak_bytes: int | None
    prompt_tokens: int


def as_flags(options: EngineOptions) -> list[str]:
    given = {
        name: value if isinstance(value, list) else [value] for name, value in options.items() if value is not None
    }
    return [f"--{name.replace('_', '-')}={value}" for name, values in given.items() for value in values]


def run_command(model: Path, options: EngineOptions, question: Question, new_tokens: int, *flags: str) -> list[object]:
    """`deltaloom run`, as a user would start it, for exactly that many greedy tokens."""
    answer = [
        "--no-think" if question.chat else "--raw",
        f"--max-tokens={new_tokens}",
        "--temperature=0",
        "--ignore-eos",
    ]
    return [sys.executable, "-m", "deltaloom", "run", *as_flags(options), *answer, *flags, "--", model, question.text]


def launch_run(model: Path, options: EngineOptions, question: Question) -> Launch:
    start = perf_counter()
    with spawn("deltaloom run", run_command(model, options, question, 1, "--json")) as run:
        line = run.output.readline()
        seconds, peak_bytes = perf_counter() - start, run.peak_memory()
        if not line:
            run.process.wait()
            raise run.failure("failed")
    return Launch(seconds, peak_bytes, json.loads(line)["usage"]["prompt_tokens"])
