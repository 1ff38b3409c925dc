"""The network: Qwen3.5's hybrid decoder, of which Llama is the case with plain attention in every layer."""

from collections.abc import Mapping

from deltaloom.formats.spec import GdnSpec, ModelSpec
from deltaloom.formats.tensor import Tensor
from deltaloom.options import Kv
from deltaloom.plan import kernels as op
from deltaloom.plan.buffers import Buffer, Dim
from deltaloom.plan.builder import Builder, State, Weight
from deltaloom.plan.inputs import PAGE, PAGES, SLOTS, VOCAB, Capacity
from deltaloom.plan.plan import Plan

HIDDEN, INTERMEDIATE = Dim("hidden"), Dim("intermediate")
HEAD_DIM, KV_HEADS, ROTARY = Dim("head_dim"), Dim("kv_heads"), Dim("rotary_dim")
KEY_DIM, VALUE_DIM, VALUE_HEADS = Dim("key_dim"), Dim("value_dim"), Dim("value_heads")
CHANNELS, TAPS, HISTORY = Dim("conv_channels"), Dim("conv_taps"), Dim("conv_history")


def build_plan(spec: ModelSpec, tensors: Mapping[str, Tensor], capacity: Capacity, kv: Kv = "f16") -> Plan:
    """The plan of one step. Its outputs are `logits` and `sampled`, for the rows that ask for them."""
    conditions = {"head_norm": spec.attention.normed, "output_gate": spec.attention.gated}
    net = Builder(capacity.sizes() | _sizes(spec), tensors, conditions)

    angles = net(op.ROPE_ANGLES, frequencies=Weight("rope_frequencies", (ROTARY // 2,)), width=ROTARY)
    x = net(op.EMBED, table=Weight("embed_tokens", (VOCAB, HIDDEN)))
    for index, kind in enumerate(spec.layers):
        with net.layer(index):
            normed = _norm(net, spec, x, "input_layernorm")
            if kind == "gdn":
                assert spec.gdn
                mixed = _gated_delta_net(net, spec, spec.gdn, normed)
            else:
                mixed = _attention(net, spec, normed, angles, kv)
            x = net(op.ADD, x=mixed, other=x)
            if index == len(spec.layers) - 1:  # Nothing after this has a state, so rows with no output end here.
                x = net(op.TAKE_ROWS, x=x)
            x = net(op.ADD, x=_mlp(net, _norm(net, spec, x, "post_attention_layernorm")), other=x)
    head = Weight("lm_head", (VOCAB, HIDDEN), alias_of="embed_tokens" if spec.tied_head else None)
    logits = net(op.MATMUL, x=_norm(net, spec, x, "norm"), weight=head, output="logits")
    net(op.SAMPLE, logits=logits, output="sampled")
    return net.plan()


def _gated_delta_net(net: Builder, spec: ModelSpec, gdn: GdnSpec, x: Buffer) -> Buffer:
    keys, values = KEY_DIM * gdn.key_heads, VALUE_DIM * gdn.value_heads
    qkv = _linear(net, x, "linear_attn.in_proj_qkv", CHANNELS)
    gate = _linear(net, x, "linear_attn.in_proj_z", values)
    decay = _linear(net, x, "linear_attn.in_proj_a", VALUE_HEADS)
    beta = _linear(net, x, "linear_attn.in_proj_b", VALUE_HEADS)

    taps, window = Weight("linear_attn.conv1d", (CHANNELS, TAPS)), State("conv_window", (SLOTS, HISTORY, CHANNELS))
    qkv = net(op.CAUSAL_CONV, x=qkv, weight=taps, window=window)
    q = net(op.SLICE, x=qkv, period=CHANNELS, offset=0, dim=keys, width=keys)
    k = net(op.SLICE, x=qkv, period=CHANNELS, offset=keys, dim=keys, width=keys)
    v = net(op.SLICE, x=qkv, period=CHANNELS, offset=keys * 2, dim=values, width=values)
    q = net(op.L2_NORM, x=q, dim=KEY_DIM, scale=gdn.key_dim**-0.5)
    k = net(op.L2_NORM, x=k, dim=KEY_DIM, scale=1.0)
    rate, bias = Weight("linear_attn.decay_rate", (VALUE_HEADS,)), Weight("linear_attn.dt_bias", (VALUE_HEADS,))
    decay = net(op.LOG_DECAY, x=decay, rate=rate, bias=bias)
    beta = net(op.SIGMOID, x=beta)

    state, tiled = State("delta_state", (SLOTS, VALUE_HEADS, KEY_DIM, VALUE_DIM)), int(gdn.head_order == "tiled")
    y = net(op.DELTA_RULE, q=q, k=k, v=v, log_decay=decay, beta=beta, state=state, tiled=tiled)
    y = net(op.SILU_GATE, x=_norm(net, spec, y, "linear_attn.norm", VALUE_DIM), other=gate)
    return _linear(net, y, "linear_attn.out_proj", HIDDEN)


def _attention(net: Builder, spec: ModelSpec, x: Buffer, angles: Buffer, kv: Kv) -> Buffer:
    queries, kv_width = HEAD_DIM * spec.attention.heads, HEAD_DIM * spec.attention.kv_heads
    q = _linear(net, x, "self_attn.q_proj", queries * 2 if spec.attention.gated else queries)
    k = _linear(net, x, "self_attn.k_proj", kv_width)
    v = _linear(net, x, "self_attn.v_proj", kv_width)

    gate = net(op.SLICE, x=q, period=HEAD_DIM * 2, offset=HEAD_DIM, dim=HEAD_DIM, width=queries, when="output_gate")
    q = net(op.SLICE, x=q, period=HEAD_DIM * 2, offset=0, dim=HEAD_DIM, width=queries, when="output_gate")
    q = _norm(net, spec, q, "self_attn.q_norm", HEAD_DIM, when="head_norm")
    k = _norm(net, spec, k, "self_attn.k_norm", HEAD_DIM, when="head_norm")
    q = net(op.ROPE, x=q, angles=angles, dim=HEAD_DIM)
    k = net(op.ROPE, x=k, angles=angles, dim=HEAD_DIM)

    keys, values = _pages("keys", HEAD_DIM), _pages("values", HEAD_DIM)
    if kv == "q8":
        key_scales, value_scales = (_pages(name, HEAD_DIM // op.KV_BLOCK) for name in ("key_scales", "value_scales"))
        y = net(
            op.ATTENTION_Q8, q=q, k=k, v=v, keys=keys, values=values, key_scales=key_scales, value_scales=value_scales
        )
    else:
        y = net(op.ATTENTION, q=q, k=k, v=v, keys=keys, values=values)
    y = net(op.SIGMOID_GATE, x=y, other=gate, when="output_gate")
    return _linear(net, y, "self_attn.o_proj", HIDDEN)


def _mlp(net: Builder, x: Buffer) -> Buffer:
    gate = _linear(net, x, "mlp.gate_proj", INTERMEDIATE)
    up = _linear(net, x, "mlp.up_proj", INTERMEDIATE)
    return _linear(net, net(op.SILU_GATE, x=up, other=gate), "mlp.down_proj", HIDDEN)


def _linear(net: Builder, x: Buffer, name: str, width: Dim) -> Buffer:
    return net(op.MATMUL, x=x, weight=Weight(name, (width, x.shape[-1])))


def _norm(net: Builder, spec: ModelSpec, x: Buffer, name: str, dim: Dim = HIDDEN, when: str | None = None) -> Buffer:
    return net(op.RMS_NORM, x=x, weight=Weight(name, (dim,)), eps=spec.norm_eps, when=when)


def _pages(name: str, width: Dim) -> State:
    return State(name, (PAGES, PAGE, KV_HEADS, width))


def _sizes(spec: ModelSpec) -> dict[str, int]:
    sizes = {
        VOCAB: spec.vocab,
        HIDDEN: spec.hidden,
        INTERMEDIATE: spec.intermediate,
        HEAD_DIM: spec.attention.head_dim,
        KV_HEADS: spec.attention.kv_heads,
        ROTARY: spec.attention.rotary_dim,
    }
    if gdn := spec.gdn:
        sizes |= {
            KEY_DIM: gdn.key_dim,
            VALUE_DIM: gdn.value_dim,
            VALUE_HEADS: gdn.value_heads,
            CHANNELS: 2 * gdn.key_heads * gdn.key_dim + gdn.value_heads * gdn.value_dim,
            TAPS: gdn.conv_taps,
            HISTORY: gdn.conv_taps - 1,
        }
    return {dim.name: size for dim, size in sizes.items()}
