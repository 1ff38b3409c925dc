"""Takes a server to all its limits, and prints its peak resident memory beside the announced total. Linux only.

It fills every connection, snapshot, slot and KV page, then each slot's grammar, then the queue with logprobs and with
prompts, and then sends the largest requests that are read.

python scripts/peak_memory.py MODEL --slots 4 --context 1024
"""

import json
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx2
import typer

from deltaloom.bench.rig import WORDS
from deltaloom.bench.served import OurServer, serve
from deltaloom.cli.arguments import Model, with_option_groups
from deltaloom.engine.budget import MOST_CONNECTIONS, body_bytes, text_bytes
from deltaloom.machine import allow_open_files
from deltaloom.options import EngineOptions
from deltaloom.report.plan import report_plan

ANSWER_TOKENS = 16
UNFINISHED_HEAD = b"GET /health HTTP/1.1\r\nCookie: ".ljust(16_000, b"x")


def fill(
    server: OurServer, http: httpx2.Client, vocab: int, context: int, slots: int, snapshots: int, turns: int
) -> None:
    def completion(seed: int) -> dict[str, object]:
        prompt = random.Random(seed).choices(range(vocab), k=max(context - ANSWER_TOKENS, 1))
        return {"prompt": prompt, "max_tokens": ANSWER_TOKENS, "ignore_eos": True, "repetition_penalty": 1.1}

    def ask(seed: int) -> None:
        http.post("/v1/completions", json=completion(seed)).raise_for_status()

    def chat(text: object) -> int:
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": 4, "json_schema": {"type": "object"}}
        return http.post("/v1/chat/completions", json=body).status_code

    def count(seed: int) -> None:
        """Under a limit on a string's length, each character makes new states."""
        body = {"prompt": [seed], "max_tokens": min(context, 1024), "regex": '[^"]{9000}', "temperature": 100}
        http.post("/v1/completions", json=body).raise_for_status()

    def score(copies: int) -> int:
        body = completion(0) | {"prompt": [1] * min(context // 2, 256), "echo": True, "logprobs": 20, "n": copies}
        return http.post("/v1/completions", json=body).status_code

    def converse(seed: int) -> None:
        messages, rng = [], random.Random(seed)
        for _ in range(turns):
            messages.append({"role": "user", "content": " ".join(rng.choices(WORDS, k=8))})
            answer = http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 8})
            messages.append(answer.raise_for_status().json()["choices"][0]["message"])

    with ThreadPoolExecutor(slots) as pool:
        list(pool.map(converse, range(slots)))
        texts = [" ".join(random.Random(seed).choices(WORDS, k=8)) for seed in range(slots + snapshots)]
        assert set(pool.map(chat, texts)) == {200}
        list(pool.map(ask, range(max(slots, 2))))
        list(pool.map(count, range(slots)))
    assert next(status for copies in range(128, 0, -1) if (status := score(copies)) != 400) == 200
    with ExitStack() as waiting:
        for seed in range(10_000):
            body = completion(seed) | {"stream": True, "n": 4}
            if waiting.enter_context(http.stream("POST", "/v1/completions", json=body)).status_code == 429:
                break
    while server.metric("queue_bytes"):  # They are cancelled once the step ends, which may take a large model seconds.
        time.sleep(0.05)
    largest = "1" * (text_bytes(context) - 1000), "fox " * (body_bytes(context) // 4 - 100) + "🦊"
    assert {chat(text) for text in (*largest, [{"text": "fox " * (1 + context // 4000)}] * 8000)} == {400}


@with_option_groups
def main(model: Model, turns: int = 0, *, engine: EngineOptions) -> None:
    """Each slot first holds a conversation of that many turns."""
    fitted = report_plan(model, engine).fitted
    sizes = {name: getattr(fitted.capacity, name) for name in ("context", "slots", "snapshots")}
    allow_open_files(2 * MOST_CONNECTIONS)
    limits = httpx2.Limits(max_connections=None)
    with (
        serve(model, engine | sizes) as server,
        httpx2.Client(base_url=f"http://127.0.0.1:{server.port}", timeout=None, limits=limits, trust_env=False) as http,
        ExitStack() as idle,
    ):
        for _ in range(MOST_CONNECTIONS):
            idle.enter_context(socket.create_connection(("127.0.0.1", server.port))).sendall(UNFINISHED_HEAD)
        fill(server, http, fitted.plan.sizes["vocab"], **sizes, turns=turns)
        announced = server.metric("memory_announced_bytes")
        peak = server.child.peak_memory()
    print(json.dumps({"announced_bytes": int(announced), "peak_bytes": peak, "share": peak / announced}))


if __name__ == "__main__":
    typer.run(main)
