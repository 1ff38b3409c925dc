"""A transformers folder's safetensors, as canonical tensors, and back."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from deltaloom.errors import ModelError
from deltaloom.formats.canonical import Scope, read_scope, read_trunk, restore_scope
from deltaloom.formats.dtypes import Q8_0
from deltaloom.formats.hf import fp8
from deltaloom.formats.hf.config import Config
from deltaloom.formats.hf.safetensors import TensorEntry, read_safetensors, shard_names
from deltaloom.formats.mtp import Network, with_optional_head
from deltaloom.formats.quantize import quantize
from deltaloom.formats.stored import Listed
from deltaloom.formats.tensor import Tensor

# Some trainers repeat `language_model.` when they save, and put the vision tower under it too.
_NAME = re.compile(r"(?:model\.)?(?:language_model\.)*(?:layers\.([0-9]{1,6})\.)?(.*)", re.DOTALL)
_SKIPPED = re.compile(r"visual\..*|.*rotary_emb\.inv_freq|mtp\.layers\.[1-9].*")  # One MTP layer drafts every step.
_FIRST_ROWS, _LAST_ROWS = 64, 512  # Enough of the last to reach the added tokens, behind any padding.


def read_network(folder: Path, config: Config, *, fp8_as_floats: bool = False) -> Network:
    """FP8 matrices become Q8_0, which is about their size, unless the caller will quantise them itself."""
    architecture, spec = config.architecture, config.spec
    scopes, head = _scopes(_listing(folder, config, fp8_as_floats))
    tensors = {"rope_frequencies": config.rope_frequencies} | read_trunk(scopes, architecture, "hf", spec)

    # A fine-tune can train its own head and still say that it is tied. transformers then uses that head.
    if spec.tied_head and "lm_head" in tensors:
        if "embed_tokens" in tensors and _look_alike(tensors["lm_head"], tensors["embed_tokens"]):
            del tensors["lm_head"]
        else:
            spec = replace(spec, tied_head=False)
    return with_optional_head((spec, tensors), lambda: read_scope(head, architecture.mtp_tensors, "hf", spec), folder)


def restore_network(folder: Path, config: Config, changed: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `read_network`: in F32 and by its name in the files, each tensor that holds a changed one."""
    architecture, (spec, tensors) = config.architecture, read_network(folder, config)
    for name, tensor in changed.items():
        if name not in tensors or tensor.shape != tensors[name].shape:
            raise ModelError(f"{folder} has no tensor {name} of shape {list(tensor.shape)}")
    if spec.tied_head and "embed_tokens" in changed:  # Some files hold it twice.
        changed = {**changed, "lm_head": changed["embed_tokens"]}
    tensors |= changed
    scopes, head = _scopes(_listing(folder, config, fp8_as_floats=False))
    layers = [(scopes[index], architecture.layer_tensors[kind]) for index, kind in enumerate(spec.layers)]
    layers += [(head, architecture.mtp_tensors)] * spec.mtp
    restored = restore_scope(scopes[None], architecture.tensors, spec, tensors, changed)
    for index, (scope, table) in enumerate(layers):
        restored |= restore_scope(scope, table, spec, _in_layer(tensors, index), _in_layer(changed, index))
    return restored


def _in_layer(tensors: Mapping[str, Tensor], index: int) -> dict[str, Tensor]:
    prefix = f"layers.{index}."
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _scopes(listing: Iterable[Listed]) -> tuple[Mapping[int | None, Scope], Scope]:
    """The trunk's tensors, by layer and by None for the rest; and the MTP head's."""
    scopes: dict[int | None, list[tuple[str, Listed]]] = defaultdict(list)
    head = []
    for listed in listing:
        layer, local_name = _NAME.findall(listed.name)[0]
        if _SKIPPED.fullmatch(local_name):
            continue
        if local_name.startswith("mtp."):
            head.append((local_name.removeprefix("mtp.").removeprefix("layers.0."), listed))
        else:
            scopes[int(layer) if layer else None].append((local_name, listed))
    return scopes, head


def _listing(folder: Path, config: Config, fp8_as_floats: bool) -> Iterator[Listed]:
    """Every shard's tensors. An FP8 matrix and its scales, which may lie in another shard, count as one."""
    entries = [entry for shard in shard_names(folder) for entry in read_safetensors(folder / shard)]
    scales = {entry.name: entry for entry in entries if entry.name.endswith(fp8.SCALE_SUFFIX)}
    scaled = {entry.name + fp8.SCALE_SUFFIX for entry in entries if entry.type_name == fp8.TYPE_NAME}

    def tensor(entry: TensorEntry) -> Tensor:
        if entry.type_name != fp8.TYPE_NAME:
            return entry.tensor()
        if not config.fp8_block or (scale := scales.get(entry.name + fp8.SCALE_SUFFIX)) is None:
            raise entry.error(f"is FP8, so it needs a {fp8.SCALE_SUFFIX} tensor and a quantization_config")
        floats = fp8.decoded(entry, scale, config.fp8_block)
        return floats if fp8_as_floats or floats.shape[-1] % Q8_0.block else quantize(floats, Q8_0)

    return (Listed(each.file.path, each.name, partial(tensor, each)) for each in entries if each.name not in scaled)


def _look_alike(one: Tensor, other: Tensor) -> bool:
    """Reading both whole would slow every start. A fine-tune changes either every row or those of added tokens."""
    spans = (0, min(one.rows, _FIRST_ROWS)), (max(one.rows - _LAST_ROWS, 0), one.rows)
    return one.shape == other.shape and all(np.array_equal(one.floats(*span), other.floats(*span)) for span in spans)
