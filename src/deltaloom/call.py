"""A request that has been checked and is ready to run."""

from collections.abc import Callable, Generator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

from deltaloom.chat.guide import ReplyGuide
from deltaloom.chat.reply import Piece, Reply, ReplyReader
from deltaloom.engine.request import Outcome, Request
from deltaloom.engine.scores import Score
from deltaloom.errors import RequestError

Event = TypeVar("Event")


class Call:
    """What `LLM.prepare` gives. It runs once: through `start`, `pieces` or `reply`.

    `token_ids` are the prompt's, and `grammar_bytes` is what its compiled grammar holds until it runs.
    """

    def __init__(self, request: Request, reader: ReplyReader, submit: Callable[[Request], None]) -> None:
        self.token_ids = list(request.prompt)
        self.grammar_bytes = request.guide.grammar_bytes if isinstance(request.guide, ReplyGuide) else 0
        self._request, self._reader, self._submit = request, reader, submit
        self._started = False

    def start(self, on_event: Callable[[Piece | Exception], object]) -> None:
        """Queues the call and returns at once. `on_event` runs on the engine's thread, so it must be quick.

        It gets a piece with `progress` for each step of the prompt, and one for each token. Last comes a piece with
        the `reply`, also after `cancel`, or else an exception.
        """
        if self._started:
            raise RequestError("a call runs only once; prepare another")
        self._started = True
        # The callbacks must not hold `self`: through `submit`, the engine's thread would keep a dropped model alive.
        request, reader = self._request, self._reader

        def on_token(token: int, score: Score | None) -> bool:
            on_event(reader.push(token, score))
            return reader.stopped

        def on_finish(ending: Outcome | Exception) -> None:
            try:
                last = reader.finish(ending) if isinstance(ending, Outcome) else ending
            except Exception as error:  # The caller waits for an ending, whatever it is.
                last = error
            on_event(last)

        request.on_progress = lambda computed, total: on_event(Piece(progress=(computed, total)))
        request.on_token, request.on_finish = on_token, on_finish
        self._submit(request)

    def cancel(self) -> None:
        """Frees the call's slot before the next step. Any thread may call it, at any time."""
        self._request.cancel()

    def pieces(self) -> Generator[Piece, None, None]:
        """A piece for each token, and a last one with the reply. Closing or dropping the generator cancels the call."""
        return self._run(lambda piece: not piece.progress)

    def reply(self) -> Reply:
        """Sleeps until the end. An interrupt cancels the call."""
        (last,) = self._run(lambda piece: piece.reply)
        assert last.reply
        return last.reply

    def _run(self, wanted: Callable[[Piece], object]) -> Generator[Piece, None, None]:
        events: SimpleQueue[Piece | Exception] = SimpleQueue()

        def on_event(event: Piece | Exception) -> None:
            if isinstance(event, Exception) or wanted(event):
                events.put(event)

        try:
            self.start(on_event)
            while not (piece := receive(events)).reply:
                yield piece
            yield piece
        finally:
            self.cancel()


def receive(events: SimpleQueue[Event | Exception]) -> Event:
    """The next event, which is raised if it is an exception."""
    while True:
        # An endless wait misses a Ctrl-C that comes just before it, and on Windows any.
        with suppress(Empty):
            if isinstance(event := events.get(timeout=0.2), Exception):
                raise event
            return event
