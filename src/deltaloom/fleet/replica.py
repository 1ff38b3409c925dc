"""One engine in a Ray actor. It runs the ordinary app on the requests that the front passes on."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass

from starlette.types import Message

from deltaloom.errors import DeltaloomError
from deltaloom.fleet.cluster import listen_on_own_address
from deltaloom.fleet.placement import Ticket
from deltaloom.llm import LLM
from deltaloom.options import EngineOptions
from deltaloom.server.access import Access
from deltaloom.server.app import create_app
from deltaloom.server.listening import tune_interpreter
from deltaloom.server.served import Served, check_model, warm_up
from deltaloom.server.visits import show_log

EVENT_END = b"\n\n"
# Seconds. A write through Ray takes 2 ms of a core, so a replica's streams share one in each WRITE_GAP. A lone stream
# then keeps a single server's pace. However many there are, none waits longer than LONGEST_GAP.
WRITE_GAP, LONGEST_GAP = 0.05, 0.2


@dataclass(frozen=True)
class Part:
    """A whole answer, or whole events of a stream, so that an error can follow any. The first has the `start`."""

    start: Message | None
    body: bytes
    last: bool


class Replica:
    def __init__(self, model: str, options: EngineOptions, keep_alive: float) -> None:
        listen_on_own_address()
        show_log()
        self._llm = LLM(model, before_weights=check_model, **options)
        warm_up(self._llm)
        self._app = create_app(self._llm, Access(hosts=["*"]), keep_alive)  # The front has checked the request.
        self._name = f"{socket.gethostname()}/{os.getpid()}"
        self._running: set[asyncio.Future[None]] = set()  # The loop itself holds tasks weakly.
        tune_interpreter()

    async def answer(self, ticket: Ticket, method: str, path: str, body: bytes) -> AsyncIterator[Part]:
        """To the app, cancelling this is a client that leaves. The `ticket` is for the router."""
        received: asyncio.Queue[Message] = asyncio.Queue()
        sent: asyncio.Queue[Message | None] = asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": body})
        # With no Host, a redirect is to a path alone, and so leads back to the front.
        scope = {"type": "http", "method": method, "path": path, "query_string": b"", "headers": []}
        task = asyncio.ensure_future(self._app(scope, received.get, sent.put))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        task.add_done_callback(lambda _: sent.put_nowait(None))
        try:
            async for part in _parts(sent, self._name):
                yield part
                if not (part.start or part.last):  # So the first token, which follows the opening, does not wait.
                    await asyncio.wait([task], timeout=min(len(self._running) * WRITE_GAP, LONGEST_GAP))
        finally:
            received.put_nowait({"type": "http.disconnect"})

    async def served(self) -> Served:
        return Served.of(self._llm)

    async def metrics(self) -> tuple[str, str]:
        """This replica's name, and its /metrics."""
        parts = [part.body async for part in self.answer(Ticket(), "GET", "/metrics", b"")]
        return self._name, b"".join(parts).decode()

    # Serve calls the rest.

    async def record_replica_metadata(self) -> dict[str, int]:
        return {"slots": self._llm.slots}

    async def check_health(self) -> None:
        if not self._llm.status().alive:
            raise DeltaloomError("the engine has stopped")

    def __del__(self) -> None:
        if hasattr(self, "_llm"):
            self._llm.close()


async def _parts(sent: asyncio.Queue[Message | None], replica: str) -> AsyncIterator[Part]:
    """Each has all that the app has sent since the one before. None ends them."""
    start, data = None, bytearray()
    while message := await sent.get():
        if message["type"] == "http.response.start":
            start = {**message, "headers": [*message["headers"], (b"x-deltaloom-replica", replica.encode())]}
            continue
        data += message["body"]
        if (last := not message.get("more_body")) or (sent.empty() and data.endswith(EVENT_END)):
            yield Part(start, bytes(data), last)
            start, data = None, bytearray()
