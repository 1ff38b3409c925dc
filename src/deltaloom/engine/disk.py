"""The disk tier: checkpoints that outlive the process, written in the background and found by prefix.

A checkpoint is a run of blocks, which hold prefix rows and are shared by all that begin with the same tokens, and a
head, which holds the boundary values and the rows after the last whole block.
"""

import hashlib
import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from deltaloom.engine.disk_folder import BLOCKS, HEADS, DiskFolder
from deltaloom.engine.fingerprint import adapted_fingerprint
from deltaloom.engine.state_file import NO_TOKENS, TOKEN, Header, pack_tokens, read_file, write_file
from deltaloom.engine.store import Place, StateStore
from deltaloom.errors import CheckpointError
from deltaloom.plan.buffers import Layout

BLOCK_TOKENS = 256  # A head's own rows stay small beside its boundary values, and a long context has few files.
THREAD_NAME = "deltaloom-disk"
MOST_READERS = 4  # Hashing and the first touch of fresh pages take most of a restore, and both scale with threads.
MOST_OFFERS = 64
MOST_OFFERED_BYTES = 4 << 20  # Of token ids that wait to be written.

_log = logging.getLogger(__name__)


class _Part(NamedTuple):
    """A file of a checkpoint, and what it must hold."""

    path: str
    header: Header
    tokens: bytes


class _Offer(NamedTuple):
    tokens: bytes
    place: Place
    alive: Callable[[], bool]
    adapter: str


class _Withdrawn(Exception):
    """The memory that was being written out may have been reused."""


@dataclass(frozen=True)
class Stored:
    """A checkpoint that was found on disk, and has not been read yet."""

    length: int
    _folder: DiskFolder
    _parts: tuple[_Part, ...]

    def restore(self, store: StateStore, place: Place) -> None:
        """Streams the state into a slot and pages that nobody reads yet. After an error they hold nothing of use."""
        place.require_length(self.length)
        store.check(place)
        restore_part = partial(self._restore_part, store, place)
        try:
            with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_READERS), THREAD_NAME) as pool:
                list(pool.map(restore_part, reversed(self._parts)))  # The largest first.
        except RuntimeError:  # No thread can be had: there are too many, or the main one has ended.
            for part in self._parts:
                restore_part(part)
        self._folder.touch(part.path for part in self._parts)

    def _restore_part(self, store: StateStore, place: Place, part: _Part) -> None:
        path, header, tokens = part
        try:
            with read_file(path) as reader:
                reader.header.check_origin(header.ports, header.fingerprint)
                if reader.header != header or reader.take(len(tokens)) != tokens:
                    raise CheckpointError("it holds other tokens than its name says")
                store.write(replace(place, length=header.length), header.ports, reader.take, header.start)
        except CheckpointError as error:
            _log.warning("%s; skipping it", error)
            self._folder.discard(path)
            raise


class DiskTier:
    """No fault of the disk reaches the caller, but for the CheckpointError of `Stored.restore`.

    An `adapter` is named by its digest, and is empty for the base model.
    """

    def __init__(self, folder: Path, max_bytes: int, store: StateStore, fingerprint: str) -> None:
        self._folder = DiskFolder(folder, fingerprint)
        self._max_bytes = max_bytes
        self._store = store
        self._fingerprint = fingerprint
        self._prefix_ports = tuple(port for port in store.ports if port.layout is Layout.PREFIX)
        self._warned: set[str] = set()
        self._offers: deque[_Offer] = deque(maxlen=MOST_OFFERS)
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name=THREAD_NAME, daemon=True)
        self._thread.start()

    def offer(self, token_ids: Sequence[int], place: Place, alive: Callable[[], bool], adapter: str = "") -> None:
        """Queues the state at `place` and returns at once. When the disk falls behind, the oldest offers are dropped.

        `alive` is called on the writer's thread. It must turn False, for good, before the place's memory is reused.
        """
        place.require_length(len(token_ids))
        offer = _Offer(pack_tokens(token_ids), place, alive, adapter)
        with self._changed:
            while self._offers and sum(len(waiting.tokens) for waiting in (offer, *self._offers)) > MOST_OFFERED_BYTES:
                self._offers.popleft()
            self._offers.append(offer)
            self._changed.notify()

    def find(self, token_ids: Sequence[int], longer_than: int, adapter: str = "") -> Stored | None:
        """The longest stored checkpoint that `token_ids` begins with or equals. No file is opened."""
        hashes: dict[int, set[str]] = {}
        for model, length, token_hash in self._folder.heads():
            if model != self._folder.model:
                self._warn("foreign", "skipping checkpoints made with other weights, numerics or another layout")
            elif longer_than < length <= len(token_ids):
                hashes.setdefault(length, set()).add(token_hash)
        tokens = pack_tokens(token_ids[: max(hashes, default=0)])
        prefixes = _hash_prefixes(tokens, sorted(hashes), adapter)
        matches = [length for length, found in prefixes if found[:32] in hashes[length]]
        whole = len(token_ids)  # No checkpoint of more tokens than this has all its blocks.
        for length in reversed(matches):
            if length > whole:
                continue
            parts = self._parts(tokens[: length * TOKEN.itemsize], adapter)
            if not (missing := next((part for part in parts if not self._folder.has(part.path)), None)):
                return Stored(length, self._folder, parts)
            if missing is not parts[-1]:
                self._warn("missing", "skipping checkpoints that lack one of their blocks")
                whole = missing.header.length - 1
        return None

    def close(self) -> None:
        """Finishes the pending writes. Later offers are never written."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _serve(self) -> None:
        with self._guarded():
            self._folder.create()
            self._folder.trim(self._max_bytes)
        while offer := self._next_offer():
            with self._guarded():
                if offer.alive():
                    self._write(offer)

    def _next_offer(self) -> _Offer | None:
        with self._changed:
            self._changed.wait_for(lambda: self._offers or self._closed)
            return self._offers.popleft() if self._offers else None

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The next offer may fare better, so this thread must go on.
            self._warn("write", f"cannot write checkpoints: {getattr(error, 'strerror', None) or error}")

    def _write(self, offer: _Offer) -> None:
        parts = self._parts(offer.tokens, offer.adapter)
        paths, nbytes = [part.path for part in parts], sum(part.header.file_bytes for part in parts)
        if nbytes > self._max_bytes:
            self._warn("cap", f"not keeping a checkpoint of {nbytes} bytes, since the cap is {self._max_bytes}")
            return
        self._folder.touch(paths)
        if not (missing := [part for part in parts if not self._folder.has(part.path)]):
            return
        self._folder.create()  # Again, since a cache may be deleted at any moment.
        self._folder.trim(self._max_bytes - nbytes, keep=paths)
        with suppress(_Withdrawn, FileNotFoundError):  # Another process may evict our temporary file.
            for path, header, tokens in missing:  # The head comes last, so nobody finds half a checkpoint.
                pieces = self._store.read(replace(offer.place, length=header.length), header.ports, header.start)
                # The checksum catches what a power cut tears, so a cache need not wait for the disk.
                write_file(path, header, tokens, _while_alive(pieces, offer.alive), durable=False)
                self._folder.forgotten.discard(path)
        self._folder.touch(paths)
        self._folder.trim(self._max_bytes)  # Another process may have counted on the same room.

    def _parts(self, tokens: bytes, adapter: str) -> tuple[_Part, ...]:
        length = len(tokens) // TOKEN.itemsize
        stops = [*range(BLOCK_TOKENS, length + 1, BLOCK_TOKENS), length]
        parts: list[_Part] = []
        start, before = 0, NO_TOKENS
        for stop, token_hash in _hash_prefixes(tokens, stops, adapter):
            kind, ports = (BLOCKS, self._prefix_ports) if len(parts) < len(stops) - 1 else (HEADS, self._store.ports)
            header = Header(adapted_fingerprint(self._fingerprint, adapter), before, start, stop, ports)
            own = tokens[start * TOKEN.itemsize : stop * TOKEN.itemsize]
            parts.append(_Part(self._folder.file(kind, stop, token_hash), header, own))
            start, before = stop, token_hash
        return tuple(parts)

    def _warn(self, topic: str, message: str) -> None:
        """Logs the first message on each topic."""
        if topic not in self._warned:
            self._warned.add(topic)
            _log.warning("cache folder %s: %s", self._folder.path, message)


def _hash_prefixes(tokens: bytes, lengths: Iterable[int], adapter: str) -> Iterator[tuple[int, str]]:
    """Each of the ascending lengths, with the SHA-256 of the adapter's digest and that many token ids."""
    digest, done = hashlib.sha256(adapter.encode()), 0
    for length in lengths:
        digest.update(tokens[done * TOKEN.itemsize : length * TOKEN.itemsize])
        yield length, digest.hexdigest()
        done = length


def _while_alive(pieces: Iterable[bytes], alive: Callable[[], bool]) -> Iterator[bytes]:
    for piece in pieces:
        if not alive():
            raise _Withdrawn
        yield piece
