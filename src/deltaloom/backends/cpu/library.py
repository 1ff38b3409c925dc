"""The compiled kernels of one instruction set: built by other processes when first needed, and then cached.

The file's name is a hash of every source that goes into a kernel, the compilers' versions and the processor, so
stale code never runs. It is an archive with a checksum for each kernel, and is begun again if any is wrong.
"""

import hashlib
import json
import logging
import tempfile
import threading
import zipfile
from collections.abc import Collection, Iterable
from contextlib import ExitStack, suppress
from dataclasses import astuple
from functools import cache
from importlib.metadata import version
from pathlib import Path

import llvmlite
import platformdirs

from deltaloom.backends.cpu.isa import Isa
from deltaloom.backends.cpu.launches import catalogue
from deltaloom.backends.cpu.native import Compiled, Function, Parameter, Variant, link
from deltaloom.formats.dtypes import DType
from deltaloom.machine import CLOCK, CLOCK_ARGUMENTS, NAP
from deltaloom.progress import Progress

_PACKAGE = Path(__file__).parents[2]
_SOURCES = (
    *("backends/cpu/**/*.py", "backends/timeline.py"),
    *("plan/inputs.py", "plan/kernels.py", "formats/dtypes.py", "formats/block_layout.py"),
)

_lock = threading.Lock()
_libraries: dict[Isa, dict[str, Compiled]] = {}
_source_hashes: dict[Isa, str] = {}


def prepare(
    isa: Isa, dtypes: Collection[DType], processes: int, progress: Progress, spare_bytes: int | None = None
) -> None:
    """Requires every kernel for weights of these types."""
    require(isa, catalogue(isa, dtypes), processes, progress, spare_bytes)


def require(
    isa: Isa, variants: Iterable[Variant], processes: int, progress: Progress, spare_bytes: int | None = None
) -> None:
    """Makes `function` available for these. What no earlier process has compiled is compiled now, within
    `spare_bytes` of memory.
    """
    with _lock:
        if isa not in _libraries:
            _source_hashes[isa] = _hash_sources()
            _libraries[isa] = _read(_path(isa))
        library = _libraries[isa]
        if not (wanted := [variant for variant in variants if variant.symbol not in library]):
            return
        from deltaloom.backends.cpu.workshop import build

        with _turn(path := _path(isa)):
            library |= _read(path)  # Another process may have compiled them meanwhile.
            if missing := [variant for variant in wanted if variant.symbol not in library]:
                library |= build(isa, missing, processes, progress, spare_bytes)
                _write(path, library)


@cache
def function(isa: Isa, variant: Variant) -> Function:
    with _lock:
        return link(isa, variant, _libraries[isa][variant.symbol])


def source_hash(isa: Isa) -> str:
    """Of the sources that the prepared kernels were compiled from, and the compilers' versions."""
    return _source_hashes[isa]


def _hash_sources() -> str:
    key = hashlib.sha256(repr((NAP, CLOCK, CLOCK_ARGUMENTS, version("numba"), llvmlite.__version__)).encode())
    for source in sorted(path for pattern in _SOURCES for path in _PACKAGE.glob(pattern)):
        key.update(source.read_bytes())
    return key.hexdigest()


def _path(isa: Isa) -> Path:
    key = hashlib.sha256(repr((astuple(isa), source_hash(isa))).encode())
    return platformdirs.user_cache_path("deltaloom") / f"kernels-{key.hexdigest()[:32]}.zip"


def _turn(path: Path) -> ExitStack:
    """Waits for any process that is adding to the archive. A folder that cannot be written has none."""
    from filelock import FileLock

    held = ExitStack()
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        held.enter_context(FileLock(path.with_suffix(".lock")))
    return held


def _read(path: Path) -> dict[str, Compiled]:
    try:
        with zipfile.ZipFile(path) as archive:
            parameters = json.loads(archive.read("parameters.json"))
            return {
                symbol: Compiled([Parameter(*fields) for fields in parameters[symbol]], archive.read(f"{symbol}.o"))
                for symbol in parameters
            }
    except Exception:  # Absent, or damaged in any of the many ways that zipfile reports.
        return {}


def _write(path: Path, library: dict[str, Compiled]) -> None:
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            with zipfile.ZipFile(draft := Path(folder, path.name), "w") as archive:
                parameters = {symbol: list(map(astuple, kernel.parameters)) for symbol, kernel in library.items()}
                archive.writestr("parameters.json", json.dumps(parameters))
                for symbol, kernel in library.items():
                    archive.writestr(f"{symbol}.o", kernel.code)
            draft.replace(path)
    except OSError as error:
        logging.getLogger(__name__).warning(
            "cannot keep the compiled kernels (%s), so the next start compiles again; "
            "set XDG_CACHE_HOME to a folder that can be written",
            error,
        )
