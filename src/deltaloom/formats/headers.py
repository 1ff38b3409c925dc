"""A model's spec and its tensors' types and shapes, for planning, from as little of it as will tell them."""

from collections.abc import Mapping
from pathlib import Path

from deltaloom.formats.bare_config import is_config, read_bare_config
from deltaloom.formats.checkpoint import open_checkpoint, with_sidecar
from deltaloom.formats.locate import DEMO, cached, expanded, hub_name
from deltaloom.formats.mtp import Network
from deltaloom.formats.spec import ModelSpec
from deltaloom.formats.tensor import Tensor
from deltaloom.options import Quant


def read_headers(
    model: str, quant: Quant | None, mtp: Path | str | None
) -> tuple[str, ModelSpec, Mapping[str, Tensor]]:
    """The first value is the model's name. `model` may also be a bare config, and a config.json goes by its folder."""
    if model != DEMO and is_config(path := expanded(model)):
        folder = path.parent.resolve().name if path.name == "config.json" else ""
        name, network = folder or path.stem, read_bare_config(path, quant)
    elif remote := _read_uncached(model, quant):
        name, network = model, remote
    else:
        checkpoint = open_checkpoint(model, quant=quant, mtp=mtp)
        return checkpoint.name, checkpoint.spec, checkpoint.tensors
    return name, *(with_sidecar(network, expanded(mtp), required=True) if mtp else network)


def _read_uncached(model: str, quant: Quant | None) -> Network | None:
    if not (name := hub_name(model)) or cached(*name):
        return None
    from deltaloom.formats.hub.headers import read_remote  # The hub's client is slow to import.

    return read_remote(*name, quant)
