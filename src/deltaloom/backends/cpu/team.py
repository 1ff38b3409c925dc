"""The standing team of threads that runs tapes. Its members stay in native code, without the GIL, until dismissed."""

import ctypes
import threading
import weakref

import numpy as np
from numpy.typing import NDArray

from deltaloom.backends.cpu import library
from deltaloom.backends.cpu.isa import Isa
from deltaloom.backends.cpu.launches import variant
from deltaloom.backends.cpu.memory import allocate
from deltaloom.backends.cpu.native import Function
from deltaloom.backends.cpu.tiling import CONTROL_WORDS, LOCK, MARKS, MEMBER_WORDS, MOST_MARKS
from deltaloom.backends.timeline import Track
from deltaloom.errors import OptionError
from deltaloom.machine import clock_units

LOG_MARKS = 1 << 22  # In one thread's log. Only those that it makes take memory.

_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_take_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))


def control_bytes(threads: int) -> int:
    return 8 * (CONTROL_WORDS + threads * MEMBER_WORDS)


def nanoseconds(stamps: NDArray[np.int64]) -> NDArray[np.int64]:
    """The times in rows that `stamp` wrote."""
    return np.asarray(stamps @ clock_units(), np.int64)


class Team:
    """`threads` counts the caller of `run`, who works too. In a `logged` team, each keeps a log for `tracks`."""

    def __init__(self, isa: Isa, threads: int, scratch_bytes: int, *, logged: bool = False) -> None:
        self._work = library.function(isa, variant("crew.work"))
        words = allocate(control_bytes(threads)).view(np.int64)
        self._shared = {"control": words[:CONTROL_WORDS], "members": words[CONTROL_WORDS:].reshape(threads, -1)}
        for member in self._shared["members"]:
            member[LOCK] = lock = _new_lock()
            member[MOST_MARKS] = LOG_MARKS * logged
            _take_lock(lock, 0)
        self._threads = threads
        self._scratch = allocate(scratch_bytes)
        self._logs = [
            allocate(24 * LOG_MARKS).view(np.int64).reshape(-1, 3) if logged else None for _ in range(threads)
        ]
        workers: list[threading.Thread] = []
        self.close = weakref.finalize(
            self, _dismiss, library.function(isa, variant("crew.dismiss")), self._shared, workers
        )
        for member in range(1, threads):
            operands = {**self._shared, "scratch": allocate(scratch_bytes), "tape": None, "log": self._logs[member]}
            worker = threading.Thread(
                None, self._work, f"deltaloom-cpu-{member}", (member, threads), operands, daemon=True
            )
            worker.start()
            workers.append(worker)

    def run(self, tape: NDArray[np.int64]) -> None:
        self._work(0, self._threads, scratch=self._scratch, tape=tape, log=self._logs[0], **self._shared)

    def tracks(self) -> list[Track]:
        """Ask once the team is closed."""
        counts = self._shared["members"][:, MARKS].tolist()
        if LOG_MARKS in counts:
            raise OptionError("a thread's log of its work is full; profile fewer tokens")
        logs = (log[:count] for log, count in zip(self._logs, counts, strict=True) if log is not None)
        return [Track(f"thread {member}", nanoseconds(log[:, 1:]), log[:, 0]) for member, log in enumerate(logs)]


def _dismiss(dismiss: Function, shared: dict[str, NDArray[np.int64]], workers: list[threading.Thread]) -> None:
    dismiss(0, len(shared["members"]), **shared)
    for worker in workers:
        worker.join()
    for lock in shared["members"][:, LOCK].tolist():
        _free_lock(lock)
