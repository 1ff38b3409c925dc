"""Which of the machine's GPUs to use, found without opening any."""

import logging
import os
from contextlib import suppress
from functools import cache
from typing import Any

import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from deltaloom.errors import DeviceError

BACKENDS = "Vulkan", "Metal"
PREFERENCE = "DiscreteGPU", "IntegratedGPU", "Unknown", "CPU"
NO_DRIVER = (
    "no GPU was found; install its Vulkan driver and the loader "
    "(on Debian and Ubuntu: libvulkan1, with mesa-vulkan-drivers or NVIDIA's driver)"
)


def is_software(adapter: Any) -> bool:
    return bool(adapter.info["adapter_type"] == "CPU")


@cache
def best_adapter() -> Any:
    logging.getLogger("wgpu").setLevel(logging.ERROR)  # It warns of windows and displays, which we never use.
    if "XDG_RUNTIME_DIR" not in os.environ:  # Mesa would look for the desktop's GPU, and print errors on finding none.
        os.environ.setdefault("NODEVICE_SELECT", "1")
    with suppress(RuntimeError):  # Another user of wgpu in this process came first.
        set_instance_extras(backends=BACKENDS, flags=["Empty"])
    adapters = [found for found in wgpu.gpu.enumerate_adapters_sync() if found.info["backend_type"] in BACKENDS]
    if not adapters:
        raise DeviceError(NO_DRIVER)
    return min(adapters, key=lambda adapter: PREFERENCE.index(adapter.info["adapter_type"]))
