"""Which of a repository's files a name such as `owner/repo:Q4_K_M` means."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from deltaloom.errors import ModelError
from deltaloom.formats.gguf.parts import PART, part_names
from deltaloom.formats.gguf.sidecar import ANY_TAG, USUAL_TAGS
from deltaloom.formats.hf.safetensors import INDEX_FILE, SINGLE_FILE

# Vision projectors, calibration data and drafters, by the words that llama.cpp looks for in a file's name.
_NOT_A_MODEL = re.compile(r"(?i:mmproj|^mtp-)|imatrix|eagle3-|dflash-|dspark-")
_END_OF_NAME = r"\.gguf$"
_END_OF_WORD = rf"(?!.*[-._/](?:{ANY_TAG})[-.])[-.]"  # In m-BF16-Q4_K_M.gguf, BF16 is only what it was made from.


def choose_model(repo: str, tag: str | None, files: Collection[str]) -> str | None:
    """The GGUF file that a name means, or None for the repository's safetensors."""
    if tag is None and "config.json" in files and (SINGLE_FILE in files or INDEX_FILE in files):
        return None
    if name := choose_gguf(files, tag):
        return name
    if models := gguf_models(files):
        problem = f"has no {tag} file" if tag else "has no file of a usual type"
        raise ModelError(f"{repo} {problem}. Put one of these after the colon: {', '.join(models)}")
    if tag:
        raise ModelError(f"{repo} has no GGUF files, so :{tag} selects nothing. Leave it out, and use --quant.")
    raise ModelError(f"{repo} has neither a GGUF file nor a safetensors model")


def choose_gguf(files: Collection[str], tag: str | None) -> str | None:
    """The file that the tag names, or whose name ends in it or, failing that, has it as a word that no type follows.

    The shortest wins, so Q4_K_M is not taken to mean UD-Q4_K_M.
    """
    if tag in _first_parts(files):
        return tag
    models = sorted(gguf_models(files), key=lambda name: (bool(PART.search(name)), len(name), name))
    for wanted in [tag] if tag else USUAL_TAGS:
        for after in [_END_OF_NAME] if wanted.endswith(".gguf") else [_END_OF_NAME, _END_OF_WORD]:
            pattern = re.compile(rf"(^|[-._/]){re.escape(wanted.removesuffix('.gguf'))}{after}", re.IGNORECASE)
            for name in models:
                if pattern.search(name) or pattern.search(PART.sub("", name)):
                    return name
    return models[0] if tag is None and len(models) == 1 else None


def gguf_models(files: Collection[str]) -> list[str]:
    return [name for name in _first_parts(files) if not _NOT_A_MODEL.search(PurePosixPath(name).name)]


def _first_parts(files: Collection[str]) -> list[str]:
    """Of the GGUF files. One that is split counts only if all its parts are there."""
    names = {name for name in files if name.endswith(".gguf")}
    firsts = (name for name in names if not PART.search(name) or "-00001-of-" in name)
    return sorted(name for name in firsts if names.issuperset(part_names(name)))
