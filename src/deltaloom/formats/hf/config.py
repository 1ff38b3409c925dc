"""A transformers model's config.json and generation_config.json, as a spec, rope frequencies and sampling defaults."""

from dataclasses import dataclass
from pathlib import Path

from deltaloom.errors import ModelError
from deltaloom.formats import rope
from deltaloom.formats.architecture_terms import Architecture
from deltaloom.formats.architectures import named_in_config
from deltaloom.formats.fields import LARGEST_SIZE, Fields
from deltaloom.formats.limits import MOST_LAYERS, check_spec
from deltaloom.formats.spec import AttentionSpec, GdnSpec, LayerKind, ModelSpec, MoeSpec, interleaved_layers
from deltaloom.formats.tensor import Tensor

MOST_CONFIG_BYTES = 4 << 20  # A real one takes a few thousand, or a hundred times that if it lists quantised modules.

_LAYER_KINDS: dict[str, LayerKind] = {"linear_attention": "gdn", "full_attention": "attention"}
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_SUPPORTED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "output_gate_type": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "attn_output_gate": (True,),
    "rope_interleaved": (False,),
    "norm_topk_prob": (True,),
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([],),
    "use_sliding_window": (False,),
}


@dataclass(frozen=True)
class Config:
    architecture: Architecture
    spec: ModelSpec
    rope_frequencies: Tensor
    text: Fields  # The language model's own settings.
    fp8_block: tuple[int, int] | None  # The rows and columns that share a scale, if matrices may be FP8.


def load_config(path: Path) -> Fields:
    if (size := path.stat().st_size) > MOST_CONFIG_BYTES:
        raise ModelError(f"{path} has {size:,} bytes, and a config should have at most {MOST_CONFIG_BYTES:,}")
    return Fields.load(path)


def read_config(config: Fields) -> Config:
    architecture = named_in_config(config)
    text = (config.section("text_config") if "text_config" in config else config).over(architecture.defaults)
    fp8_block = _fp8_block(config) or _fp8_block(text)
    for key, supported in _SUPPORTED.items():
        text.require(key, *supported)
    if text.get("use_sliding_window", bool, True):
        text.require("sliding_window")

    # Older configs keep theta and the rotary share at the top, and the rest under rope_scaling.
    rope_settings = text.section("rope_scaling").over(text.section("rope_parameters").over(text.values).values)
    hidden = text.integer("hidden_size")
    heads = text.integer("num_attention_heads")
    head_dim = text.integer("head_dim", hidden // heads)
    if "partial_rotary_factor" not in architecture.defaults:
        rope_settings.require("partial_rotary_factor", 1)
    rotary_share = rope_settings.positive("partial_rotary_factor", 1.0)
    layers = _layers(text, architecture)
    spec = ModelSpec(
        architecture=architecture.name,
        vocab=text.integer("vocab_size"),
        hidden=hidden,
        intermediate=text.integer("shared_expert_intermediate_size" if architecture.moe else "intermediate_size"),
        layers=layers,
        attention=AttentionSpec(
            heads=heads,
            kv_heads=text.integer("num_key_value_heads", heads),
            head_dim=head_dim,
            rotary_dim=int(head_dim * rotary_share),
            normed=architecture.normed,
            gated=architecture.gated,
        ),
        gdn=_gdn(text) if "gdn" in layers else None,
        norm_eps=text.positive("rms_norm_eps", 1e-6),
        tied_head=any(level.get("tie_word_embeddings", bool, False) for level in (config, text)),
        max_context=text.integer("max_position_embeddings"),
        moe=_moe(text, architecture),
    )
    if yarn := _yarn(rope_settings):
        spec = yarn.stretch(spec)
    check_spec(spec, config)
    return Config(architecture, spec, _rope_frequencies(rope_settings, spec, yarn), text, fp8_block)


def read_sampling(generation: Fields) -> dict[str, float]:
    sampling = {name: generation.number(name) for name in _SAMPLING if name in generation}
    return sampling if generation.get("do_sample", bool, True) else sampling | {"temperature": 0.0}


def _fp8_block(level: Fields) -> tuple[int, int] | None:
    """Refuses any other quantisation, by name."""
    if "quantization" in level:
        scheme = "MLX"
    elif "quantization_config" in level:
        settings = level.section("quantization_config")
        match settings.values:
            case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]}:
                if not 0 < min(rows, columns) <= max(rows, columns) <= LARGEST_SIZE:
                    raise settings.wrong("weight_block_size", "two positive sizes")
                return rows, columns
            case {"quant_method": "fp8"}:
                scheme = "FP8 without block scales"
            case {"load_in_4bit": True} | {"load_in_8bit": True}:
                scheme = "bitsandbytes"
            case _:
                names = (settings.get(key, str, "") for key in ("quant_method", "quant_algo", "format"))
                scheme = repr(" ".join(filter(None, names))[:80] or "an unnamed scheme")
    else:
        return None
    raise level.error(
        f"weights quantised with {scheme} are not supported. Download a GGUF file of this model, such as its Q4_K_M, "
        "or its original BF16 or block-scaled FP8 safetensors, which --quant can shrink as they load."
    )


def _layers(text: Fields, architecture: Architecture) -> tuple[LayerKind, ...]:
    count = text.integer("num_hidden_layers", most=MOST_LAYERS)
    if "layer_types" not in text:
        return interleaved_layers(count, text.integer("full_attention_interval", 4) if architecture.hybrid else 1)
    names = text.get("layer_types", list)
    if len(names) != count:
        raise text.error(f"layer_types has {len(names)} entries for {count} layers")
    supported = list(_LAYER_KINDS) if architecture.hybrid else ["full_attention"]
    for name in names:
        if name not in supported:
            raise text.error(f"the layer type {name!r} is not supported")
    return tuple(_LAYER_KINDS[name] for name in names)


def _gdn(text: Fields) -> GdnSpec:
    return GdnSpec(
        key_heads=text.integer("linear_num_key_heads"),
        value_heads=text.integer("linear_num_value_heads"),
        key_dim=text.integer("linear_key_head_dim"),
        value_dim=text.integer("linear_value_head_dim"),
        conv_taps=text.integer("linear_conv_kernel_dim"),
        head_order="grouped",
    )


def _moe(text: Fields, architecture: Architecture) -> MoeSpec | None:
    count = "num_local_experts" if "num_local_experts" in text else "num_experts"
    if not architecture.moe:
        text.require(count, 0)
        return None
    return MoeSpec(text.integer(count), text.integer("num_experts_per_tok"), text.integer("moe_intermediate_size"))


def _rope_type(settings: Fields) -> str:
    return settings.get("rope_type", str, settings.get("type", str, "default"))


def _yarn(settings: Fields) -> rope.Yarn | None:
    if _rope_type(settings) != "yarn":
        return None
    declared = settings.integer("max_position_embeddings")
    trained = settings.integer("original_max_position_embeddings", declared)
    factor = settings.positive("factor", declared / trained)
    gain = rope.yarn_gain(factor)
    if all(settings.number(key, 0) for key in ("mscale", "mscale_all_dim")):
        above, below = (rope.yarn_gain(factor, settings.positive(key)) for key in ("mscale", "mscale_all_dim"))
        gain = above / below
    return rope.Yarn(
        factor=factor,
        gain=settings.positive("attention_factor", gain),
        trained_context=trained,
        high_turns=settings.positive("beta_fast", 32),
        low_turns=settings.positive("beta_slow", 1),
        theta=rope.yarn_theta(settings, "rope_theta"),
        whole_pairs=settings.get("truncate", bool, True),
    )


def _rope_frequencies(settings: Fields, spec: ModelSpec, yarn: rope.Yarn | None) -> Tensor:
    frequencies = rope.frequencies(settings.positive("rope_theta", 10000.0), spec.attention.rotary_dim)
    scaling = _rope_type(settings)
    if yarn:
        frequencies = yarn.scaled(frequencies)
    elif scaling == "linear":
        frequencies /= settings.positive("factor")
    elif scaling == "llama3":
        low_turns, high_turns = settings.positive("low_freq_factor"), settings.positive("high_freq_factor")
        if high_turns <= low_turns:
            raise settings.wrong("high_freq_factor", "above low_freq_factor")
        frequencies = rope.llama3_scaled(
            frequencies,
            factor=settings.positive("factor"),
            low_turns=low_turns,
            high_turns=high_turns,
            trained_context=settings.integer("original_max_position_embeddings", spec.max_context),
        )
    elif scaling != "default":
        raise settings.error(f"{scaling!r} rope scaling is not supported; linear, llama3 and yarn are")
    return Tensor.of("rope_frequencies", frequencies)
