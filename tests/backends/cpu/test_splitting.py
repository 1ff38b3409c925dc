"""Many threads find work in every long stage, and cutting it for them changes no bit."""

from dataclasses import replace
from itertools import product

import pytest

from deltaloom.backends.cpu.footprint import CpuFootprint
from deltaloom.backends.cpu.isa import ZEN_5, Isa
from deltaloom.formats.bare_config import read_bare_config
from deltaloom.formats.dtypes import F32, Q4_K, Q8_0
from deltaloom.models.decoder import build_plan
from deltaloom.plan import kernels as op
from deltaloom.plan.inputs import Capacity, Extent
from tests.backends import cases
from tests.backends.cases import CARRIED, FEW_ROWS, RECURRENT, case
from tests.backends.harness import ISAS, assert_same_bits, on_cpu, single_chunks
from tests.formats.files import SHARED, needs_shared

WIDEST_PANELS = Isa("vnni", 16, 6, False, "znver5", "", ZEN_5)
DECODE, VERIFY, PREFILL = Extent(1, 1, 1, 256, 256), Extent(4, 1, 4, 256, 1024), Extent(256, 1, 256, 256, 2**15)
MANY = 12


def wide_mix(net):
    scores, routes = cases.routed(net, 3, 1)
    others = {"x": net.input(1568), "shared": net.input(1568), "shared_gate": net.input(1), "residual": net.input(1568)}
    net(op.MIX_EXPERTS, "y", scores=scores, routes=routes, active=1, **others)


def launches(isa, plan, threads, extent):
    """For each stage, its steps' kernels and launches."""
    footprint = CpuFootprint.of(plan, threads, isa)
    for stage in footprint.blocks.stages:
        yield [(step.kernel.name, footprint.launch(footprint.fused, step, extent)[0]) for step in stage]


@pytest.mark.parametrize(
    "cut",
    [
        *(case(cases.gated_delta_net, RECURRENT, 2, 6, 48, 96, tiled, 4) for tiled in (0, 1)),
        case(cases.gated_delta_net, CARRIED, 2, 6, 48, 96, 0, 4),
        case(cases.matmul_then, single_chunks(1, 97, 200), Q4_K, op.ADD),
        case(cases.matmul_then, single_chunks(1, 97, 200), F32, op.SILU_GATE),
        case(cases.matmul, FEW_ROWS, Q8_0, cases.random_blocks, 37, 1568),
        case(wide_mix, FEW_ROWS),
    ],
    ids=lambda cut: cut.name,
)
def test_a_step_that_is_cut_for_many_threads_gives_the_same_bits(cut):
    net = cut.net()

    def items(threads):
        extents = (Extent(sum(len(chunk.tokens) for chunk in batch), len(batch), 0, 1, 1) for batch in net.batches)
        stages = (stage for extent in extents for stage in launches(ISAS["host"], net.plan(), threads, extent))
        return sum(how.items for stage in stages for _, how in stage)

    assert items(1) == items(2) < items(MANY)
    expected = net.run(on_cpu("host"), 1)
    for name, actual in net.run(on_cpu("host"), MANY).items():
        assert_same_bits(actual, expected[name], name)


def fewest_items(plan, threads, extent):
    """For each kernel, the items of the smallest stage that it is in."""
    fewest = {}
    for stage in launches(WIDEST_PANELS, plan, threads, extent):
        items = sum(how.items for _, how in stage)
        fewest |= {kernel: min(fewest.get(kernel, items), items) for kernel, _ in stage}
    return fewest


@needs_shared
@pytest.mark.parametrize(
    ("model", "panels", "value_heads", "head_tiles"),
    [("0.8B", 32, 16, 2), ("4B", 80, 32, 4), ("9B", 128, 32, 4), ("27B", 160, 48, 4), ("35B-A3B", 17, 32, 4)],
)
def test_the_published_models_have_work_for_many_threads(model, panels, value_heads, head_tiles):
    """`panels` are those of the narrowest stage of products, which for experts is the shared one's."""
    spec, tensors = read_bare_config(SHARED / f"configs/Qwen3.5-{model}.json", "q4")
    plan = build_plan(replace(spec, layers=spec.layers[:4]), tensors, Capacity(256, 1, 4, outputs=256))
    for threads in 16, 64:
        decode, verify, prefill = (fewest_items(plan, threads, extent) for extent in (DECODE, VERIFY, PREFILL))
        assert verify["matmul"] >= decode["matmul"] == panels
        assert decode["gated_delta_net"] == verify["gated_delta_net"] == prefill.pop("gated_delta_net") == value_heads
        assert (decode["attend"], verify["attend"]) == (head_tiles, 4 * head_tiles)
        assert decode.get("expert_matmul", 2 * threads) >= 2 * threads
        assert {kernel for kernel, items in prefill.items() if items <= threads} <= {"sort_routes"}


def test_a_core_at_half_speed_finishes_its_largest_share_of_a_product_in_time():
    plan = case(cases.matmul, single_chunks(1, 70), Q4_K, cases.random_blocks, 37, 256).net().plan()
    for threads, rows in product((4, 16, 64), (1, 70)):
        *_, ((_, how),) = launches(WIDEST_PANELS, plan, threads, Extent(rows, 1, 0, 1, 1))
        assert how.split >= 2  # The first claim is 1 / (split * threads) of the items.
