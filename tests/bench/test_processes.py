import sys
from pathlib import Path

import pytest

from deltaloom.bench import processes
from deltaloom.bench.launch import Question, launch_run
from deltaloom.bench.processes import ChildError, spawn


def test_the_busy_process_ends_when_the_benchmark_dies():
    with spawn("busy", [sys.executable, "-c", processes._SPIN], tethered=True) as child:
        assert child.output.readline() and child.process.poll() is None
        child.process.stdin.close()  # As the system does for a process that is killed.
        assert child.process.wait(timeout=120) == 0


def test_a_run_that_fails_is_told_in_its_own_words():
    with pytest.raises(ChildError, match=r"exit status 1\)\s+error: the prompt is empty"):
        launch_run(Path("demo"), {}, Question("", chat=False))
