"""A run's output folder. Each file in it is always whole, whenever the process dies or the disk fills."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from deltaloom.errors import OptionError, TrainingError
from deltaloom.formats.publish import DRAFTS, publish_files
from deltaloom.formats.tensor import Tensor
from deltaloom.train.plot import loss_plot
from deltaloom.train.state import Run, read_state, write_state

STATE_FILE = "training.state"  # Not *.safetensors, since some engines take every such file for weights.
PLOT_FILE = "loss.svg"

_LOCK_FILE = ".lock"
# An old result is known by its weights. It goes with all that would be taken for a part of the new one.
_RESULTS = {
    "adapter_model.*": ("adapter_config.json", PLOT_FILE),
    "model*.safetensors*": ("config.json", "generation_config.json", "tokenizer*.json", "chat_template.*", PLOT_FILE),
}


class Folder:
    """Refuses a folder that holds anything, unless it is to be overwritten or has a run to resume."""

    def __init__(self, path: Path, *, resume: bool, overwrite: bool) -> None:
        self.path, self._resume, self._overwrite = path, resume, overwrite
        self._check()

    def saved(self) -> tuple[Run | None, dict[str, Tensor]]:
        """The run to resume, if any. One that was killed early on has saved nothing, and simply starts again."""
        state = self.path / STATE_FILE
        return read_state(state) if self._resume and state.exists() else (None, {})

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / _LOCK_FILE).acquire(blocking=False)
        except Timeout:
            raise OptionError(f"another run is training in {self.path}") from None
        with lock:
            self._check()
            yield

    def begin(self, run: Run) -> None:
        """Saves a new run's settings, which also shows that the folder can be written, and removes an old result."""
        with self._drafts() as draft:
            write_state(draft / STATE_FILE, run, {})
        for weights, others in _RESULTS.items():
            if any(self.path.glob(weights)):
                for path in [path for pattern in (*others, weights) for path in self.path.glob(pattern)]:
                    path.unlink()

    def save(self, run: Run, tensors: Mapping[str, Tensor], write_result: Callable[[Path], None]) -> None:
        """The state goes last, so it is never ahead of the result."""
        with self._drafts() as draft:
            write_result(draft)
            (draft / PLOT_FILE).write_text(loss_plot(run.history), "utf-8")
            write_state(draft / STATE_FILE, run, tensors)

    @contextmanager
    def _drafts(self) -> Iterator[Path]:
        try:
            with publish_files(self.path, last=STATE_FILE) as draft:
                yield draft
        except OSError as error:
            raise TrainingError(
                f"cannot save in {self.path}: {error.strerror or error}. Any earlier save is kept, for --resume."
            ) from error

    def _check(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise OptionError(f"{self.path} is a file. Name a folder to write to.")
        names = {path.name for path in self.path.glob("*")} - {_LOCK_FILE, DRAFTS}
        if self._overwrite or not names or (self._resume and STATE_FILE in names):
            return
        if STATE_FILE in names:
            raise OptionError(f"{self.path} holds a run. Continue it with --resume, or replace it with --overwrite.")
        problem = "has no run to resume" if self._resume else "is not empty"
        raise OptionError(f"{self.path} {problem}. Name another folder, or write in it with --overwrite.")
