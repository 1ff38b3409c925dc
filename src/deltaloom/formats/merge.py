"""Folds a LoRA adapter into a model's weights."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from deltaloom.errors import OptionError
from deltaloom.formats.adapter import Lora, read_adapter
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.formats.dtypes import F32
from deltaloom.formats.hf.export import check_exportable, write_checkpoint
from deltaloom.formats.locate import expanded, locate
from deltaloom.formats.publish import check_target, publish
from deltaloom.formats.tensor import Tensor
from deltaloom.progress import Progress, silent


@dataclass(frozen=True)
class Merged:
    out: Path
    matrices: int  # How many the adapter changed.
    size_bytes: int


def merge(
    model: str | os.PathLike[str],
    adapter: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    float32: bool = False,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Merged:
    """Writes a float safetensors model, with a PEFT adapter folded in, to the folder `out`, whole or not at all.

    Changed matrices are rounded to their old type unless `float32`. `overwrite` lets `out` be another model's folder.
    """
    model = model if isinstance(model, str) else Path(model)
    adapter, out = expanded(Path(adapter)), expanded(Path(out))
    check_target(out, replace=overwrite)
    check_exportable(model)
    source = locate(model)[1]
    files = open_checkpoint(source)
    loras = read_adapter(adapter, files.spec, files.tensors)
    if out.exists() and any(out.iterdir()):
        _check_replaceable(out, {"model": source, "adapter": adapter})
    changed = {name: with_lora(files.tensors[name], lora) for name, lora in loras.items()}
    with publish(out, replace=overwrite) as draft:
        write_checkpoint(draft, source, changed, keep_types=not float32, progress=progress)
    return Merged(out, len(changed), sum(path.stat().st_size for path in out.rglob("*") if path.is_file()))


def with_lora(weight: Tensor, lora: Lora) -> Tensor:
    """weight + scale * up @ down, in F32. Rows are computed as they are read."""

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        with np.errstate(all="ignore"):  # `@` would start BLAS's threads, which spin for longer than this takes.
            change = np.einsum("wr,rd->wd", lora.up[start:stop], lora.down)
            values: NDArray[np.float32] = weight.floats(start, stop) + change * np.float32(lora.scale)
        return values.view(np.uint8)

    return Tensor(weight.origin, F32, weight.shape, read)


def _check_replaceable(out: Path, inputs: dict[str, Path]) -> None:
    """An input's files may be links to another folder, as in the hub's cache."""
    for role, folder in inputs.items():
        places = {place for path in folder.iterdir() if path.exists() for place in path.resolve().parents}
        if any(out.samefile(place) for place in (folder, *folder.resolve().parents, *places)):
            raise OptionError(
                f"{out} holds the {role} that is being merged, so it is not replaced. Name another folder."
            )
    if not (out / "config.json").is_file():
        raise OptionError(f"{out} is not a model's folder, so it is not replaced. Name another folder.")
