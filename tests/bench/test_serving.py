from dataclasses import replace

import pytest

from deltaloom.bench.launch import as_flags
from deltaloom.bench.rig import Rig
from deltaloom.bench.runner import run_workloads
from deltaloom.bench.served import serve
from deltaloom.bench.workloads import WORKLOADS
from tests.bench.fake_peer import fake_peer


def figures(name, against=None):
    return run_workloads(Rig("demo", {}, against), [name], 1, print).workloads[name]


@pytest.mark.parametrize("name", ["http", "http-schema"])
def test_the_speed_kept_is_the_second_rate_over_the_first(name, monkeypatch):
    monkeypatch.setenv("DELTALOOM_API_KEY", "the user's own")
    plain, other, kept, *_ = figures(name)
    assert kept.ours == pytest.approx(other.ours / plain.ours)


@pytest.mark.parametrize("name", ["http-single", "http-streams", "http-conversation", "http-drafting"])
def test_each_figure_has_the_peers_beside_it(name, tmp_path):
    fake_peer(tmp_path)
    assert all(figure.ratio > 0 for figure in figures(name, tmp_path))


def test_with_default_options_our_server_gets_no_flags_and_the_peer_a_slot_for_each_stream(tmp_path, monkeypatch):
    fake, given = fake_peer(tmp_path), []
    monkeypatch.setattr(
        "deltaloom.bench.rig.serve", lambda path, options: given.append(options) or serve(path, options)
    )
    (speed,) = figures("default-streams:3", tmp_path)
    assert (speed.name, list(map(as_flags, given))) == ("3 streams together", [[]])
    assert "-c 3072 -np 3" in fake.calls()[-1]


def test_the_peer_samples_as_each_figure_says(tmp_path):
    fake = fake_peer(tmp_path)
    assert [figure.name for figure in figures("http-sampling", tmp_path) if figure.ratio] == [
        "decode with top-p alone",
        "decode with penalties",
    ]
    settings = [(each["temperature"], each["top_k"], each["repeat_penalty"]) for each in fake.requests()[1:]]
    assert settings == [(0.7, 0, 1), (0.7, 20, 1.1)]


def test_each_round_tokenises_a_fresh_text_of_the_stated_size(tmp_path, monkeypatch):
    fake = fake_peer(tmp_path)
    monkeypatch.setitem(WORKLOADS, "http-tokenize", replace(WORKLOADS["http-tokenize"], context=128))
    figures("http-tokenize", tmp_path)
    warm_up, timed = (request["content"].encode() for request in fake.requests())
    assert warm_up != timed and 2990 < len(timed) <= 3000


def test_the_agents_turn_is_cached_and_its_wait_is_part_of_the_whole():
    wait, whole = figures("http-agent")
    assert wait.details["cached_tokens"] >= 890 and wait.details["computed_tokens"] < 100
    assert 0 < wait.ours < whole.ours
