"""The AVX-512 VNNI kernels, checked on any x86 processor: their assembly is read, and their IR is run.

The shared suite's "emulated-vnni" has their geometry. What it leaves out, the calls of the intrinsics, is here.
"""

import platform
import re
from dataclasses import replace
from functools import cache

import llvmlite.binding as llvm
import pytest

from deltaloom.backends.cpu import library, program
from deltaloom.backends.cpu.compiler import optimised_module
from deltaloom.backends.cpu.isa import host_isa
from deltaloom.backends.cpu.launches import variant
from deltaloom.backends.cpu.native import Compiled, link, target_machine
from deltaloom.backends.cpu.panels import float_tiling, panels_of
from deltaloom.backends.cpu.tiling import MOST_HEADS
from deltaloom.formats.dtypes import Q4_K, Q6_K, Q8_0
from tests.backends import cases
from tests.backends.harness import ISAS, assert_same_bits, on_cpu, single_chunks

pytestmark = pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="compiles for x86")

EMULATED = ISAS["emulated-vnni"]
ZEN4 = replace(EMULATED, dot="vnni", cpu="znver4", features="")
TYPES = pytest.mark.parametrize("dtype", [Q8_0, Q4_K, Q6_K], ids=str)  # Whole bytes, mins, and groups with a zero.


def products(count, bits, extensions):
    """IR that leaves in %sum{count} the 32-bit sums of %sum0 and each lane's products of %a and %b."""
    lanes = 16 * count
    lines = [f"%wide{x} = {how} <{lanes} x i{bits}> %{x} to <{lanes} x i32>" for x, how in extensions.items()]
    lines.append(f"%products = mul <{lanes} x i32> %widea, %wideb")
    for part in range(count):
        picks = ", ".join(f"i32 {lane}" for lane in range(part, lanes, count))
        lines.append(
            f"%part{part} = shufflevector <{lanes} x i32> %products, <{lanes} x i32> poison, <16 x i32> <{picks}>"
        )
        lines.append(f"%sum{part + 1} = add <16 x i32> %sum{part}, %part{part}")
    return "\n".join(lines)


# The two instructions as Intel's manual defines them. The first source of vpdpbusd is the unsigned one.
MANUAL = f"""
define internal <16 x i32> @manual.vpdpbusd.512(<16 x i32> %sum0, <64 x i8> %a, <64 x i8> %b) noinline {{
{products(4, 8, {"a": "zext", "b": "sext"})}
ret <16 x i32> %sum4
}}
define internal <16 x i32> @manual.pmaddw.d.512(<32 x i16> %a, <32 x i16> %b) noinline {{
%sum0 = add <16 x i32> zeroinitializer, zeroinitializer
{products(2, 16, {"a": "sext", "b": "sext"})}
ret <16 x i32> %sum2
}}
"""


@cache
def compiled_ir(isa, code):
    module, parameters = optimised_module(isa, code)
    return str(module), parameters


def hottest_loop(isa, code, instruction):
    """In the block with the most of an instruction on zmm registers: their count, and that of vector spills."""
    assembly = target_machine(isa).emit_assembly(llvm.parse_assembly(compiled_ir(isa, code)[0]))
    blocks = re.split(r"\n\.?LBB\w+:", assembly)
    count, block = max((len(re.findall(rf"{instruction}.*zmm", block)), block) for block in blocks)
    return count, sum("zmm" in line and bool(re.search(r"\(%r[sb]p\)", line)) for line in block.splitlines())


@cache
def by_the_manual(code):
    """The VNNI form of a kernel, with each intrinsic replaced by its definition, compiled for this processor."""
    vnni = replace(code, constant=replace(code.constant, isa=ZEN4))
    text, parameters = compiled_ir(ZEN4, vnni)
    text = re.sub(r"declare .*@llvm\.x86\.avx512\..*", "", text).replace("@llvm.x86.avx512.", "@manual.")
    text = re.sub(r'(?:tail )?call <16 x i32> asm sideeffect "", "=v,0"\((.*)\).*', r"freeze \1", text)
    machine_code = target_machine(EMULATED).emit_object(llvm.parse_assembly(text + MANUAL))
    return link(EMULATED, vnni, Compiled(parameters, machine_code))


def test_the_emulation_has_the_geometry_that_a_vnni_processor_gets(monkeypatch):
    features = llvm.FeatureMap(dict.fromkeys(["avx2", "fma", "f16c", "avx512vnni", "avx512bw", "avx512vl"], True))
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: features)
    assert replace(host_isa.__wrapped__(), cpu="znver4", features="", streaming=ZEN4.streaming) == ZEN4


@TYPES
def test_the_intrinsics_get_their_operands_in_the_order_that_the_manual_defines(monkeypatch, dtype):
    nets = [
        cases.case(cases.matmul, single_chunks(14), dtype, cases.random_blocks, 37, 1280).net(),
        cases.case(cases.extreme_matmul, single_chunks(16), dtype).net(),
    ]
    monkeypatch.setattr(program, "COMMON_TYPES", ())  # The other types would take a minute to compile.
    expected = [net.run(on_cpu("emulated-vnni"))["y"] for net in nets]
    portable, replaced = library.function, set()

    def function(isa, code):
        if not code.kernel.endswith(("slab_matmul", "quantize")):
            return portable(isa, code)
        replaced.add(code)
        return by_the_manual(code)

    monkeypatch.setattr(library, "function", function)
    for net, y in zip(nets, expected, strict=True):
        assert_same_bits(net.run(on_cpu("emulated-vnni"))["y"], y)
    assert len(replaced) == 2


@pytest.mark.parametrize(
    ("cpu", "kernel", "dtype"),
    [
        *(("znver4", "slab_matmul", dtype) for dtype in (Q8_0, Q4_K, Q6_K)),
        ("icelake-server", "slab_matmul", Q4_K),
        ("icelake-server", "matmul", Q4_K),
    ],
    ids=str,
)
def test_a_tile_is_multiplied_in_whole_registers_with_few_spills(cpu, kernel, dtype):
    isa = replace(ZEN4, cpu=cpu)
    count, spills = hottest_loop(isa, variant(f"matmul.{kernel}", panels_of(isa, dtype)), "vpdpbusd")
    assert count >= 8 * 2 * isa.tile_rows  # A span of 32 columns, for two registers of each row.
    assert spills <= count / 2


def test_attention_keeps_its_widest_tile_in_registers():
    count, spills = hottest_loop(ZEN4, variant("attention.attend", float_tiling(ZEN4, MOST_HEADS)), "vfmadd")
    assert count >= 2 * MOST_HEADS
    assert spills == 0
