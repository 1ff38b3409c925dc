"""From a request's bytes to running calls, with all slow work off the event loop."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any, TypeVar

from pydantic import BaseModel
from pydantic_core import to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from deltaloom.call import Call
from deltaloom.engine.budget import body_bytes, queue_bytes
from deltaloom.llm import LLM
from deltaloom.options import NO_ADAPTER
from deltaloom.server.answer import Answer
from deltaloom.server.backlog import CHOICE_BYTES, LOGPROB_BYTES, TOKEN_BYTES, Backlog
from deltaloom.server.bodies import parse_body, receive_body
from deltaloom.server.dialects.fields import GenerationBody, QueryBody
from deltaloom.server.failures import ApiError
from deltaloom.server.generation import Generation
from deltaloom.server.job import Job
from deltaloom.server.relay import Relay
from deltaloom.server.visits import Visit

Body = TypeVar("Body", bound=BaseModel)
Result = TypeVar("Result")


class Service:
    def __init__(self, llm: LLM, keep_alive: float, period: float) -> None:
        # The engine has an allowance of its own for the tokens that its slots hold.
        self.backlog = Backlog(queue_bytes(llm.context) + TOKEN_BYTES * llm.slots * llm.context)
        self._llm, self._keep_alive = llm, keep_alive
        self._relay = Relay(period)
        # One thread: under the GIL more would be no faster, and each would need room to parse the largest body.
        self._worker = ThreadPoolExecutor(1, "deltaloom-prepare")

    def check_alive(self) -> None:
        if not self._llm.status().alive:
            raise ApiError(503, "the engine has stopped")

    async def query(self, kind: type[QueryBody], request: Request) -> Response:
        answer = await self._read(request, kind, lambda body: to_json(body.answer(self._llm)))
        return Response(answer, media_type="application/json")

    async def generate(self, kind: type[GenerationBody], request: Request) -> Response:
        self.check_alive()
        visit: Visit = request.scope["visit"]
        visit.hold.take(CHOICE_BYTES, choices=1)

        def first_call(body: GenerationBody) -> tuple[Job, Call]:
            job, adapter = body.job(self._llm), body.model if body.model in self._llm.adapters else NO_ADAPTER
            job = replace(job, settings={**job.settings, "adapter": adapter})
            return job, self._prepare(*next(iter(job.choices())))

        # In one go, so that parsed bodies, which the backlog does not count, never wait for the thread.
        job, call = await self._read(request, kind, first_call)
        visit.skipped_tools, calls = job.skipped_tools, [call]
        visit.hold.take(_held_bytes(job, call))
        for choice in islice(job.choices(), 1, None):
            if await request.is_disconnected():
                raise ClientDisconnect
            calls.append(await self._work(partial(self._prepare, *choice)))
            visit.hold.take(CHOICE_BYTES + _held_bytes(job, calls[-1]), choices=1)
        visit.prepare_seconds = perf_counter() - visit.arrived
        generation = Generation(calls, job.stream, self._relay, visit.hold)
        keep_alive = self._keep_alive if job.stream else None
        return Answer(generation, job.writer, visit, keep_alive, self._work if job.bulky else None)

    def _prepare(self, prompt: Any, settings: Mapping[str, Any]) -> Call:
        return self._llm.prepare(prompt, **settings)

    async def _read(self, request: Request, kind: type[Body], use: Callable[[Body], Result]) -> Result:
        context = self._llm.context
        data = await receive_body(request, request.scope["visit"].hold, body_bytes(context))
        return await self._work(lambda: use(kind.model_validate(parse_body(data, context))))

    async def _work(self, task: Callable[[], Result]) -> Result:
        return await asyncio.wrap_future(self._worker.submit(task))


def _held_bytes(job: Job, call: Call) -> int:
    logprobs = 1 + job.settings["logprobs"] if job.settings.get("score_prompt") else 0
    return (TOKEN_BYTES + LOGPROB_BYTES * logprobs) * len(call.token_ids) + call.grammar_bytes
