"""A GGUF model, in one file or split over several, as its metadata and a list of its tensors."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from deltaloom.errors import ModelError
from deltaloom.formats.fields import Fields
from deltaloom.formats.gguf.file import GgufFile, read_gguf
from deltaloom.formats.stored import Listed

PART = re.compile(r"-[0-9]{5}-of-([0-9]{5})(?=\.gguf$)")


@dataclass(frozen=True)
class Gguf:
    metadata: Fields
    tensors: dict[str, Listed]


def part_names(name: str) -> list[str]:
    """The names of all the parts, given that of any one. A whole file is its own only part."""
    if not (part := PART.search(name)) or not int(part[1]):
        return [name]
    return [PART.sub(f"-{number:05}-of-{part[1]}", name) for number in range(1, int(part[1]) + 1)]


def read_parts(path: Path, read: Callable[[Path], GgufFile] = read_gguf) -> Gguf:
    """`path` is the model's file, or any of its parts. Only the first part has the model's metadata."""
    given = read(path)
    if (count := given.metadata.integer("split.count", 1, least=0)) <= 1:
        return _joined([given])
    if len(names := part_names(path.name)) != count:
        raise ModelError(f"{path} is one of {count} parts, so its name should end as in -00001-of-{count:05}.gguf")
    files = []
    for index, name in enumerate(names):
        try:
            files.append(given if name == path.name else read(path.with_name(name)))
        except FileNotFoundError as error:
            raise ModelError(f"{path} is one of {count} parts, and {name} is missing. Download it too.") from error
        metadata = files[-1].metadata
        if (metadata.integer("split.no", least=0), metadata.integer("split.count")) != (index, count):
            raise metadata.error(f"it is not part {index + 1} of {count}, as its name says")
    model = _joined(files)
    declared = model.metadata.integer("split.tensors.count", least=0)
    if {len(model.tensors), sum(len(file.entries) for file in files)} != {declared}:
        raise model.metadata.error(f"its parts do not hold {declared} different tensors. Download them all again.")
    return model


def _joined(files: list[GgufFile]) -> Gguf:
    listing = (Listed(each.file.path, name, partial(each.tensor, name)) for each in files for name in each.entries)
    return Gguf(files[0].metadata, {listed.name: listed for listed in listing})
