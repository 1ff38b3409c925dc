"""The network: Qwen3.5's hybrid decoder, of which Llama is the case with plain attention in every layer."""

from collections.abc import Mapping
from typing import Any

from deltaloom.formats.spec import GdnSpec, ModelSpec, MoeSpec
from deltaloom.formats.tensor import Tensor
from deltaloom.options import Kv
from deltaloom.plan import kernels as op
from deltaloom.plan.buffers import Buffer, Dim
from deltaloom.plan.builder import Builder, Stash, State, Weight
from deltaloom.plan.inputs import ONE, OUTPUTS, PAGE, PAGES, SLOTS, STASH_ROWS, STASHES, VOCAB, Capacity
from deltaloom.plan.plan import Plan

HIDDEN, INTERMEDIATE = Dim("hidden"), Dim("intermediate")
EXPERTS, EXPERT_WIDTH = Dim("experts"), Dim("expert_intermediate")
HEAD_DIM, KV_HEADS, ROTARY = Dim("head_dim"), Dim("kv_heads"), Dim("rotary_dim")
KEY_DIM, VALUE_DIM, VALUE_HEADS = Dim("key_dim"), Dim("value_dim"), Dim("value_heads")
CHANNELS, TAPS, HISTORY = Dim("conv_channels"), Dim("conv_taps"), Dim("conv_history")
FREQUENCIES = Weight("rope_frequencies", (ROTARY // 2,), shared=True)
EMBEDDING = Weight("embed_tokens", (VOCAB, HIDDEN), shared=True)


def build_plan(spec: ModelSpec, tensors: Mapping[str, Tensor], capacity: Capacity, kv: Kv = "f16") -> Plan:
    """The plan of one step. In each phase its outputs are `logits` and `sampled`, for the rows that ask for them."""
    mtp = spec.mtp and capacity.shortlist > 0
    conditions = {
        "head_norm": spec.attention.normed,
        "output_gate": spec.attention.gated,
        "experts": spec.moe is not None,
        "mtp": mtp,
        "no_mtp": not mtp,
    }
    net = Builder(capacity.sizes() | _sizes(spec), tensors, conditions)

    angles = net(op.ROPE_ANGLES, frequencies=FREQUENCIES, width=ROTARY)
    x = net(op.EMBED, table=EMBEDDING)
    for index, kind in enumerate(spec.layers):
        with net.layer(index):
            normed = _norm(net, spec, x, "input_layernorm")
            if kind == "gdn":
                assert spec.gdn
                mixed = _gated_delta_net(net, spec, spec.gdn, normed)
            else:
                mixed = _attention(net, spec, normed, angles, kv)
            x = net(op.ADD, x=mixed, other=x)
            if index == len(spec.layers) - 1:  # Only the MTP head has a state after this, and a use for every row.
                x = net(op.TAKE_ROWS, x=x, when="no_mtp")
            x = _mlp(net, spec, x)
    hidden = _norm(net, spec, x, "norm")
    head = Weight("lm_head", (VOCAB, HIDDEN), alias_of=EMBEDDING.name if spec.tied_head else None, shared=True)
    logits = net(op.MATMUL, x=net(op.TAKE_ROWS, x=hidden, when="mtp"), weight=head, output="logits")
    net(op.SAMPLE, logits=logits, output="sampled")
    if mtp:
        _mtp_head(net, spec, hidden, angles, head, kv)
    return net.plan()


def _mtp_head(net: Builder, spec: ModelSpec, hidden: Buffer, angles: Buffer, head: Weight, kv: Kv) -> None:
    """One more attention layer. Its row t reads token t and the hidden row before it, and guesses token t + 1."""
    window, stash = State("last_hidden", (SLOTS, ONE, HIDDEN)), _stash("hidden_stash", HIDDEN)
    guesses = Stash("guesses", (OUTPUTS, HIDDEN))

    def own(weight: Weight) -> Weight:
        return Weight(name, weight.shape) if net.has(name := f"mtp.{weight.name}") else weight

    def inputs(previous: Buffer) -> tuple[Buffer, Buffer]:
        token = _norm(net, spec, net(op.EMBED, table=own(EMBEDDING)), "mtp.embedding_norm")
        both = net(op.CONCAT, x=token, other=_norm(net, spec, previous, "mtp.hidden_norm"), width=HIDDEN * 2)
        x = _linear(net, both, "mtp.fc", HIDDEN)
        return x, _norm(net, spec, x, "input_layernorm")

    # Every step fills its KV, drafting or not, so that it depends on the prefix alone. That needs no more of the layer.
    with net.layer(len(spec.layers), "mtp"):
        _, normed = inputs(net(op.DELAY, x=hidden, window=window, window_stash=stash))
        k, v = (_linear(net, normed, f"self_attn.{name}_proj", HEAD_DIM * spec.attention.kv_heads) for name in "kv")
        k = _turned(net, spec, k, "self_attn.k_norm", angles)
        net.store(op.STORE_KV_Q8 if kv == "q8" else op.STORE_KV, k=k, v=v, **_pages(kv))

    with net.layer(len(spec.layers), "mtp", phase="draft"):
        angles = net(op.ROPE_ANGLES, frequencies=FREQUENCIES, width=ROTARY)
        x, normed = inputs(net(op.RECALL, guesses=guesses, window=window, window_stash=stash))
        x = net(op.ADD, x=_attention(net, spec, normed, angles, kv, skipped=1), other=x)  # No row comes before row 0.
        guess = net(op.TAKE_ROWS, x=_norm(net, spec, _mlp(net, spec, x), "mtp.norm"), output=guesses)
        net(op.SAMPLE, logits=net(op.LISTED_MATMUL, x=guess, weight=own(head), output="logits"), output="sampled")


def _gated_delta_net(net: Builder, spec: ModelSpec, gdn: GdnSpec, x: Buffer) -> Buffer:
    keys, values = KEY_DIM * gdn.key_heads, VALUE_DIM * gdn.value_heads
    qkv = _linear(net, x, "linear_attn.in_proj_qkv", CHANNELS)
    gate = _linear(net, x, "linear_attn.in_proj_z", values)
    decay = _linear(net, x, "linear_attn.in_proj_a", VALUE_HEADS)
    beta = _linear(net, x, "linear_attn.in_proj_b", VALUE_HEADS)

    taps, window = Weight("linear_attn.conv1d", (CHANNELS, TAPS)), State("conv_window", (SLOTS, HISTORY, CHANNELS))
    qkv = net(op.CAUSAL_CONV, x=qkv, weight=taps, window=window, window_stash=_stash("conv_stash", CHANNELS))
    q = net(op.SLICE, x=qkv, period=CHANNELS, offset=0, dim=keys, width=keys)
    k = net(op.SLICE, x=qkv, period=CHANNELS, offset=keys, dim=keys, width=keys)
    v = net(op.SLICE, x=qkv, period=CHANNELS, offset=keys * 2, dim=values, width=values)
    q = net(op.L2_NORM, x=q, dim=KEY_DIM, scale=gdn.key_dim**-0.5)
    k = net(op.L2_NORM, x=k, dim=KEY_DIM, scale=1.0)
    rate, bias = Weight("linear_attn.decay_rate", (VALUE_HEADS,)), Weight("linear_attn.dt_bias", (VALUE_HEADS,))
    decay = net(op.LOG_DECAY, x=decay, rate=rate, bias=bias)
    beta = net(op.SIGMOID, x=beta)

    state, tiled = State("delta_state", (SLOTS, VALUE_HEADS, KEY_DIM, VALUE_DIM)), int(gdn.head_order == "tiled")
    widths = {"decay_stash": VALUE_HEADS, "key_stash": keys, "update_stash": values}
    stashes: dict[str, Any] = {name: _stash(name, width) for name, width in widths.items()}
    y = net(op.DELTA_RULE, q=q, k=k, v=v, log_decay=decay, beta=beta, state=state, tiled=tiled, **stashes)
    y = net(op.SILU_GATE, x=_norm(net, spec, y, "linear_attn.norm", VALUE_DIM), other=gate)
    return _linear(net, y, "linear_attn.out_proj", HIDDEN)


def _attention(net: Builder, spec: ModelSpec, x: Buffer, angles: Buffer, kv: Kv, skipped: int = 0) -> Buffer:
    queries, kv_width = HEAD_DIM * spec.attention.heads, HEAD_DIM * spec.attention.kv_heads
    q = _linear(net, x, "self_attn.q_proj", queries * 2 if spec.attention.gated else queries)
    k = _linear(net, x, "self_attn.k_proj", kv_width)
    v = _linear(net, x, "self_attn.v_proj", kv_width)

    gate = net(op.SLICE, x=q, period=HEAD_DIM * 2, offset=HEAD_DIM, dim=HEAD_DIM, width=queries, when="output_gate")
    q = net(op.SLICE, x=q, period=HEAD_DIM * 2, offset=0, dim=HEAD_DIM, width=queries, when="output_gate")
    q, k = _turned(net, spec, q, "self_attn.q_norm", angles), _turned(net, spec, k, "self_attn.k_norm", angles)
    y = net(op.ATTENTION_Q8 if kv == "q8" else op.ATTENTION, q=q, k=k, v=v, skipped=skipped, **_pages(kv))
    y = net(op.SIGMOID_GATE, x=y, other=gate, when="output_gate")
    return _linear(net, y, "self_attn.o_proj", HIDDEN)


def _turned(net: Builder, spec: ModelSpec, heads: Buffer, norm: str, angles: Buffer) -> Buffer:
    return net(op.ROPE, x=_norm(net, spec, heads, norm, HEAD_DIM, when="head_norm"), angles=angles, dim=HEAD_DIM)


def _mlp(net: Builder, spec: ModelSpec, residual: Buffer) -> Buffer:
    x = _norm(net, spec, residual, "post_attention_layernorm")
    if spec.moe:
        with net.part("experts"):
            return _experts(net, spec.moe, x, residual)
    gate = _linear(net, x, "mlp.gate_proj", INTERMEDIATE)
    up = _linear(net, x, "mlp.up_proj", INTERMEDIATE)
    return net(op.ADD, x=_linear(net, net(op.SILU_GATE, x=up, other=gate), "mlp.down_proj", HIDDEN), other=residual)


def _experts(net: Builder, moe: MoeSpec, x: Buffer, residual: Buffer) -> Buffer:
    """The shared expert and the routed ones take turns, since neighbouring steps that are independent run at once."""
    scores, shared_gate = _linear(net, x, "mlp.router", EXPERTS), _linear(net, x, "mlp.shared_gate", ONE)
    gate, up = (_linear(net, x, f"mlp.{name}_proj", INTERMEDIATE) for name in ("gate", "up"))
    shared = net(op.SILU_GATE, x=up, other=gate)
    routes = net(op.ROUTE, scores=scores, active=moe.active, width=ONE * (op.PLACE + 1))

    def routed_linear(x: Buffer, name: str, width: Dim, *, routed: bool) -> Buffer:
        weight = Weight(f"mlp.experts.{name}_proj", (width * moe.experts, x.shape[-1]))
        return net(op.EXPERT_MATMUL, x=x, weight=weight, routes=routes, routed=int(routed), width=width)

    gate, up = (routed_linear(x, name, EXPERT_WIDTH, routed=False) for name in ("gate", "up"))
    y = net(op.SILU_GATE, x=up, other=gate)
    shared, y = _linear(net, shared, "mlp.down_proj", HIDDEN), routed_linear(y, "down", HIDDEN, routed=True)
    others: dict[str, Any] = {"shared": shared, "shared_gate": shared_gate, "residual": residual}
    return net(op.MIX_EXPERTS, x=y, scores=scores, routes=routes, active=moe.active, **others)


def _linear(net: Builder, x: Buffer, name: str, width: Dim) -> Buffer:
    return net(op.MATMUL, x=x, weight=Weight(name, (width, x.shape[-1])))


def _norm(net: Builder, spec: ModelSpec, x: Buffer, name: str, dim: Dim = HIDDEN, when: str | None = None) -> Buffer:
    return net(op.RMS_NORM, x=x, weight=Weight(name, (dim,)), eps=spec.norm_eps, when=when)


def _pages(kv: Kv) -> dict[str, Any]:
    """An attention layer's states, by port."""
    widths = dict.fromkeys(("keys", "values"), HEAD_DIM)
    if kv == "q8":
        widths |= dict.fromkeys(("key_scales", "value_scales"), HEAD_DIM // op.KV_BLOCK)
    return {name: State(name, (PAGES, PAGE, KV_HEADS, width)) for name, width in widths.items()}


def _stash(name: str, width: Dim) -> Stash:
    return Stash(name, (STASHES, STASH_ROWS, width))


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
    if moe := spec.moe:
        sizes |= {EXPERTS: moe.experts, EXPERT_WIDTH: moe.intermediate}
    return {dim.name: size for dim, size in sizes.items()}
