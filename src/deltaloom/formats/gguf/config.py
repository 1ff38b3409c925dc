"""A GGUF model's metadata, as a spec, rope frequencies and sampling defaults."""

from dataclasses import replace

from deltaloom.formats import rope
from deltaloom.formats.architecture_terms import Architecture
from deltaloom.formats.fields import Fields
from deltaloom.formats.gguf.parts import Gguf
from deltaloom.formats.limits import MOST_LAYERS, check_spec
from deltaloom.formats.spec import AttentionSpec, GdnSpec, LayerKind, ModelSpec, MoeSpec, interleaved_layers
from deltaloom.formats.tensor import Tensor
from deltaloom.formats.text.strings import StringArray

ROPE_DIVISORS = "rope_freqs.weight"

_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_SUPPORTED: dict[str, tuple[object, ...]] = {
    "attention.sliding_window": (0,),
    "attention.scale": (0,),
    "attention.clamp_kqv": (0,),
    "attention.causal": (True,),
    "expert_gating_func": (1,),  # Softmax.
    "expert_weights_scale": (0, 1),
    "expert_weights_norm": (True,),
    "norm_top_k_prob": (True,),
    "rope.scaling.type": ("none", "linear", "yarn"),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": (0,),
}


def read_config(gguf: Gguf, architecture: Architecture) -> tuple[ModelSpec, Tensor]:
    """The spec, and the rope frequencies."""
    metadata, at = gguf.metadata, architecture.name
    for key, supported in _SUPPORTED.items():
        metadata.require(f"{at}.{key}", *supported)
    hidden = metadata.integer(f"{at}.embedding_length")
    heads = metadata.integer(f"{at}.attention.head_count")
    head_dim = metadata.integer(f"{at}.attention.key_length", hidden // heads)
    metadata.require(f"{at}.attention.value_length", head_dim)
    layers = _layers(metadata, architecture)
    shared_width = f"{at}.expert_shared_feed_forward_length"
    spec = ModelSpec(
        architecture=architecture.name,
        vocab=metadata.integer(f"{at}.vocab_size", len(metadata.get("tokenizer.ggml.tokens", StringArray))),
        hidden=hidden,
        intermediate=metadata.integer(shared_width if shared_width in metadata else f"{at}.feed_forward_length"),
        layers=layers,
        attention=AttentionSpec(
            heads=heads,
            kv_heads=_kv_heads(metadata, f"{at}.attention.head_count_kv", heads),
            head_dim=head_dim,
            rotary_dim=metadata.integer(f"{at}.rope.dimension_count", head_dim),
            normed=architecture.normed,
            gated=architecture.gated,
        ),
        gdn=_gdn(metadata, architecture) if "gdn" in layers else None,
        norm_eps=metadata.positive(f"{at}.attention.layer_norm_rms_epsilon"),
        tied_head="output.weight" not in gguf.tensors,
        max_context=metadata.integer(f"{at}.context_length"),
        moe=_moe(metadata, architecture),
    )
    if yarn := _yarn(metadata, at):
        spec = yarn.stretch(spec)
    check_spec(spec, metadata)
    return spec, _rope_frequencies(gguf, spec, yarn)


def read_sampling(metadata: Fields) -> dict[str, float]:
    keys = {name: f"general.sampling.{key}" for name, key in _SAMPLING.items()}
    return {name: metadata.number(key) for name, key in keys.items() if key in metadata}


def _layers(metadata: Fields, architecture: Architecture) -> tuple[LayerKind, ...]:
    at = architecture.name
    blocks = metadata.integer(f"{at}.block_count", most=MOST_LAYERS)
    trunk = blocks - metadata.integer(f"{at}.nextn_predict_layers", 0, least=0, most=blocks - 1)
    if not architecture.hybrid:
        return interleaved_layers(trunk, 1)
    if (key := f"{at}.attention.recurrent_layers") in metadata:
        recurrent = True
    elif isinstance(metadata.values.get(key := f"{at}.attention.head_count_kv"), memoryview):
        recurrent = False  # Ollama gives each layer's KV heads, and a GDN layer has none.
    else:
        return interleaved_layers(trunk, metadata.integer(f"{at}.full_attention_interval", 4))
    flags = metadata.get(key, memoryview)
    if len(flags) not in (trunk, blocks):
        raise metadata.error(f"{key} has {len(flags)} entries for {blocks} blocks")
    return tuple("gdn" if bool(flag) == recurrent else "attention" for flag in flags[:trunk])


def _kv_heads(metadata: Fields, key: str, heads: int) -> int:
    if isinstance(by_layer := metadata.values.get(key), memoryview):
        if len(counts := set(by_layer[:MOST_LAYERS]) - {0}) != 1:
            raise metadata.wrong(key, "the same in every attention layer")
        metadata = replace(metadata, values={key: counts.pop()})
    return metadata.integer(key, heads)


def _gdn(metadata: Fields, architecture: Architecture) -> GdnSpec:
    at = f"{architecture.name}.ssm"
    value_heads = metadata.integer(f"{at}.time_step_rank")
    value_dim, spare = divmod(metadata.integer(f"{at}.inner_size"), value_heads)
    if spare:
        raise metadata.wrong(f"{at}.inner_size", f"a multiple of the {value_heads} value heads")
    return GdnSpec(
        key_heads=metadata.integer(f"{at}.group_count"),
        value_heads=value_heads,
        key_dim=metadata.integer(f"{at}.state_size"),
        value_dim=value_dim,
        conv_taps=metadata.integer(f"{at}.conv_kernel"),
        head_order="tiled" if metadata.get(f"{at}.v_head_reordered", bool, architecture.tiled_heads) else "grouped",
    )


def _moe(metadata: Fields, architecture: Architecture) -> MoeSpec | None:
    at = f"{architecture.name}.expert"
    if not architecture.moe:
        metadata.require(f"{at}_count", 0)
        return None
    return MoeSpec(*(metadata.integer(f"{at}_{key}") for key in ("count", "used_count", "feed_forward_length")))


def _yarn(metadata: Fields, architecture: str) -> rope.Yarn | None:
    at = f"{architecture}.rope.scaling"
    if metadata.get(f"{at}.type", str, "") != "yarn":
        return None
    factor, declared = metadata.positive(f"{at}.factor"), metadata.integer(f"{architecture}.context_length")
    # The converter puts either of two settings here: `attention_factor`, which is the gain, or `attn_factor`, which
    # transformers and llama.cpp ignore. A value below 1, as in DeepSeek-R1-0528-Qwen3-8B, is the second.
    key = f"{at}.yarn_attn_factor"
    return rope.Yarn(
        factor=factor,
        gain=metadata.positive(key) if metadata.number(key, 0) >= 1 else rope.yarn_gain(factor),
        trained_context=metadata.integer(f"{at}.original_context_length", declared),
        high_turns=metadata.positive(f"{at}.yarn_beta_fast", 32),
        low_turns=metadata.positive(f"{at}.yarn_beta_slow", 1),
        theta=rope.yarn_theta(metadata, f"{architecture}.rope.freq_base"),
    )


def _rope_frequencies(gguf: Gguf, spec: ModelSpec, yarn: rope.Yarn | None) -> Tensor:
    metadata, at = gguf.metadata, f"{spec.architecture}.rope"
    frequencies = rope.frequencies(metadata.positive(f"{at}.freq_base", 10000.0), spec.attention.rotary_dim)
    if yarn:
        frequencies = yarn.scaled(frequencies)
    elif metadata.get(f"{at}.scaling.type", str, "linear") == "linear":
        for key in (f"{at}.scaling.factor", f"{at}.scale_linear"):
            if metadata.number(key, 0.0):  # Zero means no scaling.
                frequencies /= metadata.positive(key)
                break
    if listed := gguf.tensors.get(ROPE_DIVISORS):
        divisors = listed.tensor()
        if divisors.shape != frequencies.shape or not (divisors.array() > 1e-6).all():
            raise listed.error(f"should hold {len(frequencies)} positive numbers")
        frequencies /= divisors.array()
    return Tensor.of("rope_frequencies", frequencies)
