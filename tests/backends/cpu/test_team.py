import ctypes
import ctypes.util
import gc
import os
import platform
import sys
import threading
import time
from contextlib import closing

import numpy as np
import pytest

from deltaloom.backends.step import write_batch
from deltaloom.errors import PlanError
from deltaloom.plan import kernels as op
from tests.backends import cases
from tests.backends.harness import Net, apply, assert_same_bits, on_cpu, single_chunks

CPU = on_cpu("host")
CROWD = min(2 * (os.cpu_count() or 1) + 1, 17)
ROUND_UP = {"x86_64": 0x800, "aarch64": 0x400000, "arm64": 0x400000}.get(platform.machine())


def doublings(batches):
    """Eight stages of two steps each, which together multiply the input by 256."""
    net = Net(batches)
    x = other = net.input(16)
    for _ in range(7):
        x, other = net(op.ADD, x=x, other=other), net(op.ADD, x=other, other=x)
    net(op.ADD, "y", x=x, other=other)
    return net


def running(threads):
    net = doublings(single_chunks(9))
    program = net.load(CPU, threads)
    program.run(extent := write_batch(program, net.batches[0]))
    return program, extent


def test_thousands_of_tiny_steps_lose_no_item_with_more_threads_than_cores():
    net = doublings(single_chunks(9))
    with closing(net.load(CPU, CROWD)) as program:
        extents = [write_batch(program, batch) for batch in single_chunks(1, 2, 9, 3, 1, 7)]
        for step in range(4000):
            extent = extents[step % len(extents)]
            program.view("input0")[:] = step
            if step % 50 == 0:
                time.sleep(0.001)  # Long enough for the team to fall asleep.
            program.run(extent)
            assert (program.view("y")[: extent.rows] == 256 * step).all()


def test_attention_merges_its_segments_in_order_with_more_threads_than_cores():
    net = cases.case(cases.attention, cases.ragged((2000, *[1] * 20), (700, *[2] * 20)), 1, 2, 32).net()
    assert_same_bits(net.run(CPU, CROWD)["y"], net.run(CPU, 1)["y"])


def members():
    return {thread for thread in threading.enumerate() if thread.name.startswith("deltaloom-cpu")}


@pytest.mark.skipif(not hasattr(time, "pthread_getcpuclockid"), reason="needs a clock for each thread")
def test_an_idle_team_uses_no_cpu():
    before = members()
    program, _ = running(4)
    with closing(program):
        clocks = [time.pthread_getcpuclockid(member.ident) for member in members() - before]
        used = sum(map(time.clock_gettime, clocks))
        time.sleep(0.3)
        assert len(clocks) == 3
        assert sum(map(time.clock_gettime, clocks)) - used < 0.02  # Each may still have 100 us to spin.


@pytest.mark.parametrize("ending", ["close", "drop"])
@pytest.mark.parametrize("pause", [0, 0.02], ids=["spinning", "asleep"])
def test_a_finished_program_leaves_no_threads(ending, pause):
    before = members()
    program, _ = running(4)
    assert len(team := members() - before) == 3
    time.sleep(pause)
    if ending == "close":
        program.close()
    else:
        del program
        gc.collect()
    assert not any(member.is_alive() for member in team)


def test_a_closed_program_refuses_to_run_and_its_last_results_stay_readable():
    program, extent = running(2)
    program.view("input0")[:] = 1
    program.run(extent)
    y = program.view("y")
    program.close()
    program.close()
    with pytest.raises(PlanError, match="closed"):
        program.run(extent)
    assert (y[: extent.rows] == 256).all()


@pytest.mark.skipif(not ROUND_UP, reason="needs a processor whose floating-point mode the team sets")
def test_kernels_flush_denormals_and_the_caller_keeps_them():
    tiny = np.full((40, 16), 1e-40, np.float32)
    y = apply(CPU, op.ADD, x=tiny, other=tiny)
    assert not y.view(np.uint32).any()
    assert (tiny + tiny).view(np.uint32).all()


@pytest.mark.skipif(not ROUND_UP or sys.platform == "win32", reason="needs the C library's rounding modes")
def test_the_callers_rounding_mode_neither_reaches_a_kernel_nor_is_lost():
    maths = ctypes.CDLL(ctypes.util.find_library("m"))
    ones = np.ones((40, 16), np.float32)
    small = ones * np.float32(1e-10)
    apply(CPU, op.ADD, x=ones, other=small)
    assert maths.fesetround(ROUND_UP) == 0
    try:
        kernels, callers = apply(CPU, op.ADD, x=ones, other=small), ones + small
    finally:
        maths.fesetround(0)
    assert (kernels == 1).all()
    assert (callers > 1).all()
