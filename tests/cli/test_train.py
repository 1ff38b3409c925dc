import json
import signal
import subprocess
import sys
from pathlib import Path

from deltaloom import train
from deltaloom.train.state import read_state
from tests.cli.command import after, deltaloom, output

DATA = Path(__file__).parents[2] / "examples" / "colours.jsonl"

# The signal comes in the middle of a save: the adapter has its new weights, and the state has not.
SIGNAL_IN_A_SAVE = """
import itertools, os, sys
saves = itertools.count(1)
def watch(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("training.state") and next(saves) == 4:
        os.kill(os.getpid(), {number})
sys.addaudithook(watch)
"""


def test_json_has_every_loss_and_progress_goes_to_stderr(tmp_path):
    status, stdout, stderr = deltaloom("train", "demo", DATA, "--out", tmp_path, "--json")
    result = json.loads(stdout)
    assert status == 0 and "step 60/60" in stderr
    assert len(result["losses"]) == 60 and result["tokens_per_second"] > 0
    assert result["held_out_losses"]["60"] < result["held_out_losses"]["0"] / 10


def test_a_run_that_is_killed_and_then_terminated_ends_with_the_same_bits(tmp_path):
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    train("demo", DATA, whole, steps=8, batch=1, threads=1)
    arguments = "train", "demo", DATA, "--out", killed, "--steps=8", "--batch=1", "--save-every=1", "--resume"
    for number, saved_steps in (signal.SIGKILL, 2), (signal.SIGTERM, 6):
        status, _, stderr = deltaloom(*arguments, command=after(SIGNAL_IN_A_SAVE.format(number=int(number))))
        assert (status, "Continue with --resume" in stderr) == (-number, number == signal.SIGTERM)
        assert len(read_state(killed / "training.state")[0].history.losses) == saved_steps
    output(*arguments)
    for name in "adapter_model.safetensors", "adapter_config.json", "loss.svg":
        assert (killed / name).read_bytes() == (whole / name).read_bytes()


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
