"""Writes a copy of a transformers folder in which some weights have changed."""

import json
import math
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from deltaloom.errors import ModelError
from deltaloom.formats.dtypes import BF16, F16, F32, DType
from deltaloom.formats.hf.config import Config, load_config, read_config
from deltaloom.formats.hf.model import restore_network
from deltaloom.formats.hf.safetensors import (
    INDEX_FILE,
    SINGLE_FILE,
    Outgoing,
    TensorEntry,
    read_safetensors,
    shard_names,
    write_safetensors,
)
from deltaloom.formats.locate import hub_name, locate
from deltaloom.formats.stored import reading
from deltaloom.formats.tensor import NUMPY_TYPES, Tensor
from deltaloom.progress import Progress, silent

# Other weights, a trainer's state and the model card would be untrue of the copy.
_COPIED = (
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "*processor_config.json",
    "LICEN[CS]E*",
    "NOTICE*",
)
_PIECE_BYTES = 1 << 20  # So that a piece's temporaries stay in the cache.
_LARGEST = {F32: float(np.finfo(np.float32).max), F16: 65504.0, BF16: (2 - 2**-7) * 2.0**127}


def check_exportable(model: str | Path) -> None:
    """Refuses a model that `write_checkpoint` cannot copy."""
    _open_source(model)


def write_checkpoint(
    folder: Path,
    model: str | Path,
    changed: Mapping[str, Tensor],
    *,
    keep_types: bool,
    one_file: bool = False,
    progress: Progress = silent,
) -> None:
    """Copies a float safetensors model into an empty folder, with the `changed` canonical tensors in place of its own.

    Every tensor keeps its name, shape and shard, and one that holds nothing changed keeps its bytes. The others are
    rounded to their old type if `keep_types`. If not, they are F32, and the config tells transformers to load F32.
    With `one_file` the shards are joined, so that one rename can replace all the weights.
    """
    source, config = _open_source(model)
    restored = restore_network(source, config, changed)

    def outgoing(entry: TensorEntry) -> Outgoing:
        if entry.name not in restored:
            return Outgoing(entry.type_name, entry.shape, entry.size, _copied(entry))
        dtype = entry.tensor().dtype if keep_types else F32
        size = dtype.size(math.prod(entry.shape))
        return Outgoing(dtype.name, entry.shape, size, _encoded(entry.name, restored[entry.name], dtype))

    shards = {
        name: {each.name: outgoing(each) for each in read_safetensors(source / name)} for name in shard_names(source)
    }
    if one_file:
        shards = {SINGLE_FILE: {key: tensor for shard in shards.values() for key, tensor in shard.items()}}
    done, total = 0, sum(tensor.size for shard in shards.values() for tensor in shard.values())

    def counted(pieces: Iterable[NDArray[np.generic]]) -> Iterator[NDArray[np.generic]]:
        nonlocal done
        for piece in pieces:
            yield piece
            progress("Writing weights", done := done + piece.nbytes, total)

    _copy_settings(source, folder)
    if restored and not keep_types:
        _write_json(folder / "config.json", _in_float32(load_config(source / "config.json").values))
    for name, shard in shards.items():
        tensors = {key: replace(tensor, pieces=counted(tensor.pieces)) for key, tensor in shard.items()}
        write_safetensors(folder / name, tensors, {})
    if list(shards) != [SINGLE_FILE]:
        files = {key: name for name, shard in shards.items() for key in shard}
        _write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": files})


def _open_source(model: str | Path) -> tuple[Path, Config]:
    remedy = "Give the model's original safetensors, in BF16, F16 or F32."
    _, tag = hub_name(model) or (None, None)  # A tag names a GGUF file, which need not be fetched to be refused.
    if tag or not (source := locate(model)[1]).is_dir():
        raise ModelError(f"{model} is a GGUF file, and changed weights are written only as safetensors. {remedy}")
    with reading(source):
        config = read_config(load_config(source / "config.json"))
    if config.fp8_block:
        raise ModelError(f"{model} has FP8 weights, and changed weights cannot be written among them. {remedy}")
    return source, config


def _copy_settings(source: Path, folder: Path) -> None:
    for path in filter(Path.is_file, (path for pattern in _COPIED for path in source.glob(pattern))):
        copy = folder / path.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)


def _in_float32(config: Mapping[str, object]) -> dict[str, object]:
    """transformers rounds weights to the `dtype` that a config gives, which older versions call `torch_dtype`."""
    changes: dict[str, object] = dict.fromkeys(["dtype", *config.keys() & {"torch_dtype"}], "float32")
    if isinstance(text := config.get("text_config"), dict):
        changes["text_config"] = _in_float32(text)
    return {**config, **changes}


def _write_json(path: Path, document: object) -> None:
    path.write_bytes(json.dumps(document, indent=2).encode() + b"\n")


def _copied(entry: TensorEntry) -> Iterator[NDArray[np.uint8]]:
    for start in range(0, entry.size, _PIECE_BYTES):
        piece = np.empty(min(_PIECE_BYTES, entry.size - start), np.uint8)
        entry.file.read_into(piece, entry.offset + start)
        yield piece


def _encoded(name: str, tensor: Tensor, dtype: DType) -> Iterator[NDArray[np.generic]]:
    """Rounds to nearest, and ties to even."""
    step = max(_PIECE_BYTES // tensor.row_bytes, 1)
    for start in range(0, tensor.rows, step):
        values = tensor.floats(start, min(start + step, tensor.rows))
        if not float(np.abs(values).max()) <= _LARGEST[dtype]:
            raise ModelError(f"the new {name} would hold NaN, infinity or a value too large for {dtype}")
        if dtype == BF16:
            bits = values.view(np.uint32)
            yield ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
        else:
            yield values.astype(NUMPY_TYPES[dtype], copy=False)
