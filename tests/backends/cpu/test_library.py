import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import numpy as np
import pytest
from filelock import FileLock

from deltaloom.backends.cpu import library, workshop
from deltaloom.backends.cpu.isa import host_isa
from deltaloom.backends.cpu.launches import catalogue, variant
from deltaloom.backends.cpu.native import link
from deltaloom.backends.cpu.panels import panels_of
from deltaloom.errors import DeltaloomError
from deltaloom.formats.dtypes import COMMON_TYPES, Q3_K
from deltaloom.progress import silent

SECOND_START = """
import sys
from deltaloom.backends.cpu.program import CpuProgram
from deltaloom.backends.step import Chunk, Draw, run_step
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.models.decoder import build_plan
from deltaloom.plan.inputs import Capacity

demo, tasks = open_checkpoint("demo"), set()
plan = build_plan(demo.spec, demo.tensors, Capacity(context=64, slots=1, pages=1))
program = CpuProgram(plan, demo.tensors, 2, lambda task, *_: tasks.add(task))
assert len(run_step(program, [Chunk(0, 0, [1, 2], [0], [Draw()])]).tokens) == 1
print(*tasks, "numba" in sys.modules)
"""


class Starts:
    """Starts the library as a new process would, over an empty cache. Its compiler hands over finished code."""

    def __init__(self, monkeypatch, folder):
        library.prepare(host_isa(), (*COMMON_TYPES, Q3_K), os.cpu_count() or 1, silent)
        self.kernels, self.folder = library._libraries[host_isa()], folder
        monkeypatch.setattr(library, "_libraries", {})
        monkeypatch.setattr(library, "catalogue", lambda _, dtypes: catalogue(host_isa(), dtypes))
        monkeypatch.setattr(workshop, "build", self._build)
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder))

    def compiles(self, isa=None, dtypes=COMMON_TYPES):
        """The variants that the start compiled."""
        isa, self.built = isa or host_isa(), []
        library._libraries.clear()
        library.prepare(isa, dtypes, 1, silent)
        for code in catalogue(host_isa(), dtypes):
            assert library._libraries[isa][code.symbol] == self.kernels[code.symbol]
        return self.built

    def _build(self, _isa, variants, *_):
        self.built = variants
        return {code.symbol: self.kernels[code.symbol] for code in variants}


@pytest.fixture
def starts(monkeypatch, tmp_path):
    if sys.platform != "linux":
        pytest.skip("moves the cache with XDG_CACHE_HOME")
    return Starts(monkeypatch, tmp_path / "cache")


def test_a_second_process_compiles_nothing_and_never_imports_numba(starts):
    assert starts.compiles()
    second = subprocess.run([sys.executable, "-c", SECOND_START], capture_output=True, text=True, timeout=300)
    assert (second.stdout, second.stderr, second.returncode) == ("Loading weights False\n", "", 0)


def test_a_rare_type_is_compiled_when_a_model_first_needs_it_and_joins_the_others(starts):
    assert "Q3_K" not in repr(starts.compiles())
    added = starts.compiles(dtypes=[Q3_K])
    assert variant("matmul.matmul", panels_of(host_isa(), Q3_K)) in added
    assert all(code.constant.dtype.block == Q3_K.block for code in added)
    assert not starts.compiles(dtypes=[*COMMON_TYPES, Q3_K])


def test_a_start_waits_for_one_that_is_compiling_and_takes_its_kernels(starts):
    starts.compiles()
    (path,) = starts.folder.rglob("*.zip")
    finished = path.rename(path.with_suffix(".finished"))
    with ThreadPoolExecutor() as pool, FileLock(path.with_suffix(".lock")):
        second = pool.submit(starts.compiles)
        assert not wait([second], timeout=0.2).done
        finished.rename(path)
    assert not second.result()


def test_an_edit_to_any_source_of_a_kernel_compiles_again(starts, monkeypatch, tmp_path):
    package = shutil.copytree(library._PACKAGE, tmp_path / "src", ignore=shutil.ignore_patterns("*.gguf", "*.pyc"))
    assert starts.compiles()
    monkeypatch.setattr(library, "_PACKAGE", package)
    assert not starts.compiles()
    cpu = [f"backends/cpu/{name}.py" for name in ("kernels/gdn", "vector/dot", "tiling", "panels", "compiler")]
    for source in *cpu, "plan/inputs.py", "plan/kernels.py", "formats/dtypes.py", "formats/block_layout.py", "llm.py":
        with (package / source).open("a") as file:
            file.write("EDITED = True\n")
        assert bool(starts.compiles()) == (source != "llm.py"), source


def test_another_processor_or_compiler_compiles_again(starts, monkeypatch):
    assert starts.compiles()
    assert starts.compiles(replace(host_isa(), features=host_isa().features + ",-sha"))
    assert not starts.compiles()
    monkeypatch.setattr(library, "version", lambda _: "0.0")
    assert starts.compiles()


@pytest.mark.parametrize("damage", ["empty", "cut short", "one bit of code"])
def test_a_damaged_cache_is_built_again_and_repaired(starts, damage):
    starts.compiles()
    (path,) = starts.folder.rglob("*.zip")
    data = bytearray(path.read_bytes())
    if damage == "one bit of code":
        code = starts.kernels[variant("crew.work").symbol].code
        data[data.index(code) + len(code) // 2] ^= 1
    else:
        del data[0 if damage == "empty" else len(data) // 2 :]
    path.write_bytes(data)
    assert starts.compiles()
    assert not starts.compiles()


def test_a_cache_that_cannot_be_written_costs_only_a_warning(starts, caplog):
    starts.folder.write_text("A file in the folder's place stops root too.")
    assert starts.compiles()
    assert "XDG_CACHE_HOME" in caplog.text


def test_the_workshop_reports_progress_and_ignores_the_users_numba_settings(monkeypatch):
    add, reports = variant("plain.combine", "add"), []
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    built = workshop.build(host_isa(), [add], 1, lambda *report: reports.append(report))
    assert reports == [(workshop.TASK, 0, 1), (workshop.TASK, 1, 1)]
    x, y = np.arange(10, dtype=np.float32).reshape(2, 5), np.zeros((2, 5), np.float32)
    link(replace(host_isa(), tile_rows=1), add, built[add.symbol])(0, 2, x=x, other=x, y=y, width=5)
    np.testing.assert_array_equal(y, 2 * x)


def test_a_compiling_process_that_dies_gives_an_error_rather_than_a_hang():
    with pytest.raises(DeltaloomError, match=r"compiling .*absent\.kernel ended early"):
        workshop.build(host_isa(), [variant("absent.kernel")] * 3, 1, silent)
