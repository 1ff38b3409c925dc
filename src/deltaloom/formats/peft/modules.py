"""The linear modules of transformers' model that an adapter may change, and where our matrices lie in them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from deltaloom.formats.architectures import architecture_of
from deltaloom.formats.canonical import part_rows
from deltaloom.formats.shapes import layer_shapes
from deltaloom.formats.spec import GdnSpec, LayerKind, ModelSpec

Indices = NDArray[np.int32]

_PROJECTIONS = (
    *(f"self_attn.{role}_proj" for role in "qkvo"),
    *(f"linear_attn.in_proj_{role}" for role in ("qkv", "z", "a", "b")),
    "linear_attn.out_proj",
    *(f"mlp.{role}_proj" for role in ("gate", "up", "down")),
)


@dataclass(frozen=True)
class Module:
    """The canonical matrix `name` is `weight[rows[name]][:, columns]`, where `weight` is this module's."""

    rows: dict[str, Indices]
    columns: Indices

    @property
    def width(self) -> int:
        return sum(map(len, self.rows.values()))

    @property
    def depth(self) -> int:
        return len(self.columns)


def peft_modules(spec: ModelSpec) -> dict[str, Module]:
    """By transformers' name from `layers.N.` on, in the order of the trunk."""
    by_kind = {kind: _layer_modules(spec, kind) for kind in set(spec.layers)}
    return {
        f"layers.{index}.{name}": Module({f"layers.{index}.{part}": at for part, at in rows.items()}, columns)
        for index, kind in enumerate(spec.layers)
        for name, (rows, columns) in by_kind[kind].items()
    }


def _layer_modules(spec: ModelSpec, kind: LayerKind) -> dict[str, tuple[dict[str, Indices], Indices]]:
    table, shapes = architecture_of(spec).layer_tensors[kind], layer_shapes(spec, kind)
    # Where transformers' model has a fused module, it has that in place of its parts.
    owners = {part: name for name, stored in table.items() if stored.hf for part in stored.parts(spec)}
    modules = {}
    for name in dict.fromkeys(owners.get(name, name) for name in _PROJECTIONS if name in shapes):
        parts = table[name].parts(spec) or [name]
        rows = part_rows(name, table[name], sum(shapes[part][0] for part in parts), spec)
        columns = np.arange(shapes[parts[0]][1], dtype=np.int32)
        if kind == "gdn" and spec.gdn and spec.gdn.head_order == "tiled":
            if name == "linear_attn.out_proj":
                columns = _tiled(columns, spec.gdn, spec.gdn.value_dim)
            elif name.startswith("linear_attn."):
                size = spec.gdn.value_dim if name.endswith(("qkv", "z")) else 1
                rows = {part: _tiled(at, spec.gdn, size) for part, at in rows.items()}
        if module := table[name].hf:
            modules[module.removesuffix(".weight")] = rows, columns
    return modules


def _tiled(grouped: Indices, gdn: GdnSpec, size: int) -> Indices:
    """Reorders the value heads, of `size` entries each, that `grouped` ends with."""
    before, values = np.split(grouped, [len(grouped) - gdn.value_heads * size])
    return np.concatenate([before, values.reshape(gdn.key_heads, -1, size).swapaxes(0, 1).ravel()])
