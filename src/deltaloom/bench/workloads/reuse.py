"""Requests that repeat the start of earlier ones."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Self

from deltaloom.bench.client import Serving, Turn
from deltaloom.bench.figures import Reading, Rounds
from deltaloom.bench.rig import Rig, greedy
from deltaloom.bench.workloads.single import LONG_CONTEXT, LONG_PROMPT, WARM_UP, warm_up
from deltaloom.chat.messages import Message
from deltaloom.llm import LLM

CONVERSATION_CONTEXT = 8192
SYSTEM = 1500
TURN = 200
DOCUMENT = 800
QUESTION = 20
REPLY = 48

Chat = Callable[[list[Message]], Turn]


@dataclass(frozen=True)
class Script:
    """The user's side of the conversation."""

    system: str
    turns: list[str]
    edit: str
    document: str
    questions: list[str]

    @classmethod
    def fresh(cls, rig: Rig) -> Self:
        text = rig.fresh_text
        turns, questions = [text(TURN) for _ in range(7)], [text(QUESTION) for _ in range(2)]
        return cls(text(SYSTEM), turns, text(TURN), text(DOCUMENT), questions)

    def play(self, chat: Chat) -> tuple[float, int]:
        """The seconds that the ten requests take, and the prompt tokens computed for them."""
        computed = []

        def ask(history: list[Message], text: str) -> list[Message]:
            messages = [*history, {"role": "user", "content": text}]
            turn = chat(messages)
            computed.append(turn.computed_tokens)
            return [*messages, turn.message]

        start = perf_counter()
        after: list[list[Message]] = [[{"role": "system", "content": self.system}]]  # The history after each turn.
        for text in self.turns[:6]:
            after.append(ask(after[-1], text))
        ask(after[2], self.edit)
        ask(after[6], self.turns[6])
        for question in self.questions:
            ask(after[0], f"{self.document}\n\n{question}")
        return perf_counter() - start, sum(computed)


def conversation(rig: Rig) -> Rounds:
    with rig.load(CONVERSATION_CONTEXT) as llm:
        _our_turn(llm, _greeting(rig))
        while True:
            script = Script.fresh(rig)
            seconds, tokens = script.play(partial(_our_turn, llm))
            yield beside_peer(rig, script, seconds, tokens)


def beside_peer(rig: Rig, script: Script, seconds: float, tokens: int) -> list[Reading]:
    theirs = served_play(rig, rig.peer.serve(CONVERSATION_CONTEXT), script) if rig.peer else (None, None)
    return [
        Reading("ten requests", "s", seconds, theirs[0], lower_is_better=True),
        Reading("prompt tokens computed", "tokens", tokens, theirs[1], lower_is_better=True),
    ]


def cached(rig: Rig) -> Rounds:
    if rig.cache_dir:
        rig.cache_dir.mkdir(parents=True, exist_ok=True)
    while True:
        prompt = rig.fresh_tokens(LONG_PROMPT)
        with TemporaryDirectory(dir=rig.cache_dir) as folder:
            with rig.load(LONG_CONTEXT, cache_dir=folder) as llm:
                warm_up(rig, llm)
                cold = _first_token(llm, prompt, f"first token of {LONG_PROMPT:,}, cold")
                memory = _first_token(llm, prompt + rig.fresh_tokens(QUESTION), f"with {QUESTION} more, from memory")
            with rig.load(LONG_CONTEXT, cache_dir=folder) as llm:
                warm_up(rig, llm)
                disk = _first_token(llm, prompt + rig.fresh_tokens(QUESTION), f"with {QUESTION} more, from disk")
        yield [
            cold,
            memory,
            disk,
            Reading("sooner than cold, from memory", "times", cold.ours / memory.ours),
            Reading("sooner than cold, from disk", "times", cold.ours / disk.ours),
        ]


def _greeting(rig: Rig) -> list[Message]:
    return [{"role": "user", "content": rig.fresh_text(WARM_UP)}]


def _our_turn(llm: LLM, messages: list[Message]) -> Turn:
    reply = llm.chat(messages, think=False, **greedy(REPLY))
    return Turn(reply.message, reply.usage.prompt_tokens - reply.usage.cached_tokens)


def served_play(rig: Rig, serving: Serving, script: Script) -> tuple[float, int]:
    with serving as server:
        server.chat(_greeting(rig), new_tokens=2)
        return script.play(partial(server.chat, new_tokens=REPLY))


def _first_token(llm: LLM, prompt: list[int], name: str) -> Reading:
    start = perf_counter()
    usage = llm.generate(prompt, **greedy(1)).usage
    seconds = perf_counter() - start
    details = {"prompt_tokens": usage.prompt_tokens, "cached_tokens": usage.cached_tokens}
    return Reading(name, "s", seconds, lower_is_better=True, details=details)
