"""Keeps the process alive when a device is lost.

wgpu-native panics if the driver reports a loss while it submits or waits. It has no other way to do either, and no
way to ask first. A panic cannot leave a C function, so it ends in `abort`, which raises SIGABRT on the thread that
made the call. So only threads that can be spared make those calls. If one of them aborts, the signal's handler fails
whoever waits for it, and never returns. wgpu holds no lock by then.
"""

import ctypes
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_LIFELINES: dict[threading.Thread, "Lifeline"] = {}  # For each thread that can be spared.

# Not `signal.signal`, whose handlers run later, and on the main thread.
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(("PyOS_setsig", ctypes.pythonapi))


class Lifeline:
    """Makes a device's risky calls, in order. It keeps the device for good, since releasing one also waits for it."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._unanswered: set[Future[Any]] = set()
        self._cut = False
        thread = threading.Thread(target=self._serve, name="deltaloom-gpu", daemon=True)
        thread.start()
        _LIFELINES.update({thread: self, device._poller: self})  # wgpu waits on a thread of its own.

    def call(self, function: Callable[[], _Result]) -> _Result:
        """Raises `RuntimeError` once the device is lost. An interrupt stops the waiting, but not the function."""
        answer: Future[_Result] = Future()
        self._unanswered.add(answer)
        if self._cut:  # Looking after the add closes the race with `cut`.
            self.cut()
        else:
            self._calls.put((function, answer))
        return answer.result()

    def cut(self) -> None:
        self._cut = True
        for answer in self._unanswered.copy():
            with suppress(InvalidStateError):
                answer.set_exception(RuntimeError("the device is lost"))

    def _serve(self) -> None:
        while True:
            self._answer(*self._calls.get())

    def _answer(self, function: Callable[[], _Result], answer: Future[_Result]) -> None:
        with suppress(InvalidStateError):  # It has been failed meanwhile.
            try:
                answer.set_result(function())
            except Exception as error:
                answer.set_exception(error)
        self._unanswered.discard(answer)


def _on_abort(number: int) -> None:
    if lifeline := _LIFELINES.get(threading.current_thread()):
        lifeline.cut()
        threading.Event().wait()
    _set_handler(number, _EARLIER_HANDLER)  # Any other abort takes its course.
    signal.raise_signal(number)


_HANDLER = ctypes.CFUNCTYPE(None, ctypes.c_int)(_on_abort)
_EARLIER_HANDLER = _set_handler(signal.SIGABRT, _HANDLER)
