"""Carries events from the engine's thread to the event loop, at almost no cost to the engine."""

import asyncio
from collections import deque
from collections.abc import Callable

# Seconds. After a step has emptied the processor's caches, a write takes some 0.3 ms of a core that the next step
# needs. At this pace text still flows, and the tokens of several steps share a write.
PERIOD = 0.08


class Relay:
    """While events flow, the loop collects them on a timer.

    Waking the loop is a system call, which hands it the GIL just when the engine needs that to start its next step.
    The timer mostly fires during a step instead, when the GIL is free.
    """

    def __init__(self, period: float = PERIOD) -> None:
        self._period = period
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
            self._timer = asyncio.get_running_loop().call_later(self._period, self._flush)
        for _ in range(len(self._deliveries)):
            self._deliveries.popleft()()
