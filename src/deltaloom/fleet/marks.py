"""Recognises a conversation from its request's JSON, in any of the APIs, with no tokenizer."""

from collections.abc import Hashable, Iterator
from itertools import accumulate
from typing import Any

from deltaloom.server.dialects.messages import BILLING

MOST_MARKS = 512  # A request that adds more turns or blocks than this is taken for a new conversation.
BLOCK_CHARACTERS, BLOCK_TOKENS = 64, 16

# Clients respell the rest from turn to turn: they move `cache_control`, and turn a text block into a plain string.
_TEXT_FIELDS = "text", "content", "output", "arguments"


def marks_of(body: Any) -> list[int]:
    """A hash of the conversation up to each of its turns, valid in this process. `body` may be any JSON value."""
    if not isinstance(body, dict):
        return []
    opening = hash((str(body.get("model")), *_texts([body.get("system"), body.get("instructions")])))
    marks = accumulate(_turns(body), lambda mark, turn: hash((mark, turn)), initial=opening)
    return list(marks)[1:][-MOST_MARKS:]


def _turns(body: dict[str, Any]) -> list[Any]:
    if turns := body.get("messages") or body.get("input"):
        return [tuple(_texts(turn)) for turn in (turns if isinstance(turns, list) else [turns])]
    return list(_blocks(body.get("prompt")))


def _blocks(prompt: Any) -> Iterator[Hashable]:
    """A raw prompt has no turns, so its whole blocks stand for them. Of several prompts, the first counts."""
    match prompt:
        case [str() | list() as first, *_]:
            yield from _blocks(first)
        case str() | list():
            size = BLOCK_CHARACTERS if isinstance(prompt, str) else BLOCK_TOKENS
            yield from (str(prompt[end - size : end]) for end in range(size, len(prompt) + 1, size))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield BILLING.sub("", value)
    elif isinstance(value, list | dict):
        for inner in value if isinstance(value, list) else map(value.get, _TEXT_FIELDS):
            yield from _texts(inner)
