"""Writes answers and notes. The answer goes to stdout, and all else to stderr."""

import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from deltaloom.chat.reply import Piece, Reply

# Control characters could move the cursor, retitle the window or write to the clipboard, also later through `cat`.
_CONTROLS = {code: "\ufffd" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"}
_CONTROLS[ord("\r")] = ""


def printable(text: str) -> str:
    return text.translate(_CONTROLS)


def note(text: str, end: str = "\n") -> None:
    """Writes to stderr, dimmed on a terminal."""
    text = printable(text)
    if sys.stderr.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
        text = f"\x1b[2m{text}\x1b[0m"
    sys.stderr.write(text + end)
    sys.stderr.flush()


class AnswerPrinter:
    """Shows one answer as it comes. `text` is what has been shown, also if that was interrupted."""

    def __init__(self) -> None:
        self.text = ""
        self._shows_reasoning = sys.stderr.isatty()
        self._in_reasoning = False

    def show(self, pieces: Iterable["Piece"]) -> "Reply":
        try:
            for piece in pieces:
                self._write(piece)
        finally:
            if self._in_reasoning:
                note("")
            if self.text and not self.text.endswith("\n"):
                print(flush=True)
        assert piece.reply
        return piece.reply

    def _write(self, piece: "Piece") -> None:
        if piece.reasoning and self._shows_reasoning:
            self._in_reasoning = True
            note(piece.reasoning, end="")
        if piece.text:
            if self._in_reasoning:
                self._in_reasoning = False
                note("\n")
            self.text += piece.text
            sys.stdout.write(printable(piece.text))
            sys.stdout.flush()


def speed_line(reply: "Reply") -> str:
    usage, timings = reply.usage, reply.timings
    new = usage.prompt_tokens - usage.cached_tokens
    line = f"prompt: {new:,} tokens{_rate(new, timings.prefill_seconds)}"
    line += f", after {usage.cached_tokens:,} cached" if usage.cached_tokens else ""
    # The first token comes with the prompt's last step.
    line += f" | answer: {usage.completion_tokens:,} tokens{_rate(usage.completion_tokens - 1, timings.decode_seconds)}"
    if usage.drafted_tokens:
        line += f" | drafts: {usage.accepted_tokens:,} of {usage.drafted_tokens:,} accepted"
    return line + (" | cut at the token limit" if reply.finish_reason == "length" else "")


def _rate(tokens: int, seconds: float) -> str:
    return f" at {tokens / seconds:,.1f}/s" if tokens and seconds else ""
