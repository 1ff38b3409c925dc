import pytest

from deltaloom.bench.client import Turn
from deltaloom.bench.rig import Rig
from deltaloom.bench.runner import run_workloads
from deltaloom.bench.workloads.reuse import Script
from tests.bench.fake_peer import fake_peer


def figures(name, against=None, **options):
    return run_workloads(Rig("demo", {"device": "reference", **options}, against), [name], 1, print).workloads[name]


def test_the_conversation_is_six_turns_an_edit_a_seventh_turn_and_two_questions_on_a_document():
    requests = []

    def chat(messages):
        requests.append("".join(message["content"] for message in messages))
        return Turn({"role": "assistant", "content": str(len(requests))}, len(requests))

    _, computed = Script("S", list("abcdefg"), "X", "D", list("pq")).play(chat)
    turns = ["Sa", "Sa1b", "Sa1b2c", "Sa1b2c3d", "Sa1b2c3d4e", "Sa1b2c3d4e5f"]
    assert requests == [*turns, "Sa1b2X", "Sa1b2c3d4e5f6g", "SD\n\np", "SD\n\nq"]
    assert computed == 55


def test_the_peer_converses_at_its_defaults_and_gets_its_own_replies_back(tmp_path):
    fake = fake_peer(tmp_path)
    _, computed = figures("conversation", tmp_path)
    assert computed.peer == 10 * 5
    assert 70 + 8 * 9 + 30 + 2 * 5 < computed.ours < 10 * 70  # All that is new, but not the system prompt each time.
    assert "-c 8192 --host" in fake.calls()[-1]
    _, _, second, *_ = fake.requests()
    assert second["messages"][2]["content"] == "the peer's reply to 2 messages"
    assert (second["max_tokens"], second["chat_template_kwargs"]) == (3, {"enable_thinking": False})


def test_a_prompt_is_cold_and_then_cached_in_memory_and_on_disk(tmp_path):
    cold, memory, disk, _, sooner = figures("cached", cache_dir=tmp_path)
    counts = [(figure.details["prompt_tokens"], figure.details["cached_tokens"]) for figure in (cold, memory, disk)]
    assert counts == [(100, 0), (105, 100), (105, 100)]
    assert sooner.ours == pytest.approx(cold.ours / disk.ours)
    assert not list(tmp_path.iterdir())


def test_no_other_workload_uses_the_cache_folder(tmp_path):
    figures("conversation", cache_dir=tmp_path)
    assert not list(tmp_path.iterdir())
