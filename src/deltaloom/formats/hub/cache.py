"""The cache that huggingface_hub and llama.cpp share.

A repository's folder has each file's content in `blobs/ETAG`, links to those in `snapshots/COMMIT/`, and each branch's
commit in `refs/BRANCH`. Where there are no symbolic links, the snapshots hold the files themselves.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import constants

from deltaloom.formats.hf.safetensors import shard_names
from deltaloom.formats.hub.names import choose_gguf, gguf_models


def cache_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser() / f"models--{repo.replace('/', '--')}"


def find_cached(repo: str, tag: str | None) -> Path | None:
    """The model that a name means, if all of it is here."""
    for snapshot in _snapshots(repo):
        files = _files(snapshot)
        if tag is None and {"config.json", "tokenizer.json"} <= files and files.issuperset(shard_names(snapshot)):
            return snapshot
        if name := choose_gguf(files, tag):
            return snapshot / name
    return None


def cached_ggufs(repo: str) -> list[str]:
    return sorted({name for snapshot in _snapshots(repo) for name in gguf_models(_files(snapshot))})


def record_main(repo: str, commit: str) -> None:
    """The library does this only for a file that it was asked for by branch."""
    (refs := cache_folder(repo) / "refs").mkdir(exist_ok=True)
    with TemporaryDirectory(dir=refs.parent) as folder:  # A ref that is cut short hides all snapshots from every tool.
        (draft := Path(folder, "main")).write_text(commit)
        draft.replace(refs / "main")


def _snapshots(repo: str) -> list[Path]:
    """The main branch's snapshot, then those that no branch names, newest first.

    Fetching any file after a new commit moves `main` to a snapshot that lacks the files which were fetched before.
    """
    cache = cache_folder(repo)
    named = {path: path.read_text(errors="replace").strip() for path in (cache / "refs").rglob("*") if path.is_file()}
    if not (main := named.get(cache / "refs" / "main")):
        return []
    earlier = [path for path in (cache / "snapshots").glob("*") if path.name not in named.values()]
    return [cache / "snapshots" / main, *sorted(earlier, key=lambda path: -path.stat().st_mtime)]


def _files(snapshot: Path) -> set[str]:
    return {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
