import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from deltaloom import machine
from deltaloom.machine import free_memory, usable_cores


@pytest.fixture
def root(tmp_path, monkeypatch):
    """Makes a file system root with these cgroup files, on a machine of 16 cores."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)

    def make(membership, files):
        paths = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in paths.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return make


def test_v2_limits_of_an_ancestor_count(root):
    own = {"a/b/cpu.max": "max 100000", "a/b/memory.max": "max"}
    parent = {"a/cpu.max": "250000 100000", "a/memory.max": "9000", "a/memory.stat": "anon 1000\nfile 7000"}
    folder = root("0::/a/b\n", own | parent)
    assert (usable_cores(folder), free_memory(folder)) == (3, 8000)


def test_v1_limits_count(root):
    cpu = {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}
    memory = {"memory/job/memory.limit_in_bytes": "9000", "memory/job/memory.stat": "total_rss 2000"}
    folder = root("2:cpu,cpuacct:/docker/x\n1:memory:/job\n", cpu | memory)
    assert (usable_cores(folder), free_memory(folder)) == (1, 7000)


def test_without_a_quota_the_affinity_decides(root):
    assert usable_cores(root("1:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"})) == 16


@pytest.mark.parametrize(
    ("cores", "threads"),
    [
        ([(2, "")] * 8, 8),
        ([(2, "1024")] * 4 + [(1, "640")] * 8, 12),
        ([(1, "380")] * 8 + [(1, "870")] * 6 + [(1, "1024")] * 2, 8),
        ([(8, "")] * 2, 4),
    ],
    ids=["two threads a core", "efficiency cores", "little cores", "few cores"],
)
def test_there_is_a_thread_for_each_fast_core(tmp_path, root, cores, threads):
    """Each core is its number of hardware threads, and its capacity if the system gives one."""
    first = 0
    for siblings, capacity in cores:
        for number in range(first, first + siblings):
            (folder := tmp_path / f"sys/devices/system/cpu/cpu{number}/topology").mkdir(parents=True)
            (folder / "thread_siblings_list").write_text(f"{first}-{first + siblings - 1}\n")
            if capacity:
                (folder.parent / "cpu_capacity").write_text(f"{capacity}\n")
        first += siblings
    assert usable_cores(root("", {})) == threads


def test_a_mac_leaves_out_its_efficiency_cores(tmp_path, monkeypatch):
    levels = "hw.perflevel0.physicalcpu: 8", "hw.perflevel0.name: Performance"
    levels += "hw.perflevel1.physicalcpu: 4", "hw.perflevel1.name: Efficiency"
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 12)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 12)
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout="\n".join(levels)))
    assert usable_cores(tmp_path) == 8


def test_no_other_module_asks_which_system_this_is():
    asks = re.compile(r"sys\.platform|os\.name|sched_[gs]etaffinity|MADV_|\bfcntl\b|[\"']/(proc|sys|dev)\b")
    package = Path(machine.__file__).parent
    assert [path.name for path in package.rglob("*.py") if asks.search(path.read_text("utf-8"))] == ["machine.py"]


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such limit")
@pytest.mark.parametrize(("before", "after"), [((64, 900), (500, 900)), ((64, 100), (100, 100)), ((700, 900),) * 2])
def test_the_limit_on_open_files_is_raised_as_far_as_is_allowed_and_never_lowered(before, after):
    script = f"setrlimit(RLIMIT_NOFILE, {before}); allow_open_files(500); print(getrlimit(RLIMIT_NOFILE))"
    imports = "from resource import *; from deltaloom.machine import allow_open_files"
    assert subprocess.check_output([sys.executable, "-c", f"{imports}; {script}"], text=True).strip() == str(after)
