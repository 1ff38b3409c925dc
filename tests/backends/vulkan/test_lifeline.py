"""Losses at which wgpu-native panics. Each has a process of its own, which must outlive it and end cleanly."""

import os
import signal
import subprocess
import sys

import pytest

from deltaloom.backends.vulkan.choice import best_adapter, is_software

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="a panic raises no signal there")

REQUESTS = """
from deltaloom import LLM, DeviceError
from deltaloom.backends.vulkan import selftest
from deltaloom.backends.vulkan.device import default_gpu

selftest.require_sound = lambda *_, **__: None
with LLM("demo", device="vulkan", context=128, slots=2, draft="off") as llm:
    gpu = default_gpu()
    {prelude}
    for prompt in "Once", "Twice":
        try:
            llm.generate(prompt, max_tokens=8, ignore_eos=True)
        except DeviceError as error:
            print(llm.status().alive, error)
"""


def run(script, **environment):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=120)


def assert_requests_fail(call, prelude="", **environment):
    done = run(REQUESTS.format(prelude=prelude), **environment)
    assert done.returncode == 0 and f"Error in {call}" in done.stderr, done.stderr
    first, second = done.stdout.splitlines()
    assert "has failed (the device is lost); start again" in first
    assert second.startswith("False the GPU")


def test_a_loss_inside_a_submission_fails_the_requests():
    lose = "submit = gpu.submit; gpu.submit = lambda *commands: (gpu.device.destroy(), submit(*commands))"
    assert_requests_fail("wgpuQueueSubmit", lose)


def test_a_loss_that_the_driver_reports_inside_a_wait_fails_the_requests():
    if not is_software(best_adapter()):
        pytest.skip("it takes a slow device with one of Mesa's drivers")
    assert_requests_fail("wgpuDevicePoll", MESA_VK_MAX_TIMEOUT="1")  # Mesa loses a device that a wait outlasts.


def test_any_other_abort_still_ends_the_process_through_the_earlier_handler():
    no_core = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    done = run(f"{no_core}; import os, deltaloom.backends.vulkan.lifeline; os.abort()", PYTHONFAULTHANDLER="1")
    assert done.returncode == -signal.SIGABRT and "Fatal Python error: Aborted" in done.stderr
