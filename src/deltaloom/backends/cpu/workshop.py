"""Compiles kernels in child processes, which share the work and take Numba's memory with them when they end.

`multiprocessing` would run the user's script again in each child, so they are plain subprocesses: each reads pickled
requests from its standard input and answers on its standard output.
"""

import gc
import os
import pickle
import queue
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from deltaloom.backends.cpu.isa import Isa
from deltaloom.backends.cpu.native import Compiled, Variant
from deltaloom.errors import DeltaloomError, OptionError
from deltaloom.progress import Progress

TASK = "Compiling kernels (first use only)"
MOST_PROCESSES = 6
PROCESS_BYTES = 300 << 20  # One that compiles the whole catalogue peaks at 275 MiB.


def build(
    isa: Isa, variants: Sequence[Variant], processes: int, progress: Progress, spare_bytes: int | None = None
) -> dict[str, Compiled]:
    library = {}
    processes = min(processes, MOST_PROCESSES)
    if spare_bytes is not None and not (processes := min(processes, spare_bytes // PROCESS_BYTES)):
        raise OptionError(
            f"the first start compiles kernels, which needs {(PROCESS_BYTES - spare_bytes >> 20) + 1} MiB more memory "
            "than is allowed; start once with more, and later starts will not need it"
        )
    idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()

    def compile_one(variant: Variant) -> Compiled:
        child = idle.get()
        assert child.stdin and child.stdout
        try:
            pickle.dump((isa, variant), child.stdin)
            child.stdin.flush()
            compiled: Compiled = pickle.load(child.stdout)
        except (EOFError, OSError) as error:
            raise DeltaloomError(f"the process that was compiling {variant.kernel} ended early") from error
        finally:
            idle.put(child)
        return compiled

    progress(TASK, 0, len(variants))
    with ExitStack() as stack:
        children = [_start() for _ in range(processes)]
        for child in children:
            stack.callback(child.communicate)
        pool = stack.enter_context(ThreadPoolExecutor(processes))
        for child in children:
            stack.callback(child.kill)
            idle.put(child)
        for variant, compiled in zip(variants, pool.map(compile_one, variants), strict=True):
            library[variant.symbol] = compiled
            progress(TASK, len(library), len(variants))
    return library


def _start() -> subprocess.Popen[bytes]:
    # The user's Numba settings, such as NUMBA_DISABLE_JIT, must not reach code that is kept.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, start_new_session=True)


def _serve() -> None:
    from deltaloom.backends.cpu.compiler import compile_kernel

    gc.set_threshold(50_000)  # At the default, a quarter of the time goes on collecting.
    with suppress(EOFError, BrokenPipeError):  # The parent has gone.
        while True:
            pickle.dump(compile_kernel(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
