"""Runs workloads for their rounds, and gathers the report."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from importlib.metadata import version

from llvmlite.binding import get_host_cpu_name

from deltaloom.bench.figures import Figure, summarize
from deltaloom.bench.rig import Rig
from deltaloom.bench.workloads import Workload, find_workload
from deltaloom.errors import OptionError
from deltaloom.machine import peak_memory, processor_name


@dataclass(frozen=True)
class Report:
    model: str
    version: str
    cpu: str
    threads: int
    peer_build: str | None
    workloads: dict[str, list[Figure]]
    skipped: dict[str, str] = field(default_factory=dict)  # The reason for each.


def run_workloads(rig: Rig, names: Sequence[str], rounds: int, tell: Callable[[str], object]) -> Report:
    """`tell` gets a line before each round. No workload starts unless all of them can run, or are to be skipped."""
    chosen = {name: find_workload(name) for name in names}
    for name, workload in chosen.items():
        _check(rig, name, workload)
    skipped = {name: reason for name, workload in chosen.items() if (reason := _reason_to_skip(rig, workload))}
    figures = {name: _run(rig, name, chosen[name], rounds, tell) for name in chosen if name not in skipped}
    peer_build = rig.peer.build if rig.peer else None
    return Report(rig.name, version("deltaloom"), _cpu_name(), rig.threads, peer_build, figures, skipped)


def _check(rig: Rig, name: str, workload: Workload) -> None:
    needed, most = workload.context, rig.checkpoint.spec.max_context
    if needed > most:
        raise OptionError(f"{name} needs a context of {needed}, but {rig.name} has {most}; choose another --workload")
    if needed > rig.longest:
        raise OptionError(f"{name} needs a context of {needed}; raise --context, or choose another --workload")
    if (slots := workload.slots) > (rig.slots or slots):
        raise OptionError(f"{name} needs {slots} slots; raise --slots, or choose another --workload")
    if workload.chat and not rig.has_template:
        raise OptionError(f"{name} needs a chat template, and {rig.name} has none; choose another --workload")


def _reason_to_skip(rig: Rig, workload: Workload) -> str | None:
    if rig.drafter in workload.mtp_with and not rig.checkpoint.spec.mtp:
        return f"{rig.name} has no MTP head"
    if workload.memory and not peak_memory(os.getpid()):
        return "this system does not tell a process's peak memory"
    return None


def _run(rig: Rig, name: str, workload: Workload, rounds: int, tell: Callable[[str], object]) -> list[Figure]:
    count = 1 if workload.memory else rounds
    readings = []
    with closing(workload.rounds(rig)) as each_round:
        for number in range(1, count + 1):
            tell(f"{name}: {'warm-up and ' * (number == 1)}round {number} of {count}")
            readings += next(each_round)
    return summarize(readings)


def _cpu_name() -> str:
    """With LLVM's name for the design, since a virtual machine's CPU may give no more than its maker."""
    return f"{processor_name()} ({get_host_cpu_name()})"
