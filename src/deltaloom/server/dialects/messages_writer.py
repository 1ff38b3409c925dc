"""/v1/messages: the answer."""

from collections.abc import Iterable, Sequence

from deltaloom.chat.calls import ToolCall
from deltaloom.chat.reply import Reply
from deltaloom.engine.scores import Score
from deltaloom.server.dialects.blocks import BlocksWriter, Kind
from deltaloom.server.dialects.tools import arguments_text
from deltaloom.server.failures import ApiError
from deltaloom.server.job import Event, Json, new_id

SIGNATURE = "unsigned"  # Nothing is verified, but clients drop a thinking block that has no signature.

_FIELDS = {"reasoning": "thinking", "text": "text"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessagesWriter(BlocksWriter):
    def __init__(self, model: str, max_tokens: int | None) -> None:
        super().__init__()
        self._max_tokens = max_tokens
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}

    def opening(self, prompts: Sequence[Sequence[int]]) -> Iterable[Event]:
        usage = {"input_tokens": len(prompts[0]), "output_tokens": 0}  # What is cached is known only at the end.
        message: Json = {**self._head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": message}]

    def ping(self) -> Iterable[Event]:
        return [{"type": "ping"}]

    def closing(self, replies: Sequence[Reply]) -> Iterable[Event]:
        yield {"type": "message_delta", "delta": self._ending(replies[0]), "usage": _usage(replies[0])}
        yield {"type": "message_stop"}

    def failure(self, error: ApiError) -> Iterable[Event]:
        return [error.as_anthropic()]

    def _start(self, kind: Kind) -> Iterable[Event]:
        yield self._event("start", content_block=_block(kind, "", signature=""))

    def _grow(self, kind: Kind, text: str, scores: Sequence[Score]) -> Iterable[Event]:
        yield self._event("delta", delta={"type": f"{_FIELDS[kind]}_delta", _FIELDS[kind]: text})

    def _end(self, kind: Kind, text: str, *, cut: bool) -> Iterable[Event]:
        if kind == "reasoning":
            yield self._event("delta", delta={"type": "signature_delta", "signature": SIGNATURE})
        yield self._event("stop")
        self._blocks.append(_block(kind, text, SIGNATURE))

    def _call(self, call: ToolCall) -> Iterable[Event]:
        block = {"type": "tool_use", "id": new_id("toolu_"), "name": call.name, "input": {}}
        yield self._event("start", content_block=block)
        yield self._event("delta", delta={"type": "input_json_delta", "partial_json": arguments_text(call)})
        yield self._event("stop")
        self._blocks.append(block | {"input": call.arguments})

    def _finished(self, reply: Reply) -> Json:
        return {**self._head, "content": self._blocks, **self._ending(reply), "usage": _usage(reply)}

    def _ending(self, reply: Reply) -> Json:
        if reply.finish_reason == "stop" and reply.stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_string}
        if reply.finish_reason == "length" and reply.usage.completion_tokens != self._max_tokens:
            return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}
        return {"stop_reason": _STOP_REASONS[reply.finish_reason], "stop_sequence": None}

    def _event(self, name: str, **fields: Json) -> Json:
        return {"type": f"content_block_{name}", "index": len(self._blocks), **fields}


def _block(kind: Kind, text: str, signature: str) -> Json:
    block = {"type": _FIELDS[kind], _FIELDS[kind]: text}
    return block | {"signature": signature} if kind == "reasoning" else block


def _usage(reply: Reply) -> Json:
    """Here the input tokens are only those that were computed."""
    usage = reply.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {
            "thinking_tokens": reply.reasoning_tokens,
            "drafted_tokens": usage.drafted_tokens,
            "accepted_tokens": usage.accepted_tokens,
        },
    }
