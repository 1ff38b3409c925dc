"""Makes up conversations, and has an engine with no cache, batch or draft answer each of their turns."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from deltaloom import LLM

Json = dict[str, Any]

WORDS = "red", "fox", "key", "river", "snowy", "bell", "cave", "map"
QUESTIONS = "Hello", "Count to 12.", "Tell me a story about a fox.", "Repeat: red fox key", "My name is Ada."
ERRANDS = "What is the weather in Paris for 3 days?", "Read map.txt"
SYSTEM_WORDS = 10, 63, 200, 500  # Conversations share a system prompt of each of these lengths.


class Answer(NamedTuple):
    reasoning: str
    text: str
    calls: list[tuple[str, Json]]
    tokens: int
    logprobs: list[float] | None  # Of each token, if they were asked for. They show a difference of one bit.


@dataclass(frozen=True)
class Turn:
    """`messages` begin with the system's. `settings` are those of `LLM.chat`."""

    messages: list[Json]
    settings: Json
    cold: Answer
    is_edit: bool

    @property
    def kinds(self) -> list[str]:
        """What it exercises."""
        holds = {
            "tool call": self.cold.calls,
            "tool result": self.messages[-1]["role"] == "tool",
            "grammar": self.settings.keys() & {"json_schema", "regex", "tool_choice"},
            "adapter": self.settings["adapter"] != "none",
            "edit": self.is_edit,
        }
        return [kind for kind, held in holds.items() if held]


def conversation(cold: LLM, dice: random.Random) -> Iterator[Turn]:
    """Some turns go back and replace an earlier question. Words, seeds and grammars are new each time."""
    length = dice.choice(SYSTEM_WORDS)
    messages = [{"role": "system", "content": _words(random.Random(length), length)}]
    shared = {"think": dice.random() < 0.5, "adapter": dice.choice(["none", "none", *cold.adapters])}
    if dice.random() < 0.4:
        shared["tools"] = [_tool("get_weather", city="string", days="integer"), _tool("read_file", path="string")]
    for _ in range(dice.randrange(2, 7)):
        asked = [at for at, message in enumerate(messages) if message["role"] == "user"]
        if is_edit := bool(asked) and dice.random() < 0.25:
            messages = messages[: dice.choice(asked)]
        if calls := messages[-1].get("tool_calls"):
            added = [{"role": "tool", "tool_call_id": call["id"], "content": _words(dice, 9)} for call in calls]
        else:
            known = dice.choice(ERRANDS if "tools" in shared else QUESTIONS)
            added = [{"role": "user", "content": known if dice.random() < 0.6 else _words(dice, dice.randrange(1, 80))}]
        messages, settings = [*messages, *added], shared | _settings(dice, "tools" in shared)
        reply = cold.chat(messages, logprobs=0, **settings)
        made = [(call.name, call.arguments) for call in reply.tool_calls]
        logprobs = [score.logprob for score in reply.scores]
        yield Turn(messages, settings, Answer(reply.reasoning, reply.text, made, len(logprobs), logprobs), is_edit)
        calls = [
            {"id": f"call_{len(messages)}_{number}", "type": "function", "function": vars(call)}
            for number, call in enumerate(reply.tool_calls)
        ]
        messages = [*messages, {"role": "assistant", "content": reply.text, "tool_calls": calls}]


def _settings(dice: random.Random, has_tools: bool) -> Json:
    settings = {
        "max_tokens": dice.randrange(1, 150),
        "temperature": dice.choice([0, 0.7, 1]),
        "seed": dice.getrandbits(31),
    }
    if dice.random() > 0.3:
        return settings
    if has_tools:
        return settings | {"tool_choice": "required"}
    if dice.random() < 0.5:
        return settings | {"regex": f"({'|'.join(dice.sample(WORDS, 4))}) [0-9]{{1,{dice.randrange(1, 40)}}}"}
    return settings | {"json_schema": _record(**{f"{dice.choice(WORDS)}{dice.randrange(1000)}": "string"})}


def _words(dice: random.Random, count: int) -> str:
    return " ".join(dice.choices(WORDS, k=count))


def _tool(name: str, **types: str) -> Json:
    return {"type": "function", "function": {"name": name, "parameters": _record(**types)}}


def _record(**types: str) -> Json:
    properties = {name: {"type": kind} for name, kind in types.items()}
    return {"type": "object", "properties": properties, "required": list(types)}
