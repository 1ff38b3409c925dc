"""Requests that share steps.

A pool is always entered before the engine that its threads wait for, so that an interrupt stops the engine first.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from itertools import islice, pairwise
from statistics import mean
from time import perf_counter
from typing import Any

from deltaloom.backends.cpu.team import Team
from deltaloom.bench.client import Serving
from deltaloom.bench.figures import RATE, Reading, Rounds
from deltaloom.bench.rig import Rig, greedy
from deltaloom.bench.workloads.single import ANSWER, LONG_CONTEXT, LONG_PROMPT, warm_up
from deltaloom.llm import LLM

STREAMS = 8
STREAM_PROMPT = 16
STREAM_ANSWER = 96
STREAM_CONTEXT = 1024  # The peer gives each stream an equal part of its context.

Prompts = list[list[int]]
Span = tuple[float, float]


def streams(rig: Rig) -> Rounds:
    with (
        ThreadPoolExecutor(STREAMS) as pool,
        rig.load(STREAM_CONTEXT, slots=STREAMS) as llm,
        peer_streams(rig, STREAMS) as peer_rate,
    ):
        list(pool.map(partial(_token_times, llm), short_prompts(rig, STREAMS)))
        while True:
            fresh = short_prompts(rig, STREAMS)
            with _native_calls() as calls:
                start = perf_counter()
                times = [time for stream in pool.map(partial(_token_times, llm), fresh) for time in stream]
                ours = len(times) / (perf_counter() - start)
            peer = peer_rate(fresh)
            readings = [Reading(f"{STREAMS} streams together", RATE, ours, peer, details={"tokens": len(times)})]
            if calls:  # Only the CPU back end makes any.
                share = 100 * share_outside(calls, min(times), max(times))
                readings.append(Reading("Python's share of a step", "%", share, lower_is_better=True))
            yield readings


def pause(rig: Rig) -> Rounds:
    with ThreadPoolExecutor(1) as pool, rig.load(LONG_CONTEXT, slots=2) as llm:
        warm_up(rig, llm)
        while True:
            prompt = rig.fresh_tokens(LONG_PROMPT)
            with closing(llm.stream(rig.fresh_tokens(1), **greedy())) as pieces:
                alone = [perf_counter() for _ in islice(pieces, 1 + ANSWER)]
                arrival, beside = pool.submit(llm.generate, prompt, **greedy(1)), alone[-1:]
                for _ in pieces:
                    beside.append(perf_counter())
                    if arrival.done():
                        break
                arrival.result()
            step, longest = 1000 * mean(_gaps(alone)), 1000 * max(_gaps(beside))
            yield [
                Reading("a plain decode step", "ms", step, lower_is_better=True),
                Reading(f"longest pause while {LONG_PROMPT:,} tokens arrive", "ms", longest, lower_is_better=True),
                Reading("that pause in plain steps", "steps", longest / step, lower_is_better=True),
                Reading("their prefill meanwhile", RATE, LONG_PROMPT / (beside[-1] - beside[0])),
            ]


def share_outside(spans: Sequence[Span], first: float, last: float) -> float:
    """The part of the time from `first` to `last` that lies in none of the spans, which do not overlap."""
    return 1 - sum(max(0, min(end, last) - max(start, first)) for start, end in spans) / (last - first)


@contextmanager
def _native_calls() -> Iterator[list[Span]]:
    """Notes when each tape runs, from outside, so that the engine pays for no clock of its own."""
    calls: list[Span] = []
    run = Team.run

    def timed(*arguments: Any) -> None:
        start = perf_counter()
        run(*arguments)
        calls.append((start, perf_counter()))

    Team.run = timed  # type: ignore[method-assign, assignment]
    try:
        yield calls
    finally:
        Team.run = run  # type: ignore[method-assign]


def _token_times(llm: LLM, prompt: list[int]) -> list[float]:
    pieces = llm.stream(prompt, **greedy(STREAM_ANSWER))
    return [perf_counter() for piece in pieces for _ in piece.token_ids]


def short_prompts(rig: Rig, count: int) -> Prompts:
    return [rig.fresh_tokens(STREAM_PROMPT) for _ in range(count)]


@contextmanager
def served_streams(rig: Rig, serving: Serving, count: int) -> Iterator[Callable[[Prompts], float]]:
    """A warm server, as a function that sends it that many prompts at once and gives the total tokens a second."""

    def rate(prompts: Prompts, new_tokens: int = STREAM_ANSWER) -> float:
        start = perf_counter()
        tokens = sum(each.tokens for each in pool.map(partial(server.complete, new_tokens=new_tokens), prompts))
        return tokens / (perf_counter() - start)

    with ThreadPoolExecutor(count) as pool, serving as server:
        rate(short_prompts(rig, count), new_tokens=2)
        yield rate


def peer_streams(rig: Rig, count: int) -> AbstractContextManager[Callable[[Prompts], float | None]]:
    """`served_streams` for the peer, if there is one, with a slot for each stream."""
    if not rig.peer:
        return nullcontext(lambda _: None)
    return served_streams(rig, rig.peer.serve(count * STREAM_CONTEXT, count), count)


def _gaps(times: list[float]) -> list[float]:
    return [after - before for before, after in pairwise(times)]
