import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "peak_memory.py"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_full_process_stays_within_the_announced_total_and_near_it():
    command = [sys.executable, SCRIPT, "demo", "--slots", "4", "--context", "2048", "--threads", "2"]
    figures = json.loads(subprocess.run(command, capture_output=True, check=True, timeout=300).stdout)
    assert figures["peak_bytes"] <= figures["announced_bytes"] <= 1.1 * figures["peak_bytes"]
