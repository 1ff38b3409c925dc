"""A job's calls while they run, as the event loop sees them."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from deltaloom.call import Call
from deltaloom.chat.reply import Piece, Reply
from deltaloom.errors import RequestError
from deltaloom.server.backlog import LOGPROB_BYTES, MATCHED_TOKEN_BYTES, PIECE_BYTES, TOKEN_BYTES, Hold
from deltaloom.server.failures import ApiError
from deltaloom.server.relay import Relay


class Generation:
    """Gathers the replies and, for a stream, the pieces that are still to be sent. The engine never waits for it."""

    def __init__(self, calls: Sequence[Call], stream: bool, relay: Relay, hold: Hold) -> None:
        self.prompts = [call.token_ids for call in calls]
        self.progress: tuple[int, int] | None = None  # Of a prefill that is under way.
        self.error: Exception | None = None  # The first, which cancels all the calls.
        self.blocked = False  # The client is not taking what was sent.
        self._guided = any(call.grammar_bytes for call in calls)
        self._calls = dict(enumerate(calls))  # Those that have not ended.
        self._stream, self._relay, self._hold = stream, relay, hold
        self._loop = asyncio.get_running_loop()
        self._replies: dict[int, Reply] = {}
        self._unsent: list[tuple[int, Piece]] = []
        self._begun = False  # The first token is sent at once.
        self._news = asyncio.Event()

    @property
    def replies(self) -> list[Reply]:
        return [reply for _, reply in sorted(self._replies.items())]

    @property
    def over(self) -> bool:
        """Every call has ended, and every piece was taken."""
        return not self._calls and not self._unsent

    def start(self) -> None:
        for index, call in list(self._calls.items()):
            try:
                call.start(partial(self._on_event, index))
            except RequestError as error:  # The model was closed.
                self._receive(index, ApiError(503, str(error)))

    def fail(self, error: Exception) -> None:
        """Cancels the work, which ends within a step."""
        self.error = self.error or error
        self.cancel()
        self._take()
        self._news.set()

    def cancel(self) -> None:
        for call in self._calls.values():
            call.cancel()

    async def pieces(self, patience: float | None = None) -> list[tuple[int, Piece]]:
        """The new pieces, each with its choice's index. Waits for news, but only for `patience` seconds."""
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await self._news.wait()
        self._news.clear()
        return self._take()

    def _take(self) -> list[tuple[int, Piece]]:
        pieces, self._unsent = self._unsent, []
        self._hold.add(-PIECE_BYTES * len(pieces))
        return pieces

    def _on_event(self, index: int, event: Piece | Exception) -> None:
        """Runs on the engine's thread, for each token."""
        if isinstance(event, Exception) or event.reply:
            self._relay.post(self._loop, partial(self._receive, index, event), urgent=True)
        elif event.token_ids and (self._stream or self._guided or event.scores):
            self._relay.post(self._loop, partial(self._receive, index, event), urgent=not self._begun)
            self._begun = True
        if isinstance(event, Piece):
            self.progress = event.progress

    def _receive(self, index: int, event: Piece | Exception) -> None:
        self._news.set()
        if isinstance(event, Exception):
            del self._calls[index]
            self.fail(event)
            return
        if event.reply:
            del self._calls[index]
            self._replies[index] = event.reply
        if not self.error:
            self._count(event)
        if self._stream and not self.error:
            self._unsent.append((index, event))
            self._hold.add(PIECE_BYTES)
            if self.blocked and self._hold.backlog.overfull:
                self.fail(ApiError(408, "the stream was read too slowly, and the queue is full"))

    def _count(self, piece: Piece) -> None:
        """What grows with an answer: logprobs, a grammar's rows, and a reply that waits for the other choices."""
        nbytes = LOGPROB_BYTES * sum(1 + len(score.top) for score in piece.scores)
        if self._guided and not piece.thinking:
            nbytes += MATCHED_TOKEN_BYTES
        if piece.reply and self._calls:
            nbytes += TOKEN_BYTES * len(piece.reply.token_ids)
        try:
            if nbytes:
                self._hold.take(nbytes)
        except ApiError as error:
            self.fail(error.with_traceback(None))  # Its frames hold `self`, which is about to hold it.
            self._hold.release()  # At once, or all other growing requests would fail in this same step.
