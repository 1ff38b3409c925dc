"""The fleet's one address: checks a request as a single server would, and has a replica answer it."""

import asyncio
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp

from deltaloom.engine.budget import queue_bytes
from deltaloom.fleet.forwarding import LOST, POLL_SECONDS, Forwarder
from deltaloom.server.access import Access
from deltaloom.server.app import guard
from deltaloom.server.backlog import Backlog
from deltaloom.server.failures import ApiError
from deltaloom.server.visits import Visit, log_visit


def create_front(handle: Any, context: int, replicas: int, access: Access) -> ASGIApp:
    """`handle` is Serve's, for the replicas."""

    async def metrics(_: Request) -> Response:
        try:
            results = await handle.broadcast("metrics").results_async(timeout_s=POLL_SECONDS, return_exceptions=True)
        except LOST:
            raise ApiError(503, "the replicas did not answer") from None
        texts = [result for result in results if not isinstance(result, BaseException)]
        return Response(await asyncio.to_thread(_merged, texts), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def ended(path: str, visit: Visit) -> None:
        if not visit.relayed:  # Otherwise the replica logs it, and knows more.
            log_visit(path, visit)

    forwarder = Forwarder(handle.options(method_name="answer", stream=True), context)
    app = Starlette(routes=[Route("/metrics", metrics), Mount("", forwarder)])
    guard(app, access, Backlog(2 * replicas * queue_bytes(context)), ended)  # So replicas' queues fill first.
    return app


def _merged(texts: Iterable[tuple[str, str]]) -> bytes:
    """Each replica's metrics, with its name as a label."""
    families: dict[str, Metric] = {}
    for replica, text in texts:
        for family in text_string_to_metric_families(text):
            merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            merged.samples += [each._replace(labels=each.labels | {"replica": replica}) for each in family.samples]
    return generate_latest(SimpleNamespace(collect=families.values))
