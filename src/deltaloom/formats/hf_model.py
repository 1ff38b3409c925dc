"""A transformers folder's safetensors, as canonical tensors."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from deltaloom.errors import ModelError
from deltaloom.formats.architectures import Architecture, Stored
from deltaloom.formats.hf_config import Config
from deltaloom.formats.mtp import Head, Network, with_optional_head
from deltaloom.formats.safetensors_file import TensorEntry, read_safetensors, shard_names
from deltaloom.formats.stored import as_floats
from deltaloom.formats.tensor import Tensor

# Some trainers repeat `language_model.` when they save, and put the vision tower under it too.
_NAME = re.compile(r"(?:model\.)?(?:language_model\.)*(?:layers\.([0-9]{1,6})\.)?(.*)", re.DOTALL)
_SKIPPED = re.compile(r"visual\..*|.*rotary_emb\.inv_freq|mtp\.layers\.[1-9].*")  # One MTP layer drafts every step.
_COMPARED_ROWS = 64


def read_network(folder: Path, config: Config) -> Network:
    architecture, spec = config.architecture, config.spec
    outer = {stored.hf: (name, stored) for name, stored in architecture.tensors.items()}
    inner = {stored.hf: (name, stored) for name, stored in architecture.layer_tensors.items()}
    tensors = {"rope_frequencies": config.rope_frequencies}
    mtp_entries = {}
    for entry in (entry for shard in shard_names(folder) for entry in read_safetensors(folder / shard)):
        layer, local_name = _NAME.findall(entry.name)[0]
        if _SKIPPED.fullmatch(local_name) or (layer and int(layer) >= len(spec.layers)):
            continue
        if local_name.startswith("mtp."):
            mtp_entries[local_name.removeprefix("mtp.")] = entry
            continue
        prefix, known = (f"layers.{layer}.", inner) if layer else ("", outer)
        if local_name not in known:
            raise ModelError(f"{entry.file.path}: tensor {entry.name} is not supported in a {architecture.name} model")
        name, stored = known[local_name]
        if prefix + name in tensors:
            raise ModelError(f"{folder} holds tensor {entry.name} twice")
        tensors[prefix + name] = _canonical(entry, name, stored)

    # A fine-tune can train its own head and still say that it is tied. transformers then uses that head.
    if spec.tied_head and "lm_head" in tensors:
        if "embed_tokens" in tensors and _start_alike(tensors["lm_head"], tensors["embed_tokens"]):
            del tensors["lm_head"]
        else:
            spec = replace(spec, tied_head=False)
    return with_optional_head((spec, tensors), lambda: _head(mtp_entries, architecture), folder)


def _head(entries: dict[str, TensorEntry], architecture: Architecture) -> Head:
    known = {stored.hf: (name, stored) for name, stored in architecture.mtp_tensors.items()}
    if unknown := entries.keys() - known.keys():
        entry = entries[min(unknown)]
        raise ModelError(f"{entry.file.path}: tensor {entry.name} is not supported in a {architecture.name} model")
    return {known[key][0]: _canonical(entry, *known[key]) for key, entry in entries.items()}


def _canonical(entry: TensorEntry, name: str, stored: Stored) -> Tensor:
    if name == "linear_attn.conv1d" and len(entry.shape) == 3 and entry.shape[1] == 1:
        entry = replace(entry, shape=entry.shape[::2])
    tensor = entry.tensor()
    if name == "linear_attn.decay_rate":
        return as_floats(tensor, lambda log_rate: -np.exp(log_rate))
    if stored.zero_centred:
        return as_floats(tensor, lambda weight: weight + np.float32(1))
    return tensor if stored.matrix else as_floats(tensor)


def _start_alike(one: Tensor, other: Tensor) -> bool:
    rows = min(one.rows, _COMPARED_ROWS)
    return one.shape == other.shape and np.array_equal(one.floats(0, rows), other.floats(0, rows))
