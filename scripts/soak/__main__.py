"""Soaks a server with chats, tools, grammars, adapters, edits and disconnects. Exits with 1 if a check fails.

python -m scripts.soak --minutes 5                         # with no faults
sudo python -m scripts.soak --faults /sys/fs/cgroup        # 30 minutes, with kills, a full disk and a memory cap

docs/serving.md lists the checks. Linux only.
"""

import json
import multiprocessing
import random
import signal
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

from deltaloom.bench.client import free_port
from deltaloom.bench.launch import as_flags
from deltaloom.cli.arguments import with_option_groups
from deltaloom.errors import OptionError
from deltaloom.options import EngineOptions
from deltaloom.options.checks import check_options
from scripts.adapter_cost import write_seeded
from scripts.soak.crowd import Seen, run_crowd
from scripts.soak.hardship import DISK_BYTES, Disk, memory_cap, small_disk
from scripts.soak.watch import Watch

TIGHT = {"context": 4096, "slots": 8, "memory": "285M"}  # For the demo model: too few pages for all its slots.
KILLS = [signal.SIGKILL, signal.SIGKILL, signal.SIGTERM] * 4
FULL_SPELLS = 4
FLAT = 0.01  # Of the announced figure: the most that memory may grow from a server's second quarter to its last.
HEALTH_SECONDS = 0.1
KINDS = {"tool call", "tool result", "grammar", "adapter", "edit", "logprobs"}

Faults = Annotated[Path | None, typer.Option(help="Run with faults. It names a memory cgroup to make the cap in.")]


def endure(watch: Watch, disk: Disk, deadline: float, dice: random.Random) -> None:
    """The kills come in the first third, so that one server lives long enough to show a leak."""
    gap = (deadline - time.monotonic()) / 3 / len(KILLS)
    for count, number in enumerate(KILLS):
        watch.during(dice.uniform(0.5, 1.5) * gap, disk.fill if count % 4 == 3 else disk.empty)
        watch.restart(number)
        disk.damage(dice)
    spell = (deadline - time.monotonic()) / FULL_SPELLS
    for _ in range(FULL_SPELLS):
        watch.during(spell / 3, disk.fill)
        disk.damage(dice)
        watch.during(2 * spell / 3, disk.empty)


def judge(watch: Watch, seen: Seen, *, faults: bool) -> dict[str, Any]:
    """Stops the server, which should be idle."""
    metric = watch.server.metric
    announced, cached = metric("memory_announced_bytes"), metric("cached_tokens_total") / metric("prompt_tokens_total")
    held = metric("queue_bytes") + metric("requests_running") + metric("requests_waiting")
    watch.stop(signal.SIGTERM)
    unexcused = [cause for start, end, cause in seen.failures if not watch.was_out(start, end)]
    count = len(watch.own_bytes)
    quarters = [median(watch.own_bytes[count * at // 4 : count * (at + 1) // 4]) for at in range(4)]
    checks = {
        "answers": not seen.outcomes["different"] and seen.equal_kinds.keys() == KINDS,
        "no_failure_outside_kills": not unexcused and "traceback" not in watch.symptoms,
        "memory_within": watch.peak_bytes <= announced,
        "memory_flat": quarters[3] - quarters[1] <= FLAT * announced,
        "queue_emptied": not held,
    }
    if faults:
        checks["faults_struck"] = watch.symptoms >= {"full disk", "damaged file"} and bool(seen.failures)
    else:
        checks["health"] = max(watch.health_seconds) <= HEALTH_SECONDS
    return {
        "requests": seen.outcomes,
        "equal_by_kind": seen.equal_kinds,
        "cold_turns": seen.cold_turns,
        "cached_share": cached,
        "restarts": len(watch.outages),
        "failures_outside_kills": {"count": len(unexcused), "first": unexcused[:5]},
        "health_ms": {"median": 1000 * median(watch.health_seconds), "longest": 1000 * max(watch.health_seconds)},
        "memory_bytes": {"announced": announced, "peak": watch.peak_bytes, "own_by_quarter": quarters},
        "passed": checks,
    }


@with_option_groups
def main(
    model: str = "demo",
    minutes: float = 30,
    clients: int = 200,
    seed: int = 0,
    faults: Faults = None,
    *,
    engine: EngineOptions,
) -> None:
    with ExitStack() as stack:
        scratch, port = Path(stack.enter_context(TemporaryDirectory())), free_port()
        adapters = {scratch / f"rank{rank}": rank for rank in (4, 16)}
        for folder, rank in adapters.items():
            folder.mkdir()
            write_seeded(folder, model, rank)
        engine, capped = check_options(EngineOptions, TIGHT | engine, OptionError) | {"adapter": list(adapters)}, []
        if faults:
            disk = stack.enter_context(small_disk(scratch))
            engine |= {"cache_dir": disk.cache, "cache_size": DISK_BYTES // 2}
            capped = stack.enter_context(memory_cap(faults, engine["memory"]))
        command = [*capped, sys.executable, "-m", "deltaloom", "serve", model, f"--port={port}", *as_flags(engine)]
        # The clients have a process of their own, so that their work is not in the times of /health.
        pool = stack.enter_context(multiprocessing.get_context("spawn").Pool(1))
        watch = stack.enter_context(closing(Watch(command, port)))
        watch.start()
        deadline = time.monotonic() + 60 * minutes
        crowd = pool.apply_async(run_crowd, (model, engine, port, deadline, clients, seed))
        if faults:
            endure(watch, disk, deadline, random.Random(seed))
        watch.during(deadline - time.monotonic())
        seen = crowd.get()
        time.sleep(1)  # For the last who left.
        report = judge(watch, seen, faults=bool(faults))
    print(json.dumps(report, indent=1))
    sys.exit(not all(report["passed"].values()))


if __name__ == "__main__":
    typer.run(main)
