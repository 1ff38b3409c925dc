"""The architectures that load. Nothing else names one, so adding an entry to `ARCHITECTURES` adds a model.

The keys of the tables are the canonical names, by which `models/decoder.py` asks for tensors.
`architecture_terms.py` defines what an entry holds.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

from deltaloom.formats.architecture_terms import (
    Architecture,
    PreTokenizer,
    Stored,
    Table,
    Weave,
    in_turn,
    matrices,
    norms,
)
from deltaloom.formats.fields import Fields
from deltaloom.formats.spec import ModelSpec
from deltaloom.formats.tensor import Tensor


def _expert_count(spec: ModelSpec) -> int:
    assert spec.moe
    return spec.moe.experts


def _key_heads(spec: ModelSpec) -> int:
    assert spec.gdn
    return spec.gdn.key_heads


def _qkvz(spec: ModelSpec) -> Weave:
    """Each key head has its query, its key, its value heads and their gates."""
    assert spec.gdn
    keys, values = spec.gdn.key_dim, spec.gdn.value_heads // spec.gdn.key_heads * spec.gdn.value_dim
    qkv = [("linear_attn.in_proj_qkv", rows) for rows in (keys, keys, values)]
    return Weave(spec.gdn.key_heads, [*qkv, ("linear_attn.in_proj_z", values)])


_QKV = in_turn("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_GATE_UP = in_turn("mlp.experts.gate_proj", "mlp.experts.up_proj", turns=_expert_count)
_BA = in_turn("linear_attn.in_proj_b", "linear_attn.in_proj_a", turns=_key_heads)

_VOCABULARY = matrices({"embed_tokens": "token_embd", "lm_head": "output"})
_ATTENTION = {
    **matrices({f"self_attn.{role}_proj": f"attn_{role}" for role in "qkv"} | {"self_attn.o_proj": "attn_output"}),
    "self_attn.qkv_proj": Stored(None, "attn_qkv.weight", weave=_QKV),
}
_MLP = matrices({"mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down"})
_MOE = {
    "mlp.router": Stored("mlp.gate.weight", "ffn_gate_inp.weight"),
    "mlp.shared_gate": Stored("mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight"),
    **{
        f"mlp.{role}_proj": Stored(f"mlp.shared_expert.{role}_proj.weight", f"ffn_{role}_shexp.weight")
        for role in ("gate", "up", "down")
    },
    **matrices({f"mlp.experts.{role}_proj": f"ffn_{role}_exps" for role in ("gate", "up", "down")}),
    "mlp.experts.gate_up_proj": Stored("mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight", weave=_GATE_UP),
}
_GDN = matrices(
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
_FUSED_GDN = _GDN | {
    "linear_attn.in_proj_qkvz": Stored("linear_attn.in_proj_qkvz.weight", "ssm_in.weight", weave=_qkvz),
    "linear_attn.in_proj_ba": Stored("linear_attn.in_proj_ba.weight", "ssm_ba.weight", weave=_BA),
}
_MTP = {
    "mtp.fc": Stored("fc.weight", "nextn.eh_proj.weight"),
    "mtp.embedding_norm": Stored("pre_fc_norm_embedding.weight", "nextn.enorm.weight", matrix=False, zero_centred=True),
    "mtp.hidden_norm": Stored("pre_fc_norm_hidden.weight", "nextn.hnorm.weight", matrix=False, zero_centred=True),
    "mtp.norm": Stored("norm.weight", "nextn.shared_head_norm.weight", matrix=False, zero_centred=True),
    "mtp.embed_tokens": Stored("embed_tokens.weight", "nextn.embed_tokens.weight"),
    "mtp.lm_head": Stored("lm_head.weight", "nextn.shared_head_head.weight"),
}
_HEAD_NORMS = {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}
_HYBRID_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "post_attention_norm"}
_LLAMA = _VOCABULARY | norms({"norm": "output_norm"})
_LLAMA_LAYER = _ATTENTION | _MLP | norms({"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"})

_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN35_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_TEXT = PreTokenizer((_LLAMA3_WORDS,), whole_words=True, adds_bos=True)


def _hybrid(title: str, name: str, model_types: tuple[str, ...], gdn: Table, mlp: Table) -> Architecture:
    common = {**mlp, **norms(_HYBRID_NORMS, zero_centred=True)}
    attention = common | _ATTENTION | norms(_HEAD_NORMS, zero_centred=True)
    return Architecture(
        title=title,
        name=name,
        model_types=model_types,
        tensors=_VOCABULARY | norms({"norm": "output_norm"}, zero_centred=True),
        layer_tensors={"gdn": {**common, **gdn}, "attention": attention},
        mtp_tensors=attention | _MTP,
        defaults={"head_dim": 256, "partial_rotary_factor": 0.25},
        pre_tokenizers={"qwen35": PreTokenizer((_QWEN35_WORDS,), nfc=True)},
        gated=True,
        tiled_heads=True,
    )


ARCHITECTURES = (
    _hybrid("dense Qwen3.5 to 3.8", "qwen35", ("qwen3_5", "qwen3_5_text"), _GDN, _MLP),
    _hybrid("Qwen3.5 or 3.6 with experts", "qwen35moe", ("qwen3_5_moe", "qwen3_5_moe_text"), _GDN, _MOE),
    replace(_hybrid("Qwen3-Next", "qwen3next", ("qwen3_next",), _FUSED_GDN, _MOE), tiled_heads=False),
    Architecture(
        title="dense Qwen3",
        name="qwen3",
        model_types=("qwen3",),
        tensors=_LLAMA,
        layer_tensors={"attention": _LLAMA_LAYER | norms(_HEAD_NORMS)},
        defaults={"head_dim": 128},
        pre_tokenizers=dict.fromkeys(("qwen2", "deepseek-r1-qwen"), PreTokenizer((_QWEN2_WORDS,), nfc=True)),
    ),
    Architecture(
        title="Llama",
        name="llama",
        model_types=("llama",),
        tensors=_LLAMA,
        layer_tensors={"attention": _LLAMA_LAYER},
        pre_tokenizers={
            "smollm": PreTokenizer((r"\p{N}", _GPT2_WORDS)),
            "gpt-2": PreTokenizer((_GPT2_WORDS,)),
            **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _LLAMA3_TEXT),
        },
        paired_rope=True,
    ),
)


def named_in_config(config: Fields) -> Architecture:
    return _named(config, "model_type", lambda known: known.model_types)


def named_in_gguf(metadata: Fields) -> Architecture:
    if metadata.values.get("general.architecture") == "clip":
        raise metadata.error("it holds only a vision projector, and images are not supported. Give the main file.")
    return _named(metadata, "general.architecture", lambda known: (known.name,))


def _named(settings: Fields, key: str, names: Callable[[Architecture], tuple[str, ...]]) -> Architecture:
    name = settings.get(key, str)
    if found := next((known for known in ARCHITECTURES if name in names(known)), None):
        return found
    choices = ", ".join(f"{known.title} ({names(known)[0]})" for known in ARCHITECTURES)
    raise settings.error(f"the architecture {name!r} is not supported. Download a model of one of these: {choices}.")


def architecture_of(spec: ModelSpec) -> Architecture:
    return next(known for known in ARCHITECTURES if known.name == spec.architecture)


def pre_tokenizers() -> dict[str, PreTokenizer]:
    """Every architecture's, since models borrow each other's tokenizers."""
    return {name: rules for known in ARCHITECTURES for name, rules in known.pre_tokenizers.items()}


def from_gguf(tensors: Mapping[str, Tensor]) -> bool:
    """Whether canonical tensors, and so their tokenizer, come from a GGUF file rather than a transformers folder."""
    return tensors["embed_tokens"].origin == _VOCABULARY["embed_tokens"].gguf
