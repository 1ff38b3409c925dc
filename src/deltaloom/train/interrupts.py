"""Puts Ctrl-C and SIGTERM off until a run has been saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def deferred_interrupts() -> Iterator[Callable[[], bool]]:
    """Gives a function that says whether one has come. It has its usual effect after the block, and a second at once.

    Only the main thread can do this. On another, nothing is deferred. A signal that is ignored stays so, as a
    script's background job needs.
    """
    on_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if on_main}
    usual = {number: handler for number, handler in handlers.items() if handler is not signal.SIG_IGN}
    received: list[int] = []

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def defer(number: int, frame: object) -> None:
        received.append(number)
        restore()

    for number in usual:
        signal.signal(number, defer)
    try:
        yield lambda: bool(received)
    finally:
        restore()
    if received:
        signal.raise_signal(received[0])
