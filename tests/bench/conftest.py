from functools import partial
from random import Random

import psutil
import pytest

from deltaloom.bench import bandwidth, rig
from deltaloom.bench.workloads import batching, drafting, reuse, serving, single, startup

SMALL = {
    **{"PROMPT": 8, "ANSWER": 2, "LONG_PROMPT": 100, "LONG_CONTEXT": 256, "WARM_UP": 4, "TIMED_TOKENS": 14},
    **{"STREAM_PROMPT": 3, "STREAM_ANSWER": 4},
    **{"SYSTEM": 70, "TURN": 9, "DOCUMENT": 30, "QUESTION": 5, "REPLY": 3},
    **{"OPENING": 6, "DRAFT_ANSWER": 12, "EDIT_ANSWER": 6},
    **{"AGENT_TOKENS": 900, "SCHEMA_ANSWER": 8, "TEXT_BYTES": 3000, "TEXT_CONTEXT": 128},
}


@pytest.fixture(autouse=True)
def small_workloads(monkeypatch):
    monkeypatch.setattr(bandwidth, "THREAD_BYTES", 1 << 16)
    monkeypatch.setattr(rig, "Random", partial(Random, 0))
    for module in single, batching, reuse, drafting, serving, startup:
        for name in SMALL.keys() & vars(module).keys():
            monkeypatch.setattr(module, name, SMALL[name])


@pytest.fixture(autouse=True)
def no_child_survives():
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before
