"""Talking to the hub: a repository's files, and what to tell the user when that fails."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Self

import httpx2
from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.file_download import are_symlinks_supported, http_get
from huggingface_hub.utils import WeakFileLock, build_hf_headers  # type: ignore[attr-defined]

from deltaloom.errors import ModelError
from deltaloom.formats.hub.cache import cache_folder, cached_ggufs

ANSWER_SECONDS = 5.0

_HASH = re.compile(r"[\w-]+")  # A commit or an ETag, which becomes a name in the cache.


@dataclass(frozen=True)
class Repository:
    """The main branch at one commit, so that files which take hours to come still belong together."""

    name: str
    commit: str
    files: frozenset[str]

    @classmethod
    def ask(cls, name: str) -> Self:
        info = HfApi().model_info(name, timeout=ANSWER_SECONDS)
        files = (file.rfilename for file in info.siblings or ())
        return cls(name, _checked(info.sha, f"the commit of {name}"), frozenset(filter(_stays_inside, files)))

    def url(self, file: str) -> str:
        return hf_hub_url(self.name, file, revision=self.commit)

    def download(self, file: str) -> Path:
        """`hf_hub_download` starts again after an interruption, so the content is fetched here and it only files it."""
        cache = cache_folder(self.name)
        if (path := cache / "snapshots" / self.commit / file).exists():
            return path
        remote = get_hf_file_metadata(self.url(file), timeout=ANSWER_SECONDS)
        blob = cache / "blobs" / _checked(remote.etag, f"the ETag of {file}")
        lock = cache.parent / ".locks" / cache.name / f"{blob.name}.lock"
        for folder in blob.parent, lock.parent, path.parent:
            folder.mkdir(parents=True, exist_ok=True)
        plain_http = (remote.size or 0) <= constants.MAX_HTTP_DOWNLOAD_SIZE  # Larger files come only through Xet.
        with WeakFileLock(lock):
            if plain_http and not blob.exists() and not path.exists():
                partial = blob.with_suffix(".deltaloom.incomplete")  # `hf cache prune` knows that ending.
                _complete(partial, self.url(file), file, remote.size)
                partial.rename(blob if are_symlinks_supported(cache) else path)  # The library would keep two copies.
        return Path(hf_hub_download(self.name, file, revision=self.commit, etag_timeout=ANSWER_SECONDS))


def _complete(partial: Path, url: str, label: str, size: int | None) -> None:
    with partial.open("ab") as file:
        try:
            headers = build_hf_headers()
            http_get(url, file, resume_size=file.tell(), headers=headers, expected_size=size, displayed_filename=label)
        except OSError as error:
            if type(error) is OSError and error.errno is None:  # It came whole, in another size: never resume from it.
                file.truncate(0)
                raise ModelError(f"{url} did not come in the size that the hub declares. Try again.") from error
            raise


def _checked(value: str | None, what: str) -> str:
    if not value or not _HASH.fullmatch(value):
        raise ModelError(f"{constants.ENDPOINT} does not give {what} as a hub does. Check HF_ENDPOINT and any proxy.")
    return value


def _stays_inside(file: str) -> bool:
    path = PureWindowsPath(file)  # It splits at either slash.
    return not path.anchor and ".." not in path.parts


@contextmanager
def explained(repo: str, tag: str | None) -> Iterator[None]:
    """Turns whatever goes wrong in talking to the hub into a ModelError."""
    missing, failed = f"there is no folder {repo!r} here, and", f"cannot fetch {repo}{f':{tag}' if tag else ''}"
    try:
        yield
    except errors.HFValidationError as error:
        raise ModelError(f"{missing} it is not a valid hub name") from error
    except errors.OfflineModeIsEnabled as error:
        raise ModelError(f"{failed} while HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set. {_offline(repo)}") from error
    except errors.GatedRepoError as error:
        raise ModelError(f"{repo} is gated. Accept its terms on the hub, then run `hf auth login`.") from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status == 401 and not isinstance(error, errors.RepositoryNotFoundError):
            raise ModelError(f"{failed}: the hub rejects the token. Check HF_TOKEN or run `hf auth login`.") from error
        if status in (401, 403, 404):
            raise ModelError(
                f"{missing} the hub has no such model, or denies access to it (HTTP {status}). "
                "Check the name; for a private model, run `hf auth login`."
            ) from error
        raise ModelError(f"{failed}: the hub answered HTTP {status}. Try again later.") from error
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise ModelError(
            f"{failed}: the hub at {constants.ENDPOINT} cannot be reached ({error}). Check the connection, and any "
            f"proxy or HF_ENDPOINT, and try again; a download resumes where it stopped. {_offline(repo)}"
        ) from error
    except (OSError, ValueError, ImportError, errors.XetDownloadError) as error:  # A SOCKS proxy needs a package.
        raise ModelError(f"{failed} from {constants.ENDPOINT}: {error}") from error


def _offline(repo: str) -> str:
    """What works without the hub."""
    if cached := cached_ggufs(repo):
        return f"These are cached, and need no hub: {', '.join(f'{repo}:{name}' for name in cached)}"
    return f"It is not cached, and there is no folder {repo!r} here. Without the hub, give a model's path, or demo."
