"""Whether `--device auto` has a GPU to try."""

from contextlib import suppress
from importlib.util import find_spec

from deltaloom.errors import DeviceError
from deltaloom.machine import may_have_gpu


def has_real_gpu() -> bool:
    """A software driver does not count. Where there can be no GPU, this loads no library."""
    if find_spec("wgpu") and may_have_gpu():
        with suppress(DeviceError):
            from deltaloom.backends.vulkan.choice import best_adapter, is_software

            return not is_software(best_adapter())
    return False
