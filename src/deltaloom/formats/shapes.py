"""The shape that a spec implies for each tensor, by canonical name. A layer's are named without `layers.N.`."""

from deltaloom.formats.spec import LayerKind, ModelSpec

Shapes = dict[str, tuple[int, ...]]


def outer_shapes(spec: ModelSpec) -> Shapes:
    tables = ["embed_tokens"] if spec.tied_head else ["embed_tokens", "lm_head"]
    return {"norm": (spec.hidden,), **dict.fromkeys(tables, (spec.vocab, spec.hidden))}


def layer_shapes(spec: ModelSpec, kind: LayerKind) -> Shapes:
    return (_gdn_shapes(spec) if kind == "gdn" else _attention_shapes(spec)) | {
        "input_layernorm": (spec.hidden,),
        "post_attention_layernorm": (spec.hidden,),
        "mlp.gate_proj": (spec.intermediate, spec.hidden),
        "mlp.up_proj": (spec.intermediate, spec.hidden),
        "mlp.down_proj": (spec.hidden, spec.intermediate),
        **_expert_shapes(spec),
    }


def mtp_shapes(spec: ModelSpec) -> Shapes:
    """The tensors that every MTP head has."""
    norms = dict.fromkeys(["mtp.embedding_norm", "mtp.hidden_norm", "mtp.norm"], (spec.hidden,))
    return layer_shapes(spec, "attention") | norms | {"mtp.fc": (spec.hidden, 2 * spec.hidden)}


def _expert_shapes(spec: ModelSpec) -> Shapes:
    if not (moe := spec.moe):
        return {}
    return {
        "mlp.router": (moe.experts, spec.hidden),
        "mlp.shared_gate": (1, spec.hidden),
        "mlp.experts.gate_proj": (moe.experts * moe.intermediate, spec.hidden),
        "mlp.experts.up_proj": (moe.experts * moe.intermediate, spec.hidden),
        "mlp.experts.down_proj": (moe.experts * spec.hidden, moe.intermediate),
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
