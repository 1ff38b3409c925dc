"""The workloads. To add one, write its generator and give it a line in `WORKLOADS`.

A generator sets up and warms up, and then yields the readings of one round after another. In each round we go first
and the peer straight after, so that both meet the machine in the same mood.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from time import perf_counter

from deltaloom.bench.bandwidth import StepReads, read_bandwidth, step_reads
from deltaloom.bench.figures import Reading
from deltaloom.bench.launch import Launch, Question, launch_run
from deltaloom.bench.processes import busy_process
from deltaloom.bench.rig import Rig
from deltaloom.llm import LLM

PROMPT = 512
ANSWER = 64
LONG_PROMPT = 8192
START_CONTEXT = 8192
WARM_UP = 64  # Tokens. Any prompt reads every weight.
RATE = "tokens/s"

# The peer's server stops one token short of its context, and either engine may add a BOS.
SPARE_TOKENS = 3
WORDS = ("red", "fox", "key", "map", "cave", "story", "name", "day")

Rounds = Generator[list[Reading], None, None]


def prefill(rig: Rig) -> Rounds:
    with rig.load(PROMPT + 1) as llm:
        _seconds(llm, rig.fresh_tokens(PROMPT), 1)
        while True:
            ours = PROMPT / _seconds(llm, rig.fresh_tokens(PROMPT), 1)
            peer = rig.peer.prefill_rate(PROMPT, WARM_UP) if rig.peer else None
            yield [Reading(f"prefill of {PROMPT} tokens", RATE, ours, peer)]


def decode(rig: Rig) -> Rounds:
    reads = step_reads(rig.checkpoint, ANSWER // 2)
    with rig.load(1 + ANSWER) as llm:
        _decode_rate(rig, llm)
        while True:
            ours = _decode_rate(rig, llm)
            shares = _bandwidth_shares(rig, reads, ours)
            peer = rig.peer.decode_rate(ANSWER) if rig.peer else None
            yield [Reading(f"decode of {ANSWER} tokens", RATE, ours, peer), *shares]


def long(rig: Rig) -> Rounds:
    reads = step_reads(rig.checkpoint, LONG_PROMPT + ANSWER // 2)
    with rig.load(LONG_PROMPT + 1 + ANSWER) as llm:
        _seconds(llm, rig.fresh_tokens(WARM_UP), 2)
        while True:
            prompt = rig.fresh_tokens(LONG_PROMPT)
            start = perf_counter()
            pieces = llm.stream(prompt, max_tokens=1 + ANSWER, temperature=0, ignore_eos=True)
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


def start(rig: Rig) -> Rounds:
    context = min(START_CONTEXT, rig.longest)

    def launch_both() -> tuple[Launch, Launch | None]:
        text = f"Tell me a story about the {rig.random.choice(WORDS)}."
        return _launch(rig, context, Question(text, chat=bool(rig.checkpoint.chat_template)))

    launch_both()  # Kernels are compiled and the file is in the page cache after this.
    while True:
        ours, peer = launch_both()
        seconds = peer.seconds if peer else None
        details = _launch_details(context, ours, peer)
        yield [
            Reading("process start to first token", "s", ours.seconds, seconds, lower_is_better=True, details=details),
            *_peak_memory(f"peak memory by then, context {context:,}", context, ours, peer),
        ]


def memory(rig: Rig) -> Rounds:
    context = min(START_CONTEXT, rig.longest)
    tokenizer = rig.checkpoint.load_tokenizer()
    launch_run(rig.path, rig.options(context), Question("Hello", chat=False))  # The compiler's memory must not count.
    while True:
        token_ids = tokenizer.encode(" ".join(rig.random.choices(WORDS, k=context)))
        question = Question(tokenizer.decode(token_ids[: context - SPARE_TOKENS]), chat=False)
        yield _peak_memory(f"peak memory, context {context:,} full", context, *_launch(rig, context, question))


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


@dataclass(frozen=True)
class Workload:
    """`context` is the least that it needs. One that is `steady` gives the same in every round, so it gets one."""

    rounds: Callable[[Rig], Rounds]
    context: int
    steady: bool = False


WORKLOADS = {
    "prefill": Workload(prefill, PROMPT + 1),
    "decode": Workload(decode, 1 + ANSWER),
    "start": Workload(start, 128),
    "long": Workload(long, LONG_PROMPT + 1 + ANSWER),
    "memory": Workload(memory, 128, steady=True),
    "busy": Workload(busy, 1 + ANSWER),
}


def _seconds(llm: LLM, prompt: list[int], new_tokens: int) -> float:
    start = perf_counter()
    llm.generate(prompt, max_tokens=new_tokens, temperature=0, ignore_eos=True)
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


def _launch(rig: Rig, context: int, question: Question) -> tuple[Launch, Launch | None]:
    ours = launch_run(rig.path, {**rig.options(context), "context": context, "slots": 1}, question)
    return ours, rig.peer.launch(context, question) if rig.peer else None


def _launch_details(context: int, ours: Launch, peer: Launch | None) -> dict[str, int]:
    details = {"context": context, "prompt_tokens": ours.prompt_tokens}
    return details | {"peer_prompt_tokens": peer.prompt_tokens} if peer else details


def _peak_memory(name: str, context: int, ours: Launch, peer: Launch | None) -> list[Reading]:
    """Nothing, where the system does not tell."""
    if not ours.peak_bytes:
        return []
    peer_mib = peer.peak_bytes / 2**20 if peer and peer.peak_bytes else None
    details = _launch_details(context, ours, peer)
    return [Reading(name, "MiB", ours.peak_bytes / 2**20, peer_mib, lower_is_better=True, details=details)]
