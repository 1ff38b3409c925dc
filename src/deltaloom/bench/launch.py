"""A new process's way to its first token."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

from deltaloom.bench.processes import spawn
from deltaloom.options import EngineOptions

DELTALOOM = sys.executable, "-m", "deltaloom"

# The same program, which stays when it has ended well: its peak memory can be read only while it lives.
_LINGERING = """
import sys
from deltaloom.cli.main import main
try:
    main()
except SystemExit as end:
    if end.code:
        raise
sys.stdin.read()
"""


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
    lists = {name: value if isinstance(value, list) else [value] for name, value in options.items()}
    return [f"--{name.replace('_', '-')}={value}" for name in lists for value in lists[name] if value is not None]


def run_arguments(model: Path, options: EngineOptions, question: Question, new_tokens: int) -> list[object]:
    """What follows `deltaloom run`, for exactly that many greedy tokens."""
    answer = f"--max-tokens={new_tokens}", "--temperature=0", "--ignore-eos"
    return [*as_flags(options), "--no-think" if question.chat else "--raw", *answer, "--", model, question.text]


def launch_run(model: Path, options: EngineOptions, question: Question) -> Launch:
    command = [sys.executable, "-c", _LINGERING, "run", "--json", *run_arguments(model, options, question, 1)]
    start = perf_counter()
    with spawn("deltaloom run", command, tethered=True) as run:
        line = run.output.readline()
        seconds, peak_bytes = perf_counter() - start, run.peak_memory()
        if not line:
            run.process.wait()
            raise run.failure("failed")
    return Launch(seconds, peak_bytes, json.loads(line)["usage"]["prompt_tokens"])
