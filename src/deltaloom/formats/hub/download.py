"""Models on the Hugging Face hub, kept in its library's own cache so that other tools share them."""

import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants

from deltaloom.errors import ModelError
from deltaloom.formats.gguf.model import read_network
from deltaloom.formats.gguf.parts import PART, part_names, read_parts
from deltaloom.formats.gguf.sidecar import USUAL_TAGS, choose_sidecar
from deltaloom.formats.hf.config import load_config, read_config
from deltaloom.formats.hf.safetensors import INDEX_FILE, SINGLE_FILE, shard_names

ANSWER_SECONDS = 5.0

_NOT_A_MODEL = re.compile(r"mmproj|imatrix|(^|/)mtp-", re.IGNORECASE)
_SMALL_FILES = (
    INDEX_FILE,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer.json",
)


def fetch(repo: str, tag: str | None) -> Path:
    """The repository's safetensors folder or, with a tag or without those, one of its GGUF files.

    What is already in the cache is used without asking the hub.
    """
    if model := find_cached(repo, tag):
        return model
    with explained(repo):
        files = list_files(repo)
        name = choose_model(repo, tag, files)
        return _download_gguf(repo, name, files) if name else _download_folder(repo, files)


def find_cached(repo: str, tag: str | None) -> Path | None:
    return next(filter(None, (_model_in(snapshot, tag) for snapshot in _snapshots(_cache(repo)))), None)


def list_files(repo: str) -> set[str]:
    from huggingface_hub import HfApi

    return {file.rfilename for file in HfApi().model_info(repo, timeout=ANSWER_SECONDS).siblings or ()}


def choose_model(repo: str, tag: str | None, files: set[str]) -> str | None:
    """The GGUF file that a name means, or None for the repository's safetensors."""
    if tag is None and "config.json" in files and files & {SINGLE_FILE, INDEX_FILE}:
        return None
    if name := _choose_gguf(files, tag):
        return name
    if models := _gguf_models(files):
        problem = f"has no {tag} file" if tag else "has no file of a usual type"
        raise ModelError(f"{repo} {problem}. Put one of these after the colon: {', '.join(models)}")
    if tag:
        raise ModelError(f"{repo} has no GGUF files, so :{tag} selects nothing. Leave it out, and use --quant.")
    raise ModelError(f"{repo} has neither a GGUF file nor a safetensors model")


def _cache(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser() / f"models--{repo.replace('/', '--')}"


def _snapshots(cache: Path) -> list[Path]:
    """The main branch's snapshot, then those that no branch names, newest first.

    Fetching any file after a new commit moves `main` to a snapshot that lacks the files which were fetched before.
    """
    named = {path: path.read_text(errors="replace").strip() for path in (cache / "refs").rglob("*") if path.is_file()}
    if not (main := named.get(cache / "refs" / "main")):
        return []
    earlier = [path for path in (cache / "snapshots").glob("*") if path.name not in named.values()]
    return [cache / "snapshots" / main, *sorted(earlier, key=lambda path: -path.stat().st_mtime)]


def _model_in(snapshot: Path, tag: str | None) -> Path | None:
    files = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
    if tag is None and {"config.json", "tokenizer.json"} <= files and files.issuperset(shard_names(snapshot)):
        return snapshot
    name = _choose_gguf(files, tag)
    return snapshot / name if name else None


def _choose_gguf(files: Collection[str], tag: str | None) -> str | None:
    """The file whose name ends in the tag. The shortest wins, so Q4_K_M is not taken to mean UD-Q4_K_M."""
    models = sorted(_gguf_models(files), key=lambda name: (bool(PART.search(name)), len(name), name))
    for wanted in [tag] if tag else USUAL_TAGS:
        ending = re.compile(rf"(^|[-._/]){re.escape(wanted.removesuffix('.gguf'))}\.gguf$", re.IGNORECASE)
        for name in models:
            if ending.search(name) or ending.search(PART.sub("", name)):
                return name
    return models[0] if tag is None and len(models) == 1 else None


def _gguf_models(files: Collection[str]) -> list[str]:
    """A split model goes by its first part, and counts only if all its parts are there."""
    names = {name for name in files if name.endswith(".gguf") and not _NOT_A_MODEL.search(name)}
    firsts = (name for name in names if not PART.search(name) or "-00001-of-" in name)
    return sorted(name for name in firsts if names.issuperset(part_names(name)))


@contextmanager
def explained(repo: str) -> Iterator[None]:
    """Turns whatever goes wrong in talking to the hub into a ModelError."""
    import httpx2
    from huggingface_hub import errors

    missing = f"there is no folder {repo!r} here, and"
    try:
        yield
    except errors.HFValidationError as error:
        raise ModelError(f"{missing} it is not a valid hub name") from error
    except errors.OfflineModeIsEnabled as error:
        raise ModelError(f"{missing} it has not been downloaded. Unset HF_HUB_OFFLINE to fetch it.") from error
    except errors.GatedRepoError as error:
        raise ModelError(f"{repo} is gated. Accept its terms on the hub, then run `hf auth login`.") from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status in (401, 403, 404):
            raise ModelError(
                f"{missing} the hub has no such model, or denies access to it (HTTP {status}). "
                "Check the name; for a private model, run `hf auth login`."
            ) from error
        raise ModelError(f"cannot fetch {repo}: the hub answered HTTP {status}. Try again later.") from error
    except httpx2.HTTPError as error:
        raise ModelError(
            f"{missing} the hub at {constants.ENDPOINT} cannot be reached ({error}). "
            "Check the name and the connection; a download resumes where it stopped."
        ) from error
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot fetch {repo} from {constants.ENDPOINT}: {error}") from error


def _download_folder(repo: str, files: Collection[str]) -> Path:
    config = download_file(repo, "config.json")
    read_config(load_config(config))  # Refuses a model that cannot run before its weights are fetched.
    if "tokenizer.json" not in files:
        raise ModelError(f"{repo} has no tokenizer.json")
    # The weights come last, so a folder that has them all is complete.
    for name in _SMALL_FILES:
        if name in files:
            download_file(repo, name)
    for name in shard_names(config.parent):
        download_file(repo, name)
    return config.parent


def _download_gguf(repo: str, name: str, files: Collection[str]) -> Path:
    model, *_ = [download_file(repo, part) for part in part_names(name)]
    if (sidecar := choose_sidecar(name, files)) and not read_network(read_parts(model))[0].mtp:
        _download_sidecar(repo, sidecar)
    return model


def _download_sidecar(repo: str, name: str) -> None:
    import httpx2

    try:
        download_file(repo, name)
    except (httpx2.HTTPError, OSError, ValueError, ModelError) as error:
        logging.getLogger(__name__).warning(
            "the model runs without its MTP head until `hf download %s %s` fetches it: %s", repo, name, error
        )


def download_file(repo: str, name: str) -> Path:
    """`hf_hub_download` starts again after an interruption, so the content is fetched here and it only files it."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import WeakFileLock, build_hf_headers  # type: ignore[attr-defined]

    cache, url = _cache(repo), hf_hub_url(repo, name)
    remote = get_hf_file_metadata(url, timeout=ANSWER_SECONDS)
    if not remote.etag or not re.fullmatch(r"[\w-]+", remote.etag):
        raise ModelError(f"cannot fetch {repo}: {url} has no usable ETag. Check HF_ENDPOINT and any proxy.")
    blob = cache / "blobs" / remote.etag
    lock = cache.parent / ".locks" / cache.name / f"{remote.etag}.lock"
    for folder in (blob.parent, lock.parent):
        folder.mkdir(parents=True, exist_ok=True)
    plain_http = (remote.size or 0) <= constants.MAX_HTTP_DOWNLOAD_SIZE  # Larger files come only through Xet.
    with WeakFileLock(lock):
        if plain_http and not blob.exists() and not (cache / "snapshots" / str(remote.commit_hash) / name).exists():
            partial = blob.with_suffix(".partial")
            with partial.open("ab") as file:
                headers = build_hf_headers()
                http_get(
                    url,
                    file,
                    resume_size=file.tell(),
                    headers=headers,
                    expected_size=remote.size,
                    displayed_filename=name,
                )
            partial.rename(blob)
    return Path(hf_hub_download(repo, name, etag_timeout=ANSWER_SECONDS))
