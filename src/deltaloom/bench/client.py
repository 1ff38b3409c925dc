"""A client of a server that runs as a child process. It speaks llama-server's API, most of which ours has too."""

import json
import socket
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from time import perf_counter, sleep
from typing import Any

from deltaloom.bench.processes import Child
from deltaloom.chat.messages import Message

HOST = "127.0.0.1"
POLL_SECONDS = 0.005  # Finer polling would take more time from the loading server than it saves.
READY_SECONDS = 600

JSON_HEADERS = {"Content-Type": "application/json"}
GREEDY = {"temperature": 0, "ignore_eos": True}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@dataclass(frozen=True)
class Turn:
    """A reply to put back into the history, and the prompt tokens that were computed for it."""

    message: Message
    computed_tokens: int


@dataclass(frozen=True)
class Completion:
    """How many tokens were generated and drafted, and how many of the drafts were accepted."""

    tokens: int
    drafted: int
    accepted: int


@dataclass(frozen=True)
class Server:
    child: Child
    port: int

    def get(self, path: str) -> str:
        return self._answer("GET", path, None)

    def post(self, path: str, body: dict[str, Any]) -> Any:
        try:
            return json.loads(self._answer("POST", path, json.dumps(body)))
        except ValueError as error:
            raise self.child.failure(f"answered {path} with no JSON: {error}") from None

    def complete(self, prompt: list[int], new_tokens: int, **sampling: float) -> Completion:
        """Greedy, unless `sampling` says otherwise."""
        answer = self.post("/completion", {"prompt": prompt, "n_predict": new_tokens, **GREEDY, **sampling})
        timings = answer["timings"]
        return Completion(answer["tokens_predicted"], timings.get("draft_n", 0), timings.get("draft_n_accepted", 0))

    def chat(self, messages: list[Message], new_tokens: int) -> Turn:
        body = {"messages": messages, "max_tokens": new_tokens, **GREEDY, **NO_THINKING}
        answer = self.post("/v1/chat/completions", body)
        return Turn(answer["choices"][0]["message"], answer["timings"]["prompt_n"])

    def wait_until_ready(self) -> None:
        deadline = perf_counter() + READY_SECONDS
        while self.child.process.poll() is None and perf_counter() < deadline:
            with suppress(OSError, HTTPException):
                if self._request("GET", "/health", None, timeout=READY_SECONDS)[0] == HTTPStatus.OK:
                    return
            sleep(POLL_SECONDS)
        raise self.child.failure("did not get ready")

    def _answer(self, method: str, path: str, body: str | None) -> str:
        try:
            status, answer = self._request(method, path, body, timeout=None)
        except (OSError, HTTPException) as error:
            raise self.child.failure(f"gave no answer to {path}: {error}") from None
        if status != HTTPStatus.OK:
            raise self.child.failure(f"answered {path} with status {status}: {answer[:200]}")
        return answer

    def _request(self, method: str, path: str, body: str | None, timeout: float | None) -> tuple[int, str]:
        with closing(HTTPConnection(HOST, self.port, timeout)) as connection:
            connection.request(method, path, body, JSON_HEADERS)
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")


Serving = AbstractContextManager[Server]  # A server that is yet to start.


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])
