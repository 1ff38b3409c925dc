import json
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

from deltaloom import train
from tests.chat.test_prompt import said
from tests.cli.test_run import COMMAND, deltaloom
from tests.server.running import serving

ROOT = Path(__file__).parents[2]
DATA = ROOT / "examples" / "colours.jsonl"
ANSWER = "The fox is blue, and that is the story."


def test_the_documented_example_teaches_demo_a_new_answer_and_serves_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(DATA.parent)
    block = re.search(r"```sh\n(.*?)```", (ROOT / "docs" / "training.md").read_text("utf-8"), re.DOTALL)[1]
    learn, run, serve = (shlex.split(line, comments=True)[1:] for line in block.splitlines())
    status, stdout, stderr = deltaloom(*learn, "--json")
    result = json.loads(stdout)
    assert status == 0 and "step 60/60" in stderr
    assert len(result["losses"]) == 60 and result["tokens_per_second"] > 0
    assert result["held_out_losses"]["60"] < result["held_out_losses"]["0"] / 10
    assert deltaloom(*run, "--temperature", "0")[1] == f"{ANSWER}\n"
    with serving("--adapter", tmp_path / serve[-1], model=serve[1]) as server:
        reply = server.post("/v1/chat/completions", model="colours", messages=[said("user", run[2])], temperature=0)
    assert reply["choices"][0]["message"]["content"] == ANSWER


def test_a_run_that_is_killed_and_then_terminated_ends_with_the_same_bits(tmp_path):
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    command = [
        *COMMAND,
        "train",
        "demo",
        DATA,
        "--out",
        killed,
        "--steps=12",
        "--batch=1",
        "--save-every=1",
        "--resume",
    ]
    train("demo", DATA, whole, steps=12, batch=1, threads=1)
    for steps, number in (2, signal.SIGKILL), (5, signal.SIGTERM):
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            while process.poll() is None and not (saved_steps(killed) >= steps and (killed / ".partial").exists()):
                time.sleep(0.002)
            process.send_signal(number)  # In the middle of a save, most likely.
            assert ("Continue with --resume" in process.communicate(timeout=120)[1]) == (number == signal.SIGTERM)
        assert process.returncode == -number and steps <= saved_steps(killed) < 12
    subprocess.run(command, check=True, capture_output=True, timeout=120)
    for name in "adapter_model.safetensors", "adapter_config.json", "loss.svg":
        assert (killed / name).read_bytes() == (whole / name).read_bytes()


def saved_steps(out):
    if not (out / "training.state").exists():
        return 0
    with (out / "training.state").open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return len(json.loads(header["__metadata__"]["run"])["history"]["losses"])


def test_bad_records_get_one_message_that_cannot_drive_the_terminal(tmp_path):
    (tmp_path / "data.jsonl").write_text('{"text": "Hi."}\n{"text": ["\\u001b[2J"]}\n')
    status, stdout, stderr = deltaloom("train", "demo", tmp_path / "data.jsonl", "--out", tmp_path / "out", "--json")
    assert (status, stdout) == (1, "")
    assert stderr.startswith("error: ") and 'line 2: "text" must be a string' in stderr and "\x1b" not in stderr


def test_train_is_a_function_whatever_was_imported_and_costs_no_import():
    code = (
        "import sys, deltaloom; assert 'numpy' not in sys.modules;"
        "import deltaloom.train.history; from deltaloom import train; assert callable(train)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
