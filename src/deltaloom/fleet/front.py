"""The fleet's one address: checks a request as a single server would, and relays a replica's answer."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from deltaloom.engine.budget import body_bytes, queue_bytes
from deltaloom.errors import RequestError
from deltaloom.fleet.marks import marks_of
from deltaloom.fleet.placement import Ticket
from deltaloom.fleet.replica import EVENT_END, Part
from deltaloom.server.access import Access
from deltaloom.server.answer import departure, frame, send_body
from deltaloom.server.app import GENERATIONS, guard
from deltaloom.server.backlog import CHOICE_BYTES, Backlog, Hold
from deltaloom.server.bodies import parse_body, receive_body
from deltaloom.server.failures import ApiError
from deltaloom.server.job import Event
from deltaloom.server.served import Served
from deltaloom.server.visits import POLLED, Visit, log_visit

POLL_SECONDS = 5  # Other requests wait for a replica for as long as their clients do.

_LOST = RayError, RayServeException, TimeoutError


def create_front(handle: Any, served: Served, replicas: int, access: Access) -> ASGIApp:
    """`handle` is Serve's, for the replicas."""

    async def metrics(_: Request) -> Response:
        try:
            async with asyncio.timeout(POLL_SECONDS):
                results = await handle.broadcast("metrics").results_async(return_exceptions=True)
        except _LOST:
            raise ApiError(503, "the replicas did not answer") from None
        texts = [result for result in results if not isinstance(result, BaseException)]
        return Response(await asyncio.to_thread(_merged, texts), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def ended(path: str, visit: Visit) -> None:
        if not visit.relayed:  # Otherwise the replica logs it, and knows more.
            log_visit(path, visit)

    relay = _Relay(handle.options(method_name="answer", stream=True), served.context)
    app = Starlette(routes=[Route("/metrics", metrics), Mount("", relay)])
    guard(app, access, Backlog(2 * replicas * queue_bytes(served.context)), ended)  # So replicas' queues fill first.
    return app


@dataclass(frozen=True)
class _Relay:
    handle: Any
    context: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        hold, path, marks = scope["visit"].hold, scope["path"], []
        if path not in POLLED:
            hold.take(CHOICE_BYTES)
        body = (
            await receive_body(Request(scope, receive), hold, body_bytes(self.context)) if path not in POLLED else b""
        )
        if path in GENERATIONS:
            with suppress(RequestError):  # The replica refuses it.
                marks = marks_of(parse_body(body, self.context))
        ticket = Ticket(marks)
        parts: asyncio.Queue[Part | Exception] = asyncio.Queue()
        answer = self.handle.remote(ticket, scope["method"], path, body)  # No header goes on, so no key does.
        gathering = asyncio.create_task(_gather(answer, parts, hold, POLL_SECONDS if path in POLLED else None))
        watching = asyncio.create_task(departure(receive))
        watching.add_done_callback(lambda _: parts.put_nowait(ClientDisconnect()))
        whole = False
        try:
            whole = await _deliver(parts, scope, send)
        finally:
            ticket.closed = True
            gathering.cancel()
            watching.cancel()
            if not whole:
                with suppress(*_LOST):
                    answer.cancel()


async def _gather(answer: Any, parts: asyncio.Queue[Part | Exception], hold: Hold, patience: float | None) -> None:
    """Takes parts as they come, since Ray would keep unread ones where the backlog does not count them."""
    try:
        with suppress(*_LOST):
            async with asyncio.timeout(patience):
                async for part in answer:
                    if parts.qsize() and hold.backlog.overfull:
                        parts.put_nowait(ApiError(408, "the stream was read too slowly, and the queue is full"))
                        return
                    hold.add(len(part.body))
                    parts.put_nowait(part)
    finally:  # Nobody reads this after a last part.
        parts.put_nowait(ApiError(503, "the replica for this request has stopped; send it again", "replica_lost"))


async def _deliver(parts: asyncio.Queue[Part | Exception], scope: Scope, send: Send) -> bool:
    """Whether the whole answer was sent."""
    visit: Visit = scope["visit"]
    events = 0
    while isinstance(part := await parts.get(), Part):
        if part.start:
            visit.relayed = True
            await send(part.start)
        await send_body(send, part.body, last=part.last)
        if part.last:
            return True
        visit.hold.add(-len(part.body))
        events += part.body.count(EVENT_END)
    if not (visit.relayed and isinstance(part, ApiError)):
        raise part
    visit.status, visit.relayed = part.status, False
    await send_body(send, frame(_error_event(part, scope["path"], events)), last=True)
    return False


def _error_event(error: ApiError, path: str, number: int) -> Event:
    if path == "/v1/messages":
        return error.as_anthropic()
    if path == "/v1/responses":  # These fields are the API's, but OpenAI's client raises only for one named "error".
        fields = {"code": error.code, "message": error.message, "param": None, "sequence_number": number}
        return {"type": "error", **fields, **error.as_openai()}
    return error.as_openai()


def _merged(texts: Iterable[tuple[str, str]]) -> bytes:
    """Each replica's metrics, with its name as a label."""
    families: dict[str, Metric] = {}
    for replica, text in texts:
        for family in text_string_to_metric_families(text):
            merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            merged.samples += [each._replace(labels=each.labels | {"replica": replica}) for each in family.samples]
    return generate_latest(SimpleNamespace(collect=families.values))
