import json
import signal
import subprocess
import time

import pytest

from deltaloom.bench.figures import Reading, summarize
from deltaloom.bench.runner import Report
from deltaloom.cli.bench import format_report
from tests.bench.fake_peer import fake_peer
from tests.cli.command import COMMAND, deltaloom, refusal

BENCH = ["bench", "demo", "--device", "reference", "--workload", "start"]


def test_json_has_every_round_and_progress_goes_to_stderr(tmp_path):
    fake_peer(tmp_path)
    _, stdout, stderr = deltaloom(*BENCH, "--rounds", "1", "--against", tmp_path, "--json")
    report = json.loads(stdout)
    start = report["workloads"]["start"][0]
    assert (report["model"], report["peer_build"], start["details"]["context"]) == ("demo", "1 (fake)", 8192)
    assert [each.keys() for each in start["rounds"]] == [{"ours", "peer", "ratio"}]
    assert "round 1 of 1" in stderr


def test_a_wrong_folder_gives_one_message(tmp_path):
    assert str(tmp_path) in refusal(*BENCH, "--against", tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_peer_ends_with_the_command(tmp_path, number):
    fake = fake_peer(tmp_path, server="time.sleep(60)")
    with subprocess.Popen([*COMMAND, *BENCH, "--against", tmp_path], stderr=subprocess.PIPE) as bench:
        while bench.poll() is None and len(fake.calls()) < 2:
            time.sleep(0.05)
        bench.send_signal(number)
        assert b"Traceback" not in bench.communicate(timeout=30)[1]
    assert (len(fake.calls()), fake.survivors()) == (2, [])


def test_the_table_has_the_peers_columns_only_with_a_peer():
    def table(peer, build):
        figures = summarize(Reading("speed", "tokens/s", ours, peer) for ours in (20, 40))
        return format_report(Report("demo", "1.0", "a CPU", 2, build, {"decode": figures}))

    assert "decode speed tokens/s 30.0 10.0 3.00x 2.00-4.00" in " ".join(table(10, "b1").split())
    assert "llama.cpp" not in table(None, None)
