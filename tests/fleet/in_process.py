"""The front and a replica in this process, with no Ray between them, so that a client can stall at will.

They import Ray, so `test_fleet.py` runs them last, and apart from the other tests.
"""

import asyncio
import json
from types import SimpleNamespace

import pytest

from deltaloom.fleet import replica as replicas
from deltaloom.server.access import Access

CONTEXT = 32_768
STREAM = {"messages": [{"role": "user", "content": "Go on"}], "stream": True, "ignore_eos": True, "temperature": 0}


@pytest.fixture(scope="module")
def replica():
    with pytest.MonkeyPatch.context() as patch:
        for name in "listen_on_own_address", "show_log", "tune_interpreter":  # They change the whole process.
            patch.setattr(replicas, name, lambda: None)
        replica = replicas.Replica("demo", {"context": CONTEXT, "slots": 1, "snapshots": 0, "threads": 1}, 3600)
    yield replica
    replica.__del__()


class Answer:
    """What Serve's handle gives."""

    def __init__(self, parts):
        self.parts, self.cancelled = parts, asyncio.Event()

    def __aiter__(self):
        return self.parts

    def cancel(self):
        self.cancelled.set()
        self.closing = asyncio.ensure_future(self.parts.aclose())


async def request(replica, body, take):
    """Gives each piece of the answer's body to `take`, with the `Answer` and the request's hold."""
    from deltaloom.fleet.front import create_front

    inbox, answers = [{"type": "http.request", "body": json.dumps(body).encode()}], []
    scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions", "headers": [(b"host", b"localhost")]}

    def remote(*arguments):
        answers.append(Answer(replica.answer(*arguments)))
        return answers[0]

    async def receive():
        return inbox.pop() if inbox else await asyncio.Future()

    async def send(message):
        if "body" in message:
            await take(message["body"], answers[0], scope["visit"].hold)

    handle = SimpleNamespace(options=lambda **_: SimpleNamespace(remote=remote))
    async with asyncio.timeout(50):
        await create_front(handle, CONTEXT, 1, Access())(scope, receive, send)


def test_a_reader_that_stalls_in_a_full_queue_frees_its_replica_and_its_bytes_before_it_reads_again(replica):
    taken = []

    async def take(data, answer, hold):
        if not taken:
            held = hold.held_bytes
            hold.backlog.held_bytes += hold.backlog.most_bytes  # Other requests have filled it.
            await answer.cancelled.wait()
            assert hold.held_bytes <= held
            while replica._llm.status().running:
                await asyncio.sleep(0.01)
        taken.append(data)

    asyncio.run(request(replica, STREAM, take))
    assert len(taken) == 2 and b"read too slowly" in taken[1]


@pytest.fixture
def no_turn_to_write(monkeypatch):
    monkeypatch.setattr(replicas, "WRITE_GAP", 3600)
    monkeypatch.setattr(replicas, "LONGEST_GAP", 3600)
    monkeypatch.setattr("deltaloom.server.answer.CHUNK_BYTES", 1 << 30)  # So that a part is one piece.


def test_the_first_token_does_not_wait_for_a_turn_to_write(replica, no_turn_to_write):
    taken = bytearray()

    async def take(data, answer, hold):
        taken.extend(data)
        if taken.count(b"\n\n") > 1:  # The opening, and a token.
            raise ConnectionResetError

    asyncio.run(request(replica, STREAM, take))
    assert taken.count(b"\n\n") > 1 and b"[DONE]" not in taken


def test_later_tokens_share_a_write_and_the_end_does_not_wait_for_one(replica, no_turn_to_write):
    taken = []

    async def take(data, answer, hold):
        taken.append(data)

    asyncio.run(request(replica, STREAM | {"max_tokens": 1000}, take))
    assert len(taken) <= 3 and taken[-1].endswith(b"data: [DONE]\n\n")
