"""Limits on connections that have no request under way, which the app never sees."""

from asyncio import Transport
from time import perf_counter

from uvicorn.protocols.http.h11_impl import H11Protocol

from deltaloom.engine.budget import MOST_CONNECTIONS


class Connection(H11Protocol):
    """Is dropped unless its next request's head is whole within the keep-alive time, or when its place is needed.

    uvicorn's own timer starts only after an answer, and any byte stops it.
    """

    def connection_made(self, transport: Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_clock()
        if len(self.connections) > MOST_CONNECTIONS:
            idle = (each for each in self.connections if isinstance(each, Connection) and each._idle)
            min(idle, key=lambda each: each._idle_since)._drop()  # This one itself, if all the others are busy.

    def on_response_complete(self) -> None:
        self.cycle.body = bytearray()  # What a refusal left unread.
        self._clock.cancel()
        self._start_clock()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._clock.cancel()
        super().connection_lost(exc)

    @property
    def _idle(self) -> bool:
        # To close, a transport waits until its buffer is read, which for a stalled client is never.
        return self.cycle is None or self.cycle.response_complete or self.transport.is_closing()

    def _start_clock(self) -> None:
        self._idle_since = perf_counter()
        self._clock = self.loop.call_later(self.timeout_keep_alive, self._time_up)

    def _time_up(self) -> None:
        if self._idle:
            self._drop()
        else:
            self._start_clock()

    def _drop(self) -> None:
        self.connections.discard(self)  # At once, or each connection of a burst would drop this same one.
        self.transport.abort()
