"""Sends a generation to its client, whole or as server-sent events, and stops it if the client leaves."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from itertools import chain, starmap
from time import monotonic

from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from deltaloom.server.failures import explain
from deltaloom.server.generation import Generation
from deltaloom.server.job import Event, Json, Writer
from deltaloom.server.visits import Visit

STALL_SECONDS = 60  # A client that takes no bytes for this long is dropped.
CHUNK_BYTES = 64 << 10  # The most that is left with the socket, where no limit counts it.

Worker = Callable[[Callable[[], bytes]], Awaitable[bytes]]

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
]


class Answer(Response):
    """`keep_alive` is the longest silence in a stream, in seconds, or None for an answer that is sent whole.

    A `worker` writes the JSON of an answer that would hold up the event loop.
    """

    def __init__(
        self, generation: Generation, writer: Writer, visit: Visit, keep_alive: float | None, worker: Worker | None
    ) -> None:
        super().__init__()
        self._generation, self._writer, self._visit = generation, writer, visit
        self._keep_alive, self._worker = keep_alive, worker
        self._last_sent = monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            self._generation.start()
            if self._keep_alive:
                await self._stream(send, self._keep_alive)
            else:
                await self._whole(send)
        finally:
            watcher.cancel()
            self._generation.cancel()
            self._visit.replies = self._generation.replies

    async def _watch(self, receive: Receive) -> None:
        await departure(receive)
        self._generation.fail(ClientDisconnect())

    async def _whole(self, send: Send) -> None:
        generation = self._generation
        while not generation.over:
            await generation.pieces()
        if generation.error:
            raise generation.error
        data = await self._made(lambda: _json(self._writer.whole(generation.prompts, generation.replies)))
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(data))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send(send, data, last=True)

    async def _stream(self, send: Send, keep_alive: float) -> None:
        generation, writer = self._generation, self._writer
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        events = writer.opening(generation.prompts)
        while not generation.over:
            await self._write(send, map(frame, events))
            if monotonic() >= self._last_sent + keep_alive:  # A queue, a prefill, or a tool call, which is sent whole.
                comments = [b": prefill %d/%d\n" % progress] if (progress := generation.progress) else []
                await self._write(send, chain(comments, map(frame, writer.ping())))
            pieces = await generation.pieces(self._last_sent + keep_alive - monotonic())
            events = chain.from_iterable(starmap(writer.piece, pieces))
        if isinstance(generation.error, ClientDisconnect):
            raise generation.error
        await self._write(send, map(frame, chain(events, self._ending())), last=True)

    def _ending(self) -> Iterator[Event]:
        if error := self._generation.error:
            failure = explain(error)
            self._visit.status = failure.status
            yield from self._writer.failure(failure)
        else:
            yield from self._writer.closing(self._generation.replies)

    async def _write(self, send: Send, frames: Iterator[bytes], *, last: bool = False) -> None:
        while len(data := await self._made(partial(_chunk, frames))) >= CHUNK_BYTES:
            await self._send(send, data)
        if data or last:
            await self._send(send, data, last=last)

    async def _made(self, make: Callable[[], bytes]) -> bytes:
        return await self._worker(make) if self._worker else make()

    async def _send(self, send: Send, data: bytes, *, last: bool = False) -> None:
        self._generation.blocked = True  # Nothing else runs to see this, unless the send has to wait.
        await send_body(send, data, last=last)
        self._generation.blocked, self._last_sent = False, monotonic()


async def departure(receive: Receive) -> None:
    """Returns when the client has left."""
    while (await receive())["type"] != "http.disconnect":
        pass


async def send_body(send: Send, data: bytes, *, last: bool) -> None:
    """Raises `ClientDisconnect` if the client stalls."""
    try:
        for start in range(0, len(data) or 1, CHUNK_BYTES):
            end = start + CHUNK_BYTES
            more = end < len(data) or not last
            async with asyncio.timeout(STALL_SECONDS):
                await send({"type": "http.response.body", "body": data[start:end], "more_body": more})
    except OSError:  # A timeout is one.
        raise ClientDisconnect from None


def _chunk(frames: Iterator[bytes]) -> bytes:
    """The next frames, until they fill a chunk."""
    taken, size = [], 0
    while size < CHUNK_BYTES and (data := next(frames, None)):
        taken.append(data)
        size += len(data)
    return b"".join(taken)


def _json(value: Json) -> bytes:
    return to_json(value, fallback=iter)


def frame(event: Event) -> bytes:
    if isinstance(event, str):
        return b"data: %s\n\n" % event.encode()
    name = b"event: %s\n" % event["type"].encode() if "type" in event else b""
    return b"%sdata: %s\n\n" % (name, _json(event))
