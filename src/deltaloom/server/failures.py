"""Every way that a request fails, as a status and in each API's shape."""

import logging
import re
from collections import defaultdict
from http import HTTPStatus
from traceback import format_tb
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from deltaloom.errors import ContextError, DeltaloomError, RequestError

log = logging.getLogger("deltaloom.server")

LONGEST_MESSAGE = 1000  # A message may quote the request.

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_MEMBER = re.compile(r"[A-Z]\w+|.*\[.*|(constrained-)?str")  # How pydantic names a union's member in a location.


class ApiError(DeltaloomError):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        self.status, self.code, self.param = status, code, param
        self.message = message[:LONGEST_MESSAGE].encode(errors="replace").decode()
        self.headers = dict(_HEADERS.get(status, {}))
        super().__init__(self.message)

    def as_openai(self) -> dict[str, Any]:
        kind = self._type("server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def as_anthropic(self) -> dict[str, Any]:
        # Claude Code compacts the conversation when it sees these words.
        opening = "prompt is too long: " if self.code == "context_length_exceeded" else ""
        return {"type": "error", "error": {"type": self._type("api_error"), "message": opening + self.message}}

    def as_responses_event(self, number: int) -> dict[str, Any]:
        """The flat fields are the published ones, but OpenAI's client raises only for one named "error"."""
        fields = {"code": self.code, "message": self.message, "param": self.param, "sequence_number": number}
        return {"type": "error", **fields, **self.as_openai()}

    def response(self, path: str) -> JSONResponse:
        body = self.as_anthropic() if path.startswith("/v1/messages") else self.as_openai()
        return JSONResponse(body, self.status, self.headers)

    def _type(self, our_fault: str) -> str:
        return our_fault if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")


def explain(error: Exception) -> ApiError:
    """What to tell the client. An error that is not the client's doing is logged."""
    match error:
        case ApiError():
            return error
        case ContextError():
            return ApiError(400, str(error), "context_length_exceeded")
        case RequestError():
            return ApiError(400, str(error))
        case ValidationError():
            return _invalid(error)
        case HTTPException():
            refusal = ApiError(error.status_code, f"{HTTPStatus(error.status_code).phrase}; see /openapi.json")
            refusal.headers |= error.headers or {}
            return refusal
    # The message of an exception that is not ours may quote the prompt.
    reason = f": {error}" if isinstance(error, DeltaloomError) else ""
    log.error("a request failed\n%s%s%s", "".join(format_tb(error.__traceback__)), type(error).__name__, reason)
    return ApiError(500, str(error) if isinstance(error, DeltaloomError) else "the server failed; its log says where")


def _invalid(error: ValidationError) -> ApiError:
    """Each member of a union complains. The deepest complaints are of the members that the client may have meant."""
    complaints: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for fault in error.errors(include_url=False, include_input=False):
        place = tuple(step for step in map(str, fault["loc"]) if not _MEMBER.fullmatch(step))
        complaints[place].append("Input should be an object" if fault["type"] == "model_type" else fault["msg"])
    place = max(complaints, key=len)
    param = ".".join(place)[:LONGEST_MESSAGE] or None
    return ApiError(400, f"{param or 'the body'}: {'; or: '.join(dict.fromkeys(complaints[place]))}", param=param)
