import pytest

from deltaloom.backends.cpu.team import Team
from deltaloom.bench.rig import Rig
from deltaloom.bench.runner import run_workloads
from deltaloom.bench.workloads.batching import share_outside
from tests.bench.fake_peer import fake_peer


def test_every_stream_has_a_fresh_prompt_and_runs_to_its_end_in_both_engines(tmp_path):
    fake, run = fake_peer(tmp_path), Team.run
    speed, python = run_workloads(Rig("demo", {"device": "cpu"}, tmp_path), ["streams"], 2, print).workloads["streams"]
    assert speed.details["tokens"] == 8 * 4
    assert "-c 8192 -np 8" in fake.calls()[-1]
    timed = [request for request in fake.requests() if request["n_predict"] == 4]
    assert len({tuple(request["prompt"]) for request in timed}) == 2 * 8
    assert all(request["ignore_eos"] and request["temperature"] == 0 for request in timed)
    assert (python.unit, Team.run) == ("%", run)


def test_pythons_share_is_left_out_where_no_tape_runs():
    figures = run_workloads(Rig("demo", {"device": "reference"}), ["streams"], 1, print).workloads["streams"]
    assert [figure.unit for figure in figures] == ["tokens/s"]


def test_pythons_share_counts_only_the_time_between_the_first_token_and_the_last():
    assert share_outside([(0, 5), (8, 12), (13, 17), (19, 30), (31, 40)], 10, 20) == pytest.approx(0.3)


def test_the_pause_is_given_in_plain_steps():
    step, pause, steps, _ = run_workloads(Rig("demo", {"device": "reference"}), ["pause"], 1, print).workloads["pause"]
    assert steps.ours == pytest.approx(pause.ours / step.ours)
