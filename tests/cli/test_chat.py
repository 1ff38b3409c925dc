import os
import select
import signal
import subprocess

import pytest

from deltaloom.chat.reply import Piece
from deltaloom.cli.terminal import AnswerPrinter
from tests.cli.command import COMMAND

pty = pytest.importorskip("pty")


class Chat:
    """`deltaloom run` on a pseudo-terminal."""

    def __init__(self, *arguments):
        self.terminal, child = pty.openpty()
        command = [*COMMAND, "run", "demo", "--device", "reference", *arguments]
        environment = os.environ | {"TERM": "xterm", "NO_COLOR": "", "PYTHONIOENCODING": "utf-8:strict"}
        self.process = subprocess.Popen(command, stdin=child, stdout=child, stderr=child, env=environment)
        os.close(child)

    def type(self, keys, until):
        """Returns what is shown, up to `until`."""
        os.write(self.terminal, keys.encode(errors="surrogateescape"))
        shown = b""
        while not shown.endswith(until.encode()):
            assert select.select([self.terminal], [], [], 60)[0], shown
            shown += os.read(self.terminal, 1)
        return shown.decode(errors="replace")


@pytest.fixture
def start():
    chats = []
    yield lambda *arguments: chats.append(Chat(*arguments)) or chats[-1]
    for chat in chats:
        chat.process.kill()
        chat.process.wait()
        os.close(chat.terminal)


def test_the_chat_remembers_dims_reasoning_shows_speed_and_leaves_on_ctrl_d(start):
    chat = start("--think", "--temperature", "0", "--context", "300")
    assert "context: 300 tokens" in chat.type("", "> ")
    chat.type("My name is Noor.\n", "> ")
    shown = chat.type("What is my name?\n", "> ")
    assert "\x1b[2m back\x1b[0m" in shown
    assert "\nYour name is Noor.\r\n" in shown
    assert "answer: 13 tokens at" in shown
    chat.type("/clear\n", "> ")
    assert "prompt: 11 tokens" in chat.type("ello\x01H\n", "answer:")  # Ctrl-A goes to the start of the line.
    chat.type("", "> ")
    chat.type("\x04", "\n")
    assert chat.process.wait(30) == 0


def test_ctrl_c_stops_only_the_answer(start):
    chat = start("--ignore-eos", "--temperature", "0", "--stop", "3,")
    chat.type("", "> ")
    chat.type("Tell me a story about a fox.\n", "Once there")
    chat.process.send_signal(signal.SIGINT)
    assert "stopped" in chat.type("", "> ")
    chat.type("/clear\n", "> ")
    assert "1, 2, " in chat.type("Count to 9.\n", "> ")


def test_pasted_lines_are_one_question(start, tiny_tokenizer):
    if "libedit" in pytest.importorskip("readline").__doc__:
        pytest.skip("only GNU readline tells a paste from typing")
    chat = start("--raw", "--max-tokens", "1")
    chat.type("", "> ")
    shown = chat.type("\x1b[200~Once\rthere\x1b[201~\n", "answer:")
    assert f"prompt: {len(tiny_tokenizer.encode('Once' + chr(10) + 'there'))} tokens" in shown


def test_a_byte_that_is_not_text_does_not_end_the_chat(start):
    chat = start("--max-tokens", "1")
    chat.type("", "> ")
    chat.type("caf\udcff.\n", "answer:")


def test_an_answer_cannot_send_terminal_escapes(capsys):
    AnswerPrinter().show([Piece("\x1b]0;x\x07\x9b2J\r[red]a\tb", "", [], [], reply="done")])
    assert capsys.readouterr().out == "\ufffd]0;x\ufffd\ufffd2J[red]a\tb\n"
