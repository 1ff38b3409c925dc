"""The GPU back end: WGSL shaders, run by wgpu on Vulkan, or on Metal where that is all there is."""

from importlib.util import find_spec

from deltaloom.errors import DeviceError

if not find_spec("wgpu"):
    raise DeviceError('the GPU back end needs wgpu; install it with: pip install "deltaloom[gpu]"')
