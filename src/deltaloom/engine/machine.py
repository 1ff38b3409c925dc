"""What this process may use of the machine. Everything that depends on the operating system is here."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may run on, cut to its cgroups' CPU quotas."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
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
