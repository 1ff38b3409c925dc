"""Carries events from the engine's thread to the event loop, at almost no cost to the engine."""

import asyncio
from collections import deque
from collections.abc import Callable

PERIOD = 0.025  # Seconds. Shorter than a reader can notice, and long enough that a fast model's tokens share a write.


class Relay:
    """While events flow, the loop collects them on a timer.

    Waking the loop is a system call, which hands it the GIL just when the engine needs that to start its next step.
    The timer mostly fires during a step instead, when the GIL is free.
    """

    def __init__(self) -> None:
        self._deliveries: deque[Callable[[], None]] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._asleep = True

    def post(self, loop: asyncio.AbstractEventLoop, delivery: Callable[[], None], *, urgent: bool) -> None:
        """Has `delivery` called on the loop, in order. For any thread."""
        self._deliveries.append(delivery)
        if urgent or self._asleep:
            self._asleep = False
            loop.call_soon_threadsafe(self._flush)

    def _flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._asleep = True  # Before looking, so that a post which the look misses wakes the loop.
        if self._deliveries:
            self._asleep = False
            self._timer = asyncio.get_running_loop().call_later(PERIOD, self._flush)
        for _ in range(len(self._deliveries)):
            self._deliveries.popleft()()
