"""Sends a generation to its client, whole or as server-sent events, and stops it if the client leaves."""

import asyncio
from collections.abc import Iterable
from time import monotonic

from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from deltaloom.server.failures import explain
from deltaloom.server.generation import Generation
from deltaloom.server.job import Event, Writer
from deltaloom.server.visits import Visit

STALL_SECONDS = 60  # A client that takes no bytes for this long is dropped.

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
]


class Answer(Response):
    """`keep_alive` is the longest silence in a stream, in seconds, or None for an answer that is sent whole."""

    def __init__(self, generation: Generation, writer: Writer, visit: Visit, keep_alive: float | None) -> None:
        super().__init__()
        self._generation, self._writer, self._visit, self._keep_alive = generation, writer, visit, keep_alive

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            self._generation.start()
            if self._keep_alive:
                await self._stream(send, self._keep_alive)
            else:
                await Response(await self._whole(), media_type="application/json")(scope, receive, send)
        finally:
            watcher.cancel()
            self._generation.cancel()
            self._visit.replies = self._generation.replies

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._generation.fail(ClientDisconnect())

    async def _whole(self) -> bytes:
        generation = self._generation
        while not generation.over:
            await generation.pieces()
        if generation.error:
            raise generation.error

        def written() -> bytes:
            return to_json(self._writer.whole(generation.prompts, generation.replies))

        scored = any(reply.scores or reply.prompt_scores for reply in generation.replies)
        return await asyncio.to_thread(written) if scored else written()  # Logprobs can run to megabytes.

    async def _stream(self, send: Send, keep_alive: float) -> None:
        generation, writer = self._generation, self._writer
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        data, deadline = _encoded(writer.opening(generation.prompts)), monotonic() + keep_alive
        while not generation.over:
            if data:
                await self._send(send, data)
                deadline = monotonic() + keep_alive
            pieces = await generation.pieces(deadline - monotonic())
            data = _encoded(event for index, piece in pieces for event in writer.piece(index, piece))
            if not data and monotonic() >= deadline:  # A queue, a prefill, or a tool call, which is sent whole.
                data = b": prefill %d/%d\n" % generation.progress if generation.progress else b""
                data += _encoded(writer.ping())
        if isinstance(generation.error, ClientDisconnect):
            raise generation.error
        if generation.error:
            failure = explain(generation.error)
            self._visit.status, ending = failure.status, writer.failure(failure)
        else:
            ending = writer.closing(generation.replies)
        await self._send(send, data + _encoded(ending), last=True)

    async def _send(self, send: Send, data: bytes, *, last: bool = False) -> None:
        self._generation.blocked = True  # Nothing else runs to see this, unless the send has to wait.
        try:
            async with asyncio.timeout(STALL_SECONDS):
                await send({"type": "http.response.body", "body": data, "more_body": not last})
        except OSError:  # A timeout is one.
            raise ClientDisconnect from None
        self._generation.blocked = False


def _encoded(events: Iterable[Event]) -> bytes:
    return b"".join(map(_frame, events))


def _frame(event: Event) -> bytes:
    if isinstance(event, str):
        return b"data: %s\n\n" % event.encode()
    name = b"event: %s\n" % event["type"].encode() if "type" in event else b""
    return b"%sdata: %s\n\n" % (name, to_json(event))
