"""What a mixture of experts adds to the shared suite: its costs, its MTP head, and scores that are not numbers."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from deltaloom.backends.step import Chunk, Draw, run_step, write_shortlist
from deltaloom.formats.tensor import Tensor
from deltaloom.models.decoder import build_plan
from deltaloom.plan import kernels as op
from deltaloom.plan.inputs import Capacity, Extent
from tests.backends.harness import Net, assert_same_bits, fixed, reference, single_chunks
from tests.backends.test_invariance import MOE, seeded_tensors

CAPACITY = Capacity(context=64, slots=1, pages=1, rows=16, outputs=16)


def routes_of(backend, scores, active):
    net = Net(single_chunks(len(scores)))
    net(op.ROUTE, "y", scores=net.input(np.float32(scores)), active=active, width=fixed(op.PLACE + 1))
    return net.run(backend)["y"][0, : len(scores) * active]


def test_ties_go_to_the_lower_expert_and_routes_are_sorted_by_expert(any_backend):
    routes = routes_of(any_backend, [[-0.0, 0.0, 0.0, 2], [-np.inf, -3, -np.inf, -np.inf]], 2)
    assert routes[routes[:, op.PLACE], op.EXPERT].tolist() == [3, 0, 1, 0]
    runs = routes[:, [op.ROW, op.EXPERT, op.FIRST, op.END]]
    assert runs.tolist() == [[0, 0, 0, 2], [1, 0, 0, 2], [1, 1, 2, 3], [0, 3, 3, 4]]


def test_scores_that_are_not_numbers_still_give_each_row_distinct_experts(any_backend):
    words = [[0xFFFFFFFF] * 3, [0x7FFFFFFF] * 3, [0xFFC00000, 0, 0x7FC00000]]
    routes = routes_of(any_backend, np.uint32(words).view(np.float32), 3)
    assert routes[:, [op.EXPERT, op.ROW]].tolist() == [[expert, row] for expert in range(3) for row in range(3)]


def test_a_row_pays_only_for_its_own_experts_and_a_step_reads_an_expert_once():
    tensors, moe = seeded_tensors(MOE), MOE.moe
    plan = build_plan(MOE, tensors, CAPACITY)
    products = [step for step in plan.steps if step.kernel is op.EXPERT_MATMUL]
    assert {step.condition for step in products} == {"experts"} and len(products) == 3 * len(MOE.layers)
    for rows, experts in (1, moe.active), (2, 2 * moe.active), (16, moe.experts):
        for step in products:
            cost, weight = plan.step_cost(step, Extent(rows, 1, rows, rows, rows)), tensors[step.bindings["weight"]]
            assert cost.matmul_ops == 2 * rows * moe.active * moe.intermediate * MOE.hidden
            x, routes = (plan.buffers[step.bindings[port]] for port in ("x", "routes"))
            besides = sum(buffer.nbytes({**plan.sizes, "rows": rows, "outputs": rows}) for buffer in (x, routes))
            assert cost.memory_read_bytes - besides == weight.rows * weight.row_bytes * experts // moe.experts


@pytest.mark.parametrize("backend", ["cpu-host"], indirect=True)
def test_a_head_with_experts_guesses_as_the_references_does_and_changes_no_bit_of_the_model(backend):
    spec = replace(MOE, mtp=True)
    tensors = {name: Tensor.of(name, tensor.array()) for name, tensor in seeded_tensors(spec).items()}

    def logits(backend, listed):
        plan = build_plan(spec, tensors, replace(CAPACITY, shortlist=listed))
        with closing(backend(plan, tensors)) as program:
            results = [run_step(program, [Chunk(0, 0, range(9), [0], [Draw()] * 2)]).logits.copy()]
            if listed:
                write_shortlist(program, np.arange(listed, dtype=np.int32))
                results.append(run_step(program, [Chunk(0, 9, [5], [0], [Draw()])], "draft").logits[:, :listed].copy())
        return results

    (model, guess), (_, expected), (headless,) = logits(backend, 64), logits(reference, 64), logits(backend, 0)
    assert np.linalg.norm(guess - expected) < 1e-3 * np.linalg.norm(expected)
    assert_same_bits(model, headless)
