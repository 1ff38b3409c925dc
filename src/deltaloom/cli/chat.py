"""The interactive chat."""

import sys
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from deltaloom.cli.terminal import AnswerPrinter, note, speed_line
from deltaloom.errors import RequestError

if TYPE_CHECKING:
    from deltaloom.chat.reply import Piece

HELP = "Ctrl-C stops an answer, /clear forgets the conversation, Ctrl-D leaves. End a line with \\ to add another."

Turns = list[dict[str, Any]]
Answer = Callable[[Turns], Generator["Piece", None, None]]  # Streams the reply to the turns so far.


def converse(answer: Answer) -> None:
    """Reads questions until the end of input."""
    sys.stdin.reconfigure(errors="replace")  # type: ignore[union-attr]  # A stray byte should not end the chat.
    with suppress(ImportError):  # Importing it gives `input` editing and history. Windows' console has its own.
        import_module("readline").parse_and_bind("set enable-bracketed-paste on")  # Pasted lines are one question.
    note(HELP)
    turns: Turns = []
    while True:
        try:
            question = _read_question()
            if question.strip() == "/clear":
                turns = []
            elif question.strip():
                turns = _take_turn(answer, [*turns, {"role": "user", "content": question}])
        except KeyboardInterrupt:
            note("")
        except RequestError as error:
            note(f"error: {error}")
            if turns:
                note("Type /clear to start a new conversation.")
        except EOFError:
            note("")
            return


def _take_turn(answer: Answer, turns: Turns) -> Turns:
    """The turns after the answer. What was shown of a stopped answer stays; if nothing was, the question goes too."""
    printer = AnswerPrinter()
    try:
        with closing(answer(turns)) as pieces:
            reply = printer.show(pieces)
    except KeyboardInterrupt:
        note("stopped")
        return [*turns, {"role": "assistant", "content": printer.text}] if printer.text else turns[:-1]
    note(speed_line(reply))
    return [*turns, reply.message]


def _read_question() -> str:
    note("")
    lines = [_read_line("> ")]
    while lines[-1].endswith("\\"):
        lines[-1] = lines[-1][:-1]
        lines.append(_read_line(". "))
    return "\n".join(lines)


def _read_line(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    note(prompt, end="")  # `input` would write it among the answers.
    return input()
