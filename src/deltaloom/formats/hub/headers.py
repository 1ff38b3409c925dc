"""What a model on the hub is, from its config or its GGUF headers, without downloading its weights."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
from huggingface_hub import get_hf_file_metadata, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from numpy.typing import NDArray

from deltaloom.errors import ModelError
from deltaloom.formats.bare_config import read_bare_config
from deltaloom.formats.gguf.file import GgufFile, parse_gguf
from deltaloom.formats.gguf.model import read_network, read_sidecar
from deltaloom.formats.gguf.parts import read_parts
from deltaloom.formats.gguf.sidecar import choose_sidecar
from deltaloom.formats.gguf.tokenizer import check_tokenizer
from deltaloom.formats.hub.names import choose_model
from deltaloom.formats.hub.repository import ANSWER_SECONDS, Repository, explained
from deltaloom.formats.mtp import Network, with_optional_head
from deltaloom.formats.quantize import quantize_network
from deltaloom.formats.stored import WeightFile
from deltaloom.options import Quant

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

BLOCK_BYTES = 2 << 20  # A header with Qwen3.5's vocabulary takes six.
_KEPT_BLOCKS = 8  # The header's reader passes twice over each array of strings.


def read_remote(repo: str, tag: str | None, quant: Quant | None) -> Network:
    """The model that `download` would fetch. Its tensors are good only for their types and shapes."""
    with explained(repo, tag):
        repository = Repository.ask(repo)
        if (name := choose_model(repo, tag, repository.files)) is None:
            return read_bare_config(repository.download("config.json"), quant)
        read = partial(_read_header, repository)
        gguf = read_parts(Path(repo, name), read)
        spec, tensors = network = read_network(gguf)
        check_tokenizer(gguf.metadata)
        if not spec.mtp and (sidecar := choose_sidecar(name, repository.files)):
            path = Path(repo, sidecar)
            spec, tensors = with_optional_head(network, lambda: read_sidecar(read_parts(path, read), spec), path)
    return spec, quantize_network(spec, tensors, quant) if quant else tensors


def _read_header(repository: Repository, path: Path) -> GgufFile:
    repo = repository.name
    name = path.relative_to(repo).as_posix()
    url = repository.url(name)
    size = get_hf_file_metadata(url, timeout=ANSWER_SECONDS).size or 0

    @lru_cache(_KEPT_BLOCKS)
    def block(index: int) -> bytes:
        first, stop = index * BLOCK_BYTES, min((index + 1) * BLOCK_BYTES, size)
        headers = build_hf_headers() | {"Range": f"bytes={first}-{stop - 1}", "Accept-Encoding": "identity"}
        request = get_session().stream("GET", url, headers=headers, timeout=ANSWER_SECONDS, follow_redirects=True)
        with request as response:
            hf_raise_for_status(response)
            if response.headers.get("Content-Length") != str(stop - first) or (first and response.status_code != 206):
                raise ModelError(f"the hub will not send a part of {path}. Run `hf download {repo} {name}` first.")
            return response.read()

    return parse_gguf(_RemoteFile(path, size, 0, block))


@dataclass(frozen=True)
class _RemoteFile(WeightFile):
    block: Callable[[int], bytes]

    def open(self) -> BinaryIO:
        return io.BufferedReader(_Blocks(self))

    def read_into(self, target: NDArray[np.uint8], offset: int) -> None:
        with self.open() as stream:
            stream.seek(offset)
            target[...] = np.frombuffer(stream.read(target.size), np.uint8).reshape(target.shape)


class _Blocks(io.RawIOBase):
    def __init__(self, file: _RemoteFile) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = (0, self._position, self._file.size)[whence] + offset
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        if self._position >= self._file.size:
            return 0
        target, (index, within) = memoryview(buffer), divmod(self._position, BLOCK_BYTES)
        data = self._file.block(index)[within : within + len(target)]
        target[: len(data)] = data
        self._position += len(data)
        return len(data)
