"""The architectures that load: what each container calls them and their tensors, and which shapes make sense."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from deltaloom.formats.fields import LARGEST_SIZE, Fields
from deltaloom.formats.spec import LayerKind, ModelSpec
from deltaloom.formats.tensor import Tensor

MOST_LAYERS = 1024
_MOST_EXPERTS = 4096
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
    """The tables are by canonical name. They also name the fused tensors that `canonical.py` takes apart."""

    name: str  # GGUF's general.architecture, and ModelSpec.architecture.
    model_types: tuple[str, ...]  # config.json's model_type.
    tensors: Mapping[str, Stored]
    layer_tensors: Mapping[LayerKind, Mapping[str, Stored]]
    mtp_tensors: Mapping[str, Stored] = field(default_factory=dict)  # In safetensors, under `mtp.` or `mtp.layers.0.`.
    head_dim: int | None = None  # For a config that gives none, if not the hidden size over the heads.
    paired_rope: bool = False  # Its GGUF files order query and key rows so that rope pairs 2i with 2i + 1.
    tiled_heads: bool = False  # Its GGUF files reorder the GDN's value heads.

    @property
    def hybrid(self) -> bool:
        """It has GDN layers, and its attention is gated."""
        return "gdn" in self.layer_tensors

    @property
    def normed(self) -> bool:
        return "self_attn.q_norm" in self.layer_tensors["attention"]

    @property
    def moe(self) -> bool:
        return "mlp.router" in self.layer_tensors["attention"]


def _matrices(names: Mapping[str, str]) -> dict[str, Stored]:
    return {name: Stored(f"{name}.weight", f"{gguf}.weight") for name, gguf in names.items()}


def _norms(names: Mapping[str, str], *, zero_centred: bool) -> dict[str, Stored]:
    return {
        name: Stored(f"{name}.weight", f"{gguf}.weight", matrix=False, zero_centred=zero_centred)
        for name, gguf in names.items()
    }


_VOCABULARY = _matrices({"embed_tokens": "token_embd", "lm_head": "output"})
_ATTENTION = _matrices(
    {
        "self_attn.q_proj": "attn_q",
        "self_attn.k_proj": "attn_k",
        "self_attn.v_proj": "attn_v",
        "self_attn.o_proj": "attn_output",
        "self_attn.qkv_proj": "attn_qkv",
    }
)
_MLP = _matrices({"mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down"})
_MOE = {
    "mlp.router": Stored("mlp.gate.weight", "ffn_gate_inp.weight"),
    "mlp.shared_gate": Stored("mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight"),
    **{
        f"mlp.{role}_proj": Stored(f"mlp.shared_expert.{role}_proj.weight", f"ffn_{role}_shexp.weight")
        for role in ("gate", "up", "down")
    },
    **_matrices({f"mlp.experts.{role}_proj": f"ffn_{role}_exps" for role in ("gate", "up", "gate_up", "down")}),
}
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
_INTERLEAVED_GDN = _GDN | _matrices({"linear_attn.in_proj_qkvz": "ssm_in", "linear_attn.in_proj_ba": "ssm_ba"})
_HEAD_NORMS = {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}
_HYBRID_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "post_attention_norm"}
_LLAMA_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
_MTP = {
    "mtp.fc": Stored("fc.weight", "nextn.eh_proj.weight"),
    "mtp.embedding_norm": Stored("pre_fc_norm_embedding.weight", "nextn.enorm.weight", matrix=False, zero_centred=True),
    "mtp.hidden_norm": Stored("pre_fc_norm_hidden.weight", "nextn.hnorm.weight", matrix=False, zero_centred=True),
    "mtp.norm": Stored("norm.weight", "nextn.shared_head_norm.weight", matrix=False, zero_centred=True),
    "mtp.embed_tokens": Stored("embed_tokens.weight", "nextn.embed_tokens.weight"),
    "mtp.lm_head": Stored("lm_head.weight", "nextn.shared_head_head.weight"),
}


def _hybrid(
    name: str, model_types: tuple[str, ...], gdn: dict[str, Stored], mlp: dict[str, Stored], *, tiled_heads: bool
) -> Architecture:
    common = mlp | _norms(_HYBRID_NORMS, zero_centred=True)
    attention = common | _ATTENTION | _norms(_HEAD_NORMS, zero_centred=True)
    outer = _VOCABULARY | _norms({"norm": "output_norm"}, zero_centred=True)
    layers: dict[LayerKind, dict[str, Stored]] = {"gdn": common | gdn, "attention": attention}
    return Architecture(name, model_types, outer, layers, attention | _MTP, head_dim=256, tiled_heads=tiled_heads)


_LLAMA = _VOCABULARY | _norms({"norm": "output_norm"}, zero_centred=False)
_LLAMA_LAYER = _ATTENTION | _MLP | _norms(_LLAMA_NORMS, zero_centred=False)
_QWEN3_LAYER = _LLAMA_LAYER | _norms(_HEAD_NORMS, zero_centred=False)

ARCHITECTURES = (
    _hybrid("qwen35", ("qwen3_5", "qwen3_5_text"), _GDN, _MLP, tiled_heads=True),
    _hybrid("qwen35moe", ("qwen3_5_moe", "qwen3_5_moe_text"), _GDN, _MOE, tiled_heads=True),
    _hybrid("qwen3next", ("qwen3_next",), _INTERLEAVED_GDN, _MOE, tiled_heads=False),
    Architecture("qwen3", ("qwen3",), _LLAMA, {"attention": _QWEN3_LAYER}, head_dim=128),
    Architecture("llama", ("llama",), _LLAMA, {"attention": _LLAMA_LAYER}, paired_rope=True),
)


def find_architecture(settings: Fields, key: str, known: Mapping[str, Architecture]) -> Architecture:
    name = settings.get(key, str)
    if name not in known:
        raise settings.error(
            f"the architecture {name!r} is not supported. Download a Qwen3.5, 3.6 or 3.8, Qwen3-Next, dense Qwen3 or "
            f"Llama model, whose {key} is one of {', '.join(known)}."
        )
    return known[name]


def architecture_of(spec: ModelSpec) -> Architecture:
    return next(known for known in ARCHITECTURES if known.name == spec.architecture)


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
    if "attention" not in spec.layers:
        raise settings.error("a model with no full-attention layer is not supported")
    if attention.heads % attention.kv_heads:
        raise settings.error(f"{attention.heads} query heads cannot share {attention.kv_heads} KV heads evenly")
    if attention.rotary_dim < 2 or attention.rotary_dim % 2:
        raise settings.error(f"the rotary size should be positive and even, not {attention.rotary_dim}")
    if attention.rope_gain != 1 and not attention.normed:
        raise settings.error(f"yarn rope scaling is not supported in a {spec.architecture} model")
    if moe := spec.moe:
        limits |= {
            "number of experts": (moe.experts, _MOST_EXPERTS),
            "number of experts for a token": (moe.active, moe.experts),
            "height of the stacked experts": (moe.experts * max(moe.intermediate, spec.hidden), LARGEST_SIZE),
        }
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
