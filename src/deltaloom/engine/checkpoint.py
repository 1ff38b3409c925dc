"""A sequence's whole state, apart from any engine."""

import io
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from deltaloom.engine.ports import StatePort, match_ports
from deltaloom.engine.state_file import NO_TOKENS, TOKEN, Header, pack_tokens, read_file, write_file
from deltaloom.engine.store import Place, StateStore
from deltaloom.errors import CheckpointError


@dataclass(frozen=True, repr=False)
class Checkpoint:
    """The state after `token_ids`. It can be restored any number of times, so each restore is a fork."""

    token_ids: tuple[int, ...]
    fingerprint: str
    ports: tuple[StatePort, ...]
    data: bytes = field(hash=False)  # Each port's valid data in turn, in the plan's element order.

    def __post_init__(self) -> None:
        if not self.token_ids or min(self.token_ids) < 0:
            raise CheckpointError("a checkpoint needs at least one token id, and none below zero")
        if self.nbytes != (expected := self._header.data_bytes):
            raise CheckpointError(f"{self.length} tokens take {expected} bytes of state, not {self.nbytes}")

    def __repr__(self) -> str:
        return f"<Checkpoint of {self.length} tokens, {self.nbytes} bytes, fingerprint {self.fingerprint[:16]}>"

    @property
    def length(self) -> int:
        return len(self.token_ids)

    @property
    def nbytes(self) -> int:
        return len(self.data)

    @classmethod
    def capture(cls, store: StateStore, place: Place, token_ids: Sequence[int], fingerprint: str) -> Self:
        """Copies the state at `place`, which `token_ids` led to. Only the engine's thread may do so."""
        place.require_length(len(token_ids))
        store.stashes.flush([place.slot])
        data = io.BytesIO()  # Unlike a join, it never holds the data twice.
        data.writelines(store.read(place, store.ports))
        return cls(tuple(map(int, token_ids)), fingerprint, store.ports, data.getvalue())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads and verifies a whole file. It needs no model."""
        with read_file(Path(path)) as reader:
            header = reader.header
            if (header.start, header.before) != (0, NO_TOKENS):
                raise CheckpointError("it is part of a cache folder, and holds only the end of a sequence")
            try:
                tokens, data = reader.take(header.token_bytes), reader.take(header.data_bytes)
            except MemoryError:
                raise CheckpointError(f"its {header.data_bytes} bytes do not fit in memory") from None
        return cls(tuple(np.frombuffer(tokens, TOKEN).tolist()), header.fingerprint, header.ports, data)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file that only its owner can read. If that fails, a file already at `path` stays as it was."""
        target = Path(path)
        try:
            if target.exists() and not target.is_file():
                raise CheckpointError(f"cannot save a checkpoint as {path}: it is not a regular file")
            write_file(target, self._header, pack_tokens(self.token_ids), [self.data], durable=True)
        except OSError as error:
            raise CheckpointError(f"cannot save a checkpoint as {path}: {error.strerror or error}") from error

    def check(self, store: StateStore, fingerprint: str) -> None:
        """Refuses a checkpoint that the model with this store and fingerprint cannot continue."""
        try:
            self._header.check_origin(store.ports, fingerprint)
        except CheckpointError as error:
            raise CheckpointError(f"cannot use the checkpoint: {error}; compute it again with this model") from None
        if self.length > store.context:
            raise CheckpointError(
                f"the checkpoint of {self.length} tokens is longer than the context of {store.context}; "
                "raise the context"
            )

    def restore(self, store: StateStore, place: Place) -> None:
        """Completes or changes nothing. The fingerprint is for `check` to compare, before this."""
        match_ports(self.ports, store.ports)
        place.require_length(self.length)
        store.write(place, self.ports, io.BytesIO(self.data).read)

    @property
    def _header(self) -> Header:
        return Header(self.fingerprint, NO_TOKENS, 0, self.length, self.ports)
