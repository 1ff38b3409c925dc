"""What a user calls a model, to a GGUF file or a safetensors folder on this machine."""

import os
import re
from pathlib import Path

from deltaloom.errors import ModelError
from deltaloom.formats.gguf.parts import PART
from deltaloom.formats.stored import reading

DEMO = "demo"

_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<tag>.+))?", re.ASCII)
_FILE_ENDINGS = (".gguf", ".safetensors", ".json")  # Without a tag, such a name is a mistyped path.
_FORMS = f"Give a GGUF file, a safetensors folder, a hub name such as owner/repo or owner/repo:Q4_K_M, or {DEMO}."


def locate(model: str | Path) -> tuple[str, Path]:
    """The model's name and path. A hub model is downloaded first, if it has not been."""
    if model == DEMO:
        return DEMO, Path(__file__).with_name("demo.gguf")
    path = expanded(model)
    if model and path.is_file():
        return Path(PART.sub("", path.name)).stem, path
    if model and path.is_dir():
        return _locate_in(path)
    if not (name := hub_name(model)):
        raise ModelError(f"there is no file or folder {str(model)!r}. {_FORMS}")
    return str(model), cached(*name) or _download(*name)


def cached(repo: str, tag: str | None) -> Path | None:
    """A hub model that is here already. It is used without asking the hub, or importing its slow client."""
    from deltaloom.formats.hub.cache import find_cached

    with reading(repo):
        return find_cached(repo, tag)


def _download(repo: str, tag: str | None) -> Path:
    from deltaloom.formats.hub.download import download

    return download(repo, tag)


def hub_name(model: str | Path) -> tuple[str, str | None] | None:
    """The repository and the tag, if this has the form of a hub name and is no path here."""
    name = _HUB_NAME.fullmatch(model) if isinstance(model, str) else None
    if not name or (not name["tag"] and name["repo"].lower().endswith(_FILE_ENDINGS)):
        return None
    if os.path.exists(model):  # noqa: PTH110 - Path.exists raises on a long name.
        return None
    return name["repo"], name["tag"]


def expanded(path: str | Path) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path.expanduser raises on an unknown user.


def _locate_in(folder: Path) -> tuple[str, Path]:
    ggufs = sorted(path.name for path in folder.glob("*.gguf"))
    if ggufs and not any(folder.glob("*.safetensors")):
        raise ModelError(f"{folder} is a folder of GGUF files. Name one of them: {', '.join(ggufs)}")
    if not (folder / "config.json").is_file():
        raise ModelError(f"{folder} is not a model: it has no config.json. {_FORMS}")
    return folder.resolve().name, folder
