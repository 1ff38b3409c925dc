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
from deltaloom.backends.cpu.tiling import CONTROL_WORDS, LOCK, MEMBER_WORDS

_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_take_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))


def control_bytes(threads: int) -> int:
    return 8 * (CONTROL_WORDS + threads * MEMBER_WORDS)


class Team:
    """`threads` counts the caller of `run`, who works too."""

    def __init__(self, isa: Isa, threads: int, scratch_bytes: int) -> None:
        self._work = library.function(isa, variant("crew.work"))
        words = allocate(control_bytes(threads)).view(np.int64)
        self._shared = {"control": words[:CONTROL_WORDS], "members": words[CONTROL_WORDS:].reshape(threads, -1)}
        for member in self._shared["members"]:
            member[LOCK] = lock = _new_lock()
            _take_lock(lock, 0)
        self._threads = threads
        self._scratch = allocate(scratch_bytes)
        workers: list[threading.Thread] = []
        self.close = weakref.finalize(
            self, _dismiss, library.function(isa, variant("crew.dismiss")), self._shared, workers
        )
        for member in range(1, threads):
            operands = {**self._shared, "scratch": allocate(scratch_bytes), "tape": None}
            worker = threading.Thread(
                None, self._work, f"deltaloom-cpu-{member}", (member, threads), operands, daemon=True
            )
            worker.start()
            workers.append(worker)

    def run(self, tape: NDArray[np.int64]) -> None:
        self._work(0, self._threads, scratch=self._scratch, tape=tape, **self._shared)


def _dismiss(dismiss: Function, shared: dict[str, NDArray[np.int64]], workers: list[threading.Thread]) -> None:
    dismiss(0, len(shared["members"]), **shared)
    for worker in workers:
        worker.join()
    for lock in shared["members"][:, LOCK].tolist():
        _free_lock(lock)
