"""Readers are derived for layouts that no declared type has, so that the next type needs only its declaration."""

from dataclasses import replace

import numpy as np
import pytest

from deltaloom.backends.cpu import compiler, native
from deltaloom.backends.cpu.isa import host_isa
from deltaloom.backends.cpu.launches import variant
from deltaloom.backends.cpu.panels import panels_of
from deltaloom.backends.step import Chunk
from deltaloom.formats.block_layout import BlockLayout, Field, Numbers, Unit
from deltaloom.formats.dtypes import F32, DType
from deltaloom.plan import kernels as op
from tests.backends.cases import random_blocks
from tests.backends.harness import Net, on_vulkan

# Codes in order, and no scales in a block of several spans.
PLAIN = DType("PLAIN", 64, 18, layout=BlockLayout(Unit(0), Numbers([Field(2, 2)], zero=1)))
# Signed codes that are too wide for their group, groups of two spans, and fields that are out of step with the GPU's
# vectors or straddle their ends.
AWKWARD = DType(
    "AWKWARD",
    128,
    115,
    layout=BlockLayout(
        unit=Unit(97, factor=-0.5),
        codes=Numbers([Field(33, 4, run=16), Field(0, 2, run=8)], signed=True),
        scales=Numbers([Field(112, 8)], signed=True),
        min_unit=Unit(100),
        mins=Numbers([Field(102, 4, hop=12)]),
        group=64,
    ),
)
ROWS = 37

pytestmark = pytest.mark.parametrize("dtype", [PLAIN, AWKWARD], ids=str)


def seeded(dtype):
    net = Net([[Chunk(0, 0, list(range(ROWS)), [0])]], ROWS)
    return net, random_blocks(net, dtype, ROWS, 3 * dtype.block)


def test_the_cpu_reads_every_weight_back_from_its_panels(dtype):
    isa, (_, table) = host_isa(), seeded(dtype)
    panels, depth = panels_of(isa, dtype), table.shape[1]

    def run(kernel, **operands):
        code = variant(f"weights.{kernel}", panels)
        native.link(isa, code, compiler.compile_kernel(isa, code))(0, ROWS, **operands)

    packed, y = np.zeros((ROWS, 3 * panels.record_bytes), np.uint8), np.zeros(table.shape, np.float32)
    run("repack", stored=table.read(0, ROWS), weight=packed, depth=depth)
    run("embed", table=packed, tokens=np.arange(ROWS, dtype=np.int32), y=y, width=depth)
    np.testing.assert_array_equal(y, table.array())


def test_vulkan_reads_every_weight_back_from_its_panels(dtype):
    net, table = seeded(dtype)
    ports = tuple(replace(port, dtypes=(F32, dtype)) if port.name == "table" else port for port in op.EMBED.ports)
    net(replace(op.EMBED, ports=ports), "y", table=net.weight(table))
    np.testing.assert_array_equal(net.run(on_vulkan)["y"][0, :ROWS], table.array())
