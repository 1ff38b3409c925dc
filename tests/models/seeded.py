"""Small models of each architecture with seeded weights, in both containers. Nothing here uses deltaloom.

`scripts/seeded_models.py` records what transformers computes for them and the metadata that llama.cpp's converter
gives them, and checks that `gguf_tensors` is what that converter writes.
"""

import json
import re
import shutil
import zlib
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

from tests.formats.files import LLAMA_METADATA, TINY, changed, write_gguf

RECORD = Path(__file__).parents[1] / "data" / "seeded.json"
VOCAB, HIDDEN, HEADS, KV_HEADS, HEAD_DIM = 832, 128, 4, 2, 64
KEY_HEADS, VALUE_HEADS, GDN_DIM = 2, 6, 32
EXPERTS, EXPERT_WIDTH, MLP_WIDTH = 6, 32, 96
KEYS, VALUES = KEY_HEADS * GDN_DIM, VALUE_HEADS * GDN_DIM
TOKENS = np.random.RandomState(0).randint(VOCAB, size=40).tolist()
KEPT = np.s_[3::4, ::64]  # The logits that are recorded.

_DENSE = {
    "dtype": "float32",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_DIM,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 256,
}
_HYBRID = _DENSE | {
    "full_attention_interval": 2,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": GDN_DIM,
    "linear_value_head_dim": GDN_DIM,
    "linear_num_key_heads": KEY_HEADS,
    "linear_num_value_heads": VALUE_HEADS,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": EXPERT_WIDTH,
    "shared_expert_intermediate_size": MLP_WIDTH,
}
_QWEN3 = _DENSE | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "intermediate_size": MLP_WIDTH,
    "rope_theta": 1000.0,
    "sliding_window": None,
    "use_sliding_window": False,
    "tie_word_embeddings": True,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
CONFIGS = {
    "qwen3_5_moe": {
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "model_type": "qwen3_5_moe",
        "tie_word_embeddings": False,
        "text_config": _HYBRID
        | {
            "model_type": "qwen3_5_moe_text",
            "layer_types": ["linear_attention", "full_attention"],
            "mtp_num_hidden_layers": 1,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1000.0,
                "partial_rotary_factor": 0.25,
                "mrope_interleaved": True,
                "mrope_section": [3, 3, 2],
            },
        },
    },
    "qwen3_next-yarn": _HYBRID
    | {
        "architectures": ["Qwen3NextForCausalLM"],
        "model_type": "qwen3_next",
        "intermediate_size": 320,  # As in the published config, no layer has it.
        "norm_topk_prob": True,
        "partial_rotary_factor": 0.25,
        "rope_theta": 1000.0,
        "rope_scaling": _YARN,
        "tie_word_embeddings": False,
    },
    "qwen3": _QWEN3,
    "qwen3-yarn": _QWEN3 | {"rope_scaling": _YARN | {"beta_fast": 16.0, "beta_slow": 2.0, "attention_factor": 1.3}},
}


def _mlp(prefix, width):
    shapes = {"gate": (width, HIDDEN), "up": (width, HIDDEN), "down": (HIDDEN, width)}
    return {f"{prefix}.{role}_proj.weight": shape for role, shape in shapes.items()}


def _layer(prefix, *parts):
    shapes = {"input_layernorm.weight": (HIDDEN,), "post_attention_layernorm.weight": (HIDDEN,)}
    return {f"{prefix}.{name}": shape for part in (shapes, *parts) for name, shape in part.items()}


def _shapes(model):
    attention = {
        "self_attn.q_proj.weight": (HEADS * HEAD_DIM, HIDDEN),
        "self_attn.k_proj.weight": (KV_HEADS * HEAD_DIM, HIDDEN),
        "self_attn.v_proj.weight": (KV_HEADS * HEAD_DIM, HIDDEN),
        "self_attn.o_proj.weight": (HIDDEN, HEADS * HEAD_DIM),
        "self_attn.q_norm.weight": (HEAD_DIM,),
        "self_attn.k_norm.weight": (HEAD_DIM,),
    }
    root = "model.language_model" if model == "qwen3_5_moe" else "model"
    shapes = {f"{root}.embed_tokens.weight": (VOCAB, HIDDEN), f"{root}.norm.weight": (HIDDEN,)}
    if CONFIGS[model]["model_type"] == "qwen3":
        parts = attention, _mlp("mlp", MLP_WIDTH)
        return shapes | _layer("model.layers.0", *parts) | _layer("model.layers.1", *parts)

    attention["self_attn.q_proj.weight"] = (2 * HEADS * HEAD_DIM, HIDDEN)
    shared = {"mlp.gate.weight": (EXPERTS, HIDDEN), "mlp.shared_expert_gate.weight": (1, HIDDEN)}
    shared |= _mlp("mlp.shared_expert", MLP_WIDTH)
    apart = [_mlp(f"mlp.experts.{index}", EXPERT_WIDTH) for index in range(EXPERTS)]
    if model == "qwen3_5_moe":
        rows = {"qkv": 2 * KEYS + VALUES, "z": VALUES, "a": VALUE_HEADS, "b": VALUE_HEADS}
        experts = [
            {"mlp.experts.gate_up_proj": (EXPERTS, 2 * EXPERT_WIDTH, HIDDEN)},
            {"mlp.experts.down_proj": (EXPERTS, HIDDEN, EXPERT_WIDTH)},
        ]
    else:
        rows, experts = {"qkvz": 2 * KEYS + 2 * VALUES, "ba": 2 * VALUE_HEADS}, apart
    gdn = {f"linear_attn.in_proj_{name}.weight": (count, HIDDEN) for name, count in rows.items()} | {
        "linear_attn.conv1d.weight": (2 * KEYS + VALUES, 1, 4),
        "linear_attn.A_log": (VALUE_HEADS,),
        "linear_attn.dt_bias": (VALUE_HEADS,),
        "linear_attn.norm.weight": (GDN_DIM,),
        "linear_attn.out_proj.weight": (HIDDEN, VALUES),
    }
    return {
        **shapes,
        **_layer(f"{root}.layers.0", gdn, shared, *experts),
        **_layer(f"{root}.layers.1", attention, shared, *experts),
        **_layer("mtp.layers.0", attention, shared, *apart),
        **{f"mtp.{name}.weight": (HIDDEN,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")},
        "mtp.fc.weight": (HIDDEN, 2 * HIDDEN),
        "lm_head.weight": (VOCAB, HIDDEN),
    }


def weights(model):
    """By their names in safetensors. RandomState's stream, unlike Generator's, is the same in every NumPy."""
    tensors = {}
    for name, shape in _shapes(model).items():
        values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        if len(shape) > 1:
            values /= shape[-1] ** 0.5
        elif name.endswith("A_log"):
            values -= 2  # A state that lasts some tokens.
        else:
            values = 0.3 * values + ("norm" in name and not _zero_centred(model, name))
        tensors[name] = values.astype(np.float32)
    return tensors


def _zero_centred(model, name):
    return CONFIGS[model]["model_type"] != "qwen3" and "norm" in name and "linear_attn" not in name


def write_folder(folder, model, config=None, tensors=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[model] | (config or {})))
    save_file(changed(weights(model), tensors), folder / "model.safetensors")
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(TINY / name, folder)
    return folder


_GGUF_NAMES = {
    r"^model\.(language_model\.)?": "model.",
    r"^mtp\.layers\.0": "model.layers.2",
    r"^mtp\.fc": "model.layers.2.eh_proj",
    r"^mtp\.pre_fc_norm_(.)\w+": r"model.layers.2.\1norm",
    r"^mtp\.norm": "model.layers.2.shared_head.norm",
    r"dt_bias": "dt_proj.bias",
    r"experts\.(0\.)?(\w+)(\.weight)?": r"experts.\2.weight",
}


def gguf_tensors(model):
    """What llama.cpp's converter makes of `weights`."""
    source, tensors = weights(model), {}
    architecture = recorded(model)["metadata"]["general.architecture"]
    for name, values in source.items():
        if re.search(r"experts\.[1-9]", name):
            continue
        if "experts.0" in name:
            values = np.stack([source[name.replace("experts.0", f"experts.{index}")] for index in range(EXPERTS)])
        if _zero_centred(model, name):
            values = values + 1
        if name.endswith("A_log"):
            values = -np.exp(values)
        if "conv1d" in name:
            values = values.squeeze()
        if architecture == "qwen35moe":
            values = _tiled(name, values)
        for pattern, replacement in _GGUF_NAMES.items():
            name = re.sub(pattern, replacement, name)
        for part, rows in _split(name, values).items():
            tensors[_gguf_name(part, architecture)] = np.ascontiguousarray(rows)
    return tensors


def _split(name, values):
    if "gate_up" in name:
        parts = dict(zip(("gate", "up"), np.split(values, 2, axis=1), strict=True))
        return {name.replace("gate_up", role): rows for role, rows in parts.items()}
    if "qkvz" in name:
        parts = np.split(values.reshape(KEY_HEADS, -1, HIDDEN), np.cumsum([KEYS, KEYS, VALUES]) // KEY_HEADS, axis=1)
        *qkv, z = (part.reshape(-1, HIDDEN) for part in parts)
        return {name.replace("qkvz", "qkv"): np.vstack(qkv), name.replace("qkvz", "z"): z}
    return {name: values}


def _tiled(name, values):
    def reorder(rows):
        return rows.reshape(KEY_HEADS, VALUE_HEADS // KEY_HEADS, -1).swapaxes(0, 1).reshape(rows.shape)

    if re.search("in_proj_qkv|conv1d", name):
        return np.vstack([values[: 2 * KEYS], reorder(values[2 * KEYS :])])
    if re.search("in_proj|A_log|dt_bias", name):
        return reorder(values)
    return reorder(values.T).T if "out_proj" in name else values


def _gguf_name(name, architecture):
    """By the `gguf` package's own tables."""
    family = gguf.MODEL_ARCH.QWEN3 if architecture == "qwen3" else gguf.MODEL_ARCH.QWEN35MOE
    for table in family, gguf.MODEL_ARCH.QWEN3NEXT, gguf.MODEL_ARCH.GLM4_MOE:  # The last has the MTP block's names.
        if found := gguf.get_tensor_name_map(table, 3).get_name(name, try_suffixes=[".weight", ".bias"]):
            return found
    raise KeyError(name)


def recorded(model):
    return json.loads(RECORD.read_text())[model]


def gguf_metadata(model):
    """The converter's, with a toy tokenizer."""
    tokenizer = {key: value for key, value in LLAMA_METADATA.items() if key.startswith("tokenizer.")}
    spare = range(VOCAB - len(tokenizer["tokenizer.ggml.tokens"]))
    tokenizer["tokenizer.ggml.tokens"] = [*tokenizer["tokenizer.ggml.tokens"], *(f"[PAD{index}]" for index in spare)]
    tokenizer["tokenizer.ggml.token_type"] = [*tokenizer["tokenizer.ggml.token_type"], *(5 for _ in spare)]
    return recorded(model)["metadata"] | tokenizer


def write_converted(path, model, metadata=None, tensors=None):
    return write_gguf(path, changed(gguf_metadata(model), metadata), changed(gguf_tensors(model), tensors))
