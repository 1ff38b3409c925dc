"""Clients that go through conversations. Some leave half-way through a request, and some read slowly."""

import asyncio
import json
import random
import re
import socket
import sys
import time
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass, field

import httpx2

from deltaloom import LLM
from deltaloom.bench.client import HOST
from deltaloom.options import EngineOptions
from scripts.soak.dialects import CHAT, MESSAGES, RESPONSES, Dialect
from scripts.soak.turns import Json, Turn, conversation

CURRENT = 60  # Conversations to choose from. They are more than the cache holds.
RENEWAL_SECONDS = 1  # Between new ones, so that whatever the server keeps for each text or grammar shows as growth.


@dataclass
class Seen:
    outcomes: Counter[str] = field(default_factory=Counter)
    equal_kinds: Counter[str] = field(default_factory=Counter)
    failures: list[tuple[float, float, str]] = field(default_factory=list)  # Each one's start, end and cause.
    cold_turns: int = 0


class Crowd:
    def __init__(self, cold: LLM, port: int, deadline: float) -> None:
        self._cold, self._port, self._deadline = cold, port, deadline
        self._current: deque[list[Turn]] = deque(maxlen=CURRENT)
        self._seen = Seen()

    async def run(self, clients: int, seed: int) -> Seen:
        dice = random.Random(seed)
        await self._add_conversation(dice)
        await asyncio.gather(self._renew(dice), *(self._client(random.Random(dice.random())) for _ in range(clients)))
        return self._seen

    async def _add_conversation(self, dice: random.Random) -> None:
        self._current.append(turns := await asyncio.to_thread(list, conversation(self._cold, dice)))
        self._seen.cold_turns += len(turns)

    async def _renew(self, dice: random.Random) -> None:
        while time.monotonic() < self._deadline:
            await self._add_conversation(dice)
            await asyncio.sleep(RENEWAL_SECONDS if len(self._current) == CURRENT else 0)

    async def _client(self, dice: random.Random) -> None:
        window = [(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)]  # So that a slow reader holds the server back sooner.
        transport = httpx2.AsyncHTTPTransport(verify=False, socket_options=window)
        async with httpx2.AsyncClient(base_url=f"http://{HOST}:{self._port}", transport=transport, timeout=300) as http:
            turns: deque[Turn] = deque()
            while (start := time.monotonic()) < self._deadline:
                turns = turns or deque(dice.choice(self._current))
                try:
                    outcome = await self._ask(http, turns[0], dice)
                except httpx2.HTTPError as error:
                    outcome = "failed"
                    self._seen.failures.append((start, time.monotonic(), repr(error)))
                self._seen.outcomes[outcome] += 1
                if outcome in ("equal", "different"):
                    turns.popleft()
                elif outcome != "left":
                    await asyncio.sleep(dice.uniform(0.5, 1.5))

    async def _ask(self, http: httpx2.AsyncClient, turn: Turn, dice: random.Random) -> str:
        dialect, body = some_request(turn, dice)
        text = await _fetch(http, dialect.path, body, dice)
        outcome = "left" if text is None else verdict(turn, dialect, body, text)
        if outcome == "equal":
            self._seen.equal_kinds.update(turn.kinds + ["logprobs"] * ("logprobs" in body))
        return outcome


def some_request(turn: Turn, dice: random.Random) -> tuple[Dialect, Json]:
    """In any API that can say it, streamed or not."""
    dialect = CHAT if "regex" in turn.settings else dice.choice([CHAT, RESPONSES, MESSAGES])
    body = dialect.body(turn) | {"stream": dice.random() < 0.7}
    if dialect is CHAT and dice.random() < 0.7:
        body["logprobs"] = True
    if dialect is CHAT and body["stream"]:
        body["stream_options"] = {"include_usage": True}
    return dialect, body


def verdict(turn: Turn, dialect: Dialect, body: Json, text: str) -> str:
    """On the whole text of a response. Raises `HTTPError` for any failure but a full queue's."""
    if "rate_limit_" in text:  # As the whole answer, or as a stream's last event.
        return "refused"
    events = [json.loads(data) for data in re.findall(r"^(?:data: )?({.*)$", text, re.M)]
    if not events or any(event.get("error") or event.get("type") == "error" for event in events):
        raise httpx2.HTTPError(f"{dialect.path} ended with {text[-300:]}")
    expected = turn.cold if "logprobs" in body else turn.cold._replace(logprobs=None)
    if (answer := dialect.read(events)) == expected:
        return "equal"
    print(f"{dialect.path} {json.dumps(body)}\n  gave {answer}\n  cold {expected}", file=sys.stderr)
    return "different"


async def _fetch(http: httpx2.AsyncClient, path: str, body: object, dice: random.Random) -> str | None:
    """The whole response, unless this client leaves: after some time, at any stage, or after some bytes."""
    manner = dice.choices(["impatient", "sated", "slow", "plain"], [1, 1, 2, 6])[0]
    patience = dice.expovariate(1) if manner == "impatient" else None
    most_bytes = dice.randrange(4000) if manner == "sated" else sys.maxsize
    with suppress(TimeoutError):
        async with asyncio.timeout(patience), http.stream("POST", path, json=body) as response:
            data = bytearray()
            async for chunk in response.aiter_raw():
                data += chunk
                if len(data) > most_bytes and response.is_success:
                    return None
                if manner == "slow":
                    await asyncio.sleep(dice.random())
            if not response.is_success and response.status_code != 429:
                raise httpx2.HTTPError(f"{path} gave {response.status_code}: {data[:300]}")
            return data.decode()
    return None


def run_crowd(model: str, engine: EngineOptions, port: int, deadline: float, clients: int, seed: int) -> Seen:
    """Until `deadline`, on the monotonic clock that all processes share."""
    plain = {"slots": 1, "snapshots": 0, "draft": "off", "threads": 1, "cache_dir": None, "memory": None}
    with LLM(model, **engine | plain) as cold:
        return asyncio.run(Crowd(cold, port, deadline).run(clients, seed))
