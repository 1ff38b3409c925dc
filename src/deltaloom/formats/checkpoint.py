"""Opens a model, by path or by name, as a spec, canonical tensors and a tokenizer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from deltaloom.errors import ModelError, OptionError
from deltaloom.formats.fields import Fields
from deltaloom.formats.gguf import config as gguf_config
from deltaloom.formats.gguf import model as gguf_model
from deltaloom.formats.gguf import tokenizer as gguf_tokenizer
from deltaloom.formats.gguf.parts import read_parts
from deltaloom.formats.gguf.sidecar import find_sidecar
from deltaloom.formats.hf import config as hf_config
from deltaloom.formats.hf import model as hf_model
from deltaloom.formats.hf import tokenizer as hf_tokenizer
from deltaloom.formats.locate import expanded, locate
from deltaloom.formats.mtp import Head, Network, with_head, with_optional_head
from deltaloom.formats.quantize import QUANTS, quantize_network
from deltaloom.formats.spec import ModelSpec
from deltaloom.formats.stored import reading
from deltaloom.formats.tensor import Tensor
from deltaloom.formats.tokenizer import Tokenizer
from deltaloom.options import Quant


@dataclass(frozen=True)
class ModelFiles:
    """A model whose headers have been read and checked. It holds no file open, and no weight in memory.

    `tensors` is keyed by the canonical names in `architectures.py`, under `layers.N.` for a layer's, and by
    `rope_frequencies`. Matrices keep their stored type and the rest are F32. Norm weights are plain multipliers, and
    `decay_rate` is -exp(A_log). Whether each tensor is present, with the shape that `spec` implies, is not yet checked,
    except for the MTP head's, which are those of the layer after the last.
    """

    name: str
    spec: ModelSpec
    tensors: Mapping[str, Tensor]
    load_tokenizer: Callable[[], Tokenizer]  # Builds it on the first call.
    chat_template: str | None
    template_tokens: Mapping[str, str]  # Such as bos_token and eos_token.
    sampling: Mapping[str, float]  # Only the defaults that the model declares. top_k is an int.
    sidecar: Path | None = None  # The file that the MTP head came from, if not the model's own.


def open_checkpoint(model: str | Path, *, quant: Quant | None = None, mtp: str | Path | None = None) -> ModelFiles:
    """Opens a GGUF file, a safetensors folder, a hub name or `demo`.

    `quant` quantises its float matrices. `mtp` is a GGUF file with its MTP head. Without that, a GGUF model that has
    no head takes the one in a file that is named after it.
    """
    if quant is not None and quant not in QUANTS:
        raise OptionError(f"quant should be one of {', '.join(QUANTS)}, not {quant!r}")
    with reading(model):
        name, path = locate(model)
        checkpoint = _open_folder(name, path, quant) if path.is_dir() else _open_gguf(name, path)
        found = find_sidecar(path) if mtp is None and not checkpoint.spec.mtp and path.is_file() else None
    if sidecar := found if mtp is None else expanded(mtp):
        spec, tensors = with_sidecar((checkpoint.spec, dict(checkpoint.tensors)), sidecar, required=mtp is not None)
        checkpoint = replace(checkpoint, spec=spec, tensors=tensors, sidecar=sidecar if spec.mtp else None)
    if "top_k" in checkpoint.sampling:  # Other engines turn it off with -1.
        top_k = max(int(checkpoint.sampling["top_k"]), 0)
        checkpoint = replace(checkpoint, sampling={**checkpoint.sampling, "top_k": top_k})
    if quant is not None:
        checkpoint = replace(checkpoint, tensors=quantize_network(checkpoint.spec, checkpoint.tensors, quant))
    return checkpoint


def with_sidecar(trunk: Network, path: Path, *, required: bool) -> Network:
    """With the MTP head in that GGUF file. Unless it is `required`, one that cannot be used costs only a warning."""

    def read() -> Head:
        with reading(path):
            return gguf_model.read_sidecar(read_parts(path), trunk[0])

    return with_head(trunk, read(), path) if required else with_optional_head(trunk, read, path)


def _open_gguf(name: str, path: Path) -> ModelFiles:
    gguf = read_parts(path)
    metadata = gguf.metadata
    spec, tensors = gguf_model.read_network(gguf)
    gguf_tokenizer.check_tokenizer(metadata)
    return ModelFiles(
        name=name,
        spec=spec,
        tensors=tensors,
        load_tokenizer=cache(partial(gguf_tokenizer.load_tokenizer, metadata)),
        chat_template=metadata.get("tokenizer.chat_template", str, "") or None,
        template_tokens=gguf_tokenizer.read_template_tokens(metadata),
        sampling=gguf_config.read_sampling(metadata),
    )


def _open_folder(name: str, folder: Path, quant: Quant | None) -> ModelFiles:
    outer = hf_config.load_config(folder / "config.json")
    config = hf_config.read_config(outer)
    spec, tensors = hf_model.read_network(folder, config, fp8_as_floats=quant is not None)
    tokenizer_file = folder.absolute() / "tokenizer.json"
    if not tokenizer_file.is_file():
        raise ModelError(f"{folder} has no tokenizer.json. Copy it from the model that this one was made from.")
    generation = Fields.load(folder / "generation_config.json", optional=True)
    settings = hf_tokenizer.read_settings(folder)
    stops = hf_tokenizer.read_declared_stops([outer, config.text, generation])
    return ModelFiles(
        name=name,
        spec=spec,
        tensors=tensors,
        load_tokenizer=cache(partial(hf_tokenizer.load_tokenizer, tokenizer_file, settings, stops, spec.vocab)),
        chat_template=hf_tokenizer.read_chat_template(folder, settings),
        template_tokens=hf_tokenizer.read_template_tokens(settings),
        sampling=hf_config.read_sampling(generation),
    )
