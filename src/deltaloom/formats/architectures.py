"""The architectures that load: what each container calls them and their tensors, and which shapes make sense."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from deltaloom.formats.fields import LARGEST_SIZE, Fields
from deltaloom.formats.spec import LayerKind, ModelSpec
from deltaloom.formats.tensor import Tensor

MOST_LAYERS = 1024
_MOST_HEAD_DIM = 1024
_MOST_CONV_TAPS = 16


@dataclass(frozen=True)
class Stored:
    """What each container calls a tensor. A layer's tensors are named without their `layers.N.` or `blk.N.`."""

    hf: str
    gguf: str
    matrix: bool = True  # A matrix keeps its stored type. The rest become F32.
    zero_centred: bool = False  # safetensors holds the multiplier less one.


@dataclass(frozen=True)
class Architecture:
    name: str  # GGUF's general.architecture, and ModelSpec.architecture.
    model_types: tuple[str, ...]  # config.json's model_type.
    hybrid: bool  # It has GDN layers, and its attention is normed and gated.
    paired_rope: bool  # Its GGUF files order query and key rows so that rope pairs 2i with 2i + 1.
    tensors: Mapping[str, Stored]  # By canonical name.
    layer_tensors: Mapping[str, Stored]
    mtp_tensors: Mapping[str, Stored]  # The MTP head's, if it can have one. safetensors has them under `mtp.`.


def _matrices(names: Mapping[str, str]) -> dict[str, Stored]:
    return {name: Stored(f"{name}.weight", f"{gguf}.weight") for name, gguf in names.items()}


def _norms(names: Mapping[str, str], *, zero_centred: bool) -> dict[str, Stored]:
    return {
        name: Stored(f"{name}.weight", f"{gguf}.weight", matrix=False, zero_centred=zero_centred)
        for name, gguf in names.items()
    }


_VOCABULARY = _matrices({"embed_tokens": "token_embd", "lm_head": "output"})
_ATTENTION_AND_MLP = _matrices(
    {
        "self_attn.q_proj": "attn_q",
        "self_attn.k_proj": "attn_k",
        "self_attn.v_proj": "attn_v",
        "self_attn.o_proj": "attn_output",
        "mlp.gate_proj": "ffn_gate",
        "mlp.up_proj": "ffn_up",
        "mlp.down_proj": "ffn_down",
    }
)
_GDN = _matrices(
    {
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.out_proj": "ssm_out",
    }
) | {
    "linear_attn.conv1d": Stored("linear_attn.conv1d.weight", "ssm_conv1d.weight", matrix=False),
    "linear_attn.decay_rate": Stored("linear_attn.A_log", "ssm_a", matrix=False),
    "linear_attn.dt_bias": Stored("linear_attn.dt_bias", "ssm_dt.bias", matrix=False),
    "linear_attn.norm": Stored("linear_attn.norm.weight", "ssm_norm.weight", matrix=False),
}
_QWEN35_NORMS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
}
_LLAMA_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
_MTP = {
    name: replace(stored, hf=f"layers.0.{stored.hf}")
    for name, stored in (_ATTENTION_AND_MLP | _norms(_QWEN35_NORMS, zero_centred=True)).items()
} | {
    "mtp.fc": Stored("fc.weight", "nextn.eh_proj.weight"),
    "mtp.embedding_norm": Stored("pre_fc_norm_embedding.weight", "nextn.enorm.weight", matrix=False, zero_centred=True),
    "mtp.hidden_norm": Stored("pre_fc_norm_hidden.weight", "nextn.hnorm.weight", matrix=False, zero_centred=True),
    "mtp.norm": Stored("norm.weight", "nextn.shared_head_norm.weight", matrix=False, zero_centred=True),
    "mtp.embed_tokens": Stored("embed_tokens.weight", "nextn.embed_tokens.weight"),
    "mtp.lm_head": Stored("lm_head.weight", "nextn.shared_head_head.weight"),
}

ARCHITECTURES = (
    Architecture(
        name="qwen35",
        model_types=("qwen3_5", "qwen3_5_text"),
        hybrid=True,
        paired_rope=False,
        tensors=_VOCABULARY | _norms({"norm": "output_norm"}, zero_centred=True),
        layer_tensors=_ATTENTION_AND_MLP | _GDN | _norms(_QWEN35_NORMS, zero_centred=True),
        mtp_tensors=_MTP,
    ),
    Architecture(
        name="llama",
        model_types=("llama",),
        hybrid=False,
        paired_rope=True,
        tensors=_VOCABULARY | _norms({"norm": "output_norm"}, zero_centred=False),
        layer_tensors=_ATTENTION_AND_MLP | _norms(_LLAMA_NORMS, zero_centred=False),
        mtp_tensors={},
    ),
)


def find_architecture(settings: Fields, key: str, known: Mapping[str, Architecture]) -> Architecture:
    name = settings.get(key, str)
    if name not in known:
        raise settings.error(f"the architecture {name!r} is not supported. {key} should be one of {', '.join(known)}.")
    return known[name]


def interleaved_layers(count: int, interval: int) -> tuple[LayerKind, ...]:
    """GDN layers, with attention at every `interval`th."""
    return tuple("gdn" if (index + 1) % interval else "attention" for index in range(count))


def check_spec(spec: ModelSpec, settings: Fields) -> None:
    """Refuses sizes that are each positive, but do not make a network together."""
    attention, gdn = spec.attention, spec.gdn
    limits = {
        "attention head size": (attention.head_dim, _MOST_HEAD_DIM),
        "query width": (attention.heads * attention.head_dim, LARGEST_SIZE),
        "rotary size": (attention.rotary_dim, attention.head_dim),
    }
    if attention.heads % attention.kv_heads:
        raise settings.error(f"{attention.heads} query heads cannot share {attention.kv_heads} KV heads evenly")
    if attention.rotary_dim < 2 or attention.rotary_dim % 2:
        raise settings.error(f"the rotary size should be positive and even, not {attention.rotary_dim}")
    if gdn:
        if gdn.value_heads % gdn.key_heads:
            raise settings.error(f"{gdn.value_heads} GDN value heads cannot share {gdn.key_heads} key heads evenly")
        limits |= {
            "GDN head size": (max(gdn.key_dim, gdn.value_dim), _MOST_HEAD_DIM),
            "GDN width": (2 * gdn.key_heads * gdn.key_dim + gdn.value_heads * gdn.value_dim, LARGEST_SIZE),
            "convolution length": (gdn.conv_taps, _MOST_CONV_TAPS),
        }
    for what, (size, most) in limits.items():
        if size > most:
            raise settings.error(f"the {what} is {size}, and should be at most {most}")


def from_gguf(tensors: Mapping[str, Tensor]) -> bool:
    """Whether canonical tensors, and so their tokenizer, come from a GGUF file rather than a transformers folder."""
    return tensors["embed_tokens"].origin == _VOCABULARY["embed_tokens"].gguf
