"""Joins a multi-token prediction (MTP) head to its trunk.

The head only drafts, so a model runs as well without it. It is checked whole here, so that a bad one can be left out.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from deltaloom.errors import ModelError
from deltaloom.formats.shapes import mtp_shapes
from deltaloom.formats.spec import ModelSpec
from deltaloom.formats.tensor import Tensor

Network = tuple[ModelSpec, dict[str, Tensor]]
Head = Mapping[str, Tensor]  # By canonical name, without `layers.N.`.

OWN_TABLES = ("mtp.embed_tokens", "mtp.lm_head")  # A head that lacks these uses the trunk's.


def with_head(network: Network, head: Head, source: Path) -> Network:
    """The network with this head, in place of any that it had. Refuses one that is incomplete or does not fit."""
    spec, tensors = network
    shapes = mtp_shapes(spec)
    if "mtp.norm" not in head and "norm" in tensors:  # As in llama.cpp, it may share the trunk's last norm.
        head = {**head, "mtp.norm": tensors["norm"]}
    if missing := shapes.keys() - head.keys():
        raise ModelError(f"{source}: the MTP head has no {min(missing)}")
    shapes |= dict.fromkeys(OWN_TABLES, (spec.vocab, spec.hidden))
    for name, tensor in head.items():
        if tensor.shape != shapes[name]:
            raise ModelError(
                f"{source}: tensor {tensor.origin} has shape {list(tensor.shape)}, "
                f"but this model's MTP head needs {list(shapes[name])}"
            )
    prefix = f"layers.{len(spec.layers)}."
    trunk = {name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}
    return replace(spec, mtp=True), trunk | {prefix + name: tensor for name, tensor in head.items()}


def with_optional_head(network: Network, read_head: Callable[[], Head], source: Path) -> Network:
    """As `with_head`, but an empty head is none, and one that cannot be read or used costs only a warning."""
    try:
        head = read_head()
        return with_head(network, head, source) if head else network
    except ModelError as error:
        logging.getLogger(__name__).warning("the model runs without its MTP head. %s", error)
        return network
