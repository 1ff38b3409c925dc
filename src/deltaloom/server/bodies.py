"""Reads a request's JSON, and refuses what is past a limit before it costs much."""

import asyncio
from collections.abc import Iterator
from itertools import accumulate
from math import inf
from typing import Any

from pydantic_core import from_json
from starlette.requests import Request

from deltaloom.errors import RequestError
from deltaloom.server.backlog import Hold
from deltaloom.server.failures import ApiError

UPLOAD_SECONDS = 60
DEEPEST = 64

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


async def receive_body(request: Request, hold: Hold, most_bytes: int) -> bytes:
    declared, body = int(request.headers.get("content-length", 0)), bytearray()
    _check_size(declared, most_bytes)
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for chunk in request.stream():
                _check_size(len(body) + len(chunk), most_bytes)
                hold.take(len(chunk))
                body += chunk
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {UPLOAD_SECONDS} seconds") from None
    return bytes(body)


def parse_body(body: bytes, context: int) -> Any:
    """Measures the structure first: a value of two bytes takes sixty once it is parsed."""
    tally = _Tally(context)
    tally.add(body, deepest=DEEPEST)
    try:
        parsed = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    for text in _arguments(parsed):
        tally.add(text.encode())
    return parsed


class _Tally:
    """Counts the structure of JSON texts without parsing them, and raises once they are past a limit together."""

    def __init__(self, context: int) -> None:
        self._most_values, self._most_containers = (1 << 16) + context, (1 << 13) + context // 8
        self._values = self._containers = 0

    def add(self, data: bytes, deepest: float = inf) -> None:
        plain = data.replace(b"\\\\", b"").replace(b'\\"', b"")  # Each quote that is left opens or closes a string.
        _check_count(plain.count(b'"') // 2, self._most_values, "keys and values")
        skeleton = b"".join(plain.split(b'"')[::2])
        self._values += skeleton.count(b",") + skeleton.count(b":")
        _check_count(self._values, self._most_values, "keys and values")
        brackets = skeleton.translate(None, _NOT_BRACKETS)
        depths = accumulate(1 if bracket in b"[{" else -1 for bracket in brackets[: 2 * self._most_containers + 1])
        if max(depths, default=0) > deepest:
            raise RequestError(f"the body is nested more than {deepest} deep")
        self._containers += len(brackets) // 2
        _check_count(self._containers, self._most_containers, "objects and arrays")


def _arguments(parsed: Any) -> Iterator[str]:
    """Those of past calls, which come as JSON inside a string and are parsed later."""
    nodes = [parsed]
    for node in nodes:
        if isinstance(node, dict) and isinstance(text := node.get("arguments"), str):
            yield text
        if isinstance(node, dict | list):
            nodes += node.values() if isinstance(node, dict) else node


def _check_size(nbytes: int, most_bytes: int) -> None:
    if nbytes > most_bytes:
        raise ApiError(413, f"the body is larger than the limit of {most_bytes} bytes")


def _check_count(count: int, most: int, what: str) -> None:
    if count > most:
        raise RequestError(f"the body has {count} {what}, and the limit is {most}")
