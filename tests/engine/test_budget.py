import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "peak_memory.py"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def peak_share(model, options):
    command = [sys.executable, SCRIPT, model, *options.split()]
    return json.loads(subprocess.run(command, capture_output=True, check=True, timeout=300).stdout)["share"]


def test_a_full_process_stays_within_the_announced_total_and_near_it():
    assert 0.87 <= peak_share("demo", "--slots 4 --context 2048 --threads 2") <= 1


def test_the_total_holds_while_many_threads_quantise(tiny_folder):
    assert peak_share(tiny_folder, "--slots 1 --context 256 --snapshots 0 --quant q4 --threads 8") <= 1


def test_the_figure_holds_with_the_mtp_head_on_through_long_conversations_and_a_full_context():
    assert 0.87 <= peak_share("demo", "--slots 4 --context 2048 --threads 2 --draft 4 --turns 40") <= 1
