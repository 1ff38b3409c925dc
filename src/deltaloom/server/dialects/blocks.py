"""What the messages and responses APIs share: one reply, as a run of blocks that open, grow and close."""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Sequence
from io import StringIO
from itertools import chain
from typing import Literal

from deltaloom.chat.calls import ToolCall
from deltaloom.chat.reply import Piece, Reply
from deltaloom.engine.scores import Score
from deltaloom.server.job import Event, Json, Writer

Kind = Literal["reasoning", "text"]


class BlocksWriter(Writer):
    """A whole answer is what its stream adds up to, so the two cannot differ in form."""

    def __init__(self) -> None:
        self._blocks: list[Json] = []  # Those that are closed.
        self._open: Kind | None = None
        self._text = StringIO()
        self._scores: list[Score] = []  # Of tokens whose text is still held back.

    @abstractmethod
    def _start(self, kind: Kind) -> Iterable[Event]: ...

    @abstractmethod
    def _grow(self, kind: Kind, text: str, scores: Sequence[Score]) -> Iterable[Event]: ...

    @abstractmethod
    def _end(self, kind: Kind, text: str, *, cut: bool) -> Iterable[Event]:
        """Adds the block to `_blocks` too, as does `_call`. `cut` says that a limit ended it."""

    @abstractmethod
    def _call(self, call: ToolCall) -> Iterable[Event]: ...

    @abstractmethod
    def _finished(self, reply: Reply) -> Json: ...

    def whole(self, prompts: Sequence[Sequence[int]], replies: Sequence[Reply]) -> Json:
        (reply,) = replies
        answer = Piece(reply.text, "", reply.tool_calls, reply=reply, scores=reply.scores[reply.reasoning_tokens :])
        deque(chain(self.piece(0, Piece(reasoning=reply.reasoning)), self.piece(0, answer)), maxlen=0)
        return self._finished(reply)

    def piece(self, index: int, piece: Piece) -> Iterable[Event]:
        if not piece.thinking:
            self._scores += piece.scores
        if piece.reasoning:
            yield from self._write("reasoning", piece.reasoning, ())
        if piece.text or (piece.reply and self._scores and self._open == "text"):
            scores, self._scores = self._scores, []
            yield from self._write("text", piece.text, scores)
        for call in piece.tool_calls:
            yield from self._close()
            yield from self._call(call)
        if piece.reply:
            yield from self._close(cut=piece.reply.finish_reason == "length")

    def _write(self, kind: Kind, text: str, scores: Sequence[Score]) -> Iterable[Event]:
        if kind != self._open:
            yield from self._close()
            self._open, self._text = kind, StringIO()
            yield from self._start(kind)
        self._text.write(text)
        yield from self._grow(kind, text, scores)

    def _close(self, *, cut: bool = False) -> Iterable[Event]:
        if self._open:
            yield from self._end(self._open, self._text.getvalue(), cut=cut)
            self._open = None
