"""Connections that send no request, or never finish one, are limited in time and in number."""

import asyncio
import time
from contextlib import asynccontextmanager, suppress

import pytest
from starlette.responses import Response

from deltaloom.server import connections, listening
from tests.server.running import PATIENCE

HEAD = b"GET / HTTP/1.1\r\nHost: localhost\r\n"


@asynccontextmanager
async def served():
    """Gives a function that connects and sends some bytes, the requests that have come, and what lets them end."""
    arrived, finish, writers = asyncio.Queue(), asyncio.Event(), []

    async def app(scope, receive, send):
        if scope["type"] == "http":
            arrived.put_nowait(None)
            await finish.wait()
            await Response("done")(scope, receive, send)

    async def connect(data=b""):
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writers.append(writer)
        writer.write(data)
        return reader, writer

    with listening.bind("127.0.0.1", 0) as listener:
        listener.listen()
        server = listening.http_server(app, drain_seconds=0)
        serving = asyncio.create_task(server.serve([listener]))
        try:
            async with asyncio.timeout(PATIENCE):
                yield connect, arrived, finish
        finally:
            for writer in writers:
                writer.close()
            server.should_exit = True
            await serving


async def dropped(reader):
    with suppress(ConnectionError):
        assert await reader.read() == b""


@pytest.mark.parametrize("answered", [False, True], ids=["new", "after an answer"])
def test_a_head_that_never_ends_is_dropped_and_a_slow_answer_is_not(monkeypatch, answered):
    async def talk():
        skipped = 0
        monkeypatch.setattr(asyncio.get_running_loop(), "time", lambda: time.monotonic() + skipped)
        async with served() as (connect, arrived, finish):
            waiter, _ = await connect(HEAD + b"\r\n")
            await arrived.get()
            if answered:
                reader, writer = await connect(HEAD + b"\r\n" + HEAD)
                finish.set()
                await reader.readuntil(b"done")
            else:
                reader, writer = await connect(HEAD)
            ending = asyncio.create_task(dropped(reader))
            while not (await asyncio.wait([ending], timeout=0.005))[0]:
                writer.write(b"a")
                skipped += 10
            await ending
            assert skipped >= listening.IDLE_SECONDS / 2
            finish.set()
            await waiter.readuntil(b"done")

    asyncio.run(talk())


def test_past_the_most_connections_the_one_idle_for_longest_goes_and_never_a_busy_one(monkeypatch):
    monkeypatch.setattr(connections, "MOST_CONNECTIONS", 3)

    async def talk():
        async with served() as (connect, arrived, finish):

            async def busy():
                reader, _ = await connect(HEAD + b"\r\n")
                await arrived.get()
                return reader

            waiters = [await busy()]
            for idle, _ in await connect(), await connect(HEAD):
                waiters.append(await busy())
                await dropped(idle)
            await dropped((await connect())[0])
            finish.set()
            for waiter in waiters:
                await waiter.readuntil(b"done")

    asyncio.run(talk())
