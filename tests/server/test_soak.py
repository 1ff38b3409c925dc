"""The soak's conversations, once each. Its crowd and its faults need an idle machine, and root."""

import random

import httpx2

from deltaloom import LLM
from deltaloom.bench.served import serve
from scripts.soak.crowd import some_request, verdict
from scripts.soak.turns import conversation


def test_answers_equal_cold_in_every_api_and_a_difference_in_rounding_is_seen():
    def verdicts(kv, conversations):
        dice = random.Random(0)
        with LLM("demo", context=4096, slots=1, snapshots=0, draft="off", device="cpu", kv=kv) as cold:
            for turn in (turn for _ in range(conversations) for turn in conversation(cold, dice)):
                dialect, body = some_request(turn, dice)
                yield verdict(turn, dialect, body, http.post(dialect.path, json=body).text)

    with (
        serve("demo", {"context": 4096, "device": "cpu"}) as server,
        httpx2.Client(base_url=f"http://127.0.0.1:{server.port}", timeout=None, trust_env=False) as http,
    ):
        assert set(verdicts("f16", 8)) == {"equal"}
        assert "different" in set(verdicts("q8", 3))
