"""Child processes that end with the block that started them."""

import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from tempfile import TemporaryFile
from time import perf_counter
from typing import IO

from deltaloom.errors import DeltaloomError
from deltaloom.machine import peak_memory

LOG_LINES = 5  # Of a child that failed, in the message.

# It ends with its stdin, so that not even a `kill -9` of the benchmark leaves a core burning.
_SPIN = """
import sys, threading
tether = threading.Thread(target=sys.stdin.read, daemon=True)
tether.start()
print(flush=True)
while tether.is_alive():
    sum(range(1_000_000))
"""


class ChildError(DeltaloomError):
    """A program that the benchmark runs did not start, or did not give its result."""


@dataclass(frozen=True)
class Child:
    name: str
    process: subprocess.Popen[bytes]
    log: IO[bytes]

    @property
    def output(self) -> IO[bytes]:
        assert self.process.stdout
        return self.process.stdout

    def log_lines(self) -> list[str]:
        self.log.seek(0)
        return self.log.read().decode(errors="replace").strip().splitlines()

    def failure(self, what: str) -> ChildError:
        """The error for a child that `what`, with the end of its log."""
        status = self.process.poll()
        exited = "" if status is None else f" (exit status {status})"
        return ChildError("\n  ".join([f"{self.name} {what}{exited}", *self.log_lines()[-LOG_LINES:]]))

    def finish(self) -> bytes:
        """All that it prints, once it has ended well."""
        printed = self.output.read()
        if self.process.wait():
            raise self.failure("failed")
        return printed

    def peak_memory(self) -> int | None:
        return peak_memory(self.process.pid)


@contextmanager
def spawn(
    name: str,
    command: Sequence[object],
    *,
    piped: bool = True,
    tethered: bool = False,
    environment: Mapping[str, str] | None = None,
) -> Iterator[Child]:
    """Starts a command, and kills it on leaving. Its stderr goes to the log, as does its stdout unless `piped`.

    Its stdin is empty. If it is `tethered`, reading that waits for as long as this process lives.
    """
    with TemporaryFile("a+b") as log:
        stdin, stdout = subprocess.PIPE if tethered else subprocess.DEVNULL, subprocess.PIPE if piped else log
        try:
            process = subprocess.Popen(list(map(str, command)), stdin=stdin, stdout=stdout, stderr=log, env=environment)
        except OSError as error:
            raise ChildError(f"cannot start {name}: {error.strerror or error}") from None
        with process:
            try:
                yield Child(name, process, log)
            finally:
                process.kill()
                process.wait()


def seconds_to_exit(name: str, command: Sequence[object]) -> float:
    start = perf_counter()
    with spawn(name, command) as child:
        child.finish()
        return perf_counter() - start


@contextmanager
def busy_process() -> Iterator[None]:
    """Keeps one core's worth of other work running."""
    with spawn("the busy process", [sys.executable, "-c", _SPIN], tethered=True) as child:
        if not child.output.readline():
            raise child.failure("did not start")
        yield
