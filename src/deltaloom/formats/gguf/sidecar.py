"""Which `mtp-*.gguf` file holds the MTP head of a GGUF model, going by their names."""

import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from deltaloom.formats.gguf.parts import PART

# The tags that are chosen unasked, best first.
USUAL_TAGS = ("Q4_K_M", "Q4_K_S", "Q5_K_M", "Q5_K_S", "Q6_K", "Q8_0", "Q4_0", "Q5_0", "BF16", "F16", "F32")
ANY_TAG = r"[IT]?Q[0-9]\w*|MXFP4\w*|B?F16|F32"

_PREFIX = "mtp-"
_SUBFOLDER = "MTP"
_FOLDERS = 2  # A split model usually has a folder of its own, under the one that holds the sidecar.
_NAME = re.compile(rf"(.*?)(?:[-._](?:UD-)?({ANY_TAG}))?\.gguf", re.IGNORECASE | re.DOTALL)
_SIZE = re.compile(r"-a?[0-9.]+[kmbt](?=-|$)")


def choose_sidecar(model: str, files: Collection[str]) -> str | None:
    """The one of `files` that is named after the model, in its folder or else the one above, or in `MTP` there.

    Where the head comes in several types, the model's own wins, and then the usual ones in their order.
    """
    path, paths = PurePosixPath(model), {PurePosixPath(file) for file in files if file.endswith(".gguf")}
    return next(filter(None, (_sidecar_in(folder, path.name, paths) for folder in path.parents[:_FOLDERS])), None)


def find_sidecar(model: Path) -> Path | None:
    model = Path(os.path.abspath(model))  # noqa: PTH100 - Path.resolve would leave the hub's snapshot, by its links.
    folders = model.parents[:_FOLDERS]
    files = (file for folder in folders for place in (folder, folder / _SUBFOLDER) for file in place.glob("*.gguf"))
    top = folders[-1]
    chosen = choose_sidecar(model.relative_to(top).as_posix(), [file.relative_to(top).as_posix() for file in files])
    return top / chosen if chosen else None


def _sidecar_in(folder: PurePosixPath, model: str, paths: set[PurePosixPath]) -> str | None:
    sidecars = {path for path in paths if path.name.startswith(_PREFIX)}
    name, tag = _split(model)
    # llama.cpp's converter leaves the size out of a sidecar's name, which is then plain only if one size is here.
    family = _SIZE.sub("", name)
    neighbours = {_split(path.name)[0] for path in paths - sidecars if folder in path.parents}
    alone = all(_SIZE.sub("", other) != family for other in neighbours - {name})
    near = [path for path in sorted(sidecars) if path.parent in (folder / _SUBFOLDER, folder)]
    named = {_split(path.name.removeprefix(_PREFIX)): str(path) for path in near}
    for stem in [name, family] if alone else [name]:
        for wanted in (tag, *USUAL_TAGS, ""):
            if found := named.get((stem, wanted)):
                return found
    return None


def _split(file: str) -> tuple[str, str]:
    """The model's name in lower case, and the type's tag, if any, in upper."""
    parts = _NAME.fullmatch(PART.sub("", file))
    return (parts[1].lower(), (parts[2] or "").upper()) if parts else (file.lower(), "")
