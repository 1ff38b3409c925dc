"""The routes, and the one function that makes an ASGI app of a model."""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from deltaloom.llm import LLM
from deltaloom.server.access import Access, Gate
from deltaloom.server.backlog import Backlog
from deltaloom.server.dialects.chat import ChatBody
from deltaloom.server.dialects.completions import CompletionBody
from deltaloom.server.dialects.fields import GenerationBody, QueryBody
from deltaloom.server.dialects.messages import CountBody, MessagesBody
from deltaloom.server.dialects.responses import ResponsesBody
from deltaloom.server.dialects.tokens import DetokenizeBody, TokenizeBody
from deltaloom.server.failures import explain
from deltaloom.server.job import Json
from deltaloom.server.metrics import Metrics
from deltaloom.server.relay import PERIOD
from deltaloom.server.service import Service
from deltaloom.server.visits import ID_HEADERS, Visit, Visits, log_visit

GENERATIONS: dict[str, type[GenerationBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
}
QUERIES: dict[str, type[QueryBody]] = {
    "/v1/messages/count_tokens": CountBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
}
_PATHS = *GENERATIONS, *QUERIES, "/v1/models", "/health", "/metrics", "/openapi.json"
_SCHEMAS = "#/components/schemas/"


def create_app(llm: LLM, access: Access = Access(), keep_alive: float = 2, period: float = PERIOD) -> FastAPI:  # noqa: B008 - It is frozen.
    """The caller closes `llm`. In a stream, `keep_alive` seconds are the longest silence, and the tokens of `period`
    seconds share a write.
    """
    service = Service(llm, keep_alive, period)
    metrics, names = Metrics(llm, service.backlog), (llm.name, *llm.adapters)
    cards = {name: _model_card(llm, name) for name in names}
    # The documentation pages would load scripts from elsewhere.
    app = _Api(title="deltaloom", version=version("deltaloom"), docs_url=None, redoc_url=None)
    for path, generation in GENERATIONS.items():
        _post(app, path, generation, partial(service.generate, generation))
    for path, query in QUERIES.items():
        _post(app, path, query, partial(service.query, query))

    @app.get("/v1/models")
    async def models() -> Json:
        data = list(cards.values())
        return {"object": "list", "data": data, "has_more": False, "first_id": names[0], "last_id": names[-1]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        return cards.get(name, cards[llm.name])

    @app.get("/health")
    async def health() -> Json:
        service.check_alive()
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        return Response(metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        return explain(error).response(request.scope["path"])

    def ended(path: str, visit: Visit) -> None:
        metrics.record(path, visit)
        log_visit(path, visit)

    guard(app, access, service.backlog, ended)
    return app


def guard(app: Starlette, access: Access, backlog: Backlog, ended: Callable[[str, Visit], None]) -> None:
    """Has each request checked before it reaches the routes, and each of their exceptions answered."""
    app.add_middleware(Gate, access)
    app.add_middleware(Visits, backlog, ended, _PATHS)
    if access.origins:  # Outermost, so that a page can read its errors too.
        app.add_middleware(
            CORSMiddleware,
            list(access.origins),
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["retry-after", *ID_HEADERS],
        )


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """With the bodies' schemas, which FastAPI does not see: it would parse them on the event loop."""
        if not self.openapi_schema:
            kinds: list[type[BaseModel]] = [*GENERATIONS.values(), *QUERIES.values()]
            _, schemas = models_json_schema([(kind, "validation") for kind in kinds], ref_template=_SCHEMAS + "{model}")
            super().openapi()["components"]["schemas"] |= schemas["$defs"]
        return super().openapi()


def _post(app: FastAPI, path: str, kind: type[BaseModel], handle: Callable[[Request], Awaitable[Response]]) -> None:
    async def endpoint(request: Request) -> Response:
        return await handle(request)

    body = {"required": True, "content": {"application/json": {"schema": {"$ref": _SCHEMAS + kind.__name__}}}}
    app.post(path, name=kind.__name__, description=kind.__doc__, openapi_extra={"requestBody": body})(endpoint)


def _model_card(llm: LLM, name: str) -> Json:
    """With the fields of both OpenAI's and Anthropic's, and vLLM's for the context and for an adapter's base."""
    now = datetime.now(UTC).replace(microsecond=0)
    openai = {"id": name, "object": "model", "created": int(now.timestamp()), "owned_by": "deltaloom"}
    anthropic = {"type": "model", "display_name": name, "created_at": now.isoformat(), "lifecycle": "active"}
    contexts = {"max_input_tokens": llm.context, "max_model_len": llm.context}
    return openai | anthropic | contexts | {"parent": llm.name if name in llm.adapters else None}
