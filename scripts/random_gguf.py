"""A Qwen3.5 stand-in in Q4_K_M, of random valid blocks. It takes seconds to write, and costs an engine what the real
model does. It has no MTP head.

python scripts/random_gguf.py SIZE OUT.gguf --tokenizer OTHER.gguf
"""

import json
import tempfile
from pathlib import Path

import gguf
import numpy as np
import typer

from deltaloom.formats.architectures import ARCHITECTURES
from deltaloom.formats.bare_config import read_bare_config
from deltaloom.formats.dtypes import Q4_K, Q6_K, Q8_0
from deltaloom.formats.locate import locate
from deltaloom.formats.tensor import Tensor

# Layers, hidden size, intermediate size, attention heads, KV heads, GDN value heads, vocabulary.
SIZES = {
    "9B": (32, 4096, 12288, 16, 4, 32, 248_320),
    "4B": (32, 2560, 9216, 16, 4, 32, 248_320),
    "2B": (24, 2048, 6144, 8, 2, 16, 248_320),
    "0.8B": (24, 1024, 3584, 8, 2, 16, 248_320),
    "toy": (4, 256, 512, 2, 1, 16, 1024),
}
# The f16 units of a block that give random codes a mean of 0 and a deviation of about 1.
UNITS = {Q4_K: [1 / 260, 7.5 / 260], Q6_K: [1 / 1370], Q8_0: [1 / 74]}


def text_config(size: str) -> dict:
    """As transformers takes it."""
    layers, hidden, intermediate, heads, kv_heads, value_heads, vocab = SIZES[size]
    return {
        "model_type": "qwen3_5_text",
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 256,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": size != "9B",
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    }


def random_data(name: str, tensor: Tensor, random: np.random.Generator) -> np.ndarray:
    if tensor.dtype not in UNITS:
        values = random.uniform(0.5, 1, tensor.shape).astype(np.float32)
        return -values if name.endswith("decay_rate") else values
    blocks = np.frombuffer(bytearray(random.bytes(tensor.rows * tensor.row_bytes)), np.uint8)
    halves = blocks.view(np.float16).reshape(-1, tensor.dtype.block_bytes // 2)
    places = [unit.at // 2 for unit in tensor.dtype.layout.units]
    halves[:, places] = np.divide(UNITS[tensor.dtype], tensor.shape[1] ** 0.5)
    return blocks.reshape(tensor.rows, -1)


def write_standin(size: str, path: Path, tokenizer: Path | None = None) -> None:
    """It has the demo's tokenizer, or that of another GGUF file. llama.cpp needs one with the whole vocabulary."""
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "config.json")).write_text(json.dumps(text_config(size)))
        spec, tensors = read_bare_config(config, "q4")
    writer = gguf.GGUFWriter(path, "qwen35")
    for key, field in gguf.GGUFReader(tokenizer or locate("demo")[1]).fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    writer.add_layer_norm_rms_eps(spec.norm_eps)
    writer.add_rope_freq_base(1e7)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    counts = {
        "vocab_size": spec.vocab,
        "block_count": len(spec.layers),
        "context_length": spec.max_context,
        "embedding_length": spec.hidden,
        "feed_forward_length": spec.intermediate,
        "attention.head_count": spec.attention.heads,
        "attention.head_count_kv": spec.attention.kv_heads,
        "attention.key_length": spec.attention.head_dim,
        "attention.value_length": spec.attention.head_dim,
        "rope.dimension_count": spec.attention.rotary_dim,
        "ssm.conv_kernel": spec.gdn.conv_taps,
        "ssm.state_size": spec.gdn.key_dim,
        "ssm.group_count": spec.gdn.key_heads,
        "ssm.time_step_rank": spec.gdn.value_heads,
        "ssm.inner_size": spec.gdn.value_heads * spec.gdn.value_dim,
    }
    for key, count in counts.items():
        writer.add_uint32(f"qwen35.{key}", count)

    (qwen,) = (known for known in ARCHITECTURES if known.name == "qwen35")
    names = {name: stored.gguf for name, stored in qwen.tensors.items()}
    for layer, kind in enumerate(spec.layers):
        table = qwen.layer_tensors[kind]
        names |= {f"layers.{layer}.{name}": f"blk.{layer}.{stored.gguf}" for name, stored in table.items()}
    random = np.random.default_rng(0)
    for name in (name for name in tensors if name in names):
        stored_type = gguf.GGMLQuantizationType[tensors[name].dtype.name]
        writer.add_tensor(names[name], random_data(name, tensors[name], random), raw_dtype=stored_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    typer.run(write_standin)
