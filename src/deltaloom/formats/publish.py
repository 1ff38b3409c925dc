"""Writes a folder so that it appears whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from deltaloom.errors import OptionError
from deltaloom.machine import sync

_DRAFTS = ".partial"


def check_target(target: Path, *, replace: bool) -> None:
    """The refusal that `publish` would give. An empty folder counts as absent."""
    real = Path(os.path.realpath(target))  # Path.resolve raises on a loop of links.
    if os.path.lexists(real) and not real.is_dir():
        raise OptionError(f"{target} is a file. Name a folder to write to.")
    if Path.cwd().is_relative_to(real) or os.path.ismount(real):
        raise OptionError(f"{target} is a mount point or holds the working directory. Name a new folder inside it.")
    if not (above := _nearest_parent(real)).is_dir() or not os.access(above, os.W_OK):
        raise OptionError(f"cannot write {target}, as {above} is not a folder that you may write to")
    if not replace and target.exists() and any(target.iterdir()):
        raise OptionError(f"{target} already exists. Name another folder, or replace it with --overwrite.")


@contextmanager
def publish(target: Path, *, replace: bool = False) -> Iterator[Path]:
    """Gives an empty draft folder beside `target`, which becomes `target` if the block ends without an exception.

    Otherwise the draft is removed and `target` is as it was. Replacing takes two renames, so a process that is killed
    between them leaves both versions in a folder `.NAME.*.partial`.
    """
    check_target(target, replace=replace)
    target = target.resolve()
    scratch = Path(tempfile.mkdtemp(prefix=f".{target.name[:50]}.", suffix=_DRAFTS, dir=_nearest_parent(target)))
    draft, old = scratch / "new", scratch / "old"
    try:
        draft.mkdir()
        yield draft
        for path in *draft.rglob("*"), draft:
            sync(path)
        check_target(target, replace=replace)
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists():
            target.rename(old)
        draft.rename(target)
        sync(target.parent)
    finally:
        if old.exists() and draft.exists():
            old.rename(target)
        shutil.rmtree(scratch, ignore_errors=True)


def _nearest_parent(path: Path) -> Path:
    return next(parent for parent in path.parents if os.path.lexists(parent))


@contextmanager
def publish_files(target: Path, *, last: str) -> Iterator[Path]:
    """Like `publish`, for a folder that is saved to again and again and must never be absent. It has one writer.

    When all of the draft is on disk, each file replaces its namesake in one rename. The one named `last` goes last.
    """
    draft = target / _DRAFTS
    shutil.rmtree(draft, ignore_errors=True)  # A writer that was killed left it.
    draft.mkdir()
    try:
        yield draft
        files = sorted(filter(Path.is_file, draft.rglob("*")), key=lambda path: path.name == last)
        for path in files:
            sync(path)
        for path in files:
            (place := target / path.relative_to(draft)).parent.mkdir(exist_ok=True)
            sync(path.replace(place).parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
