"""A container's tensors under our names, with fused matrices taken apart and separate experts stacked; and back."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from deltaloom.formats.architecture_terms import Architecture, Stored, Table
from deltaloom.formats.dtypes import I32
from deltaloom.formats.rows import picked, stacked, unwoven
from deltaloom.formats.spec import ModelSpec
from deltaloom.formats.stored import Floats, Listed, as_floats
from deltaloom.formats.tensor import Tensor

Container = Literal["hf", "gguf"]
Scope = Iterable[tuple[str, Listed]]  # A layer's tensors, or those outside the layers, each with its name there.
_Change = Callable[[Floats], Floats]

_PLUS_ONE: tuple[_Change, _Change] = (lambda weight: weight + np.float32(1), lambda weight: weight - np.float32(1))
_ONE_EXPERT = re.compile(r"mlp\.experts\.([0-9]{1,6})\.((?:gate|up|down)_proj)\.weight")


def read_trunk(
    scopes: Mapping[int | None, Scope], architecture: Architecture, container: Container, spec: ModelSpec
) -> dict[str, Tensor]:
    """`scopes` is keyed by layer, and by None for the rest."""
    tensors = read_scope(scopes.get(None, ()), architecture.tensors, container, spec)
    for index, kind in enumerate(spec.layers):
        layer = read_scope(scopes.get(index, ()), architecture.layer_tensors[kind], container, spec)
        tensors |= {f"layers.{index}.{name}": tensor for name, tensor in layer.items()}
    return tensors


def read_scope(scope: Scope, table: Table, container: Container, spec: ModelSpec) -> dict[str, Tensor]:
    """Refuses a tensor that `table` does not name."""
    identify = _identifier(table, container)
    experts: dict[str, list[tuple[int, Listed]]] = defaultdict(list)
    tensors: dict[str, Tensor] = {}

    def add(name: str, tensor: Tensor, stored: Stored, listed: Listed) -> None:
        if name in tensors:
            raise listed.error(f"gives {name} twice")
        tensors[name] = _converted(name, tensor, stored, container, spec)

    for local_name, listed in scope:
        name, expert = identify(local_name)
        if not name:
            raise listed.error(f"is not supported in a {spec.architecture} model")
        if expert is None:
            for part, tensor in _parts(name, table[name], listed, spec).items():
                add(part, tensor, table[name], listed)
        else:
            experts[name].append((expert, listed))
    for name, numbered in experts.items():
        add(name, _stacked_experts(sorted(numbered, key=lambda pair: pair[0]), spec), table[name], numbered[0][1])
    return tensors


def restore_scope(
    scope: Scope, table: Table, spec: ModelSpec, tensors: Mapping[str, Tensor], changed: Collection[str]
) -> dict[str, Tensor]:
    """The inverse of `read_scope` for safetensors: each tensor that holds a changed one, in F32, by its name there."""
    identify, restored = _identifier(table, "hf"), {}
    for local_name, listed in scope:
        name, expert = identify(local_name)
        assert name
        rows = listed.tensor().rows
        parts = part_rows(name, table[name], rows, spec)
        if expert is None:
            order = np.argsort(np.concatenate(list(parts.values())), kind="stable")
        else:
            order = np.arange(expert * rows, (expert + 1) * rows)
        if parts.keys() & changed:
            floats = [_unconverted(part, as_floats(tensors[part]), table[name], spec) for part in parts]
            restored[listed.name] = picked(stacked(floats), order)
    return restored


def _identifier(table: Table, container: Container) -> Callable[[str], tuple[str | None, int | None]]:
    """From a name in the file to ours, if there is one, and to the expert's number if it is one expert's matrix."""
    theirs = {name: getattr(stored, container) for name, stored in table.items()}
    names = {local_name.removesuffix(".weight"): name for name, local_name in theirs.items() if local_name}

    def identify(local_name: str) -> tuple[str | None, int | None]:
        if (expert := _ONE_EXPERT.fullmatch(local_name)) and f"mlp.experts.{expert[2]}" in table:
            return f"mlp.experts.{expert[2]}", int(expert[1])
        return names.get(local_name.removesuffix(".weight")), None  # Writers differ on that suffix.

    return identify


def _parts(name: str, stored: Stored, listed: Listed, spec: ModelSpec) -> dict[str, Tensor]:
    """The matrices that a fused tensor holds. Any other is its own only part."""
    tensor = listed.tensor()
    if not stored.weave:
        return {name: tensor}
    weave = stored.weave(spec)
    counts = [rows for _, rows in weave.strands]
    if tensor.rows != weave.turns * sum(counts):
        raise listed.error(f"has shape {list(tensor.shape)}: not {weave.turns * sum(counts)} rows")
    strands: dict[str, list[Tensor]] = defaultdict(list)
    for (part, _), strand in zip(weave.strands, unwoven(tensor, counts), strict=True):
        strands[part].append(strand)
    return {part: stacked(each) if len(each) > 1 else each[0] for part, each in strands.items()}


def part_rows(name: str, stored: Stored, rows: int, spec: ModelSpec) -> dict[str, NDArray[np.int32]]:
    """Which rows of a tensor make each of its parts. Taking apart a column of row numbers tells."""
    column = np.arange(rows, dtype=np.int32)[:, None].view(np.uint8)
    numbers = Tensor(name, I32, (rows, 1), lambda start, stop: column[start:stop])
    parts = _parts(name, stored, Listed(Path(), name, lambda: numbers), spec)
    return {part: tensor.read(0, tensor.rows).view(np.int32).ravel() for part, tensor in parts.items()}


def _stacked_experts(numbered: list[tuple[int, Listed]], spec: ModelSpec) -> Tensor:
    assert spec.moe
    if [index for index, _ in numbered] != list(range(spec.moe.experts)):
        raise numbered[0][1].error(f"is one of {len(numbered)}, which are not experts 0 to {spec.moe.experts - 1}")
    first, *_ = experts = [listed.tensor() for _, listed in numbered]
    for (_, listed), expert in zip(numbered, experts, strict=True):
        if (expert.dtype, expert.shape) != (first.dtype, first.shape):
            raise listed.error(f"is {expert.dtype} of shape {list(expert.shape)}, unlike {first.origin}")
    return stacked(experts)


def _converted(name: str, tensor: Tensor, stored: Stored, container: Container, spec: ModelSpec) -> Tensor:
    if name == "mlp.shared_gate" and len(tensor.shape) == 1:
        return replace(tensor, shape=(1, *tensor.shape))
    if stored.matrix:
        return tensor
    return reduce(as_floats, [forward for forward, _ in _changes(name, stored, container, spec)], as_floats(tensor))


def _unconverted(name: str, tensor: Tensor, stored: Stored, spec: ModelSpec) -> Tensor:
    return reduce(as_floats, [inverse for _, inverse in reversed(_changes(name, stored, "hf", spec))], tensor)


def _changes(name: str, stored: Stored, container: Container, spec: ModelSpec) -> list[tuple[_Change, _Change]]:
    """What turns stored values into ours, in order, each with its inverse."""
    changes: list[tuple[_Change, _Change]] = []
    if container == "hf" and name == "linear_attn.decay_rate":
        changes.append((lambda log_rate: -np.exp(log_rate), lambda rate: np.log(-rate)))
    if container == "hf" and stored.zero_centred:
        changes.append(_PLUS_ONE)
    if name in ("self_attn.q_norm", "self_attn.k_norm") and (gain := spec.attention.rope_gain) != 1:
        # Rope is linear and follows these norms, so scaling their rotary weights is scaling its sines and cosines.
        def gains(weight: Floats) -> Floats:
            return np.where(np.arange(weight.shape[1]) < spec.attention.rotary_dim, np.float32(gain), np.float32(1))

        changes.append((lambda weight: weight * gains(weight), lambda weight: weight / gains(weight)))
    return changes


def plus_one(norm: Tensor) -> Tensor:
    """The multipliers of a zero-centred norm."""
    return as_floats(norm, _PLUS_ONE[0])
