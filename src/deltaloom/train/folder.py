"""A run's output folder. Each file in it is always whole, whenever the process dies or the disk fills."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from deltaloom.errors import OptionError, TrainingError
from deltaloom.formats.publish import publish_files
from deltaloom.formats.stored import WeightFile
from deltaloom.formats.tensor import Tensor
from deltaloom.train.plot import loss_plot
from deltaloom.train.state import Run, read_state, write_state

STATE_FILE = "training.state"  # Not *.safetensors, since some engines take every such file for weights.
PLOT_FILE = "loss.svg"

_LOCK_FILE = ".lock"
# An old result is known by its weights. It goes with all that would be taken for a part of the new one, and no backup.
_ADAPTER = "adapter_model.safetensors", "adapter_model.bin"
_MODEL = "model.safetensors", "model*-of-*[0-9].safetensors", "model.safetensors.index.json"
_TOKENIZER = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json"
_RESULTS = {_ADAPTER: ("adapter_config.json",), _MODEL: ("config.json", "generation_config.json", *_TOKENIZER)}


class Folder:
    """Refuses a folder that holds anything, unless it is to be overwritten or has a run to resume.

    Hidden files do not count: the lock and the drafts are among them, and so is what macOS leaves in a folder.
    Only a `full` run may replace a model that no run wrote, since an adapter is often meant to go beside its model.
    """

    def __init__(self, path: Path, *, resume: bool, overwrite: bool, full: bool) -> None:
        self.path, self._resume = path, resume
        if path.exists() and not path.is_dir():
            raise OptionError(f"{path} is a file. Name a folder to write to.")
        self._state = self._find_state()
        if self._matches(_MODEL) and not (full or self._state):
            raise OptionError(f"{path} holds a model. Name another folder for the adapter.")
        if overwrite or (resume and self._state):
            return
        if self._state:
            raise OptionError(f"{path} holds a run. Continue it with --resume, or replace it with --overwrite.")
        if any(path.glob("[!.]*")):
            problem = "has no run to resume" if resume else "is not empty"
            raise OptionError(
                f"{path} {problem}. Name another folder, or use --overwrite, which removes any adapter or model in it."
            )

    def saved(self) -> tuple[Run | None, dict[str, Tensor]]:
        """The run to resume, if any. One that was killed early on has saved nothing, and simply starts again."""
        return read_state(self.path / STATE_FILE) if self._resume and self._state else (None, {})

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Makes the folder, and keeps other runs out of it."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / _LOCK_FILE).acquire(blocking=False)
        except Timeout:
            raise OptionError(f"another run is training in {self.path}") from None
        except OSError as error:
            raise OptionError(f"cannot write in {self.path}: {error.strerror or error}") from None
        with lock:
            if self._find_state() != self._state:
                raise OptionError(f"another run has saved in {self.path} since this one started")
            yield

    def begin(self, run: Run) -> None:
        """Saves a new run's settings, which also shows that the folder can be written, and removes an old result."""
        with self._drafts() as draft:
            write_state(draft / STATE_FILE, run, {})
        for weights, others in _RESULTS.items():
            if self._matches(weights):
                for path in self._matches([PLOT_FILE, *others, *weights]):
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

    def _matches(self, patterns: Iterable[str]) -> list[Path]:
        return [path for pattern in patterns for path in self.path.glob(pattern)]

    def _find_state(self) -> WeightFile | None:
        return WeightFile.at(state) if (state := self.path / STATE_FILE).is_file() else None
