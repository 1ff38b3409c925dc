"""A request from its first byte to its last: its hold on the backlog, its failure, its metrics and its log line."""

import logging
import re
from asyncio import CancelledError, Lock, sleep
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from traceback import clear_frames

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deltaloom.chat.reply import Reply
from deltaloom.server.backlog import Backlog, Hold
from deltaloom.server.failures import ApiError, explain, log
from deltaloom.server.job import new_id

CLIENT_LEFT = 499  # As nginx logs it.
POLLED = "/health", "/metrics"  # Logged only when they fail.
ID_HEADERS = "x-request-id", "request-id"  # OpenAI's and Anthropic's.


@dataclass
class Visit:
    hold: Hold
    id: str = field(default_factory=lambda: new_id("req_"))
    arrived: float = field(default_factory=perf_counter)
    status: int | None = None
    prepare_seconds: float = 0  # From its arrival until it was ready for the engine.
    replies: Sequence[Reply] = ()
    skipped_tools: Sequence[str] = ()
    relayed: bool = False  # A fleet's replica answered it, under an id of its own.


@dataclass(frozen=True)
class Visits:
    """Middleware that puts a `Visit` in the scope, and answers any exception in the API's own shape."""

    app: ASGIApp
    backlog: Backlog
    ended: Callable[[str, Visit], None]  # Is given the path.
    paths: Sequence[str]  # Any other is the client's text, which is neither logged nor a label.
    _turnstile: Lock = field(default_factory=Lock)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        visit = scope["visit"] = Visit(Hold(self.backlog))

        async def noting(message: Message) -> None:
            if message["type"] == "http.response.start":
                ids = [] if visit.relayed else [(name.encode(), visit.id.encode()) for name in ID_HEADERS]
                visit.status, message = message["status"], {**message, "headers": [*message["headers"], *ids]}
            await send(message)

        try:
            if scope["path"] not in POLLED:
                # A burst starts one by one, so that polls and running streams get their turns in between.
                async with self._turnstile:
                    await sleep(0)
            await self.app(scope, receive, noting)
        except (Exception, CancelledError) as error:  # The latter, when the time to drain is up.
            clear_frames(error.__traceback__)  # They hold the body, in a cycle that might not be collected for long.
            if isinstance(error, ClientDisconnect):
                visit.status = CLIENT_LEFT
                return
            failure = explain(error) if isinstance(error, Exception) else ApiError(503, "the server is stopping")
            if visit.status is None:
                await failure.response(scope["path"])(scope, receive, noting)
            visit.status = failure.status
        finally:
            del scope["visit"]  # An idle connection keeps its last scope, and would keep the replies with it.
            visit.hold.release()
            visit.status = visit.status or CLIENT_LEFT
            self.ended(scope["path"] if scope["path"] in self.paths else "other", visit)


def log_visit(path: str, visit: Visit) -> None:
    if path not in POLLED or visit.status != 200:
        level = logging.WARNING if visit.skipped_tools else logging.INFO
        log.log(level, "%s %d %.3fs%s", path, visit.status, perf_counter() - visit.arrived, _facts(visit))


def show_log() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    log.setLevel(logging.INFO)


def _facts(visit: Visit) -> str:
    facts: dict[str, object] = {"id": visit.id}
    if replies := visit.replies:
        for name in "prompt", "cached", "completion", "drafted", "accepted":
            facts[name] = sum(getattr(reply.usage, f"{name}_tokens") for reply in replies)
        facts["prepare"] = f"{visit.prepare_seconds:.3f}s"
        for name in "queue", "prefill", "decode":
            facts[name] = f"{max(getattr(reply.timings, f'{name}_seconds') for reply in replies):.3f}s"
        facts["finish"] = ",".join(sorted({reply.finish_reason for reply in replies}))
    if visit.skipped_tools:
        facts["skipped_tools"] = re.sub(r"[^a-z0-9_,]", "?", ",".join(visit.skipped_tools)[:100])
    return "".join(f" {name}={value}" for name, value in facts.items())
