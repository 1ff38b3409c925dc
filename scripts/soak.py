"""Many clients on one server, some of which leave or read slowly. Prints what it saw, and exits with 1 on a fault.

Each finished answer must equal that of an engine with no cache, batch or draft, /health must answer within 100 ms,
and the peak memory must stay within the announced figure. Linux only.

python scripts/soak.py --clients 200 --seconds 300
"""

import asyncio
import json
import multiprocessing
import random
import re
import socket
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx2
import typer

from deltaloom import LLM
from deltaloom.bench.served import serve
from deltaloom.cli.arguments import with_option_groups
from deltaloom.options import EngineOptions

HEALTH_SECONDS = 0.1
WORDS = "red", "fox", "key", "river", "snowy", "bell", "cave", "map"
QUESTIONS = "Hello", "Count to 12.", "Tell me a story about a fox.", "Repeat: red fox key"
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"


@dataclass(frozen=True)
class Case:
    system: str
    messages: list[dict[str, str]]
    settings: dict[str, Any]
    think: bool
    answer: tuple[str, str]  # The reasoning and the text.

    def body(self, path: str, stream: bool) -> dict[str, Any]:
        prompt = {
            CHAT: {"messages": [{"role": "system", "content": self.system}, *self.messages]},
            RESPONSES: {"instructions": self.system, "input": self.messages},
            MESSAGES: {"system": self.system, "messages": self.messages},
        }[path]
        fields = {"chat_template_kwargs": {"enable_thinking": self.think}, "stream": stream}
        return prompt | fields | self.settings | {"max_output_tokens": self.settings["max_tokens"]}


def cold_cases(model: str, engine: EngineOptions, rng: random.Random) -> list[Case]:
    """The turns of 60 conversations, under a few shared system prompts. They are more than the cache holds."""
    systems, cases = [" ".join(rng.choices(WORDS, k=length)) for length in (10, 63, 200, 500)], []
    with LLM(model, **engine | {"slots": 1, "snapshots": 0, "draft": "off", "cache_dir": None}) as llm:
        for _ in range(60):
            system, think, messages = rng.choice(systems), rng.random() < 0.5, []
            for _ in range(3):
                text = rng.choice([*QUESTIONS, " ".join(rng.choices(WORDS, k=rng.randrange(1, 80)))])
                messages = [*messages, {"role": "user", "content": text}]
                settings = {
                    "max_tokens": rng.randrange(1, 150),
                    "temperature": rng.choice([0, 0.9]),
                    "seed": len(cases),
                }
                reply = llm.chat([{"role": "system", "content": system}, *messages], think=think, **settings)
                cases.append(Case(system, messages, settings, think, (reply.reasoning, reply.text)))
                messages = [*messages, {"role": "assistant", "content": reply.text}]
    return cases


def read_answer(path: str, stream: bool, text: str) -> tuple[str, str]:
    """The reasoning and the text, from a whole body."""
    events = [json.loads(data) for data in re.findall(r"^data: ({.*)$", text, re.M)] if stream else [json.loads(text)]
    if path == CHAT:
        parts = [event["choices"][0]["delta" if stream else "message"] for event in events]
        names = "reasoning_content", "content"
    elif path == MESSAGES:
        parts = [event.get("delta", {}) for event in events] if stream else events[0]["content"]
        names = "thinking", "text"
    elif stream:
        parts = [{event["type"]: event.get("delta")} for event in events]
        names = "response.reasoning_text.delta", "response.output_text.delta"
    else:
        parts = [{item["type"]: item["content"][0]["text"]} for item in events[0]["output"]]
        names = "reasoning", "message"
    reasoning, answer = ("".join(part.get(name) or "" for part in parts) for name in names)
    return reasoning, answer


async def visit(http: httpx2.AsyncClient, case: Case, rng: random.Random) -> str:
    """One request, and how it went."""
    path, stream, manner = rng.choice([CHAT, RESPONSES, MESSAGES]), rng.random() < 0.7, rng.random()
    patience = rng.expovariate(1 / 5) if manner < 0.1 else None  # It leaves at any stage: mostly while it waits.
    leaves_after = rng.randrange(3000) if 0.1 <= manner < 0.2 and stream else None  # Bytes past the first token.
    with suppress(TimeoutError):
        async with asyncio.timeout(patience), http.stream("POST", path, json=case.body(path, stream)) as response:
            data = bytearray()
            async for chunk in response.aiter_raw():
                data += chunk
                if leaves_after is not None and (at := _first_token(data)) and len(data) > at + leaves_after:
                    return "left"
                if manner > 0.8:
                    await asyncio.sleep(rng.uniform(0, 1))
            if response.status_code != 200:
                await asyncio.sleep(1)
                return "refused" if response.status_code == 429 else f"status {response.status_code}"
            if read_answer(path, stream, data.decode()) == case.answer:
                return "equal"
            print(f"{path} should have answered {case.answer}, but its body ends {data[-600:]}", file=sys.stderr)
            return "different"
    return "left"


def _first_token(data: bytearray) -> int | None:
    found = re.search(rb'"(?:content|delta|text|thinking)":"[^"]', data)
    return found.start() if found else None


async def crowd(port: int, cases: list[Case], clients: int, seconds: float, seed: int) -> Counter[str]:
    outcomes: Counter[str] = Counter()
    deadline = time.monotonic() + seconds

    async def client(rng: random.Random) -> None:
        # With a small window, a slow reader holds the server back sooner.
        window = [(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)]
        transport = httpx2.AsyncHTTPTransport(verify=False, socket_options=window)
        async with httpx2.AsyncClient(base_url=f"http://127.0.0.1:{port}", transport=transport, timeout=300) as http:
            while time.monotonic() < deadline:
                outcome = await visit(http, rng.choice(cases), rng)
                outcomes[outcome] += 1

    await asyncio.gather(*(client(random.Random(f"{seed} {number}")) for number in range(clients)))
    return outcomes


def run_crowd(*arguments: Any) -> Counter[str]:
    return asyncio.run(crowd(*arguments))


@with_option_groups
def main(
    model: str = "demo", clients: int = 200, seconds: float = 300, seed: int = 0, *, engine: EngineOptions
) -> None:
    engine = {"context": 2048} | engine
    cases, waits = cold_cases(model, engine, random.Random(seed)), []
    # The clients have a process of their own, so that their work is not in the times of /health.
    with serve(model, engine) as server, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        running = pool.submit(run_crowd, server.port, cases, clients, seconds, seed)
        while not running.done():
            start = time.perf_counter()
            server.get("/health")
            waits.append(time.perf_counter() - start)
            time.sleep(0.05)
        outcomes, peak = running.result(), server.child.peak_memory()
        time.sleep(1)  # For the last who left.
        announced, held = server.metric("memory_announced_bytes"), server.metric("queue_bytes")
        cached = server.metric("cached_tokens_total") / server.metric("prompt_tokens_total")
    waits.sort()
    checks = {
        "answers": outcomes["equal"] > 0 and outcomes.keys() <= {"equal", "left", "refused"},
        "health": waits[-1] <= HEALTH_SECONDS,
        "memory": peak <= announced,
        "queue_emptied": held == 0,
    }
    health = {"polls": len(waits), "median_ms": 1000 * waits[len(waits) // 2], "longest_ms": 1000 * waits[-1]}
    memory = {"peak_bytes": peak, "announced_bytes": int(announced)}
    print(json.dumps({"requests": outcomes, "cached_share": cached, "health": health, **memory, "passed": checks}))
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    typer.run(main)
