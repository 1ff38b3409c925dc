"""Text to token ids and back, whichever container the vocabulary came from."""

import codecs
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

from deltaloom.errors import RequestError

# config.json often names only the token that ends a document, and a GGUF file only the one that ends a turn.
_ENDINGS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")
_MARKER = re.compile(r"<[|\uff5c].*[|\uff5c]>")  # DeepSeek's bars are full-width.


def is_marker(added_token: str) -> bool:
    """Whether it is a control token, whatever its file says, as llama.cpp's converter has it."""
    return bool(_MARKER.fullmatch(added_token))


class Vocabulary(Protocol):
    """What a container supplies."""

    @property
    def control_tokens(self) -> Mapping[str, int]: ...

    def encode(self, text: str, *, special: bool) -> list[int]: ...

    def token_bytes(self, token: int) -> bytes:
        """What the token stands for, which may be part of a character. Nothing for padding, or an unknown id."""


class TextStream:
    """Decodes ids as they arrive, dropping control tokens, and holds back the bytes of an unfinished character."""

    def __init__(self, vocabulary: Vocabulary, hidden: frozenset[int]) -> None:
        self._vocabulary = vocabulary
        self._hidden = hidden
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        return "" if token in self._hidden else self._utf8.decode(self._vocabulary.token_bytes(token))

    def flush(self) -> str:
        """The end of the text: U+FFFD if it stopped inside a character."""
        return self._utf8.decode(b"", final=True)


@dataclass(frozen=True)
class Tokenizer:
    """Safe to share between threads."""

    vocabulary: Vocabulary
    bos: int | None  # What goes before a raw prompt, if the model wants that.
    declared_stops: frozenset[int]

    @property
    def control_tokens(self) -> Mapping[str, int]:
        """Markers such as <|im_end|>. Added tokens that belong to the text, such as <think>, are not among them."""
        return self.vocabulary.control_tokens

    @property
    def stop_tokens(self) -> frozenset[int]:
        """Every id that ends a turn."""
        return self.declared_stops | {self.control_tokens[text] for text in _ENDINGS if text in self.control_tokens}

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        """Never adds BOS. Without `special`, a control token typed in the text stays text."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the text is not valid Unicode: character {error.start} is a lone surrogate") from error
        return self.vocabulary.encode(text, special=special)

    def decode(self, ids: Iterable[int], *, special: bool = True) -> str:
        """Without `special`, control tokens are dropped. Bytes that make no character become U+FFFD."""
        hidden = () if special else frozenset(self.control_tokens.values())
        pieces = (self.vocabulary.token_bytes(token) for token in ids if token not in hidden)
        return b"".join(pieces).decode(errors="replace")

    def stream(self) -> TextStream:
        """A decoder whose pieces add up to `decode(ids, special=False)`."""
        return TextStream(self.vocabulary, frozenset(self.control_tokens.values()))
