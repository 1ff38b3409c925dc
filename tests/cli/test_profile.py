import json

import pytest

from tests.cli.command import output, refusal


def test_the_command_prints_one_object_and_writes_a_trace(tmp_path):
    options = "--device", "cpu", "--threads", 1, "--tokens", 9, "--steps", 3, "--json", "--trace", tmp_path / "t"
    report = json.loads(output("profile", "demo", *options))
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
    assert message in refusal("profile", "demo", *arguments)
