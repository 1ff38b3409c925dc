"""Metrics, the log, keep-alives, clients that leave or stall, the queue's limit, and stopping."""

import asyncio
import gc
import json
import re
import signal
import socket
import threading
from contextlib import ExitStack, contextmanager
from unittest.mock import AsyncMock, Mock

import httpx2
import pytest
from starlette.testclient import TestClient

from deltaloom.chat.parser import ReplyParser
from deltaloom.server import answer, service
from deltaloom.server.app import create_app
from deltaloom.server.backlog import MOST_CHOICES
from deltaloom.server.generation import Generation
from deltaloom.server.visits import Visit
from tests.server.running import serving
from tests.server.talk import CONTEXT, user, words
from tests.server.test_refusals import BAD_REQUEST, HELLO, refusal

ENDLESS = {"prompt": "Once", "max_tokens": None, "ignore_eos": True}


@contextmanager
def unread(server, body):
    """A request whose answer nobody reads."""
    data = json.dumps(body).encode()
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect(("127.0.0.1", server.port))
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(data))
        client.sendall(data)
        yield


def in_process(llm, body, send, then=(), path="/v1/completions"):
    """One request to the app itself, whose client sends the messages `then` after its body. Gives its scope."""
    inbox = [{"type": "http.request", "body": json.dumps(body).encode()}, *then]
    scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": [(b"host", b"localhost")]}

    async def receive():
        return inbox.pop(0) if inbox else await asyncio.Future()

    asyncio.run(create_app(llm)(scope, receive, send))
    return scope


def test_metrics_have_the_op_counters(scripted, cold):
    counts = vars(cold.generate([1, 2, 3], max_tokens=0).cost)
    before = {name: scripted.metric(f"{name}_total") for name in counts}
    scripted.post("/v1/completions", prompt=[1, 2, 3], max_tokens=0)
    gains = {name: scripted.metric(f"{name}_total") - value for name, value in before.items()}
    assert all(gains.values()) and all(gains[name] == counts[name] for name in ("matmul_ops", "attention_ops"))


def test_metrics_count_what_the_usage_says(server):
    names = "prompt_tokens_total", "cached_tokens_total", "completion_tokens_total", "accepted_tokens_total"
    names += "time_to_first_token_seconds_count", "time_per_output_token_seconds_count", "queue_seconds_count"
    body = {"prompt": words("metrics", 200), "max_tokens": 20, "ignore_eos": True}
    server.post("/v1/completions", **body)
    before = [server.metric(name) for name in names]
    usage = server.post("/v1/completions", **body)["usage"]
    cached, accepted = (
        usage["prompt_tokens_details"]["cached_tokens"],
        usage["completion_tokens_details"]["accepted_tokens"],
    )
    gains = [server.metric(name) - value for name, value in zip(names, before, strict=True)]
    assert gains == [usage["prompt_tokens"], cached, 20, accepted, 1, 1, 1] and cached
    assert 0 < server.metric("memory_resident_bytes") <= server.metric("memory_announced_bytes")
    assert server.metric("requests_total", path="/v1/completions", status="200") >= 2


def test_a_request_logs_one_line_with_none_of_its_text(server):
    server.until(lambda: server.metric("queue_bytes") == 0)
    start, secret = len(server.log), "swordfish"
    server.post(f"/v1/chat/completions?{secret}", model=secret, messages=[user(secret)], max_tokens=1)
    server.http.post("/v1/messages", json={"messages": [user([{"type": secret}])]})
    server.http.get(f"/{secret}%0A")
    server.logged("other 404", start)
    first, second, _ = server.log[start:].splitlines()
    assert re.search(r"INFO /v1/chat/completions 200 \S+s id=\w+ prompt=\d+ .* completion=1 .* finish=length$", first)
    assert "/v1/messages 400" in second
    assert secret not in server.log + server.http.get("/metrics").text


def test_each_client_finds_the_id_that_its_request_is_logged_under(server):
    for create in server.openai.chat.completions.create, server.anthropic.messages.create:
        answer = create(model="any", messages=[user("Hello")], max_tokens=1)
        with pytest.raises(BAD_REQUEST) as refused:
            create(model="any", messages=[], max_tokens=1)
        assert server.logged(rf" 200 \S+ id={answer._request_id} ")
        assert server.logged(rf" 400 \S+ id={refused.value.request_id}\n")


def test_a_client_that_leaves_cancels_its_work(server, stream):
    start = len(server.log)
    with unread(server, ENDLESS | {"stream": stream, "n": 6}):
        server.until(lambda: (server.metric("requests_running"), server.metric("requests_waiting")) == (4, 2))
    assert server.logged(r" 499 .* finish=(\S+)", start)[1] == "cancelled"
    assert server.metric("requests_running") == server.metric("queue_bytes") == 0


def test_a_full_queue_answers_429_until_there_is_room(server, dialect):
    with ExitStack() as clients:
        for _ in range(4):
            clients.enter_context(unread(server, ENDLESS | {"n": MOST_CHOICES // 4}))
        server.until(lambda: server.metric("requests_waiting") == MOST_CHOICES - 4)
        response = server.http.post(dialect.path, json=HELLO)
        assert "queue is full" in refusal(response, 429) and response.headers["retry-after"]
        assert server.http.get("/health").status_code == 200
    server.until(lambda: server.metric("queue_bytes") == 0)
    server.post(dialect.path, **HELLO)


@pytest.mark.parametrize("limit", ["the queue's memory", "time"])
def test_a_reader_that_stalls_is_cut_off(cold, monkeypatch, caplog, limit):
    """In this process, since a socket's buffers would take megabytes to fill."""
    monkeypatch.setattr(*((answer, "STALL_SECONDS", 0.1) if limit == "time" else (service, "queue_bytes", lambda _: 0)))
    sent = []

    async def send(message):
        sent.append(message.get("body"))
        while sent[-1] and cold.status().running:
            await asyncio.sleep(0.01)

    with caplog.at_level("INFO"):
        in_process(cold, ENDLESS | {"stream": True}, send)
    assert " 499 " in caplog.text if limit == "time" else b"read too slowly" in sent[-1]
    assert "finish=length" not in caplog.text


@pytest.mark.parametrize(
    "fields",
    [{"logprobs": 20}, {"regex": "[a-z ]{9000}"}, {"n": 9, "max_tokens": 3000}],
    ids=["logprobs", "a grammar", "ended choices"],
)
def test_an_answer_that_outgrows_the_queue_is_stopped(cold, monkeypatch, stream, fields):
    monkeypatch.setattr(service, "queue_bytes", lambda _: -400_000)
    with TestClient(create_app(cold), "http://localhost") as client:
        response = client.post("/v1/completions", json=ENDLESS | fields | {"stream": stream})
        assert "fewer at a time" in response.text and response.status_code == (200 if stream else 400)
        assert "deltaloom_queue_bytes 0.0" in client.get("/metrics").text


def test_a_client_that_leaves_has_no_more_of_its_choices_prepared(cold, monkeypatch):
    prepared = Mock(wraps=cold.prepare)
    monkeypatch.setattr(cold, "prepare", prepared)
    in_process(cold, ENDLESS | {"n": 50}, AsyncMock(), then=[{"type": "http.disconnect"}])
    assert prepared.call_count == 1


@pytest.mark.parametrize("then", [[], [{"type": "http.disconnect"}]], ids=["stays", "leaves"])
def test_a_request_leaves_nothing_for_the_garbage_collector(cold, stream, then):
    async def send(message):
        pass

    def alive():
        return {thing for thing in gc.get_objects() if type(thing) in (Generation, ReplyParser)}

    before = alive()
    gc.disable()
    try:
        in_process(cold, {"messages": [user("Hello")], "stream": stream}, send, then, "/v1/chat/completions")
        cold.generate([1], max_tokens=1)  # The engine's thread has now let go of it too.
        assert alive() == before
    finally:
        gc.enable()


def test_a_scope_that_an_idle_connection_keeps_holds_no_reply(cold):
    scope = in_process(cold, {"prompt": "Once", "max_tokens": 1, "logprobs": 20}, AsyncMock())
    assert "route" in scope and not any(isinstance(value, Visit) for value in scope.values())


def test_a_poll_does_not_wait_for_a_burst_of_requests_to_start(cold):
    app, answered = create_app(cold), []

    async def get(path):
        scope = {"type": "http", "method": "GET", "path": path, "query_string": b""}
        await app(scope | {"headers": [(b"host", b"localhost")]}, AsyncMock(), AsyncMock())
        answered.append(path)

    async def burst():
        await asyncio.gather(*map(get, ["/v1/models"] * 20 + ["/health"]))

    asyncio.run(burst())
    assert answered == ["/health"] + ["/v1/models"] * 20


def test_logprobs_are_written_off_the_event_loop_and_sent_in_chunks(cold, monkeypatch, stream):
    threads, real, send = set(), cold.token_bytes, AsyncMock()
    monkeypatch.setattr(cold, "token_bytes", lambda token: threads.add(threading.current_thread()) or real(token))
    in_process(cold, {"prompt": words(1, 500), "echo": True, "logprobs": 20, "stream": stream}, send)
    sizes = [len(call.args[0].get("body", b"")) for call in send.call_args_list]
    assert max(sizes) == answer.CHUNK_BYTES and threads and threading.current_thread() not in threads


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_requests_finish_and_takes_no_more(number):
    body = ENDLESS | {"max_tokens": 1000, "stream": True}
    with serving("--context", 4096) as server:
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            server.process.send_signal(number)
            assert re.search(r'"finish_reason":"length".*\n\ndata: \[DONE]', response.read().decode())
        assert server.process.wait() == 0 and "Traceback" not in server.log
        with pytest.raises(httpx2.ConnectError):
            server.http.get("/health")


def test_draining_ends_at_its_limit():
    with serving("--context", CONTEXT, "--drain", 0) as server, unread(server, ENDLESS | {"n": 64}):
        server.until(lambda: server.metric("requests_running"))
        server.process.terminate()
        assert server.process.wait() == 0
        assert "/v1/completions 503" in server.log and "Traceback" not in server.log
