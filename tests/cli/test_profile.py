import json
import subprocess
import sys

import pytest


def profile(*arguments):
    command = [sys.executable, "-m", "deltaloom", "profile", "demo", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_the_command_prints_one_object_and_writes_a_trace(tmp_path):
    result = profile(
        "--device", "cpu", "--threads", 1, "--tokens", 9, "--steps", 3, "--json", "--trace", tmp_path / "t"
    )
    report = json.loads(result.stdout)
    assert (report["prefill"]["tokens"], report["decode"]["tokens"], report["threads"]) == (9, 3, 1)
    assert report["verify"]["tokens"] > report["verify"]["steps"]
    assert all(rate > 0 for rate in report["limits"].values())
    assert json.loads((tmp_path / "t").read_text())["traceEvents"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "reference"], "is not timed"),
        (["--context", "100"], "needs a context of 545"),
        (["--train", "--steps", "5"], "--steps has no part in training"),
        (["--train", "--tokens", "8", "--context", "99"], "give one"),
    ],
)
def test_a_mistake_is_one_message(arguments, message):
    result = profile(*arguments)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr
