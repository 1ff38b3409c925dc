"""The chains that the shared suite checks bit for bit are really fused here, and really not when exposed."""

import pytest

from deltaloom.backends.cpu.fusion import fuse
from deltaloom.backends.cpu.isa import host_isa
from tests.backends.cases import CHAINS

FUSED = {
    "gated_delta_net": {"gated_delta_net"},
    "head_rope": {"rotate"},
    "gated_attention": {"store_kv", "attend"},
    "gated_experts": {"route", "sort_routes", "quantize", "expert_matmul"},
    "matmul_then": {"quantize", "matmul"},
}


def kernels(case, *, exposed=False):
    return [step.kernel.name for step in fuse(case.net(exposed=exposed).plan(), host_isa()).steps]


@pytest.mark.parametrize("case", [case for case in CHAINS if case.name.split("-")[0] in FUSED], ids=lambda c: c.name)
def test_a_chain_leaves_only_fused_kernels_unless_its_inner_results_are_read(case):
    fused = FUSED[case.name.split("-")[0]]
    assert set(kernels(case)) <= fused
    assert set(kernels(case, exposed=True)) - fused


def test_matrices_that_agree_on_their_int8_input_share_it_and_it_takes_in_the_norm():
    (case,) = (case for case in CHAINS if case.name == "norm_then_matmuls")
    plan = fuse(case.net().plan(), host_isa())
    quantisers = [step for step in plan.steps if step.kernel.name == "quantize"]
    assert len(quantisers) == 5  # For six types: Q4_K and Q5_K agree.
    assert all("norm" in step.bindings for step in quantisers)
