"""A GGUF model's tensors, in llama.cpp's layout or Ollama's, as canonical tensors."""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from deltaloom.formats.architecture_terms import Architecture
from deltaloom.formats.architectures import named_in_gguf
from deltaloom.formats.canonical import plus_one, read_scope, read_trunk
from deltaloom.formats.fields import Fields
from deltaloom.formats.gguf.config import ROPE_DIVISORS, read_config
from deltaloom.formats.gguf.parts import Gguf
from deltaloom.formats.mtp import Head, Network, with_optional_head
from deltaloom.formats.spec import AttentionSpec, ModelSpec
from deltaloom.formats.stored import Listed
from deltaloom.formats.tensor import Tensor

_BLOCK = re.compile(r"blk\.([0-9]{1,6})\.(.+)")
_VISION = ("v.", "mm.")
_OLLAMA_NAMES = {"ssm_dt": "ssm_dt.bias"}


def read_network(gguf: Gguf) -> Network:
    metadata = gguf.metadata
    architecture = named_in_gguf(metadata)
    headed = f"{architecture.name}.nextn_predict_layers" in metadata
    if headed and not any(name.startswith("blk.0.") for name in gguf.tensors):
        raise metadata.error("it holds only a multi-token prediction block. Give the main file, and this as --mtp.")
    spec, rope_frequencies = read_config(gguf, architecture)
    tensors = _trunk(gguf, architecture, spec) | {"rope_frequencies": rope_frequencies}
    return with_optional_head((spec, tensors), lambda: _head(gguf, architecture, spec), metadata.source)


def read_sidecar(gguf: Gguf, trunk: ModelSpec) -> Head:
    """The MTP head in a file of its own. That file's copies of the embedding and the output head are left unread."""
    architecture = named_in_gguf(gguf.metadata)
    spec, _ = read_config(gguf, architecture)
    spec = replace(spec, attention=replace(spec.attention, rope_gain=trunk.attention.rope_gain))  # It shares the rope.
    for field in "architecture", "hidden", "intermediate", "vocab", "attention", "moe", "layers":
        theirs, ours = (len(each.layers) if field == "layers" else getattr(each, field) for each in (spec, trunk))
        if theirs != ours:
            raise gguf.metadata.error(f"it is for another model, with {field} = {theirs} where this one has {ours}")
    if not (head := _head(gguf, architecture, spec)):
        raise gguf.metadata.error("it holds no MTP head")
    return head


def _trunk(gguf: Gguf, architecture: Architecture, spec: ModelSpec) -> dict[str, Tensor]:
    blocks = gguf.metadata.integer(f"{architecture.name}.block_count")
    scopes: dict[int | None, list[tuple[str, Listed]]] = defaultdict(list)
    for origin, listed in gguf.tensors.items():
        if (block := _BLOCK.fullmatch(origin)) and int(block[1]) < blocks:
            scopes[int(block[1])].append((_OLLAMA_NAMES.get(block[2], block[2]), listed))
        elif origin != ROPE_DIVISORS and not origin.startswith((*_VISION, "mtp.")):
            scopes[None].append((origin, listed))
    tensors = read_trunk(scopes, architecture, "gguf", spec)
    if architecture.paired_rope:
        turned = [name for name in tensors if name.endswith((".q_proj", ".k_proj"))]
        tensors |= {name: _unpaired(tensors[name], spec.attention, gguf.metadata) for name in turned}
    return tensors


def _head(gguf: Gguf, architecture: Architecture, spec: ModelSpec) -> Head:
    """The first block after the trunk, which drafts every step. Failing that, Ollama's `mtp.*`."""
    prefix = f"blk.{len(spec.layers)}."
    block = [(name.removeprefix(prefix), listed) for name, listed in gguf.tensors.items() if name.startswith(prefix)]
    return read_scope(block or _ollama_head(gguf, architecture), architecture.mtp_tensors, "gguf", spec)


def _ollama_head(gguf: Gguf, architecture: Architecture) -> list[tuple[str, Listed]]:
    """Ollama converts the tensors inside the head's layer, and leaves those around it as safetensors has them."""

    def shifted(norm: Listed) -> Listed:
        return replace(norm, tensor=lambda: plus_one(norm.tensor()))

    around = {
        f"mtp.{stored.hf}": stored for name, stored in architecture.mtp_tensors.items() if name.startswith("mtp.")
    }
    head = []
    for origin, listed in gguf.tensors.items():
        if stored := around.get(origin):
            head.append((stored.gguf, shifted(listed) if stored.zero_centred else listed))
        elif origin.startswith("mtp.layers.0."):
            head.append((origin.removeprefix("mtp.layers.0."), listed))
    return head


def _unpaired(tensor: Tensor, attention: AttentionSpec, metadata: Fields) -> Tensor:
    """Moves each head's rotated rows from (2i, 2i + 1) to (i, i + rotary_dim / 2)."""
    head_dim, rotary_dim = attention.head_dim, attention.rotary_dim
    if tensor.rows % head_dim:
        raise metadata.error(f"tensor {tensor.origin} has shape {list(tensor.shape)}: not whole heads of {head_dim}")
    within_head = np.r_[0:rotary_dim:2, 1:rotary_dim:2, rotary_dim:head_dim]

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        first = start - start % head_dim
        heads = tensor.read(first, stop + -stop % head_dim)
        order: NDArray[np.intp] = np.add.outer(np.arange(0, len(heads), head_dim), within_head).ravel()
        return heads[order[start - first : stop - first]]

    return replace(tensor, read=read)
