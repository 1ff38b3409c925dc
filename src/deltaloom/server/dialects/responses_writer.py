"""/v1/responses: the answer."""

import time
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any

from deltaloom.chat.calls import ToolCall
from deltaloom.chat.reply import Reply
from deltaloom.engine.scores import Score
from deltaloom.llm import LLM
from deltaloom.server.dialects.blocks import BlocksWriter, Kind
from deltaloom.server.dialects.responses_tools import Toolbox
from deltaloom.server.dialects.scores import ScoreEntries
from deltaloom.server.failures import ApiError
from deltaloom.server.job import Event, Json, new_id

_PARTS = {"reasoning": "reasoning_text", "text": "output_text"}
_FAULTS = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


class ResponsesWriter(BlocksWriter):
    def __init__(self, llm: LLM, echo: Json, toolbox: Toolbox) -> None:
        super().__init__()
        self._llm, self._toolbox = llm, toolbox
        self._head = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), **echo}
        self._numbers = count()
        self._item_id = ""
        self._spoken: list[Score] = []  # Of the open item.

    def opening(self, prompts: Sequence[Sequence[int]]) -> Iterable[Event]:
        return [self._event("created", response=self._response("in_progress")), *self.ping()]

    def ping(self) -> Iterable[Event]:
        """With all the output so far, since OpenAI's JavaScript client puts it in place of what it has gathered."""
        return [self._event("in_progress", response=self._response("in_progress"))]

    def closing(self, replies: Sequence[Reply]) -> Iterable[Event]:
        response = self._finished(replies[0])
        return [self._event(response["status"], response=response)]

    def failure(self, error: ApiError) -> Iterable[Event]:
        fault = {"code": _FAULTS.get(error.status, "server_error"), "message": error.message}
        yield error.as_responses_event(next(self._numbers))
        yield self._event("failed", response=self._response("failed", error=fault))

    def _start(self, kind: Kind) -> Iterable[Event]:
        self._item_id, self._spoken = new_id("rs_" if kind == "reasoning" else "msg_"), []
        yield self._item_event("output_item.added", item=self._item(kind, "in_progress", []))
        yield self._part_event("content_part.added", part=self._part(kind, ""))

    def _grow(self, kind: Kind, text: str, scores: Sequence[Score]) -> Iterable[Event]:
        self._spoken += scores
        yield self._part_event(f"{_PARTS[kind]}.delta", delta=text, **self._logprobs(kind, scores))

    def _end(self, kind: Kind, text: str, *, cut: bool) -> Iterable[Event]:
        part = self._part(kind, text)
        yield self._part_event(f"{_PARTS[kind]}.done", text=text, **self._logprobs(kind, self._spoken))
        yield self._part_event("content_part.done", part=part)
        yield self._done(self._item(kind, "incomplete" if cut else "completed", [part]))

    def _call(self, call: ToolCall) -> Iterable[Event]:
        item = {"id": new_id("fc_"), "call_id": new_id("call_"), **self._toolbox.call_item(call)}
        field = "arguments" if item["type"] == "function_call" else "input"
        name = f"{item['type']}_{field}"
        yield self._item_event("output_item.added", item=item | {field: "", "status": "in_progress"})
        yield self._item_event(f"{name}.delta", item_id=item["id"], delta=item[field])
        yield self._item_event(f"{name}.done", item_id=item["id"], name=item["name"], **{field: item[field]})
        yield self._done(item | {"status": "completed"})

    def _finished(self, reply: Reply) -> Json:
        usage = {
            "input_tokens": reply.usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.usage.completion_tokens,
            "output_tokens_details": {
                "reasoning_tokens": reply.reasoning_tokens,
                "drafted_tokens": reply.usage.drafted_tokens,
                "accepted_tokens": reply.usage.accepted_tokens,
            },
            "total_tokens": reply.usage.prompt_tokens + reply.usage.completion_tokens,
        }
        if reply.finish_reason == "length":
            return self._response("incomplete", usage=usage, incomplete_details={"reason": "max_output_tokens"})
        return self._response("completed", usage=usage)

    def _response(self, status: str, **fields: Any) -> Json:
        empty = {"error": None, "incomplete_details": None, "usage": None, "store": False}
        output = list(self._blocks)
        if kind := self._open:
            part = self._part(kind, self._text.getvalue())
            output.append(self._item(kind, "in_progress" if status == "in_progress" else "incomplete", [part]))
        return {**self._head, "status": status, "output": output, **empty, **fields}

    def _item(self, kind: Kind, status: str, content: list[Json]) -> Json:
        form = {"type": "reasoning", "summary": []} if kind == "reasoning" else {"type": "message", "role": "assistant"}
        return {"id": self._item_id, **form, "status": status, "content": content}

    def _part(self, kind: Kind, text: str) -> Json:
        notes: Json = {"annotations": []} if kind == "text" else {}
        return {"type": _PARTS[kind], "text": text, **notes, **self._logprobs(kind, self._spoken)}

    def _logprobs(self, kind: Kind, scores: Sequence[Score]) -> Json:
        return {"logprobs": ScoreEntries(self._llm, tuple(scores))} if kind == "text" else {}

    def _done(self, item: Json) -> Json:
        event = self._item_event("output_item.done", item=item)
        self._blocks.append(item)
        return event

    def _part_event(self, name: str, /, **fields: Any) -> Json:
        return self._item_event(name, item_id=self._item_id, content_index=0, **fields)

    def _item_event(self, name: str, /, **fields: Any) -> Json:
        return self._event(name, output_index=len(self._blocks), **fields)

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
