"""The speed of one request that has the engine to itself."""

from dataclasses import replace
from statistics import median
from time import perf_counter

from deltaloom.bench.bandwidth import StepReads, read_bandwidth, step_reads
from deltaloom.bench.figures import RATE, Reading, Rounds
from deltaloom.bench.processes import busy_process
from deltaloom.bench.rig import Rig, greedy
from deltaloom.llm import LLM

PROMPT = 512
ANSWER = 64
LONG_PROMPT = 8192
LONG_CONTEXT = LONG_PROMPT + 1 + ANSWER
WARM_UP = 64  # Tokens. Any prompt reads every weight.
TIMED_TOKENS = 200  # A round takes the median of as many short prompts as fit in this.


def prefill(rig: Rig, length: int | None = None) -> Rounds:
    length = length or PROMPT
    return _speeds(rig, length, 0, repeats=max(1, TIMED_TOKENS // length))


def decode(rig: Rig) -> Rounds:
    return _speeds(rig, 0, ANSWER)


def both(rig: Rig, length: int | None = None) -> Rounds:
    """`prefill` and `decode`, for which each engine loads the model half as often."""
    return _speeds(rig, length or PROMPT, ANSWER)


def long(rig: Rig, length: int | None = None) -> Rounds:
    length = length or LONG_PROMPT
    reads = step_reads(rig.checkpoint, length + ANSWER // 2, rig.kv)
    with rig.load(context_after(length)) as llm:
        warm_up(rig, llm)
        while True:
            prompt = rig.fresh_tokens(length)
            start = perf_counter()
            pieces = llm.stream(prompt, **greedy(1 + ANSWER))
            first, *_, last = (perf_counter() for _ in pieces)
            prefill_rate, decode_rate = length / (first - start), ANSWER / (last - first)
            shares = _bandwidth_shares(rig, reads, decode_rate)
            peer_prefill, peer_decode = rig.peer.rates_in_one_pass(length, ANSWER) if rig.peer else (None, None)
            yield [
                Reading(f"prefill of {length:,} tokens", RATE, prefill_rate, peer_prefill),
                Reading(f"decode of {ANSWER} tokens after it", RATE, decode_rate, peer_decode),
                *shares,
            ]


def busy(rig: Rig) -> Rounds:
    with rig.load(1 + ANSWER) as llm:
        _decode_rate(rig, llm)
        while True:
            alone = _decode_rate(rig, llm)
            with busy_process():
                beside = _decode_rate(rig, llm)
            yield [
                Reading("decode alone", RATE, alone),
                Reading("decode beside one busy process", RATE, beside),
                Reading("speed kept", "%", 100 * beside / alone),
            ]


def warm_up(rig: Rig, llm: LLM) -> None:
    _seconds(llm, rig.fresh_tokens(WARM_UP), 2)


def context_after(length: int) -> int:
    """The context that a prompt of that length needs, with its answer."""
    return length + 1 + ANSWER


def _speeds(rig: Rig, length: int, answer: int, repeats: int = 1) -> Rounds:
    """Prefill of a prompt of that length, and decode of an answer after one token. A length of 0 is left out."""
    reads = step_reads(rig.checkpoint, ANSWER // 2, rig.kv)
    with rig.load(1 + max(length, answer)) as llm:
        _seconds(llm, rig.fresh_tokens(length or 1), 1)
        _seconds(llm, rig.fresh_tokens(1), 2)
        while True:
            speeds, shares = [], []
            if length:
                seconds = median(_seconds(llm, rig.fresh_tokens(length), 1) for _ in range(repeats))
                speeds.append(Reading(f"prefill of {length:,} tokens", RATE, length / seconds))
            if answer:
                speeds.append(Reading(f"decode of {answer} tokens", RATE, _decode_rate(rig, llm)))
                shares = _bandwidth_shares(rig, reads, speeds[-1].ours)
            if rig.peer:
                theirs = rig.peer.rates(length, answer, repeats)
                speeds = [replace(speed, peer=rate) for speed, rate in zip(speeds, theirs, strict=True)]
            yield [*speeds, *shares]


def _seconds(llm: LLM, prompt: list[int], new_tokens: int) -> float:
    start = perf_counter()
    llm.generate(prompt, **greedy(new_tokens))
    return perf_counter() - start


def _decode_rate(rig: Rig, llm: LLM) -> float:
    return ANSWER / _seconds(llm, rig.fresh_tokens(1), ANSWER)


def _bandwidth_shares(rig: Rig, reads: StepReads, rate: float) -> list[Reading]:
    bandwidth = read_bandwidth(rig.threads)
    readings = [Reading("this machine's read bandwidth", "GB/s", bandwidth / 1e9)]
    for what, size in ("all reads", reads.total), ("weights alone", reads.weights):
        name = f"share of it, {what} ({size / 1e6:,.0f} MB)"
        readings.append(Reading(name, "%", 100 * size * rate / bandwidth, details={"bytes": size}))
    return readings
