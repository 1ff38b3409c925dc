"""A config.json with no weights beside it, as the tensors that its model would have."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from deltaloom.errors import ModelError
from deltaloom.formats.dtypes import BF16, F16, F32, Q8_0, DType
from deltaloom.formats.fields import Fields
from deltaloom.formats.hf.config import MOST_CONFIG_BYTES, load_config, read_config
from deltaloom.formats.quantize import quantize_network
from deltaloom.formats.shapes import layer_shapes, mtp_shapes, outer_shapes
from deltaloom.formats.spec import ModelSpec
from deltaloom.formats.tensor import Tensor
from deltaloom.options import Quant

_DTYPES = {"bfloat16": BF16, "float16": F16, "float32": F32}
_FP8_MATRICES = ("_proj", "in_proj_qkv", "in_proj_z")  # An estimate: only the checkpoint says which are.


def is_config(path: Path) -> bool:
    """Whether this is a small file that starts as a JSON object does, whatever its name."""
    try:
        return (
            path.is_file() and path.stat().st_size <= MOST_CONFIG_BYTES and path.read_bytes().lstrip().startswith(b"{")
        )
    except OSError:
        return False


def read_bare_config(path: Path, quant: Quant | None = None) -> tuple[ModelSpec, dict[str, Tensor]]:
    """The tensors are canonical and read as zeros. Matrices have the config's dtype, unless `quant` is given."""
    outer = load_config(path)
    config = read_config(outer)
    spec, architecture = config.spec, config.architecture
    dtype = _dtype(config.text, outer)
    scopes = {"": (architecture.tensors, outer_shapes(spec))}
    for index, kind in enumerate(spec.layers):
        scopes[f"layers.{index}."] = architecture.layer_tensors[kind], layer_shapes(spec, kind)
    if architecture.mtp_tensors and config.text.values.get("mtp_num_hidden_layers"):
        spec = replace(spec, mtp=True)
        scopes[f"layers.{len(spec.layers)}."] = architecture.mtp_tensors, mtp_shapes(spec)
    tensors = {"rope_frequencies": config.rope_frequencies}
    for prefix, (table, shapes) in scopes.items():
        for name, shape in shapes.items():
            was_fp8 = config.fp8_block and not quant and name.endswith(_FP8_MATRICES) and shape[-1] % Q8_0.block == 0
            if name in table and not table[name].matrix:
                tensors[prefix + name] = _zeros(name, F32, shape)
            else:
                tensors[prefix + name] = _zeros(name, Q8_0 if was_fp8 else dtype, shape)
    return spec, quantize_network(spec, tensors, quant) if quant else tensors


def _dtype(*levels: Fields) -> DType:
    names = [level.get(key, str) for level in levels for key in ("dtype", "torch_dtype") if key in level]
    if names and names[0] not in _DTYPES:
        raise ModelError(f"{levels[0].source}: the dtype {names[0]!r} is not supported; {', '.join(_DTYPES)} are")
    return _DTYPES[names[0]] if names else BF16


def _zeros(name: str, dtype: DType, shape: tuple[int, ...]) -> Tensor:
    return Tensor(name, dtype, shape, lambda start, stop: np.zeros((stop - start, dtype.size(shape[-1])), np.uint8))
