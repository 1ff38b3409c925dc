"""The one file format for sequence state. docs/checkpoint-format.md describes it."""

import hashlib
import json
import os
import re
import stat
import struct
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np

from deltaloom.engine.ports import StatePort, exact_record, match_ports, parse_ports, whole_number
from deltaloom.errors import CheckpointError

MAGIC = b"DLOOMCKP"
VERSION = 1
MOST_HEADER_BYTES = 1 << 20
TOKEN = np.dtype("<i4")
NO_TOKENS = hashlib.sha256().hexdigest()
_PRELUDE = struct.Struct("<8sII")  # The magic, the version and the header's size.
_CHECKSUM_BYTES = 32


@dataclass(frozen=True)
class Header:
    """A file holds tokens [start, length) and their data. `before` is the SHA-256 of the earlier token ids."""

    fingerprint: str
    before: str
    start: int
    length: int
    ports: tuple[StatePort, ...]

    @classmethod
    def parse(cls, text: bytes) -> Self:
        try:
            value = json.loads(text.decode(), object_pairs_hook=_unique_fields)
        except (ValueError, RecursionError):
            raise CheckpointError("its header is not JSON") from None
        record = exact_record(value, "its header", [field.name for field in fields(cls)])
        if not isinstance(record["fingerprint"], str):
            raise CheckpointError("its fingerprint should be text")
        if not isinstance(record["before"], str) or not re.fullmatch("[0-9a-f]{64}", record["before"]):
            raise CheckpointError("its hash of the earlier tokens should be 64 hex digits")
        start = whole_number(record["start"], "its start")
        length = whole_number(record["length"], "its length", least=max(start, 1))
        return cls(record["fingerprint"], record["before"], start, length, parse_ports(record["ports"]))

    def encode(self) -> bytes:
        record = {field.name: getattr(self, field.name) for field in fields(self)}
        text = json.dumps(record, default=StatePort.to_json, separators=(",", ":")).encode()
        return _PRELUDE.pack(MAGIC, VERSION, len(text)) + text

    @property
    def token_bytes(self) -> int:
        return (self.length - self.start) * TOKEN.itemsize

    @cached_property
    def data_bytes(self) -> int:
        return sum(port.nbytes(self.length - self.start) for port in self.ports)

    @cached_property
    def file_bytes(self) -> int:
        return len(self.encode()) + self.token_bytes + self.data_bytes + _CHECKSUM_BYTES

    def check_origin(self, ports: Sequence[StatePort], fingerprint: str) -> None:
        match_ports(self.ports, ports)
        if self.fingerprint != fingerprint:
            raise CheckpointError(
                "it was made with other weights or another adapter, or by another back end or version of the kernels"
            )


class Reader:
    """Gives a file's token ids and then its data, through `take`. Its size has been checked against its header."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._digest = hashlib.sha256()
        magic, version, header_bytes = _PRELUDE.unpack(self.take(_PRELUDE.size))
        if magic != MAGIC:
            raise CheckpointError("it is not a deltaloom checkpoint")
        if version != VERSION:
            raise CheckpointError(f"its format version is {version}, and this release reads up to {VERSION}")
        if header_bytes > MOST_HEADER_BYTES:
            raise CheckpointError(f"its header claims {header_bytes} bytes")
        self.header = Header.parse(self.take(header_bytes))
        expected = file.tell() + self.header.token_bytes + self.header.data_bytes + _CHECKSUM_BYTES
        if (size := os.fstat(file.fileno()).st_size) != expected:
            fault = "cut short" if size < expected else "too long"
            raise CheckpointError(f"it is {fault}: it has {size} bytes, and its header describes {expected}")

    def take(self, count: int) -> bytes:
        if len(data := self._file.read(count)) < count:
            raise CheckpointError("it is cut short")
        self._digest.update(data)
        return data

    def verify(self) -> None:
        if self._file.read(_CHECKSUM_BYTES) != self._digest.digest():
            raise CheckpointError("its checksum is wrong, so it was altered or damaged")


@contextmanager
def read_file(path: str | Path) -> Iterator[Reader]:
    """Nothing that was taken can be trusted until the block has ended, which is when the checksum is verified."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # Opening a pipe would wait for ever.
            raise CheckpointError("it is not a regular file")
        with open(path, "rb") as file:
            reader = Reader(file)
            yield reader
            reader.verify()
    except (CheckpointError, OSError) as error:
        reason = getattr(error, "strerror", None) or error
        raise CheckpointError(f"cannot use the checkpoint {path}: {reason}") from error


def write_file(path: str | Path, header: Header, tokens: bytes, data: Iterable[bytes], *, durable: bool) -> None:
    """The file appears whole or not at all, for its owner alone. If `durable`, that holds after a power cut too."""
    folder, final_name = os.path.split(path)
    descriptor, name = tempfile.mkstemp(".tmp", f"{final_name[:100]}.", folder)
    try:
        with os.fdopen(descriptor, "wb") as file:
            digest = hashlib.sha256()
            for piece in chain((header.encode(), tokens), data):
                digest.update(piece)
                file.write(piece)
            file.write(digest.digest())
            if durable:
                file.flush()
                os.fsync(descriptor)
        os.replace(name, path)
    except BaseException:
        remove(name)
        raise


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def pack_tokens(token_ids: Sequence[int]) -> bytes:
    return np.asarray(token_ids, TOKEN).tobytes()


def _unique_fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise CheckpointError("its header has a field twice")
    return record
