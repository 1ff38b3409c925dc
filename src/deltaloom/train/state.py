"""The file that a run resumes from: safetensors, with all else as JSON in its metadata. See docs/training.md."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from deltaloom.engine.fingerprint import hash_tensors
from deltaloom.errors import ModelError, TrainingError
from deltaloom.formats.hf.safetensors import Outgoing, read_header, write_safetensors
from deltaloom.formats.tensor import Tensor
from deltaloom.train.history import History
from deltaloom.train.settings import Settings

VERSION = 1
_VERSION_KEY = "deltaloom_training_version"
_PIECE_BYTES = 4 << 20


@dataclass(frozen=True)
class Run:
    """All of a run's state but its tensors."""

    settings: Settings
    digests: Mapping[str, str]  # Of what it started from: "model", "data" and "adapter".
    started: str  # An ISO date and time.
    rows: int  # The most tokens in a pass. It sets the order in which gradients are summed.
    history: History
    config: Mapping[str, object] = field(default_factory=dict)  # Of the model, as `start.config_of` gives it.


def write_state(path: Path, run: Run, tensors: Mapping[str, Tensor]) -> None:
    text = json.dumps(asdict(run), allow_nan=False)
    outgoing = {
        name: Outgoing(tensor.dtype.name, tensor.shape, tensor.rows * tensor.row_bytes, _pieces(tensor))
        for name, tensor in tensors.items()
    }
    write_safetensors(path, outgoing, {_VERSION_KEY: str(VERSION), "run": text, "checksum": _checksum(text, tensors)})


def read_state(path: Path) -> tuple[Run, dict[str, Tensor]]:
    """The tensors stay in the file. There are none before a run's first step, and after its last."""
    try:
        entries, metadata = read_header(path)
        if (version := metadata.get(_VERSION_KEY, str)) != str(VERSION):
            raise TrainingError(f"cannot resume: {path} has format version {version}, and this release reads {VERSION}")
        text, tensors = metadata.get("run", str), {entry.name: entry.tensor() for entry in entries}
        if metadata.get("checksum", str) != _checksum(text, tensors):
            raise ModelError("its checksum is wrong")
    except ModelError as error:
        raise TrainingError(f"cannot resume: {path} is damaged. Start again from the result beside it.") from error
    run = json.loads(text)
    history = History(**run["history"])
    history.held_out_losses = {int(step): loss for step, loss in history.held_out_losses.items()}
    return Run(**run | {"settings": Settings(**run["settings"]), "history": history}), tensors


def _checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    names = sorted(tensors)
    return hash_tensors([text, [(name, tensors[name].shape) for name in names]], map(tensors.__getitem__, names))


def _pieces(tensor: Tensor) -> Iterator[NDArray[np.uint8]]:
    rows = max(_PIECE_BYTES // tensor.row_bytes, 1)
    return (tensor.read(start, min(start + rows, tensor.rows)) for start in range(0, tensor.rows, rows))
