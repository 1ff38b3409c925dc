"""Drafting against our own plain decode. Two engines hold the model, get the same requests, and must answer alike."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import partial
from itertools import count, zip_longest
from time import perf_counter

from deltaloom.bench.client import Completion, Serving
from deltaloom.bench.figures import RATE, RATIO, Reading, Rounds, in_turn, speed_kept
from deltaloom.bench.passages import PASSAGES, Passage
from deltaloom.bench.peer import Peer
from deltaloom.bench.rig import Rig, greedy
from deltaloom.bench.workloads.batching import STREAM_ANSWER, STREAM_CONTEXT, STREAMS
from deltaloom.bench.workloads.single import PROMPT
from deltaloom.chat.messages import Message
from deltaloom.chat.reply import Reply
from deltaloom.errors import DeltaloomError
from deltaloom.llm import LLM
from deltaloom.options import Drafter, GenerationOptions

OPENING = 16
DRAFT_ANSWER = 160
DRAFT_CONTEXT = 256
EDIT_ANSWER = 400  # Room for the passage, and for a sentence before it.
EDIT_CONTEXT = 2048
TEMPERATURE = 0.7
PEER_DEPTHS = (1, 2, 3)


class TextChangedError(DeltaloomError):
    """Drafting changed an answer, so its speed means nothing."""


@dataclass(frozen=True)
class Run:
    """One engine's replies to a job, and the seconds that the whole job took."""

    replies: list[Reply]
    seconds: float

    @property
    def rate(self) -> float:
        return sum(reply.usage.completion_tokens for reply in self.replies) / self.seconds


Job = Callable[[LLM], list[Reply]]


@dataclass(frozen=True)
class Pair:
    plain: LLM
    drafting: LLM

    def race(self, job: Job, turn: int) -> tuple[Run, Run]:
        """The plain run and the drafting one."""
        runs = {llm: _timed(job, llm) for llm in in_turn(turn, self.plain, self.drafting)}
        plain, drafted = runs[self.plain], runs[self.drafting]
        for expected, reply in zip(plain.replies, drafted.replies, strict=True):
            if reply.token_ids != expected.token_ids:
                pairs = enumerate(zip_longest(expected.token_ids, reply.token_ids))
                first = next(index for index, (one, other) in pairs if one != other)
                raise TextChangedError(
                    f"drafting changed the answer after {first} tokens, from {expected.token_ids[first:][:4]} to "
                    f"{reply.token_ids[first:][:4]}. That is a bug in deltaloom; --draft off avoids it."
                )
        return plain, drafted


def drafting(rig: Rig) -> Rounds:
    def generate(prompt: list[int], options: GenerationOptions) -> Job:
        return lambda llm: [llm.generate(prompt, **options)]

    with _pair(rig, DRAFT_CONTEXT, rig.drafter or "mtp") as pair:
        pair.race(generate(opening(rig), greedy(DRAFT_ANSWER)), 0)
        for turn in count():
            prompt = opening(rig)
            plain, drafted = pair.race(generate(prompt, greedy(DRAFT_ANSWER)), turn)
            sampling: GenerationOptions = {"temperature": TEMPERATURE, "seed": rig.random.getrandbits(31)}
            sampled = pair.race(generate(opening(rig), greedy(DRAFT_ANSWER) | sampling), turn)
            yield [
                *_compared("greedy", plain, drafted),
                *_compared(f"temperature {TEMPERATURE}", *sampled),
                *(_against_peer(rig, rig.peer, prompt, plain, drafted) if rig.peer else []),
            ]


def editing(rig: Rig) -> Rounds:
    def edit(passage: Passage) -> Job:
        request = _edit_request(rig, passage)
        return lambda llm: [llm.chat(request, think=False, max_tokens=EDIT_ANSWER, temperature=0)]

    with _pair(rig, EDIT_CONTEXT, rig.drafter or "auto") as pair:
        pair.race(edit(PASSAGES["prose"][-1]), 0)
        for turn in count():
            readings = []
            for kind, passages in PASSAGES.items():
                passage = passages[turn % len(passages)]
                plain, drafted = pair.race(edit(passage), turn)
                words = passage.text.split(), plain.replies[0].text.split()
                likeness = SequenceMatcher(None, *words, autojunk=False).ratio()
                readings += [
                    *_compared(kind, plain, drafted),
                    *_decode_speed_up(kind, plain.replies[0], drafted.replies[0]),
                    Reading(f"{kind}: the answer's likeness to the passage", "%", 100 * likeness),
                ]
            yield readings


def streams(rig: Rig) -> Rounds:
    def together() -> Job:
        prompts = [opening(rig) for _ in range(STREAMS)]
        return lambda llm: list(pool.map(partial(llm.generate, **greedy(STREAM_ANSWER)), prompts))

    with ThreadPoolExecutor(STREAMS) as pool, _pair(rig, STREAM_CONTEXT, rig.drafter or "auto", STREAMS) as pair:
        pair.race(together(), 0)
        for turn in count():
            yield _compared(f"{STREAMS} streams", *pair.race(together(), turn))


def prefill(rig: Rig) -> Rounds:
    def first_token() -> Job:
        prompt = rig.fresh_tokens(PROMPT)
        return lambda llm: [llm.generate(prompt, **greedy(1))]

    with _pair(rig, PROMPT + 1, "mtp") as pair:
        pair.race(first_token(), 0)
        for turn in count():
            plain, drafted = pair.race(first_token(), turn)
            rates = {"plain": PROMPT / plain.seconds, "with the MTP head": PROMPT / drafted.seconds}
            yield speed_kept(f"prefill of {PROMPT} tokens", rates)


@contextmanager
def _pair(rig: Rig, context: int, drafter: Drafter, slots: int = 1) -> Iterator[Pair]:
    with rig.load(context, slots) as plain, rig.load(context, slots, drafter=drafter) as drafted:
        yield Pair(plain, drafted)


def _timed(job: Job, llm: LLM) -> Run:
    start = perf_counter()
    return Run(job(llm), perf_counter() - start)


def opening(rig: Rig) -> list[int]:
    """Some prose to continue, from anywhere in a passage. Random tokens would give a real model nothing to predict."""
    token_ids = rig.tokenizer.encode(rig.random.choice(PASSAGES["prose"]).text)
    return token_ids[rig.random.randrange(len(token_ids) - OPENING) :][:OPENING]


def _edit_request(rig: Rig, passage: Passage) -> list[Message]:
    """The number comes first, so that the prefix cache does not hold the passage from an earlier round."""
    replacement = rig.random.choice(passage.replacements)
    order = f'Repeat the text above exactly, but change "{passage.word}" to "{replacement}".'
    return [{"role": "user", "content": f"Text {rig.random.randrange(10**4)}:\n\n{passage.text}\n\n{order}"}]


def _compared(name: str, plain: Run, drafted: Run) -> list[Reading]:
    counts = _counts(drafted)
    return [
        Reading(f"{name}: plain", RATE, plain.rate),
        Reading(f"{name}: with drafts", RATE, drafted.rate, details=counts),
        Reading(f"{name}: speed-up", RATIO, drafted.rate / plain.rate, details=counts),
        Reading(f"{name}: drafted", "tokens", counts["drafted_tokens"]),
        Reading(f"{name}: accepted", "%", _acceptance(**counts)),
    ]


def _decode_speed_up(name: str, plain: Reply, drafted: Reply) -> list[Reading]:
    """From the first token to the last, since no draft can shorten a long prompt's prefill."""
    if len(plain.token_ids) < 2:
        return []
    ratio = plain.timings.decode_seconds / drafted.timings.decode_seconds
    return [Reading(f"{name}: speed-up of decode alone", RATIO, ratio)]


def _counts(run: Run) -> dict[str, int]:
    return {
        "drafted_tokens": sum(reply.usage.drafted_tokens for reply in run.replies),
        "accepted_tokens": sum(reply.usage.accepted_tokens for reply in run.replies),
    }


def _acceptance(drafted_tokens: int, accepted_tokens: int) -> float:
    return 100 * accepted_tokens / max(drafted_tokens, 1)


def _against_peer(rig: Rig, peer: Peer, prompt: list[int], plain: Run, drafted: Run) -> list[Reading]:
    runs, counts = peer_runs(rig, peer, prompt), _counts(drafted)
    readings = [Reading("greedy: both plain", RATE, plain.rate, runs[0][0])]
    for depth in filter(None, runs):
        rate, theirs = runs[depth]
        name, accepted = f"greedy: llama.cpp at depth {depth}", _acceptance(theirs.drafted, theirs.accepted)
        readings += [
            Reading(name, RATE, drafted.rate, rate),
            Reading(f"{name}, accepted", "%", _acceptance(**counts), accepted),
        ]
    best = max(rate for rate, _ in runs.values())
    return [*readings, Reading("greedy: llama.cpp at its best", RATE, drafted.rate, best, details=counts)]


def peer_runs(rig: Rig, peer: Peer, prompt: list[int]) -> dict[int, tuple[float, Completion]]:
    """By the depth of its drafts, from 0."""
    depths = (0, *PEER_DEPTHS) if rig.checkpoint.spec.mtp else (0,)
    return {depth: served_run(peer.serve(DRAFT_CONTEXT, 1, depth), opening(rig), prompt) for depth in depths}


def served_run(serving: Serving, warm_up: list[int], prompt: list[int]) -> tuple[float, Completion]:
    """Tokens a second, and the counts."""
    with serving as server:
        server.complete(warm_up, new_tokens=8)
        start = perf_counter()
        completion = server.complete(prompt, DRAFT_ANSWER)
        return completion.tokens / (perf_counter() - start), completion
