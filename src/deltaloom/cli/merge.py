"""`deltaloom merge`: a model with an adapter folded into its weights."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from deltaloom.cli.arguments import AsJson
from deltaloom.cli.loading import show_progress
from deltaloom.cli.terminal import printable


def merge(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A float safetensors folder, or its hub name.")],
    adapter: Annotated[Path, typer.Argument(metavar="ADAPTER", help="A LoRA adapter's folder, in PEFT's format.")],
    *,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")],
    float32: Annotated[
        bool, typer.Option("--float32", help="Store changed matrices in F32, without rounding.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the model that is in DIR.")] = False,
    as_json: AsJson = False,
) -> None:
    """Fold a LoRA adapter into a copy of a safetensors model."""
    from deltaloom.formats.merge import merge

    with show_progress() as progress:
        merged = merge(model, adapter, out, float32=float32, overwrite=overwrite, progress=progress)
    summary = f"Merged {merged.matrices:,} matrices into {merged.out} ({merged.size_bytes / 2**20:,.1f} MiB)."
    print(json.dumps(asdict(merged), default=str) if as_json else printable(summary))
