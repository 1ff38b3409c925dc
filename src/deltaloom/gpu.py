"""Gated DeltaNet's two recurrent steps, on float32 arrays that stay on the GPU between calls.

They are the one-row case of the shaders that run whole models. A call returns without waiting for the GPU.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from deltaloom.backends.vulkan import shaders
from deltaloom.backends.vulkan.device import Block, default_gpu
from deltaloom.backends.vulkan.launches import THREADS, Batch, Launch, delta_launches, window_launch
from deltaloom.errors import DeviceError, RequestError

__all__ = ["GpuArray", "causal_conv_step", "gated_delta_step", "to_gpu"]

WIDEST_WINDOW = 64  # A thread keeps its channel's window in registers.
MOST_GROUPS = 65_535  # In one dispatch, on every device.
MOST_ELEMENTS = 2**32 - 1  # Shaders index with 32 bits.
_ONE_ROW = Batch(rows=1, outputs=0, sequences=1, splits=0, tentative=False)


@dataclass(frozen=True, eq=False)
class GpuArray:
    """A float32 array in the GPU's memory, which is freed with it."""

    shape: tuple[int, ...]
    block: Block = field(repr=False)

    def numpy(self) -> NDArray[np.float32]:
        """A copy on the host, once all earlier calls are done."""
        return default_gpu().read(self.block, 0, 4 * math.prod(self.shape)).view(np.float32).reshape(self.shape)


Operand = GpuArray | ArrayLike


def to_gpu(values: Operand) -> GpuArray:
    """Copies values to the GPU as float32, unless they are there already."""
    if isinstance(values, GpuArray):
        return values
    floats = np.asarray(values, np.float32)
    if floats.size > MOST_ELEMENTS:
        raise RequestError(f"an array has at most {MOST_ELEMENTS} elements, not {floats.size}")
    return GpuArray(floats.shape, _block_of(floats))


def gated_delta_step(q: Operand, k: Operand, v: Operand, g: Operand, beta: Operand, state: GpuArray) -> GpuArray:
    """One token of the gated delta rule. It updates `state` [heads, K, V] in place, and returns y [heads, V].

    q and k are [heads, K], with q already scaled by 1 / sqrt(K). v is [heads, V]. g, the logarithm of the decay, and
    beta are [heads]. K and V are at most 256, and V is a multiple of 4. For each head:

        S = exp(g) * S;  S += outer(k, beta * (v - k @ S));  y = q @ S
    """
    heads, key_dim, value_dim = _shape_of("state", state, "heads, K, V")
    sizes = {"key_heads": heads, "value_heads": heads, "key_dim": key_dim, "value_dim": value_dim}
    if heads > MOST_GROUPS:
        raise RequestError(f"a state has at most {MOST_GROUPS} heads, not {heads}")
    try:
        (launch,) = delta_launches({**sizes, "tiled": 0, "stash_rows": 0}, rows=1)
    except DeviceError as error:  # Here it is the caller who chose the sizes.
        raise RequestError(str(error)) from None
    ports = {
        "q": _checked("q", q, heads, key_dim),
        "k": _checked("k", k, heads, key_dim),
        "v": _checked("v", v, heads, value_dim),
        "log_decay": _checked("g", g, heads),
        "beta": _checked("beta", beta, heads),
    }
    return _run(launch, ports | {"state": state}, heads, value_dim)


def causal_conv_step(x: Operand, window: GpuArray, weight: Operand) -> GpuArray:
    """One token of the causal depthwise convolution, and SiLU. It returns y [channels].

    `window` [channels, width] drops its oldest column, the first, and takes x [channels] as its last, in place. Then
    y = silu(sum(window * weight, axis=1)), where `weight` is [channels, width] too. The width is at most 64.
    """
    channels, width = _shape_of("window", window, "channels, width")
    if width > WIDEST_WINDOW:
        raise RequestError(f"a window has at most {WIDEST_WINDOW} columns, not {width}")
    if channels > MOST_GROUPS * THREADS:
        raise RequestError(f"a window has at most {MOST_GROUPS * THREADS} channels, not {channels}")
    if weight is window:
        raise RequestError("the window cannot be the weight too")
    sizes = {"channels": channels, "history": width, "taps": width, "stash_rows": 0}
    ports = {"x": _checked("x", x, channels), "weight": _checked("weight", weight, channels, width), "window": window}
    return _run(window_launch({**sizes, "time_stride": 1, "channel_stride": width}), ports, channels)


def _shape_of(name: str, array: object, axes: str) -> tuple[int, ...]:
    if not isinstance(array, GpuArray):
        raise RequestError(f"{name} is updated on the GPU, so it must be a GpuArray; make one with to_gpu")
    if len(array.shape) != len(axes.split()) or not all(array.shape):
        raise RequestError(f"{name} must have the shape [{axes}], not {list(array.shape)}")
    return array.shape


def _checked(name: str, values: Operand, *shape: int) -> GpuArray:
    if (array := to_gpu(values)).shape != shape:
        raise RequestError(f"{name} must have the shape {list(shape)}, not {list(array.shape)}")
    return array


def _block_of(values: NDArray[np.generic]) -> Block:
    block = default_gpu().allocate(values.nbytes)
    default_gpu().write(block, 0, values)
    return block


@cache
def _one_sequence() -> dict[str, Block]:
    """The tables of one row, past position 0 so that its state counts. The shaders have no use for the counts."""
    tables = {"positions": [1], "spans": [0, 1], "sequence_slots": [0], "carries": [0] * 4, "counts": [0] * 4}
    return {name: _block_of(np.array(values, np.int32)) for name, values in tables.items()}


def _run(launch: Launch, ports: Mapping[str, GpuArray], *shape: int) -> GpuArray:
    gpu, tables = default_gpu(), _one_sequence()
    y = GpuArray(shape, gpu.allocate(4 * math.prod(shape)))
    blocks = tables | {port: array.block for port, array in ports.items()} | {"y": y.block}
    kernel = shaders.bind(gpu, launch.shader, launch.settings, blocks, tables["counts"].shards[0])
    gpu.submit(gpu.record([kernel.over(*launch.grid(_ONE_ROW))]))
    return y
