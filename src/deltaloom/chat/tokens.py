"""Tokenises rendered prompts. Only the template can write a control token: one typed inside a message stays text."""

import os
import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from itertools import pairwise
from typing import Any

from deltaloom.engine.budget import text_bytes
from deltaloom.errors import ContextError
from deltaloom.formats.tokenizer import Tokenizer

KEPT_CONTEXTS = 8  # The ids that are remembered, in full contexts. Each takes 4 bytes.
_ENTRY_TOKENS = 64  # What it takes to remember a turn at all, in ids.

_SLICE = 1 << 14


class TurnTokenizer:
    """Breaks each typed control token with a mark before rendering, and takes the marks out when tokenising.

    No token spans a control token, so turns are tokenised apart, and those that were seen lately are not done again.
    """

    def __init__(self, tokenizer: Tokenizer, context: int) -> None:
        self._tokenizer, self._context = tokenizer, context
        self._mark = new_mark()
        controls = sorted(tokenizer.control_tokens, key=len, reverse=True)
        self._control = re.compile(f"({_any_of(controls)})")
        # The start of one at the end of a string counts too: the template or the next string could complete it.
        starts = sorted({control[:length] for control in controls for length in range(1, len(control))})
        self._typed = re.compile(rf"{_any_of(controls)}|(?:{_any_of(starts)})(?=\s*\Z)")
        self._lock = threading.Lock()
        self._seen: OrderedDict[bytes, array[int]] = OrderedDict()
        self._room = KEPT_CONTEXTS * context

    def marked(self, value: Any) -> Any:
        """A copy of any JSON-like value, for the template to render."""
        if isinstance(value, str):
            return self._typed.sub(lambda match: match[0][0] + self._mark + match[0][1:], value)
        if isinstance(value, Mapping):
            return {self.marked(key): self.marked(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.marked(item) for item in value]
        return value

    def encode(self, text: str) -> list[int]:
        refuse_far_too_long(text.replace(self._mark, ""), self._tokenizer, self._context)
        # Some control tokens swallow the whitespace before them.
        cuts = [at for match in self._control.finditer(text) if (at := match.start()) and not text[at - 1].isspace()]
        token_ids = array("i")
        for start, end in pairwise([0, *cuts, len(text)]):
            token_ids += self._remembered(text[start:end])
        return token_ids.tolist()

    def _remembered(self, turn: str) -> "array[int]":
        key = blake2b(turn.encode(errors="surrogatepass")).digest()
        with self._lock:
            if key in self._seen:
                self._seen.move_to_end(key)
                return self._seen[key]
        token_ids = array("i")
        for part in self._control.split(turn) if self._mark in turn else [turn]:
            token_ids.extend(self._tokenizer.encode(part.replace(self._mark, ""), special=self._mark not in part))
        with self._lock:
            if self._seen.setdefault(key, token_ids) is token_ids:
                self._room -= len(token_ids) + _ENTRY_TOKENS
            while self._room < 0:
                self._room += len(self._seen.popitem(last=False)[1]) + _ENTRY_TOKENS
        return token_ids


def refuse_far_too_long(text: str, tokenizer: Tokenizer, context: int) -> None:
    """Spares the time and memory to tokenise all of a huge text, once its first slices have overfilled the context."""
    if len(text.encode(errors="surrogatepass")) <= text_bytes(context):
        return
    count = 0
    for end in range(_SLICE, len(text), _SLICE):
        count += len(tokenizer.encode(text[end - _SLICE : end])) - 8  # A cut may add a few.
        if count > context:
            raise ContextError(
                f"the prompt of about {count * len(text) // end} tokens is longer than the context of {context}; "
                "shorten it or raise the context"
            )


def new_mark() -> str:
    """Text that no user will type. Digits pass through every filter of a template unchanged."""
    return f"{int.from_bytes(os.urandom(16)):039}"


def _any_of(texts: Sequence[str]) -> str:
    return "|".join(map(re.escape, texts)) or "(?!)"
