"""Keeps a server on one port, stops it and starts it again, and notes its health and its memory."""

import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import psutil

from deltaloom.bench.processes import spawn
from deltaloom.bench.served import OurServer

POLL_SECONDS = 0.05
SAMPLE_SECONDS = 1
SYMPTOMS = {"full disk": b"No space left", "damaged file": b"checksum is wrong", "traceback": b'  File "'}


@dataclass
class Watch:
    command: Sequence[object]
    port: int
    outages: list[tuple[float, float]] = field(default_factory=list)
    health_seconds: list[float] = field(default_factory=list)
    # Of the server that runs now, from its start. Pages of files are left out: the kernel drops them as it likes.
    own_bytes: list[int] = field(default_factory=list)
    peak_bytes: int = 0
    symptoms: set[str] = field(default_factory=set)  # Those that any server has logged.
    _running: ExitStack = field(default_factory=ExitStack)

    def start(self) -> None:
        child = self._running.enter_context(spawn("deltaloom serve", self.command, piped=False))
        self.server, self.own_bytes = OurServer(child, self.port), []
        self.server.wait_until_ready()

    def stop(self, number: signal.Signals) -> None:
        """Raises if the server has died by itself, or does not end well on SIGTERM."""
        child = self.server.child
        with self._running:
            if not (peak := child.peak_memory()):
                raise child.failure("died")
            self.peak_bytes = max(self.peak_bytes, peak)
            child.process.send_signal(number)
            if child.process.wait() and number == signal.SIGTERM:
                raise child.failure("did not end well")
            child.log.seek(0)
            log = child.log.read()
        self.symptoms |= {symptom for symptom, words in SYMPTOMS.items() if words in log}

    def restart(self, number: signal.Signals) -> None:
        began = time.monotonic()
        self.stop(number)
        self.start()
        self.outages.append((began, time.monotonic()))

    def close(self) -> None:
        self._running.close()

    def during(self, seconds: float, each_second: Callable[[], object] = lambda: None) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            each_second()
            memory = psutil.Process(self.server.child.process.pid).memory_info()
            self.own_bytes.append(memory.rss - memory.shared)
            sample_end = min(time.monotonic() + SAMPLE_SECONDS, end)
            while (start := time.monotonic()) < sample_end:
                self.server.get("/health")
                self.health_seconds.append(time.monotonic() - start)
                time.sleep(POLL_SECONDS)

    def was_out(self, start: float, end: float) -> bool:
        return any(began <= end and start <= ended for began, ended in self.outages)
