"""Quantises float weights as they are read, and chooses a type for each."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import get_args

import numpy as np

from deltaloom.errors import ModelError
from deltaloom.formats.dtypes import FLOAT_TYPES, Q4_K, Q5_0, Q6_K, Q8_0, DType
from deltaloom.formats.encoders import ENCODERS
from deltaloom.formats.packing import Bytes
from deltaloom.formats.spec import ModelSpec
from deltaloom.formats.tensor import Tensor
from deltaloom.options import Quant

QUANTS: tuple[Quant, ...] = get_args(Quant)

_CHUNK_ELEMENTS = 1 << 17  # Small enough for an encoder's temporaries to stay in cache; smaller is mostly overhead.
_NARROW_FALLBACK = {Q4_K: Q5_0, Q6_K: Q8_0}
_KEPT_FLOAT = ("conv1d", "mlp.router", "mlp.shared_gate")  # All small, and a router's error changes the experts chosen.


def quantize(tensor: Tensor, dtype: DType) -> Tensor:
    """A float tensor as ggml blocks. Each row's bytes depend on that row alone."""
    if tensor.dtype not in FLOAT_TYPES:
        raise ModelError(f"tensor {tensor.origin} is {tensor.dtype}, and only float weights can be quantised")
    width = tensor.shape[-1]
    if width % dtype.block:
        raise ModelError(
            f"tensor {tensor.origin} has rows of {width}, which {dtype} blocks of {dtype.block} cannot fill"
        )

    def encode(start: int, stop: int) -> Bytes:
        values = tensor.floats(start, stop)
        try:
            with np.errstate(over="raise", invalid="raise"):
                if not np.isfinite(values).all():
                    raise FloatingPointError
                return ENCODERS[dtype](values.reshape(-1, dtype.block))
        except FloatingPointError as error:
            raise ModelError(f"tensor {tensor.origin} holds NaN, or values too large for {dtype}") from error

    return recoded(tensor, dtype, encode)


def recoded(tensor: Tensor, dtype: DType, encode: Callable[[int, int], Bytes], chunk: int = _CHUNK_ELEMENTS) -> Tensor:
    """The tensor in another type, whose blocks `encode` gives for rows [start, stop): about `chunk` weights at once."""
    step, row_bytes = max(chunk // tensor.shape[-1], 1), dtype.size(tensor.shape[-1])

    def read(start: int, stop: int) -> Bytes:
        stored = np.empty((stop - start, row_bytes), np.uint8)
        for first in range(start, stop, step):
            stored[first - start : first - start + step] = encode(first, min(first + step, stop)).reshape(-1, row_bytes)
        return stored

    return replace(tensor, dtype=dtype, read=read)


def quantize_network(spec: ModelSpec, tensors: Mapping[str, Tensor], quant: Quant) -> dict[str, Tensor]:
    """Quantises the float matrices. Those that are quantised already are left alone: doing it twice adds the errors."""
    if kept := sum(tensor.dtype not in FLOAT_TYPES for tensor in tensors.values()):
        logging.getLogger(__name__).warning(
            "%s does not apply to the %d tensors that are quantised already", quant, kept
        )
    quantized = dict(tensors)
    for name, tensor in tensors.items():
        if len(tensor.shape) == 2 and tensor.dtype in FLOAT_TYPES and not name.endswith(_KEPT_FLOAT):
            dtype = _chosen_type(spec, name, quant)
            if tensor.shape[1] % dtype.block:
                dtype = _NARROW_FALLBACK.get(dtype, dtype)
            if tensor.shape[1] % dtype.block == 0:
                quantized[name] = quantize(tensor, dtype)
    return quantized


def _chosen_type(spec: ModelSpec, name: str, quant: Quant) -> DType:
    # The GDN gates are tiny, and an error in them compounds along the sequence.
    if quant == "q8" or name.endswith(("in_proj_a", "in_proj_b")):
        return Q8_0
    if (
        quant == "q6"
        or name == ("embed_tokens" if spec.tied_head else "lm_head")
        or name.endswith(("v_proj", ".lm_head"))
    ):
        return Q6_K
    if name.endswith(("down_proj", "in_proj_qkv")) and _sensitive(int(name.split(".")[1]), len(spec.layers)):
        return Q6_K
    return Q4_K


def _sensitive(layer: int, layers: int) -> bool:
    """The layers that get more bits in a Q4_K_M file: the first and last eighths, and every third between."""
    return not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2
