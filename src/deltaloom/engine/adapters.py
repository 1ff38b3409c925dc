"""The adapters that an engine is given: their names, their weights, and what tells their states apart."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from deltaloom.errors import OptionError
from deltaloom.formats.adapter import Adapter, adapter_ranks, read_adapter
from deltaloom.formats.spec import ModelSpec
from deltaloom.formats.tensor import Tensor
from deltaloom.options import NO_ADAPTER
from deltaloom.plan.adapters import Ranks, adapter_tensors
from deltaloom.plan.plan import Plan


class Adaptation(NamedTuple):
    """A sequence's adapter: its number in the plan, and a hash of its contents. The default is none."""

    number: int = 0
    digest: str = ""


UNADAPTED = Adaptation()


@dataclass(frozen=True)
class AdapterFolder:
    """An adapter of which only the header has been read."""

    name: str
    path: Path
    ranks: Ranks


def open_adapters(given: object, spec: ModelSpec, tensors: Mapping[str, Tensor]) -> list[AdapterFolder]:
    """`given` is the engine option: DIR or NAME=DIR, a list of those, or a mapping of names to folders."""
    if isinstance(given, Mapping):
        named = [(name, _path(folder)) for name, folder in given.items()]
    else:
        named = [_named(each) for each in (given if isinstance(given, list | tuple) else [given] * (given is not None))]
    names = [name for name, _ in named]
    for name in names:
        if not (isinstance(name, str) and name and name.isprintable()) or name == NO_ADAPTER:
            raise OptionError(f"an adapter cannot be called {name!r}; name it with NAME=DIR")
        if names.count(name) > 1:
            raise OptionError(f"two adapters are called {name!r}; name them with NAME=DIR")
    return [AdapterFolder(name, path, adapter_ranks(path, spec, tensors)) for name, path in named]


def load_adapters(
    folders: list[AdapterFolder], base: Plan, spec: ModelSpec, tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Adaptation]]:
    """The model's tensors with the adapters' among them, and each adapter by name. `base` is the plan without them."""
    adaptations = {}

    def read() -> Iterator[Adapter]:
        for number, folder in enumerate(folders, 1):
            adapter = read_adapter(folder.path, spec, tensors)
            adaptations[folder.name] = Adaptation(number, _digest(adapter))
            yield adapter

    return {**tensors, **adapter_tensors(base, [folder.ranks for folder in folders], read())}, adaptations


def _digest(adapter: Adapter) -> str:
    digest = hashlib.sha256()
    for name, lora in sorted(adapter.items()):
        digest.update(f"{name} {len(lora.down)} {lora.scale!r}".encode() + lora.down.tobytes() + lora.up.tobytes())
    return digest.hexdigest()


def _named(given: object) -> tuple[str, Path]:
    """A folder's own name may have an equals sign, as in lr=1e-4."""
    path = _path(given)
    if isinstance(given, str) and "=" in given and not os.path.isdir(path):  # noqa: PTH112 - It never raises.
        name, _, folder = given.partition("=")
        return name, _path(folder)
    return Path(os.path.abspath(path)).name, path  # noqa: PTH100 - A link keeps its own name.


def _path(given: object) -> Path:
    if not given or not isinstance(given, str | os.PathLike):
        raise OptionError(f"an adapter is given as DIR or NAME=DIR, where DIR is a folder, not {given!r:.60}")
    return Path(os.path.expanduser(given))  # noqa: PTH111 - It never raises.
