"""The GPU back end: WGSL shaders, run by wgpu on Vulkan, or on Metal where that is all there is."""

from importlib import import_module

from deltaloom.errors import DeviceError

_INSTALL = 'install the gpu extra; in a clone: pip install ".[gpu]"'

try:
    import_module("wgpu.backends.wgpu_native.extras")
    _version = import_module("wgpu").version_info
except Exception as error:  # Loading a native library fails in many ways.
    raise DeviceError(f"the GPU back end needs wgpu, which did not load ({error}); {_INSTALL}") from error
if _version < (0, 33):
    raise DeviceError(f"the GPU back end needs a newer wgpu; {_INSTALL}")
