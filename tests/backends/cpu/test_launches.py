import pytest

from deltaloom.backends.cpu import library
from deltaloom.backends.step import Chunk, Draw
from deltaloom.errors import ModelError, PlanError
from deltaloom.formats.dtypes import WEIGHT_TYPES
from deltaloom.plan import kernels as op
from deltaloom.plan.contract import KernelSpec
from deltaloom.plan.inputs import OUTPUTS
from deltaloom.progress import silent
from tests.backends import cases
from tests.backends.cases import CHAINS, FEW_ROWS, PAGED, RECURRENT, SINGLE_KERNELS, case
from tests.backends.harness import ISAS, TESTED_ISAS, Net, on_cpu, single_chunks


@pytest.mark.parametrize(
    ("unsupported", "size"),
    [
        (case(cases.rms_norm, FEW_ROWS, 2, 24), 24),
        (case(cases.l2_norm, FEW_ROWS, 2, 8), 8),
        (case(cases.rope, FEW_ROWS, 2, 40, 4), 40),
        (case(cases.attention, PAGED, 1, 2, 80), 80),
        (case(cases.causal_conv, RECURRENT, 40, 4), 40),
        (case(cases.delta_rule, RECURRENT, 1, 2, 16, 48, 0), 48),
        (case(cases.gated_delta_net, RECURRENT, 2, 2, 24, 32, 0, 4), 24),
        (case(cases.gated_delta_net, RECURRENT, 2, 2, 16, 48, 0, 4), 48),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_an_unsupported_size_is_named_before_any_kernel_is_compiled_or_run(monkeypatch, unsupported, size):
    monkeypatch.delattr(library, "prepare")
    with pytest.raises(ModelError, match=rf"multiple of \d+, and this model's is {size}; use --device reference"):
        unsupported.net().load(on_cpu("host"))


def test_a_kernel_that_the_back_end_lacks_is_named():
    net = Net(FEW_ROWS)
    net(KernelSpec("tanh", op.SIGMOID.ports, op.SIGMOID.operations), "y", x=net.input(16))
    with pytest.raises(PlanError, match="no kernel tanh"):
        net.load(on_cpu("host"))


def widest_draws(vocab):
    """The sampler's heap is at its largest when top-k drops one token."""
    net = Net([[Chunk(0, 0, [0], [0], [Draw(1.0, top_k=vocab - 1)])]], vocab)
    net(op.SAMPLE, "y", logits=net.input(vocab, OUTPUTS))
    return net


def full_slab(dtype):
    """Every row of the capacity in use, and enough panels for the largest group."""
    net = Net(single_chunks(47))
    cases.matmul(net, dtype, cases.seeded_matrix, 300, 1280)
    return net


@pytest.mark.parametrize("isa", TESTED_ISAS)
def test_kernels_write_nothing_outside_the_scratch_that_they_ask_for(fences_hold, isa):
    users = ("attention", "delta_rule", "gated_delta_net", "norm_then_matmuls", "matmul_then", "route", "gated_experts")
    nets = {case.name: case.net() for case in (*SINGLE_KERNELS, *CHAINS) if case.name.startswith(users)}
    nets |= {f"sample-{vocab}": widest_draws(vocab) for vocab in (2, 33, 64, 1001)}
    nets |= {f"slab-{dtype}": full_slab(dtype) for dtype in WEIGHT_TYPES}
    library.prepare(ISAS[isa], WEIGHT_TYPES, 2, silent)  # At once, since each compilation starts its own processes.
    for name, net in nets.items():
        net.run(on_cpu(isa), threads=1)
        assert fences_hold(), name
