"""Passes a request on to a replica, and its answer back to the client."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from deltaloom.engine.budget import body_bytes
from deltaloom.errors import RequestError
from deltaloom.fleet.marks import marks_of
from deltaloom.fleet.placement import Ticket
from deltaloom.fleet.replica import EVENT_END, Part
from deltaloom.server.answer import departure, frame, send_body
from deltaloom.server.app import GENERATIONS
from deltaloom.server.backlog import CHOICE_BYTES, Hold
from deltaloom.server.bodies import parse_body, receive_body
from deltaloom.server.failures import ApiError
from deltaloom.server.job import Event
from deltaloom.server.visits import POLLED, Visit

POLL_SECONDS = 5  # Other requests wait for a replica for as long as their clients do.
LOST = RayError, RayServeException, TimeoutError

_Parts = asyncio.Queue[Part | Exception]


@dataclass(frozen=True)
class Forwarder:
    """An ASGI app. `handle` is Serve's, for `Replica.answer`."""

    handle: Any
    context: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        hold, path, body = scope["visit"].hold, scope["path"], b""
        if path not in POLLED:
            hold.take(CHOICE_BYTES)
            body = await receive_body(Request(scope, receive), hold, body_bytes(self.context))
        ticket, parts = Ticket(self._marks(path, body)), _Parts()
        answer = self.handle.remote(ticket, scope["method"], path, body)  # No header goes on, so no key does.

        def release_replica(gathered: asyncio.Task[bool]) -> None:
            """This does not wait for the client, which may be reading nothing."""
            ticket.closed = True
            if gathered.cancelled() or not gathered.result():
                with suppress(*LOST):
                    answer.cancel()

        gathering = asyncio.create_task(_gather(answer, parts, hold, POLL_SECONDS if path in POLLED else None))
        gathering.add_done_callback(release_replica)
        watching = asyncio.create_task(departure(receive))
        watching.add_done_callback(lambda _: parts.put_nowait(ClientDisconnect()))
        try:
            await _deliver(parts, scope, send)
        finally:
            gathering.cancel()
            watching.cancel()

    def _marks(self, path: str, body: bytes) -> list[int]:
        with suppress(RequestError):  # The replica refuses it.
            if path in GENERATIONS:
                return marks_of(parse_body(body, self.context))
        return []


async def _gather(answer: Any, parts: _Parts, hold: Hold, patience: float | None) -> bool:
    """Whether the last part came. Takes them at once, or Ray would keep them where the backlog does not count them."""
    failure = ApiError(503, "the replica for this request has stopped; send it again", "replica_lost")
    try:
        with suppress(*LOST):
            async with asyncio.timeout(patience):
                async for part in answer:
                    if not parts.empty() and hold.backlog.overfull:
                        failure = ApiError(408, "the stream was read too slowly, and the queue is full")
                        _drop_unread(parts, hold)
                        break
                    hold.add(len(part.body))
                    parts.put_nowait(part)
                    if part.last:
                        return True
        return False
    finally:
        parts.put_nowait(failure)  # Nobody reads it after a last part.


def _drop_unread(parts: _Parts, hold: Hold) -> None:
    while not parts.empty():
        if isinstance(part := parts.get_nowait(), Part):
            hold.add(-len(part.body))


async def _deliver(parts: _Parts, scope: Scope, send: Send) -> None:
    visit: Visit = scope["visit"]
    events = 0
    while isinstance(part := await parts.get(), Part):
        if part.start:
            visit.relayed = True
            await send(part.start)
        await send_body(send, part.body, last=part.last)
        if part.last:
            return
        visit.hold.add(-len(part.body))
        events += part.body.count(EVENT_END)
    if not (visit.relayed and isinstance(part, ApiError)):
        raise part
    visit.status, visit.relayed = part.status, False
    await send_body(send, frame(_error_event(part, scope["path"], events)), last=True)


def _error_event(error: ApiError, path: str, number: int) -> Event:
    if path == "/v1/messages":
        return error.as_anthropic()
    return error.as_responses_event(number) if path == "/v1/responses" else error.as_openai()
