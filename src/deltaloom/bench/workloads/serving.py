"""Requests over HTTP: against the same through `LLM`, and against llama-server."""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import count
from time import perf_counter
from typing import Any

from deltaloom.bench.client import Server, Serving
from deltaloom.bench.figures import RATE, Reading, Rounds, in_turn, speed_kept
from deltaloom.bench.rig import Rig, greedy
from deltaloom.bench.varied import varied_text
from deltaloom.bench.workloads import batching, drafting, reuse
from deltaloom.bench.workloads.batching import STREAM_ANSWER, STREAM_CONTEXT, STREAMS, short_prompts
from deltaloom.bench.workloads.single import ANSWER, PROMPT, WARM_UP

ALONE_CONTEXT = 1024
SCHEMA_ANSWER = 160
AGENT_TOKENS = 30_000
AGENT_CONTEXT = 32_768
TOOLS = 20
RESULT = 300  # Tokens, in each tool result of the history.
TEXT_BYTES = 1_000_000
TEXT_CONTEXT = 131_072  # Our server limits the text that it tokenises by its context.

# By llama-server's names, which ours takes too. Nothing is left to the model or to either engine's defaults.
_UNFILTERED = {"temperature": 0.7, "top_k": 0, "min_p": 0, "repeat_penalty": 1, "presence_penalty": 0}
_SAMPLERS = {
    "top-p alone": _UNFILTERED | {"top_p": 0.95},
    "penalties": _UNFILTERED | {"top_k": 20, "top_p": 0.8, "repeat_penalty": 1.1, "presence_penalty": 1.5},
}
_RECORD = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "home": {"enum": ["cave", "river"]}},
    "required": ["name", "age", "home"],
    "additionalProperties": False,
}
_RECORDS = {"type": "array", "items": _RECORD, "minItems": 50}  # So that the answer cannot end early.


def overhead(rig: Rig) -> Rounds:
    def rate(stream: Callable[[list[int]], int], streams: int) -> float:
        prompts, start = short_prompts(rig, streams), perf_counter()
        return sum(pool.map(stream, prompts)) / (perf_counter() - start)

    def direct(prompt: list[int]) -> int:
        return sum(len(piece.token_ids) for piece in llm.stream(prompt, **greedy(STREAM_ANSWER)))

    def served(prompt: list[int]) -> int:
        return server.complete(prompt, STREAM_ANSWER).tokens

    sizes = STREAM_CONTEXT, STREAMS
    with ThreadPoolExecutor(STREAMS) as pool, rig.load(*sizes) as llm, rig.serve(*sizes) as server:
        for way in direct, served:
            rate(way, STREAMS)
        for turn in count():
            readings = []
            for name, streams in ("one stream", 1), (f"{STREAMS} streams", STREAMS):
                rates = {way: rate(way, streams) for way in in_turn(turn, direct, served)}
                readings += speed_kept(name, {"through LLM": rates[direct], "over HTTP": rates[served]})
            yield readings


def alone(rig: Rig) -> Rounds:
    def rates(serving: Serving, long: list[int], short: list[int]) -> tuple[float, float]:
        with serving as server:
            server.complete(rig.fresh_tokens(WARM_UP), 2)
            prefill = PROMPT / _seconds(partial(server.complete, long, 1))
            return prefill, ANSWER / _seconds(partial(server.complete, short, ANSWER))

    while True:
        prompts = rig.fresh_tokens(PROMPT), rig.fresh_tokens(1)
        ours = rates(rig.serve(ALONE_CONTEXT), *prompts)
        theirs = rates(rig.peer.serve(ALONE_CONTEXT, slots=1), *prompts) if rig.peer else (None, None)
        yield [
            Reading(f"prefill of {PROMPT} tokens", RATE, ours[0], theirs[0]),
            Reading(f"decode of {ANSWER} tokens", RATE, ours[1], theirs[1]),
        ]


def streams(rig: Rig, number: int = STREAMS, *, as_given: bool = False) -> Rounds:
    serving = rig.serve_as_given() if as_given else rig.serve(STREAM_CONTEXT, number)
    with batching.served_streams(rig, serving, number) as ours, batching.peer_streams(rig, number) as theirs:
        while True:
            prompts = short_prompts(rig, number)
            name = f"{number} streams together" if number > 1 else "one stream"
            yield [Reading(name, RATE, ours(prompts), theirs(prompts))]


def conversation(rig: Rig, *, as_given: bool = False) -> Rounds:
    while True:
        script = reuse.Script.fresh(rig)
        serving = rig.serve_as_given() if as_given else rig.serve(reuse.CONVERSATION_CONTEXT)
        yield reuse.beside_peer(rig, script, *reuse.served_play(rig, serving, script))


def sampling(rig: Rig) -> Rounds:
    def rate(server: Server, prompt: list[int], settings: dict[str, float]) -> float:
        return ANSWER / _seconds(partial(server.complete, prompt, ANSWER, **settings))

    with _both_servers(rig, ALONE_CONTEXT) as servers:
        for server in servers:
            server.complete(rig.fresh_tokens(1), 2, **_SAMPLERS["penalties"])
        while True:
            readings = []
            for name, settings in _SAMPLERS.items():
                prompt = rig.fresh_tokens(1)
                ours, *theirs = (rate(server, prompt, settings) for server in servers)
                readings.append(Reading(f"decode with {name}", RATE, ours, next(iter(theirs), None)))
            yield readings


def tokenize(rig: Rig) -> Rounds:
    def seconds() -> list[float]:
        body = {"content": varied_text(rig, TEXT_BYTES)}
        return [_seconds(partial(server.post, "/tokenize", body)) for server in servers]

    with _both_servers(rig, TEXT_CONTEXT) as servers:
        seconds()
        while True:
            ours, *theirs = seconds()
            name = f"tokenising {TEXT_BYTES / 1e6:g} MB"
            yield [Reading(name, "s", ours, next(iter(theirs), None), lower_is_better=True)]


def drafts(rig: Rig) -> Rounds:
    while True:
        prompt, serving = drafting.opening(rig), rig.serve(drafting.DRAFT_CONTEXT, drafter=rig.drafter or "mtp")
        ours, counts = drafting.served_run(serving, drafting.opening(rig), prompt)
        best = max(rate for rate, _ in drafting.peer_runs(rig, rig.peer, prompt).values()) if rig.peer else None
        details = {"drafted_tokens": counts.drafted, "accepted_tokens": counts.accepted}
        yield [Reading("greedy, with drafts; llama.cpp at its best", RATE, ours, best, details=details)]


def schema(rig: Rig) -> Rounds:
    """Each round's schema is new, and its compilation is timed too."""

    def rate(fields: dict[str, Any]) -> float:
        question = f"List fifty animals as JSON, with the name, age and home of each. {rig.fresh_text(4)}"
        answer, seconds = _chat(server, [{"role": "user", "content": question}], SCHEMA_ANSWER, **fields)
        return float(answer["usage"]["completion_tokens"] / (seconds - answer["timings"]["prompt_ms"] / 1000))

    with rig.serve(ALONE_CONTEXT) as server:
        rate({"json_schema": _RECORDS})
        for turn in count():
            ways = {"free": {}, "bound": {"json_schema": _RECORDS | {"maxItems": 100 + turn}}}
            rates = {name: rate(ways[name]) for name in in_turn(turn, *ways)}
            yield speed_kept("decode", {"free": rates["free"], "under a JSON schema": rates["bound"]})


def agent(rig: Rig) -> Rounds:
    """All but the engine's steps: sending, parsing, rendering, tokenising, restoring the state, and answering."""

    def tool_round(tokens: int) -> list[dict[str, Any]]:
        call = {"name": f"tool_{rig.random.randrange(TOOLS)}", "arguments": json.dumps({"path": rig.fresh_text(5)})}
        asked = {"role": "assistant", "content": rig.fresh_text(10), "tool_calls": [{"function": call}]}
        return [asked, {"role": "tool", "content": rig.fresh_text(tokens)}]

    tools = [_tool(rig, f"tool_{number}") for number in range(TOOLS)]
    messages = [{"role": role, "content": rig.fresh_text(RESULT)} for role in ("system", "user")]
    with rig.serve(AGENT_CONTEXT) as server:
        while server.post("/tokenize", {"messages": messages, "tools": tools})["count"] < AGENT_TOKENS:
            messages += tool_round(RESULT)
        _chat(server, messages, 1, tools=tools)
        while True:
            answer, seconds = _chat(server, [*messages, *tool_round(20)], 1, tools=tools)
            timings = answer["timings"]
            wait = 1000 * seconds - timings["prompt_ms"] - timings["predicted_ms"]
            details = {"cached_tokens": timings["cache_n"], "computed_tokens": timings["prompt_n"]}
            yield [
                Reading("a cached turn, outside the engine's steps", "ms", wait, lower_is_better=True, details=details),
                Reading("its first token", "ms", 1000 * seconds, lower_is_better=True),
            ]


def _chat(server: Server, messages: list[Any], new_tokens: int, **fields: Any) -> tuple[Any, float]:
    body = {"messages": messages, "reasoning_effort": "none", **greedy(new_tokens), **fields}
    start = perf_counter()
    return server.post("/v1/chat/completions", body), perf_counter() - start


def _tool(rig: Rig, name: str) -> dict[str, Any]:
    properties = {key: {"type": "string", "description": rig.fresh_text(20)} for key in ("path", "text", "mode")}
    parameters = {"type": "object", "properties": properties, "required": ["path"]}
    function = {"name": name, "description": rig.fresh_text(100), "parameters": parameters}
    return {"type": "function", "function": function}


@contextmanager
def _both_servers(rig: Rig, context: int) -> Iterator[list[Server]]:
    """Ours, with that context, and then the peer's if there is one. It needs no context to tokenise."""
    with rig.serve(context) as ours, rig.peer.serve(ALONE_CONTEXT, slots=1) if rig.peer else nullcontext() as theirs:
        yield [ours, theirs] if theirs else [ours]


def _seconds(work: Callable[[], object]) -> float:
    start = perf_counter()
    work()
    return perf_counter() - start
