"""A config.json with no weights beside it, as the tensors that its model would have."""

from pathlib import Path

import numpy as np

from deltaloom.errors import ModelError
from deltaloom.formats.architectures import Stored
from deltaloom.formats.dtypes import BF16, F16, F32, DType
from deltaloom.formats.fields import Fields
from deltaloom.formats.hf_config import read_config
from deltaloom.formats.quantize import quantize_network
from deltaloom.formats.spec import LayerKind, ModelSpec
from deltaloom.formats.tensor import Tensor
from deltaloom.options import Quant

_DTYPES = {"bfloat16": BF16, "float16": F16, "float32": F32}
_MOST_BYTES = 1 << 20  # A real config takes a few thousand.

Shapes = dict[str, tuple[int, ...]]


def is_config(path: Path) -> bool:
    """Whether this is a small file that starts as a JSON object does, whatever its name."""
    try:
        return path.is_file() and path.stat().st_size <= _MOST_BYTES and path.read_bytes().lstrip().startswith(b"{")
    except OSError:
        return False


def read_bare_config(path: Path, quant: Quant | None = None) -> tuple[ModelSpec, dict[str, Tensor]]:
    """The tensors are canonical and read as zeros. Matrices have the config's dtype, unless `quant` is given."""
    outer = Fields.load(path)
    config = read_config(outer)
    spec, known = config.spec, {**config.architecture.tensors, **config.architecture.layer_tensors}
    dtype = _dtype(config.text, outer)
    tensors = {"rope_frequencies": config.rope_frequencies}
    scopes = {"": _outer_shapes(spec)} | {
        f"layers.{i}.": _layer_shapes(spec, kind) for i, kind in enumerate(spec.layers)
    }
    for prefix, shapes in scopes.items():
        tensors |= {prefix + name: _zeros(known[name], dtype, shape) for name, shape in shapes.items()}
    return spec, quantize_network(spec, tensors, quant) if quant else tensors


def _dtype(*levels: Fields) -> DType:
    names = [level.get(key, str) for level in levels for key in ("dtype", "torch_dtype") if key in level]
    if names and names[0] not in _DTYPES:
        raise ModelError(f"{levels[0].source}: the dtype {names[0]!r} is not supported; {', '.join(_DTYPES)} are")
    return _DTYPES[names[0]] if names else BF16


def _zeros(stored: Stored, matrix_type: DType, shape: tuple[int, ...]) -> Tensor:
    dtype = matrix_type if stored.matrix else F32
    return Tensor(
        stored.hf, dtype, shape, lambda start, stop: np.zeros((stop - start, dtype.size(shape[-1])), np.uint8)
    )


def _outer_shapes(spec: ModelSpec) -> Shapes:
    tables = ["embed_tokens"] if spec.tied_head else ["embed_tokens", "lm_head"]
    return {"norm": (spec.hidden,), **dict.fromkeys(tables, (spec.vocab, spec.hidden))}


def _layer_shapes(spec: ModelSpec, kind: LayerKind) -> Shapes:
    return (_gdn_shapes(spec) if kind == "gdn" else _attention_shapes(spec)) | {
        "input_layernorm": (spec.hidden,),
        "post_attention_layernorm": (spec.hidden,),
        "mlp.gate_proj": (spec.intermediate, spec.hidden),
        "mlp.up_proj": (spec.intermediate, spec.hidden),
        "mlp.down_proj": (spec.hidden, spec.intermediate),
    }


def _attention_shapes(spec: ModelSpec) -> Shapes:
    attention = spec.attention
    queries, kv = attention.heads * attention.head_dim, attention.kv_heads * attention.head_dim
    norms = ["self_attn.q_norm", "self_attn.k_norm"] if attention.normed else []
    return {
        "self_attn.q_proj": (queries * (1 + attention.gated), spec.hidden),
        "self_attn.k_proj": (kv, spec.hidden),
        "self_attn.v_proj": (kv, spec.hidden),
        "self_attn.o_proj": (spec.hidden, queries),
        **dict.fromkeys(norms, (attention.head_dim,)),
    }


def _gdn_shapes(spec: ModelSpec) -> Shapes:
    assert spec.gdn
    heads, values = spec.gdn.value_heads, spec.gdn.value_heads * spec.gdn.value_dim
    channels = 2 * spec.gdn.key_heads * spec.gdn.key_dim + values
    return {
        "linear_attn.in_proj_qkv": (channels, spec.hidden),
        "linear_attn.in_proj_z": (values, spec.hidden),
        "linear_attn.in_proj_a": (heads, spec.hidden),
        "linear_attn.in_proj_b": (heads, spec.hidden),
        "linear_attn.out_proj": (spec.hidden, values),
        "linear_attn.conv1d": (channels, spec.gdn.conv_taps),
        "linear_attn.decay_rate": (heads,),
        "linear_attn.dt_bias": (heads,),
        "linear_attn.norm": (spec.gdn.value_dim,),
    }
