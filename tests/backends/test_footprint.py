"""Planned bytes against what the system is asked for."""

import mmap
import sys
import tracemalloc

import numpy as np
import pytest

from deltaloom.backends.backend import load_program
from deltaloom.backends.cpu import library, program, workshop
from deltaloom.backends.cpu.footprint import KEPT_TAPES
from deltaloom.backends.cpu.isa import host_isa
from deltaloom.backends.cpu.memory import HUGE_PAGE
from deltaloom.backends.step import Chunk, Draw, run_step
from deltaloom.engine.sizing import fit
from deltaloom.errors import OptionError
from deltaloom.formats.bare_config import read_bare_config
from deltaloom.models.decoder import build_plan
from deltaloom.plan.inputs import Capacity
from deltaloom.progress import silent
from tests.backends.harness import ISAS
from tests.conftest import TINY
from tests.formats.files import SHARED

MAP_NORESERVE = 0x4000  # Linux's, so that a model larger than the machine can be mapped.
CONFIGS = [TINY / "config.json", *sorted(SHARED.glob("configs/*.json"))]
SIZES = [
    {"slots": 1, "context": 100, "snapshots": 0},
    {"slots": 3, "context": 4096, "quant": "q4", "kv": "q8", "threads": 3},
    {"slots": 20, "context": 32768, "quant": "q8"},
]


@pytest.fixture
def mappings(monkeypatch):
    """The bytes of each mapping made from now on, less the huge page that serves only to align it."""
    sizes = []

    class Mapping(mmap.mmap):
        def __new__(cls, file, length, flags):
            sizes.append(length)
            return super().__new__(cls, file, length, flags=flags | MAP_NORESERVE)

        def madvise(self, option):
            sizes[-1] -= HUGE_PAGE * (option == mmap.MADV_HUGEPAGE)

    monkeypatch.setattr(mmap, "mmap", Mapping)
    return sizes


@pytest.mark.skipif(sys.platform != "linux", reason="maps more memory than the machine has")
@pytest.mark.parametrize("options", SIZES, ids=lambda options: f"{options['slots']}x{options['context']}")
@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_the_cpu_allocates_exactly_what_is_planned(monkeypatch, mappings, config, options):
    spec, tensors = read_bare_config(config, options.get("quant"))
    fitted = fit(spec, tensors, {"threads": 1, **options}, available=2**42)
    plan = build_plan(spec, tensors, fitted.capacity, options.get("kv", "f16"))  # Shares nothing with the preflight.
    monkeypatch.setattr(program, "load_weights", lambda *_: None)
    load_program("cpu", plan, tensors, fitted.threads).close()
    assert sum(mappings) == sum(fitted.memory.allocations.values())


@pytest.mark.parametrize("options", SIZES, ids=lambda options: f"{options['slots']}x{options['context']}")
def test_the_reference_allocates_exactly_what_is_planned(options):
    spec, tensors = read_bare_config(TINY / "config.json", options.get("quant"))
    fitted = fit(spec, tensors, {"device": "reference", **options}, available=2**42)
    tracemalloc.start()
    try:
        loaded = load_program("reference", fitted.plan, tensors, 1)
        arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
    finally:
        tracemalloc.stop()
    loaded.close()
    assert sum(trace.size for trace in arrays.traces) == sum(fitted.memory.allocations.values())


def test_tapes_are_recorded_over_the_oldest_without_changing_a_result(tiny_checkpoint):
    plan = build_plan(tiny_checkpoint.spec, tiny_checkpoint.tensors, Capacity(64, 1, 1))
    loaded = load_program("cpu", plan, tiny_checkpoint.tensors, 2)
    lengths = [*range(KEPT_TAPES + 8, 0, -1)]

    def logits(length):
        return run_step(loaded, [Chunk(0, 0, range(length), [0], [Draw()])]).logits.tobytes()

    first = {length: logits(length) for length in lengths}
    assert {length: logits(length) for length in reversed(lengths)} == first
    loaded.close()


def test_numerics_differ_between_back_ends_and_instruction_sets_but_not_threads(tiny_checkpoint):
    plan, tensors = (
        build_plan(tiny_checkpoint.spec, tiny_checkpoint.tensors, Capacity(64, 1, 1)),
        tiny_checkpoint.tensors,
    )
    other = next(isa for isa in ISAS.values() if isa.lanes != host_isa().lanes)
    programs = [load_program(device, plan, tensors, n) for device, n in [("cpu", 1), ("cpu", 2), ("reference", 1)]]
    programs.append(program.CpuProgram(plan, tensors, 1, isa=other))
    one, two, *others = (loaded.numerics for loaded in programs)
    assert one == two and len({one, *others}) == 3
    assert library.source_hash(host_isa()) in one


def test_a_first_start_runs_only_the_compilers_that_memory_allows(monkeypatch):
    started, start = [], workshop._start
    monkeypatch.setattr(workshop, "_start", lambda: started.append(1) or start())
    workshop.build(host_isa(), [], 4, silent, 3 * workshop.PROCESS_BYTES - 1)
    assert len(started) == 2
    with pytest.raises(OptionError, match="first start compiles kernels, which needs 2 MiB more"):
        workshop.build(host_isa(), [], 4, silent, workshop.PROCESS_BYTES - 2**20 - 1)
