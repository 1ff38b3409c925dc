"""What this process may use of the machine, and how. Everything that depends on the operating system is here."""

import ctypes
import math
import mmap
import os
import platform
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import psutil

FEW_THREADS = 4  # Up to here, even a core's second thread or a slow core adds more than it costs.
GPU_FILES = "dri/renderD*", "nvidia*", "dxg", "kgsl*", "mali*"  # Under /dev. On Linux, a GPU has one of them.

# What compiled kernels call in the system's libraries. A nap takes a 1, and is as short a sleep as there is.
# The clock takes these integers, and then the address of the two words that it may store.
if sys.platform == "win32":
    NAP, CLOCK, CLOCK_ARGUMENTS = "Sleep", "QueryPerformanceCounter", ()
else:
    NAP, CLOCK, CLOCK_ARGUMENTS = "usleep", "clock_gettime", (time.CLOCK_MONOTONIC,)
VULKAN_LIBRARY = "vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1"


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


def peak_memory(pid: int) -> int | None:
    """The most bytes that have been resident in a process that still lives. Only Linux tells.

    `ru_maxrss` will not do: a child's starts at the peak of its parent.
    """
    found = re.search(r"VmHWM:\s*(\d+) kB", _read(Path(f"/proc/{pid}/status")))
    return int(found[1]) * 1024 if found else None


def processor_name() -> str:
    found = re.search(r"model name\s*: (.+)", _read(Path("/proc/cpuinfo")))
    return found[1].strip() if found else platform.processor() or platform.machine()


def may_have_gpu() -> bool:
    """Answers at once, and loads no driver."""
    return sys.platform != "linux" or any(any(Path("/dev").glob(name)) for name in GPU_FILES)


def clock_units() -> tuple[float, float]:
    """The nanoseconds that one stands for in each of `CLOCK`'s two words."""
    if sys.platform == "win32":
        ticks = ctypes.c_int64()
        ctypes.windll.kernel32.QueryPerformanceFrequency(ctypes.byref(ticks))
        return 1e9 / ticks.value, 0
    return 10**9, 1


def map_memory(nbytes: int, *, huge: bool) -> mmap.mmap:
    """Zeroed memory that becomes resident as it is touched: if `huge`, in huge pages where the system has them."""
    if sys.platform == "win32":
        return mmap.mmap(-1, nbytes)
    block = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    if huge and sys.platform == "linux":
        with suppress(OSError):  # It may have been built without them.
            block.madvise(mmap.MADV_HUGEPAGE)
    return block


def sync(path: Path) -> None:
    """Returns when a file's bytes, or a folder's names, would outlast a power cut."""
    if sys.platform == "win32" and path.is_dir():  # It cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def allow_open_files(count: int) -> None:
    """Raises this process's limit on files and sockets towards `count`. It is often 1,024, and 256 on macOS."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:  # No limit reads as -1, or as a huge number.
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 <= hard < count else count, hard))


def allow_restart(listener: socket.socket) -> None:
    """Lets a socket take a port that a server has just left."""
    if sys.platform != "win32":  # It allows that anyway, and this would let two servers share the port.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)


@contextmanager
def children_outlast_sigterm() -> Iterator[None]:
    """systemd signals all of a service's processes at once. Those started here go on while their parent drains."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # They inherit it.
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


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
