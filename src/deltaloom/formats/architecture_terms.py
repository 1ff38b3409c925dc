"""The terms in which `architectures.py` describes a family of models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from deltaloom.formats.shapes import layer_shapes
from deltaloom.formats.spec import LayerKind, ModelSpec


@dataclass(frozen=True)
class Weave:
    """The rows of a fused matrix: `turns` times over, each strand gives that many rows of the matrix that it names.

    A matrix that has several strands is all the rows of its first, then all those of its second, and so on.
    """

    turns: int
    strands: list[tuple[str, int]]


@dataclass(frozen=True)
class Stored:
    """What each container calls a tensor. A layer's tensors are named without their `layers.N.` or `blk.N.`."""

    hf: str | None  # None if only GGUF files have it.
    gguf: str
    matrix: bool = True  # A matrix keeps its stored type. The rest become F32.
    zero_centred: bool = False  # safetensors holds the multiplier less one.
    weave: Callable[[ModelSpec], Weave] | None = None  # If it is taken apart. Its parts need no entries of their own.

    def parts(self, spec: ModelSpec) -> list[str]:
        """The matrices that it holds, if it is fused."""
        return list(dict(self.weave(spec).strands)) if self.weave else []


Table = Mapping[str, Stored]  # By canonical name.


@dataclass(frozen=True)
class PreTokenizer:
    """What a GGUF file's `tokenizer.ggml.pre` stands for, as the model's own tokenizer.json has it."""

    patterns: tuple[str, ...]  # Each splits the pieces that the last one left.
    nfc: bool = False
    whole_words: bool = False  # A word that is a token skips the merges.
    adds_bos: bool = False


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A family of models. Which layers and norms it has follows from the tensors that it names."""

    title: str  # For messages.
    name: str  # GGUF's general.architecture, and ModelSpec.architecture.
    model_types: tuple[str, ...]  # config.json's model_type.
    tensors: Table  # Those outside the layers.
    layer_tensors: Mapping[LayerKind, Table]
    mtp_tensors: Table = field(default_factory=dict)  # In safetensors, under `mtp.` or `mtp.layers.0.`.
    # For what config.json leaves out, where transformers' default is not Llama's. Only an architecture that has
    # `partial_rotary_factor` here may turn less than a whole head.
    defaults: Mapping[str, object] = field(default_factory=dict)
    pre_tokenizers: Mapping[str, PreTokenizer] = field(default_factory=dict)  # Any architecture's files may name these.
    gated: bool = False  # Attention has an output gate.
    paired_rope: bool = False  # Its GGUF files order query and key rows so that rope pairs 2i with 2i + 1.
    tiled_heads: bool = False  # Its GGUF files reorder the GDN's value heads.

    @property
    def hybrid(self) -> bool:
        return "gdn" in self.layer_tensors

    @property
    def normed(self) -> bool:
        return "self_attn.q_norm" in self.layer_tensors["attention"]

    @property
    def moe(self) -> bool:
        return "mlp.router" in self.layer_tensors["attention"]


def matrices(names: Mapping[str, str]) -> dict[str, Stored]:
    """For modules that transformers calls as we do, from GGUF's name for each."""
    return {name: Stored(f"{name}.weight", f"{gguf}.weight") for name, gguf in names.items()}


def norms(names: Mapping[str, str], *, zero_centred: bool = False) -> dict[str, Stored]:
    """As `matrices`, for RMS norms."""
    return {
        name: Stored(f"{name}.weight", f"{gguf}.weight", matrix=False, zero_centred=zero_centred)
        for name, gguf in names.items()
    }


def in_turn(*parts: str, turns: Callable[[ModelSpec], int] = lambda _: 1) -> Callable[[ModelSpec], Weave]:
    """The weave of matrices that lie one under another, whole or in equal shares."""

    def weave(spec: ModelSpec) -> Weave:
        shapes = {name: shape for kind in set(spec.layers) for name, shape in layer_shapes(spec, kind).items()}
        return Weave(turns(spec), [(part, shapes[part][0] // turns(spec)) for part in parts])

    return weave
