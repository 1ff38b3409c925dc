"""The files of a cache folder: their names, their recency and their eviction. Processes share it without a lock.

Here and in `state_file`, a file's path is a string. `pathlib` interns each name, which Python 3.12 never frees, and
for which others keep moving a table of megabytes from one thread's heap to another's.
"""

import hashlib
import os
import re
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from deltaloom.engine.state_file import VERSION, remove

HEADS, BLOCKS = "deltaloom-heads", "deltaloom-blocks"
STALE_SECONDS = 600  # A writer that has added nothing to its temporary file for this long is dead.
_NAME = re.compile(r"([0-9a-f]{16})-([1-9][0-9]{0,9})-([0-9a-f]{32})\.ckpt(\.\w+\.tmp)?")


class _Entry(NamedTuple):
    """Entries sort in the order of their eviction."""

    used: int
    is_block: bool
    shortness: int
    path: str
    nbytes: int


class DiskFolder:
    """One model's view of a folder. Only regular files that have one of our names, in our two subfolders, are ours.

    A file's modification time is its last use. A head and its blocks get the same time, and among equals heads go
    first and then later blocks. So a block outlives every file that needs it, with no count of references.
    """

    def __init__(self, folder: Path, fingerprint: str) -> None:
        self.path = folder.absolute()
        self.model = hashlib.sha256(f"{VERSION} {fingerprint}".encode()).hexdigest()[:16]
        self.forgotten: set[str] = set()  # Bad files that could not be removed.

    def create(self) -> None:
        for folder in (*reversed(self.path.parents), self.path):
            if not folder.is_dir():  # `parents=True` would not give the mode to those.
                folder.mkdir(0o700, exist_ok=True)
        for kind in HEADS, BLOCKS:
            (self.path / kind).mkdir(0o700, exist_ok=True)
            (self.path / kind).chmod(0o700)

    def file(self, kind: str, length: int, token_hash: str) -> str:
        return os.path.join(self.path, kind, f"{self.model}-{length}-{token_hash[:32]}.ckpt")

    def heads(self) -> Iterator[tuple[str, int, str]]:
        """The model, the length and the start of the token hash of each head, whoever wrote it."""
        for _, name in self._list(HEADS):
            if not name[4]:
                yield name[1], int(name[2]), name[3]

    def has(self, path: str) -> bool:
        return path not in self.forgotten and os.path.isfile(path)

    def discard(self, path: str) -> None:
        """Removes a bad file or, where that is not allowed, forgets it."""
        try:
            remove(path)
        except OSError:
            self.forgotten.add(path)

    def touch(self, paths: Iterable[str]) -> None:
        now = time.time_ns()
        for path in paths:
            with suppress(OSError):  # It is not written yet, or evicted, or the disk is read-only.
                os.utime(path, ns=(now, now))

    def trim(self, max_bytes: int, keep: Collection[str] = ()) -> None:
        """Removes stale temporaries, and the least recently used files until those outside `keep` fit `max_bytes`."""
        kept, entries = set(keep), []
        for kind in HEADS, BLOCKS:
            for entry, name in self._list(kind):
                with suppress(FileNotFoundError):  # Another process was quicker.
                    status = entry.stat()
                    if name[4] and time.time() - status.st_mtime > STALE_SECONDS:
                        remove(entry.path)
                    elif entry.path not in kept:
                        used = status.st_mtime_ns
                        entries.append(_Entry(used, kind == BLOCKS, -int(name[2]), entry.path, status.st_size))
        excess = sum(entry.nbytes for entry in entries) - max_bytes
        for victim in sorted(entries):
            if excess <= 0:
                break
            remove(victim.path)
            excess -= victim.nbytes

    def _list(self, kind: str) -> Iterator[tuple[os.DirEntry[str], re.Match[str]]]:
        with suppress(OSError), os.scandir(self.path / kind) as entries:  # What cannot be listed counts as empty.
            for entry in entries:
                if (name := _NAME.fullmatch(entry.name)) and entry.is_file(follow_symlinks=False):
                    yield entry, name
