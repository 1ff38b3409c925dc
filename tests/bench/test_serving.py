import psutil
import pytest

from deltaloom.bench.rig import Rig
from deltaloom.bench.runner import run_workloads
from tests.bench.fake_peer import fake_peer


def figures(name, against=None):
    report = run_workloads(Rig("demo", {}, against), [name], 1, print)
    assert not [child for child in psutil.Process().children() if "serve" in child.cmdline()]
    return report.workloads[name]


@pytest.mark.parametrize("name", ["http", "http-schema"])
def test_the_speed_kept_is_the_second_rate_over_the_first(name, monkeypatch):
    monkeypatch.setenv("DELTALOOM_API_KEY", "the user's own")
    plain, other, kept, *_ = figures(name)
    assert kept.ours == pytest.approx(other.ours / plain.ours)


@pytest.mark.parametrize("name", ["http-single", "http-streams", "http-conversation", "http-drafting"])
def test_each_figure_has_the_peers_beside_it(name, tmp_path):
    fake = fake_peer(tmp_path)
    assert all(figure.ratio > 0 for figure in figures(name, tmp_path))
    assert fake.survivors() == []


def test_the_agents_turn_is_cached_and_its_wait_is_part_of_the_whole():
    wait, whole = figures("http-agent")
    assert wait.details["cached_tokens"] >= 890 and wait.details["computed_tokens"] < 100
    assert 0 < wait.ours < whole.ours
