"""A GGUF file's metadata and tensors, as a spec and canonical tensors."""

import re
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from deltaloom.formats import rope
from deltaloom.formats.architectures import (
    ARCHITECTURES,
    MOST_LAYERS,
    Architecture,
    check_spec,
    find_architecture,
    interleaved_layers,
)
from deltaloom.formats.fields import Fields
from deltaloom.formats.gguf_file import GgufFile
from deltaloom.formats.mtp import Head, Network, with_optional_head
from deltaloom.formats.spec import AttentionSpec, GdnSpec, LayerKind, ModelSpec
from deltaloom.formats.stored import as_floats
from deltaloom.formats.strings import StringArray
from deltaloom.formats.tensor import Tensor

_BLOCK = re.compile(r"blk\.([0-9]{1,6})\.(.+)")
_ROPE_DIVISORS = "rope_freqs.weight"
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def read_network(gguf: GgufFile) -> Network:
    metadata = gguf.metadata
    if metadata.integer("split.count", 1, least=0) > 1:
        raise metadata.error("split GGUF files are not supported. Join the parts with `llama-gguf-split --merge`.")
    architecture = _architecture(metadata)
    if isinstance(metadata.values.get("qwen35.attention.head_count_kv"), memoryview):
        raise metadata.error("Ollama's own layout of Qwen3.5 is not supported. Use a GGUF file made for llama.cpp.")
    if "qwen35.nextn_predict_layers" in metadata and not any(name.startswith("blk.0.") for name in gguf.entries):
        raise metadata.error("it holds only a multi-token prediction block. Give the main file, and this as --mtp.")
    spec = _spec(gguf, architecture)
    check_spec(spec, metadata)
    tensors = _tensors(gguf, architecture, spec) | {"rope_frequencies": _rope_frequencies(gguf, spec)}
    return with_optional_head((spec, tensors), lambda: _head(gguf, architecture, spec), metadata.source)


def read_sidecar(gguf: GgufFile, trunk: ModelSpec) -> Head:
    """The MTP head in a file of its own. That file's copies of the embedding and the output head are left unread."""
    architecture = _architecture(gguf.metadata)
    spec = _spec(gguf, architecture)
    for field in "architecture", "hidden", "intermediate", "vocab", "attention", "layers":
        theirs, ours = (len(each.layers) if field == "layers" else getattr(each, field) for each in (spec, trunk))
        if theirs != ours:
            raise gguf.metadata.error(f"it is for another model, with {field} = {theirs} where this one has {ours}")
    if not (head := _head(gguf, architecture, spec)):
        raise gguf.metadata.error("it holds no MTP head")
    return head


def read_sampling(metadata: Fields) -> dict[str, float]:
    keys = {name: f"general.sampling.{key}" for name, key in _SAMPLING.items()}
    return {name: metadata.number(key) for name, key in keys.items() if key in metadata}


def _architecture(metadata: Fields) -> Architecture:
    return find_architecture(metadata, "general.architecture", {known.name: known for known in ARCHITECTURES})


def _spec(gguf: GgufFile, architecture: Architecture) -> ModelSpec:
    metadata, at = gguf.metadata, architecture.name
    for feature in ("expert_count", "attention.sliding_window", "attention.scale", "attention.clamp_kqv"):
        metadata.require(f"{at}.{feature}", 0)
    metadata.require(f"{at}.attention.causal", True)
    hidden = metadata.integer(f"{at}.embedding_length")
    heads = metadata.integer(f"{at}.attention.head_count")
    head_dim = metadata.integer(f"{at}.attention.key_length", hidden // heads)
    metadata.require(f"{at}.attention.value_length", head_dim)
    layers = _layers(metadata, architecture)
    return ModelSpec(
        architecture=architecture.name,
        vocab=metadata.integer(f"{at}.vocab_size", len(metadata.get("tokenizer.ggml.tokens", StringArray))),
        hidden=hidden,
        intermediate=metadata.integer(f"{at}.feed_forward_length"),
        layers=layers,
        attention=AttentionSpec(
            heads=heads,
            kv_heads=metadata.integer(f"{at}.attention.head_count_kv", heads),
            head_dim=head_dim,
            rotary_dim=metadata.integer(f"{at}.rope.dimension_count", head_dim),
            normed=architecture.hybrid,
            gated=architecture.hybrid,
        ),
        gdn=_gdn(metadata, at) if "gdn" in layers else None,
        norm_eps=metadata.positive(f"{at}.attention.layer_norm_rms_epsilon"),
        tied_head="output.weight" not in gguf.entries,
        max_context=metadata.integer(f"{at}.context_length"),
    )


def _layers(metadata: Fields, architecture: Architecture) -> tuple[LayerKind, ...]:
    at = architecture.name
    blocks = metadata.integer(f"{at}.block_count", most=MOST_LAYERS)
    trunk = blocks - metadata.integer(f"{at}.nextn_predict_layers", 0, least=0, most=blocks - 1)
    if not architecture.hybrid:
        return interleaved_layers(trunk, 1)
    if (key := f"{at}.attention.recurrent_layers") not in metadata:
        return interleaved_layers(trunk, metadata.integer(f"{at}.full_attention_interval", 4))
    recurrent = metadata.get(key, memoryview)
    if len(recurrent) != blocks:
        raise metadata.error(f"{key} has {len(recurrent)} entries for {blocks} blocks")
    return tuple("gdn" if flag else "attention" for flag in recurrent[:trunk])


def _gdn(metadata: Fields, at: str) -> GdnSpec:
    value_heads = metadata.integer(f"{at}.ssm.time_step_rank")
    value_dim, spare = divmod(metadata.integer(f"{at}.ssm.inner_size"), value_heads)
    if spare:
        raise metadata.wrong(f"{at}.ssm.inner_size", f"a multiple of the {value_heads} value heads")
    return GdnSpec(
        key_heads=metadata.integer(f"{at}.ssm.group_count"),
        value_heads=value_heads,
        key_dim=metadata.integer(f"{at}.ssm.state_size"),
        value_dim=value_dim,
        conv_taps=metadata.integer(f"{at}.ssm.conv_kernel"),
        head_order="tiled",
    )


def _tensors(gguf: GgufFile, architecture: Architecture, spec: ModelSpec) -> dict[str, Tensor]:
    outer = {stored.gguf: (name, stored) for name, stored in architecture.tensors.items()}
    inner = {stored.gguf: (name, stored) for name, stored in architecture.layer_tensors.items()}
    mtp_blocks = range(len(spec.layers), gguf.metadata.integer(f"{architecture.name}.block_count"))
    fused = {f"blk.{index}.attn_qkv.weight" for index, kind in enumerate(spec.layers) if kind == "attention"}
    found: dict[str, Tensor] = {}
    for origin in gguf.entries:
        block = _BLOCK.fullmatch(origin)
        if origin == _ROPE_DIVISORS or origin.startswith(("v.", "mtp.")) or (block and int(block[1]) in mtp_blocks):
            continue
        tensor = gguf.tensor(origin)
        found |= _unfused(tensor, spec.attention, gguf.metadata) if origin in fused else {origin: tensor}
    tensors = {}
    for origin, tensor in found.items():
        block = _BLOCK.fullmatch(origin)
        if origin in outer:
            prefix, (name, stored) = "", outer[origin]
        elif block and int(block[1]) < len(spec.layers) and block[2] in inner:
            prefix, (name, stored) = f"layers.{block[1]}.", inner[block[2]]
        else:
            raise gguf.metadata.error(f"tensor {origin} is not supported in a {architecture.name} model")
        if architecture.paired_rope and name in ("self_attn.q_proj", "self_attn.k_proj"):
            tensor = _unpaired(tensor, spec.attention, gguf.metadata)
        tensors[prefix + name] = tensor if stored.matrix else as_floats(tensor)
    return tensors


def _head(gguf: GgufFile, architecture: Architecture, spec: ModelSpec) -> Head:
    """The first block after the trunk. That one drafts every step."""
    prefix = f"blk.{len(spec.layers)}."
    known = {prefix + stored.gguf: (name, stored) for name, stored in architecture.mtp_tensors.items()}
    found = {origin: gguf.tensor(origin) for origin in gguf.entries if origin.startswith(prefix)}
    if fused := found.pop(f"{prefix}attn_qkv.weight", None):
        found |= _unfused(fused, spec.attention, gguf.metadata)
    if unknown := found.keys() - known.keys():
        raise gguf.metadata.error(f"tensor {min(unknown)} is not supported in a {architecture.name} model")
    return {
        name: found[origin] if stored.matrix else as_floats(found[origin])
        for origin, (name, stored) in known.items()
        if origin in found
    }


def _unfused(tensor: Tensor, attention: AttentionSpec, metadata: Fields) -> dict[str, Tensor]:
    """The three projections that the converter's --fuse-qkv stacks, under their usual names."""
    queries = attention.heads * attention.head_dim * (2 if attention.gated else 1)
    keys = attention.kv_heads * attention.head_dim
    if tensor.rows != queries + 2 * keys:
        raise metadata.error(f"tensor {tensor.origin} has shape {list(tensor.shape)}: not {queries + 2 * keys} rows")

    def part(first: int, rows: int) -> Tensor:
        return replace(
            tensor, shape=(rows, tensor.shape[1]), read=lambda start, stop: tensor.read(first + start, first + stop)
        )

    parts = {"q": part(0, queries), "k": part(queries, keys), "v": part(queries + keys, keys)}
    return {tensor.origin.replace("qkv", letter): rows for letter, rows in parts.items()}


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


def _rope_frequencies(gguf: GgufFile, spec: ModelSpec) -> Tensor:
    metadata, at = gguf.metadata, f"{spec.architecture}.rope"
    metadata.require(f"{at}.scaling.type", "none", "linear")
    metadata.require(f"{at}.scaling.attn_factor", 1)
    frequencies = rope.frequencies(metadata.positive(f"{at}.freq_base", 10000.0), spec.attention.rotary_dim)
    if metadata.get(f"{at}.scaling.type", str, "linear") == "linear":
        for key in (f"{at}.scaling.factor", f"{at}.scale_linear"):
            if metadata.number(key, 0.0):  # Zero means no scaling.
                frequencies /= metadata.positive(key)
                break
    if _ROPE_DIVISORS in gguf.entries:
        divisors = gguf.tensor(_ROPE_DIVISORS)
        if divisors.shape != frequencies.shape or not (divisors.array() > 1e-6).all():
            raise metadata.error(f"tensor {_ROPE_DIVISORS} should hold {len(frequencies)} positive numbers")
        frequencies /= divisors.array()
    return Tensor.of("rope_frequencies", frequencies)
