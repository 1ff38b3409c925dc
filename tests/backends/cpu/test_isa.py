"""Which code a processor gets, and what is emitted for those that this machine may lack.

`scripts/other_processors.py` runs that code.
"""

import platform
import re
from dataclasses import replace

import llvmlite.binding as llvm
import pytest
from numpy._core._multiarray_umath import __cpu_features__

from deltaloom.backends.cpu.compiler import optimised_module
from deltaloom.backends.cpu.isa import Isa, host_isa
from deltaloom.backends.cpu.launches import variant
from deltaloom.backends.cpu.native import target_machine
from deltaloom.backends.cpu.panels import float_tiling, panels_of
from deltaloom.backends.cpu.tiling import EXPERT_COLUMNS, EXPERT_ROWS, MOST_HEADS
from deltaloom.formats.dtypes import F16, IQ4_NL, Q4_K, Q6_K, Q8_0

NEON = Isa("sdot", 4, 4, True, "generic", "+dotprod", triple="aarch64-unknown-linux-gnu")
APPLE = replace(NEON, cpu="apple-m1", triple="arm64-apple-darwin24.0.0")
ALDER_LAKE = Isa("vnni", 8, 4, False, "alderlake", "")
AVX2 = "avx2", "fma", "f16c"
ARM_SPILL, X86_SPILL = r"\bq\d+.*\[(?:sp|x29)", r"(?=.*ymm).*\(%r[sb]p\)"


def assembly(isa, kernel, constant=None):
    return target_machine(isa).emit_assembly(optimised_module(isa, variant(kernel, constant))[0])


def hottest_loop(text, instruction, spill):
    """In the run of code, up to a branch, that has the most of an instruction: their count, and that of spills."""
    blocks = re.split(r"\n\.?LBB\w+:|\n\s+(?:j\w+|b\.\w+)\s", text)
    count, block = max((len(re.findall(instruction, block)), block) for block in blocks)
    return count, sum(bool(re.search(spill, line)) for line in block.splitlines())


@pytest.mark.parametrize(
    ("cpu", "features", "numpy_sees_sdot", "expected"),
    [
        ("nehalem", (), False, ("plain", 4, 4, True)),
        ("znver3", AVX2, False, ("pairs", 8, 4, True)),
        ("alderlake", (*AVX2, "avxvnni"), False, ("vnni", 8, 4, False)),
        ("znver5", (*AVX2, "avxvnni", "avx512vnni", "avx512bw", "avx512vl"), False, ("vnni", 16, 6, False)),
        ("cortex-a72", ("neon",), False, ("plain", 4, 4, True)),
        ("cortex-a76", ("neon", "lse"), True, ("sdot", 4, 4, True)),
        ("generic", ("neon", "lse"), True, ("sdot", 4, 4, True)),
        ("apple-m1", (), False, ("sdot", 4, 4, True)),
    ],
)
def test_a_processor_gets_its_best_dot_product(monkeypatch, cpu, features, numpy_sees_sdot, expected):
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: cpu)
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: llvm.FeatureMap(dict.fromkeys(features, True)))
    monkeypatch.setitem(__cpu_features__, "ASIMDDP", numpy_sees_sdot)
    isa = host_isa.__wrapped__()
    assert (isa.dot, isa.lanes, isa.tile_rows, isa.signed_bytes) == expected
    assert ("+dotprod" in isa.features) == (isa.dot == "sdot")
    assert EXPERT_COLUMNS % isa.panel == EXPERT_ROWS % isa.tile_rows == 0


@pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="needs the x86 assembler")
@pytest.mark.parametrize("dtype", [Q8_0, Q4_K], ids=str)
def test_avx_vnni_multiplies_in_its_16_registers(dtype):
    text = assembly(ALDER_LAKE, "matmul.slab_matmul", panels_of(ALDER_LAKE, dtype))
    count, spills = hottest_loop(text, r"\{vex\}\s+vpdpbusd.*ymm", X86_SPILL)
    assert count == 8 * 2 * ALDER_LAKE.tile_rows  # A span of 32 columns, for two registers of each row.
    assert spills <= 2 * 2 * ALDER_LAKE.tile_rows  # The block's sums may be loaded and stored, once a span.
    assert not re.search(r"zmm|[xy]mm(1[6-9]|[23]\d)", text)


@pytest.mark.parametrize(("isa", "dtype"), [(NEON, Q8_0), (NEON, Q6_K), (APPLE, Q4_K)], ids=["Q8", "Q6", "Q4"])
def test_neon_multiplies_by_a_lane_of_activations_in_registers(isa, dtype):
    text = assembly(isa, "matmul.slab_matmul", panels_of(isa, dtype))
    count, spills = hottest_loop(text, r"sdot.*\[\d\]", ARM_SPILL)
    assert count == 8 * 2 * isa.tile_rows
    assert spills <= 2  # Q6_K's starts take one register too many.


@pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="needs the x86 assembler")
@pytest.mark.parametrize(("system", "register"), [("apple-darwin22", r"%e?di"), ("pc-windows-msvc-elf", "%xmm0")])
def test_without_f16c_a_half_is_read_from_the_register_that_its_caller_passes_it_in(system, register):
    isa = Isa("plain", 4, 4, True, "nehalem", "", triple=f"x86_64-{system}")
    caller, callee = assembly(isa, "weights.embed", panels_of(isa, F16)).split("__extendhfsf2:")
    assert re.search(rf", {register}\n\s+call", caller)
    assert re.search(r"%(e?di|xmm0)", callee).group() in re.findall(register, callee)


def test_neon_looks_levels_up_in_a_register():
    count, _ = hottest_loop(assembly(NEON, "matmul.slab_matmul", panels_of(NEON, IQ4_NL)), "tbl", ARM_SPILL)
    assert count == 8 * 2


def test_neon_widens_halves_itself_and_keeps_the_widest_tile_of_attention_in_registers():
    text = assembly(NEON, "attention.attend", float_tiling(NEON, MOST_HEADS))
    count, spills = hottest_loop(text, "fcvtl", ARM_SPILL)
    assert count >= 2 and spills == 0


@pytest.mark.parametrize(("isa", "update"), [(NEON, "ldaxr"), (APPLE, "casal")], ids=["any", "apple"])
def test_the_team_on_arm_orders_memory_waits_and_sets_the_float_mode(isa, update):
    text = assembly(isa, "crew.work")
    assert all(re.search(rf"\b{word}\b", text) for word in ("ldar", update, "isb", r"msr\s+FPCR"))
    assert not re.search(r"\b(ldxr|stxr|cas|swp|ldadd)\b", text)  # The forms that order nothing.
