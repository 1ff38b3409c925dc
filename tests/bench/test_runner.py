import sys
from dataclasses import replace

import pytest

from deltaloom.bench.rig import Rig
from deltaloom.bench.runner import run_workloads
from deltaloom.errors import OptionError
from tests.bench.fake_peer import fake_peer


def rig(against=None, **options):
    return Rig("demo", {"device": "reference", **options}, against)


def test_each_round_of_a_speed_has_a_figure_of_the_peer_beside_it(tmp_path):
    fake = fake_peer(tmp_path)
    report = run_workloads(rig(tmp_path), ["prefill", "decode", "long"], 2, print)
    speeds = [figure for figures in report.workloads.values() for figure in figures if figure.unit == "tokens/s"]
    assert [[each.peer for each in figure.rounds] for figure in speeds] == [[50, 50], [20, 20], [40, 40], [10, 10]]
    assert "-npp 100 -ntg 2" in fake.calls()[-1]
    assert report.peer_build == "1 (fake)"


def test_a_size_sets_the_prompt_of_both_engines_and_a_short_one_is_repeated(tmp_path):
    fake = fake_peer(tmp_path)
    report = run_workloads(rig(tmp_path), ["prefill:7", "single:9", "long:11"], 1, print)
    assert [(figure.name, figure.peer) for each in report.workloads.values() for figure in each if figure.peer] == [
        ("prefill of 7 tokens", 50),
        *[("prefill of 9 tokens", 50), ("decode of 2 tokens", 20)],
        *[("prefill of 11 tokens", 40), ("decode of 2 tokens after it", 10)],
    ]
    for call, flags in zip(fake.calls()[1:], ["-p 7 -n 0 -r 2", "-p 9 -n 2 -r 1", "-npp 11 -ntg 2"], strict=True):
        assert flags in call


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("decode:3", "decode takes no size; prefill, single"),
        ("prefill:0", "a number of tokens from 1"),
        ("long:many", "not 'many'"),
        ("default-streams:257", "streams from 1 to 256"),
        ("long:10000000", "needs a context of 10000003"),
    ],
)
def test_a_size_that_cannot_be_used_is_refused(name, message):
    with pytest.raises(OptionError, match=message):
        run_workloads(rig(), [name], 1, pytest.fail)


def test_the_whole_command_is_timed_against_the_peers_on_one_turn_of_a_chat(tmp_path):
    fake = fake_peer(tmp_path)
    (seconds,) = run_workloads(rig(tmp_path), ["run"], 1, print).workloads["run"]
    assert seconds.ratio == pytest.approx(seconds.peer / seconds.ours)
    assert "--single-turn -c 8192 -n 2 --temp 0 --ignore-eos -p Tell me" in fake.calls()[-1]


def test_decode_is_shown_as_a_share_of_the_bandwidth():
    speed, limit, share, _ = run_workloads(rig(), ["decode"], 1, print).workloads["decode"]
    assert share.ours / 100 == pytest.approx(speed.ours * share.details["bytes"] / (limit.ours * 1e9))


def test_the_speed_beside_a_busy_process_is_given_as_a_share():
    alone, beside, kept = run_workloads(rig(), ["busy"], 1, print).workloads["busy"]
    assert kept.ours == pytest.approx(100 * beside.ours / alone.ours)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process's peak memory")
def test_memory_is_measured_once_with_the_context_full():
    (peak,) = run_workloads(rig(context=128), ["memory"], 3, print).workloads["memory"]
    assert (len(peak.rounds), peak.details["prompt_tokens"]) == (1, 125)


def test_memory_is_skipped_where_the_system_does_not_tell_it(monkeypatch):
    monkeypatch.setattr("deltaloom.bench.runner.peak_memory", lambda _: None)
    assert "peak memory" in run_workloads(rig(), ["memory"], 1, pytest.fail).skipped["memory"]


def test_nothing_runs_if_any_workload_cannot():
    short = rig()
    short.checkpoint = replace(short.checkpoint, spec=replace(short.checkpoint.spec, max_context=2048))
    with pytest.raises(OptionError, match="long needs a context of 8257, but demo has 2048"):
        run_workloads(short, ["decode", "long"], 1, pytest.fail)
    with pytest.raises(OptionError, match="raise --context"):
        run_workloads(rig(context=100), ["decode", "prefill"], 1, pytest.fail)
    with pytest.raises(OptionError, match="streams needs 8 slots; raise --slots"):
        run_workloads(rig(slots=7), ["decode", "streams"], 1, pytest.fail)
    short.has_template, short.checkpoint = False, rig().checkpoint
    with pytest.raises(OptionError, match="conversation needs a chat template"):
        run_workloads(short, ["decode", "conversation"], 1, pytest.fail)
    with pytest.raises(OptionError, match="the workloads are prefill, decode"):
        run_workloads(rig(), ["decode", "fast"], 1, pytest.fail)


def test_the_peer_must_be_there_and_able_to_run_the_same_weights(tmp_path, tiny_folder):
    with pytest.raises(OptionError, match="no program llama-bench"):
        rig(tmp_path)
    with pytest.raises(OptionError, match="needs a GGUF file"):
        Rig(str(tiny_folder), {}, tmp_path)
    with pytest.raises(OptionError, match="drop --quant"):
        rig(tmp_path, quant="q4")
