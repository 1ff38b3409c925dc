import os

import pytest

from deltaloom.engine.machine import free_memory, usable_cores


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
