"""The speed of one request that has the engine to itself."""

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


def prefill(rig: Rig) -> Rounds:
    with rig.load(PROMPT + 1) as llm:
        _seconds(llm, rig.fresh_tokens(PROMPT), 1)
        while True:
            ours = PROMPT / _seconds(llm, rig.fresh_tokens(PROMPT), 1)
            peer = rig.peer.prefill_rate(PROMPT, WARM_UP) if rig.peer else None
            yield [Reading(f"prefill of {PROMPT} tokens", RATE, ours, peer)]


def decode(rig: Rig) -> Rounds:
    reads = step_reads(rig.checkpoint, ANSWER // 2, rig.kv)
    with rig.load(1 + ANSWER) as llm:
        _decode_rate(rig, llm)
        while True:
            ours = _decode_rate(rig, llm)
            shares = _bandwidth_shares(rig, reads, ours)
            peer = rig.peer.decode_rate(ANSWER) if rig.peer else None
            yield [Reading(f"decode of {ANSWER} tokens", RATE, ours, peer), *shares]


def long(rig: Rig) -> Rounds:
    reads = step_reads(rig.checkpoint, LONG_PROMPT + ANSWER // 2, rig.kv)
    with rig.load(LONG_CONTEXT) as llm:
        warm_up(rig, llm)
        while True:
            prompt = rig.fresh_tokens(LONG_PROMPT)
            start = perf_counter()
            pieces = llm.stream(prompt, **greedy(1 + ANSWER))
            first, *_, last = (perf_counter() for _ in pieces)
            prefill_rate, decode_rate = LONG_PROMPT / (first - start), ANSWER / (last - first)
            shares = _bandwidth_shares(rig, reads, decode_rate)
            peer_prefill = rig.peer.prefill_rate(LONG_PROMPT, WARM_UP) if rig.peer else None
            peer_decode = rig.peer.decode_rate(ANSWER, depth=LONG_PROMPT) if rig.peer else None
            yield [
                Reading(f"prefill of {LONG_PROMPT:,} tokens", RATE, prefill_rate, peer_prefill),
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


def _seconds(llm: LLM, prompt: list[int], new_tokens: int) -> float:
    start = perf_counter()
    llm.generate(prompt, **greedy(new_tokens))
    return perf_counter() - start


def _decode_rate(rig: Rig, llm: LLM) -> float:
    return ANSWER / _seconds(llm, rig.fresh_tokens(1), ANSWER)


def _bandwidth_shares(rig: Rig, reads: StepReads, rate: float) -> list[Reading]:
    bandwidth = read_bandwidth(rig.threads)
    return [Reading("this machine's read bandwidth", "GB/s", bandwidth / 1e9)] + [
        Reading(
            f"share of it, {what} ({size / 1e6:,.0f} MB)", "%", 100 * size * rate / bandwidth, details={"bytes": size}
        )
        for what, size in (("all reads", reads.total), ("weights alone", reads.weights))
    ]
