"""Writes small models in both containers, with the `gguf` and `safetensors` packages."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from deltaloom.formats.locate import locate

TINY = Path(__file__).parents[1] / "data" / "tiny-hybrid"
SHARED = Path(__file__).parents[3] / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the published configs, listings and vocabularies")

HIDDEN, HEADS, KV_HEADS, HEAD_DIM, VOCAB = 64, 4, 2, 16, 259
LETTERS = list(gguf.vocab.bytes_to_unicode().values())

LLAMA_CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "rms_norm_eps": 1e-5,
    "rope_theta": 50000,
    "max_position_embeddings": 2048,
}
LLAMA_METADATA = {
    "llama.block_count": 1,
    "llama.context_length": 2048,
    "llama.embedding_length": HIDDEN,
    "llama.feed_forward_length": 96,
    "llama.attention.head_count": HEADS,
    "llama.attention.head_count_kv": KV_HEADS,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
    "llama.rope.freq_base": 50000.0,
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "smollm",
    "tokenizer.ggml.tokens": [*LETTERS, "ab", "<s>", "</s>"],
    "tokenizer.ggml.token_type": [1] * 257 + [3, 3],
    "tokenizer.ggml.merges": ["a b"],
    "tokenizer.ggml.bos_token_id": 257,
    "tokenizer.ggml.eos_token_id": 258,
}
_LLAMA_SHAPES = {
    "model.embed_tokens": (VOCAB, HIDDEN),
    "lm_head": (VOCAB, HIDDEN),
    "model.norm": (HIDDEN,),
    "model.layers.0.input_layernorm": (HIDDEN,),
    "model.layers.0.post_attention_layernorm": (HIDDEN,),
    "model.layers.0.self_attn.q_proj": (HEADS * HEAD_DIM, HIDDEN),
    "model.layers.0.self_attn.k_proj": (KV_HEADS * HEAD_DIM, HIDDEN),
    "model.layers.0.self_attn.v_proj": (KV_HEADS * HEAD_DIM, HIDDEN),
    "model.layers.0.self_attn.o_proj": (HIDDEN, HEADS * HEAD_DIM),
    "model.layers.0.mlp.gate_proj": (96, HIDDEN),
    "model.layers.0.mlp.up_proj": (96, HIDDEN),
    "model.layers.0.mlp.down_proj": (HIDDEN, 96),
}

Changes = Mapping[str, Any] | None  # A value of None removes its key.


def changed(original: Mapping[str, Any], changes: Changes) -> dict[str, Any]:
    return {key: value for key, value in {**original, **(changes or {})}.items() if value is not None}


def llama_weights() -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {f"{name}.weight": rng.standard_normal(shape, np.float32) for name, shape in _LLAMA_SHAPES.items()}


def write_llama_folder(folder: Path, config: Changes = None, tensors: Changes = None) -> Path:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(changed(LLAMA_CONFIG, config)))
    save_file(changed(llama_weights(), tensors), folder / "model.safetensors")
    shutil.copy(TINY / "tokenizer.json", folder)
    return folder


def write_llama_gguf(path: Path, metadata: Changes = None, tensors: Changes = None, source: Changes = None) -> Path:
    """`source` changes the weights before they are converted, and `tensors` after."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    weights = {}
    for name, values in changed(llama_weights(), source).items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            values = values.reshape(-1, 2, HEAD_DIM // 2, HIDDEN).swapaxes(1, 2).reshape(values.shape)
        weights[names.get_name(name, try_suffixes=[".weight"])] = values
    return write_gguf(path, changed(LLAMA_METADATA, metadata), changed(weights, tensors))


def write_gguf(path: Path, metadata: Mapping[str, Any], tensors: Mapping[str, Any], **options: Any) -> Path:
    """A tensor is an array, or a pair of its stored bytes and their type."""
    metadata = dict(metadata)
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", "llama"), **options)
    if alignment := metadata.pop("general.alignment", None):
        writer.add_custom_alignment(alignment)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        values, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_parts(path: Path, metadata: Mapping[str, Any], tensors: Mapping[str, Any], count: int) -> list[Path]:
    """A model split into `count` files beside `path`, by the `gguf` package."""
    write_gguf(path, metadata, tensors, split_max_tensors=-(-len(tensors) // count))
    return sorted(path.parent.glob(f"{path.stem}-*-of-{count:05}.gguf"))


def read_whole_gguf(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Metadata and tensors, as `write_gguf` takes them."""
    reader = gguf.GGUFReader(path)
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return metadata, {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors}


def write_split_demo(trunk: Path, sidecar: Path, metadata: Changes = None, tensors: Changes = None) -> None:
    """The demo as llama.cpp's converter writes it with --no-mtp and with --mtp. The changes are to the sidecar."""
    settings, weights = read_whole_gguf(locate("demo")[1])
    headless = {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": None, "qwen35.attention.recurrent_layers": None}
    write_gguf(trunk, changed(settings, headless), {k: v for k, v in weights.items() if not k.startswith("blk.4.")})
    head = {name: tensor for name, tensor in weights.items() if name.startswith("blk.4.") or "blk." not in name}
    write_gguf(sidecar, changed(settings, metadata), changed(head, tensors))


def copy_tiny(folder: Path) -> Path:
    return Path(shutil.copytree(TINY, folder / "tiny"))


def edit_json(path: Path, changes: Changes) -> None:
    original = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(changed(original, changes)))
