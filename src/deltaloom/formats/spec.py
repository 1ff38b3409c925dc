"""What a network is, whatever file it came from."""

from dataclasses import dataclass
from typing import Literal

LayerKind = Literal["attention", "gdn"]
HeadOrder = Literal["grouped", "tiled"]


@dataclass(frozen=True)
class AttentionSpec:
    """A full-attention layer. Rope turns the first `rotary_dim` of each head, pairing i with i + rotary_dim / 2."""

    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int
    normed: bool  # Queries and keys pass an RMS norm for each head.
    gated: bool  # Each head's rows of `q_proj` are its query, then its output gate.
    rope_gain: float = 1.0  # YaRN's attention factor. The weights of those norms already hold it.


@dataclass(frozen=True)
class GdnSpec:
    """A Gated DeltaNet layer.

    Value head j reads key head j // (value_heads / key_heads) when grouped, and j % key_heads when tiled.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int
    head_order: HeadOrder


@dataclass(frozen=True)
class MoeSpec:
    """Routed experts, which every layer has beside its own MLP. That MLP is the shared expert.

    The experts' matrices are stacked by rows, expert 0 first: `mlp.experts.gate_proj` and `mlp.experts.up_proj` are
    [experts * intermediate, hidden], and `mlp.experts.down_proj` is [experts * hidden, intermediate]. `mlp.router` is
    [experts, hidden], and `mlp.shared_gate` is [1, hidden].
    """

    experts: int
    active: int  # How many of them a token passes through.
    intermediate: int


@dataclass(frozen=True)
class ModelSpec:
    """A decoder's shape. `layers` is the trunk, without the multi-token prediction (MTP) head."""

    architecture: str
    vocab: int
    hidden: int
    intermediate: int
    layers: tuple[LayerKind, ...]
    attention: AttentionSpec
    gdn: GdnSpec | None
    norm_eps: float
    tied_head: bool
    max_context: int
    mtp: bool = False  # An MTP head's tensors are present, as those of layer `len(layers)`.
    moe: MoeSpec | None = None


def interleaved_layers(count: int, interval: int) -> tuple[LayerKind, ...]:
    """GDN layers, with attention at every `interval`th."""
    return tuple("gdn" if (index + 1) % interval else "attention" for index in range(count))
