"""Tools, calls and results, between the APIs' forms and the one that templates read."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from deltaloom.chat.calls import ToolCall
from deltaloom.server.job import Json


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    """Without what is absent or off, since templates show a tool's JSON."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def past_call(call_id: str | None, name: str, arguments: Any) -> Json:
    return {"id": call_id or "", "type": "function", "function": {"name": name, "arguments": arguments}}


def in_call_order(messages: Sequence[Json]) -> list[Json]:
    """Sorts each run of tool results as their calls were. Templates show no ids, so only the order pairs them."""
    ordered: list[Json] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        calls = ordered[-1].get("tool_calls") if is_result and ordered else None
        ordered += _sorted_as(calls or (), list(run))
    return ordered


def _sorted_as(calls: Sequence[Json], results: list[Json]) -> list[Json]:
    """Results stay as they were sent unless the ids tell each one's call."""
    places = {str(call.get("id")): place for place, call in enumerate(calls)}
    if len(places) < len(calls) or any(result.get("tool_call_id") not in places for result in results):
        return results
    return sorted(results, key=lambda result: places[result["tool_call_id"]])


def arguments_text(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)
