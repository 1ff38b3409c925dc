"""What this process may use of the machine. Everything that depends on the operating system is here."""

import math
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

import psutil

FEW_THREADS = 4  # Up to here, even a core's second thread or a slow core adds more than it costs.


def usable_cores(root: Path = Path("/")) -> int:
    """How many threads to compute with: one for each fast core that this process may run on, within its CPU quotas.

    Two threads of one core share its vector units, and a slow core holds up each stage for its last item.
    """
    if hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
        logical, fast = len(allowed), _fast_cores(root, allowed)
    else:
        logical, fast = os.cpu_count() or 1, (psutil.cpu_count(logical=False) or 1) - _apple_efficiency_cores()
    cores = max(fast, min(logical, FEW_THREADS))
    for group in _cgroups(root, "cpu"):
        match _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():
                cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def free_memory(root: Path = Path("/")) -> int:
    """The bytes that can be had without swapping, cut to what its cgroups have left. File caches count as free."""
    free: int = psutil.virtual_memory().available
    for group in _cgroups(root, "memory"):
        match _words(group / "memory.max") or _words(group / "memory.limit_in_bytes"):
            case [limit] if limit.isdigit():
                words = _words(group / "memory.stat")
                held = dict(zip(words[::2], words[1::2], strict=False))
                free = min(free, int(limit) - int(held.get("anon") or held.get("total_rss") or 0))
    return max(free, 0)


def resident_memory() -> int:
    """The bytes that this process holds now."""
    return int(psutil.Process().memory_info().rss)


def _fast_cores(root: Path, allowed: Iterable[int]) -> int:
    """The physical cores with at least half of the best one's capacity. That leaves out ARM's little cores."""
    capacities = {}
    for folder in (root / f"sys/devices/system/cpu/cpu{number}" for number in allowed):
        core = _read(folder / "topology/thread_siblings_list") or folder.name
        capacities[core] = int(_read(folder / "cpu_capacity") or 0)
    best = max(capacities.values())
    return sum(2 * capacity >= best for capacity in capacities.values())


def _apple_efficiency_cores() -> int:
    if sys.platform != "darwin":
        return 0
    lines = subprocess.run(["/usr/sbin/sysctl", "hw"], capture_output=True, text=True).stdout.splitlines()
    facts = dict(line.partition(": ")[::2] for line in lines)
    levels = [key.removesuffix(".name") for key, value in facts.items() if value == "Efficiency"]
    return sum(int(facts[f"{level}.physicalcpu"]) for level in levels)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroups and their ancestors, in cgroup v1 and v2. Only Linux has any."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = PurePosixPath(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / group for group in (own, *own.parents))


def _words(path: Path) -> list[str]:
    return _read(path).split()


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
