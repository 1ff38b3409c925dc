"""A container's tensors under our names, with fused matrices taken apart and separate experts stacked."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from deltaloom.formats.architectures import Architecture, Stored
from deltaloom.formats.dtypes import I32
from deltaloom.formats.rows import stacked, unwoven
from deltaloom.formats.spec import ModelSpec
from deltaloom.formats.stored import Listed, as_floats
from deltaloom.formats.tensor import Tensor

Container = Literal["hf", "gguf"]
Scope = Iterable[tuple[str, Listed]]  # A layer's tensors, or those outside the layers, each with its name there.

_ONE_EXPERT = re.compile(r"mlp\.experts\.([0-9]{1,6})\.((?:gate|up|down)_proj)\.weight")


def read_trunk(
    scopes: Mapping[int | None, Scope], architecture: Architecture, container: Container, spec: ModelSpec
) -> dict[str, Tensor]:
    """`scopes` is keyed by layer, and by None for the rest."""
    tensors = read_scope(scopes.get(None, ()), architecture.tensors, container, spec)
    for index, kind in enumerate(spec.layers):
        layer = read_scope(scopes.get(index, ()), architecture.layer_tensors[kind], container, spec)
        tensors |= {f"layers.{index}.{name}": tensor for name, tensor in layer.items()}
    return tensors


def read_scope(scope: Scope, table: Mapping[str, Stored], container: Container, spec: ModelSpec) -> dict[str, Tensor]:
    """Refuses a tensor that `table` does not name. Writers differ on the suffix `.weight`, so it is ignored."""
    names = {getattr(stored, container).removesuffix(".weight"): name for name, stored in table.items()}
    experts: dict[str, list[tuple[int, Listed]]] = defaultdict(list)
    tensors: dict[str, Tensor] = {}

    def add(name: str, tensor: Tensor, listed: Listed) -> None:
        if name in tensors:
            raise listed.error(f"gives {name} twice")
        tensors[name] = _converted(name, tensor, table[name], container, spec)

    for local_name, listed in scope:
        if name := names.get(local_name.removesuffix(".weight")):
            for part, tensor in _parts(name, listed, spec).items():
                add(part, tensor, listed)
        elif (expert := _ONE_EXPERT.fullmatch(local_name)) and f"mlp.experts.{expert[2]}" in table:
            experts[f"mlp.experts.{expert[2]}"].append((int(expert[1]), listed))
        else:
            raise listed.error(f"is not supported in a {spec.architecture} model")
    for name, numbered in experts.items():
        add(name, _stacked_experts(sorted(numbered, key=lambda pair: pair[0]), spec), numbered[0][1])
    return tensors


def _parts(name: str, listed: Listed, spec: ModelSpec) -> dict[str, Tensor]:
    """The matrices that a fused tensor holds. Any other is its own only part."""
    tensor, attention, gdn, moe = listed.tensor(), spec.attention, spec.gdn, spec.moe

    def split(turns: int, *counts: int) -> list[Tensor]:
        if tensor.rows != turns * sum(counts):
            raise listed.error(f"has shape {list(tensor.shape)}: not {turns * sum(counts)} rows")
        return unwoven(tensor, counts)

    if name == "self_attn.qkv_proj":
        keys = attention.kv_heads * attention.head_dim
        q, k, v = split(1, attention.heads * attention.head_dim * (1 + attention.gated), keys, keys)
        return {"self_attn.q_proj": q, "self_attn.k_proj": k, "self_attn.v_proj": v}
    if gdn and name == "linear_attn.in_proj_qkvz":
        values = gdn.value_heads // gdn.key_heads * gdn.value_dim
        *qkv, z = split(gdn.key_heads, gdn.key_dim, gdn.key_dim, values, values)
        return {"linear_attn.in_proj_qkv": stacked(qkv), "linear_attn.in_proj_z": z}
    if gdn and name == "linear_attn.in_proj_ba":
        heads = gdn.value_heads // gdn.key_heads
        b, a = split(gdn.key_heads, heads, heads)
        return {"linear_attn.in_proj_b": b, "linear_attn.in_proj_a": a}
    if moe and name == "mlp.experts.gate_up_proj":
        gate, up = split(moe.experts, moe.intermediate, moe.intermediate)
        return {"mlp.experts.gate_proj": gate, "mlp.experts.up_proj": up}
    return {name: tensor}


def part_rows(name: str, rows: int, spec: ModelSpec) -> dict[str, NDArray[np.int32]]:
    """Which rows of a tensor make each of its parts. Taking apart a column of row numbers tells."""
    column = np.arange(rows, dtype=np.int32)[:, None].view(np.uint8)
    numbers = Tensor(name, I32, (rows, 1), lambda start, stop: column[start:stop])
    parts = _parts(name, Listed(Path(), name, lambda: numbers), spec)
    return {part: tensor.read(0, tensor.rows).view(np.int32).ravel() for part, tensor in parts.items()}


def _stacked_experts(numbered: list[tuple[int, Listed]], spec: ModelSpec) -> Tensor:
    assert spec.moe
    if [index for index, _ in numbered] != list(range(spec.moe.experts)):
        raise numbered[0][1].error(f"is one of {len(numbered)}, which are not experts 0 to {spec.moe.experts - 1}")
    first, *_ = experts = [listed.tensor() for _, listed in numbered]
    for (_, listed), expert in zip(numbered, experts, strict=True):
        if (expert.dtype, expert.shape) != (first.dtype, first.shape):
            raise listed.error(f"is {expert.dtype} of shape {list(expert.shape)}, unlike {first.origin}")
    return stacked(experts)


def _converted(name: str, tensor: Tensor, stored: Stored, container: Container, spec: ModelSpec) -> Tensor:
    if name == "mlp.shared_gate" and len(tensor.shape) == 1:
        return replace(tensor, shape=(1, *tensor.shape))
    if stored.matrix:
        return tensor
    if container == "hf" and name == "linear_attn.decay_rate":
        return as_floats(tensor, lambda log_rate: -np.exp(log_rate))
    tensor = plus_one(tensor) if container == "hf" and stored.zero_centred else as_floats(tensor)
    if name in ("self_attn.q_norm", "self_attn.k_norm") and (gain := spec.attention.rope_gain) != 1:
        # Rope is linear and follows these norms, so scaling their rotary weights is scaling its sines and cosines.
        turned = spec.attention.rotary_dim
        return as_floats(tensor, lambda weight: np.hstack([weight[:, :turned] * np.float32(gain), weight[:, turned:]]))
    return tensor


def plus_one(norm: Tensor) -> Tensor:
    """The multipliers of a zero-centred norm."""
    return as_floats(norm, lambda weight: weight + np.float32(1))
