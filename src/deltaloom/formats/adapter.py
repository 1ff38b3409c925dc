"""LoRA adapters, which are in PEFT's format on disk and in the order of the model's own matrices in memory."""

import json
import math
import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from deltaloom.errors import ModelError
from deltaloom.formats.checkpoint import ModelFiles
from deltaloom.formats.dtypes import F32
from deltaloom.formats.hf.config import load_config
from deltaloom.formats.hf.safetensors import Outgoing, TensorEntry, read_header, write_safetensors
from deltaloom.formats.peft.config import MERGE_IN_PEFT, check_plain_lora, lora_settings, ranks_and_scales
from deltaloom.formats.peft.modules import Indices, Module, peft_modules
from deltaloom.formats.spec import ModelSpec
from deltaloom.formats.stored import reading
from deltaloom.formats.tensor import Tensor

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"

_PICKLE_FILE = "adapter_model.bin"
_VERSION_KEY, _VERSION = "deltaloom_adapter_version", "1"
_WRAPPER = "base_model.model."  # PEFT's prefix to the names in transformers' model.
_ROOT = r"(?:model\.|language_model\.){0,8}+"  # It depends on the class that the model was loaded with.
_FACTOR = re.compile(rf"(?P<path>{_ROOT}(?P<module>.+))\.lora_(?P<letter>[AB])\.weight")
_SKIPPED = re.compile(rf"{_ROOT}(?:visual|mtp)\.")  # Neither bears on the text that is generated.
_REFUSED = {
    "lora_magnitude_vector": "DoRA",
    ".bias": "a bias",
    "embed_tokens": "a change to the embedding",
    "lm_head": "a change to the output head",
    ".experts.": "LoRA on routed experts",
    ".mlp.gate.": "LoRA on the router",
    "shared_expert_gate": "LoRA on the shared expert's gate",
    "conv1d": "LoRA on the convolution",
}


@dataclass(frozen=True)
class Lora:
    """y += scale * (x @ down.T) @ up.T"""

    down: NDArray[np.float32]  # [rank, depth]
    up: NDArray[np.float32]  # [width, rank]
    scale: float


Adapter = Mapping[str, Lora]  # By canonical matrix name, with rows and columns in that matrix's order.
_Parts = list[tuple[Indices, Lora]]  # Of one module: the rows that each adapted matrix has in it, and its LoRA.


@dataclass(frozen=True)
class _StoredLora:
    module: Module
    down: Tensor
    up: Tensor
    scale: float


def projections(spec: ModelSpec, tensors: Mapping[str, Tensor]) -> list[str]:
    """The matrices that an adapter may change: those of the trunk's attention, GDN and MLP or shared expert."""
    return [name for module in peft_modules(spec).values() for name in module.rows if name in tensors]


def adapter_ranks(folder: Path, spec: ModelSpec, tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """The rank for each matrix that the adapter changes. It checks all but the values, which it does not read."""
    return {name: each.down.rows for each in _open(folder, spec) for name in each.module.rows if name in tensors}


def read_adapter(folder: Path, spec: ModelSpec, tensors: Mapping[str, Tensor]) -> Adapter:
    """Refuses an adapter that does not fit the model, or that holds anything but LoRA on its `projections`."""
    adapter: dict[str, Lora] = {}
    for each in _open(folder, spec):
        down, up = (_finite(factor, folder / WEIGHTS_FILE) for factor in (each.down, each.up))
        down = down.take(each.module.columns, axis=1)
        adapter |= {name: Lora(down, up[at], each.scale) for name, at in each.module.rows.items() if name in tensors}
    return adapter


def write_adapter(folder: Path, adapter: Adapter, source: ModelFiles) -> None:
    """Writes PEFT's two files into an empty folder, under the names that `AutoModelForCausalLM` has."""
    modules = {name: module for name, module in peft_modules(source.spec).items() if module.rows.keys() & adapter}
    if not adapter or adapter.keys() - {name for module in modules.values() for name in module.rows}:
        raise ValueError("an adapter should change some of the model's projections, and nothing else")
    factors, settings = {}, {}
    for name, module in modules.items():
        parts = [(at, adapter[part]) for part, at in module.rows.items() if part in adapter]
        rank, scale = sum(len(lora.down) for _, lora in parts), max((lora.scale for _, lora in parts), key=abs)
        settings[name] = rank, scale
        for letter, shape, pieces in (
            ("A", (rank, module.depth), _joined_down(module, parts)),
            ("B", (module.width, rank), _joined_up(module, parts, rank, scale)),
        ):
            key = f"{_WRAPPER}model.{name}.lora_{letter}.weight"
            factors[key] = Outgoing(F32.name, shape, F32.size(math.prod(shape)), pieces)
    write_safetensors(folder / WEIGHTS_FILE, factors, {_VERSION_KEY: _VERSION})
    (folder / CONFIG_FILE).write_bytes(json.dumps(lora_settings(source.name, settings), indent=2).encode() + b"\n")


def _joined_down(module: Module, parts: _Parts) -> Iterator[NDArray[np.float32]]:
    """In transformers' order. Like `_joined_up`, it makes no copy until the file asks for it."""
    return (lora.down.astype(np.float32, copy=False).take(np.argsort(module.columns), axis=1) for _, lora in parts)


def _joined_up(module: Module, parts: _Parts, rank: int, scale: float) -> Iterator[NDArray[np.float32]]:
    """Each part of a fused module takes its own share of the rank."""
    up, start = np.zeros((module.width, rank), np.float32), 0
    for at, lora in parts:
        share = slice(start, start := start + len(lora.down))
        up[at, share] = lora.up if lora.scale == scale else lora.up * (lora.scale / scale)
    yield up


def _open(folder: Path, spec: ModelSpec) -> list[_StoredLora]:
    with reading(folder):
        _check_files(folder)
        check_plain_lora(config := load_config(folder / CONFIG_FILE))
        entries, metadata = read_header(folder / WEIGHTS_FILE)
    if metadata.get(_VERSION_KEY, str, _VERSION) != _VERSION:
        raise metadata.error("it was written by a later version of deltaloom. Upgrade to read it.")
    modules = peft_modules(spec)
    found = _factors(entries, modules)
    if not found:
        raise metadata.error("it holds no LoRA weights for the language model")
    settings = ranks_and_scales(config, [path for path, _ in found.values()])
    loras = []
    for name in filter(found.__contains__, modules):
        module, (path, factors) = modules[name], found[name]
        rank, scale = settings[path]
        if missing := {"A", "B"} - factors.keys():
            raise metadata.error(f"{name} has no lora_{missing.pop()}")
        down, up = _shaped(factors["A"], rank, module.depth), _shaped(factors["B"], module.width, rank)
        loras.append(_StoredLora(module, down, up, scale))
    return loras


def _factors(entries: list[TensorEntry], modules: Container[str]) -> dict[str, tuple[str, dict[str, TensorEntry]]]:
    """For each module that has any: its full name, and its factors by letter."""
    found: dict[str, tuple[str, dict[str, TensorEntry]]] = {}
    for entry in entries:
        if _SKIPPED.match(key := entry.name.removeprefix(_WRAPPER)):
            continue
        if not (named := _FACTOR.fullmatch(key)) or named["module"] not in modules:
            raise _refusal(entry, is_factor=bool(named))
        _, factors = found.setdefault(named["module"], (named["path"], {}))
        if factors.setdefault(named["letter"], entry) is not entry:
            raise entry.error(f"gives {named['module']} twice")
    return found


def _check_files(folder: Path) -> None:
    if not folder.is_dir():
        raise ModelError(f"there is no folder {str(folder)!r}. An adapter is a folder with {CONFIG_FILE} in it.")
    if (folder / _PICKLE_FILE).exists() and not (folder / WEIGHTS_FILE).exists():
        raise ModelError(
            f"{folder} has its weights only in {_PICKLE_FILE}, a pickle, which can run code and is not read. "
            "Load the adapter in PEFT and save it again, which writes safetensors."
        )
    for name in CONFIG_FILE, WEIGHTS_FILE:
        if not (folder / name).is_file():
            raise ModelError(f"{folder} is not a PEFT adapter: it has no {name}")


def _shaped(entry: TensorEntry, *shape: int) -> Tensor:
    if entry.shape != shape:
        raise entry.error(
            f"has shape {list(entry.shape)}, but this model and the rank in {CONFIG_FILE} need {list(shape)}. "
            "Was the adapter made for another model?"
        )
    return entry.tensor()


def _refusal(entry: TensorEntry, *, is_factor: bool) -> ModelError:
    for mark, feature in _REFUSED.items():
        if mark in entry.name:
            return entry.error(f"is {feature}, which is not supported. {MERGE_IN_PEFT}")
    if is_factor:
        return entry.error("is for a module that this model lacks. Was the adapter made for another model?")
    return entry.error(f"is not a LoRA factor, and nothing else is supported. {MERGE_IN_PEFT}")


def _finite(factor: Tensor, path: Path) -> NDArray[np.float32]:
    if not np.isfinite(values := factor.array()).all():
        raise ModelError(f"{path}: tensor {factor.origin} holds NaN or infinity. Its training may have diverged.")
    return values
