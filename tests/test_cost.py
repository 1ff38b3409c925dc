"""Op counters: the type, the plan's cost as a function of the batch, and each request's share."""

from dataclasses import asdict

import numpy as np
import pytest

from deltaloom import LLM, Cost
from deltaloom.backends.step import Chunk, Draw, write_batch
from deltaloom.engine import stepper
from deltaloom.engine.drafting import head
from deltaloom.engine.meter import Bill, Meter
from deltaloom.formats.bare_config import read_bare_config
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.models.decoder import build_plan
from deltaloom.plan.buffers import Role
from deltaloom.plan.inputs import Capacity, Extent
from tests.backends.test_invariance import MOE, seeded_tensors
from tests.formats.files import SHARED, needs_shared


def test_counters_add_merge_and_reset_exactly_at_any_size():
    cost = Cost(matmul_ops=2**64, memory_read_bytes=5)
    cost.add(matmul_ops=np.int64(1), normalization_ops=6, memory_write_bytes=2)
    cost.merge(other := Cost(1, 10, 100, 1000, 0, 20, 0))
    assert cost == Cost(2**64 + 2, 10, 100, 1000, 6, 25, 2)
    assert (cost.total_ops, cost.total_bytes) == (2**64 + 1118, 27)
    assert (other + other, other.total_ops) == (Cost(2, 20, 200, 2000, 0, 40, 0), 1111)
    for counts in {"matmul_ops": 1, "flops": 1}, {"matmul_ops": 1, "attention_ops": 0.5}:
        with pytest.raises(TypeError):
            cost.add(**counts)
    assert cost.matmul_ops == 2**64 + 2
    cost.reset()
    assert cost == Cost()


def by_hand(rows, position):
    """One step of tiny-hybrid in BF16 with one output, from its config: three GDN layers, and then one of attention."""
    hidden, mlp, vocab = 256, 512, 832
    keys, values, value_heads, state, taps = 4 * 64, 8 * 64, 8, 8 * 64 * 64, 4
    queries, kv, heads, pairs = 4 * 128, 2 * 128, 4 + 2, 16
    channels, attended = 2 * keys + values, sum(range(position + 1, position + rows + 1))
    gdn_weights = hidden * (channels + values + 2 * value_heads) + values * hidden
    attention_weights = hidden * (2 * queries + 2 * kv) + queries * hidden
    mlp_rows = 3 * rows + 1  # The last layer's MLP takes only the output row.

    # Floats that each kernel writes, in running order. Each is read once, but for those in `again`.
    gdn = hidden + (channels + values + 2 * value_heads) + channels + channels + 2 * keys + 2 * value_heads
    gdn += 3 * values + 2 * hidden
    attention = hidden + (2 * queries + 2 * kv) + 2 * queries + 2 * (queries + kv) + 2 * queries + 2 * hidden
    floats = rows * (2 * pairs + hidden + 3 * gdn + attention) + mlp_rows * (3 * hidden + 3 * mlp) + 2 * hidden + vocab
    states = 3 * 4 * (state + (taps - 1) * channels)
    written = 4 * floats + states + rows * 2 * kv * 2 + 4  # With keys and values in F16, and the token.

    gdn_again = hidden + 3 * hidden + 2 * channels  # The residual, three more projections, and two more slices.
    attention_again = hidden + 2 * hidden + 2 * queries + 2 * pairs  # Likewise, and rope's angles for the keys.
    again = rows * (3 * gdn_again + attention_again) + mlp_rows * 2 * hidden - (rows - 1) * hidden
    matrices = 3 * gdn_weights + attention_weights + 4 * 3 * hidden * mlp + vocab * hidden + rows * hidden
    vectors = pairs + 9 * hidden + 3 * (channels * taps + 2 * value_heads + 64) + 2 * 128
    tables = 2 * rows + 6 * (rows + 2 + 1 + 4) + (2 * rows + 1) + 1 + (6 + 3)
    read = 4 * (floats + again + vectors + tables) + 2 * matrices + states + attended * 2 * kv * 2

    return Cost(
        matmul_ops=2 * (rows * (3 * gdn_weights + attention_weights) + mlp_rows * 3 * hidden * mlp + vocab * hidden),
        attention_ops=2 * 2 * attended * queries,
        recurrence_ops=3 * rows * (7 * state + 2 * channels * taps),
        activation_ops=rows
        * (3 * (channels + 2 * value_heads + values) + 2 * pairs * (1 + heads) + queries + 4 * hidden)
        + mlp_rows * (mlp + hidden)
        + vocab,
        normalization_ops=6 * (rows * (3 * (2 * keys + values) + queries + kv + 4 * hidden) + (mlp_rows + 1) * hidden),
        memory_read_bytes=read,
        memory_write_bytes=written,
    )


def test_a_replys_counters_equal_formulas_derived_by_hand(tiny_folder):
    with LLM(tiny_folder, device="reference", context=64, slots=1, snapshots=0, draft="off") as llm:
        reply = llm.generate(list(range(9)), max_tokens=3, ignore_eos=True)
        assert asdict(reply.cost) == asdict(by_hand(9, 0) + by_hand(1, 9) + by_hand(1, 10)) == asdict(llm.cost())


def test_shares_of_requests_that_draft_sum_to_the_cost_of_the_steps_that_ran(monkeypatch):
    runs, run_step, demo = [], stepper.run_step, open_checkpoint("demo")

    def recording(program, batch, phase="model"):
        runs.append(write_batch(program, batch, phase))
        return run_step(program, batch, phase)

    for module in stepper, head:
        monkeypatch.setattr(module, "run_step", recording)
    with LLM("demo", context=128, slots=3, snapshots=0, draft=2, drafter="mtp") as llm:
        streams = [llm.stream(list(range(5 + 7 * index)), max_tokens=60, ignore_eos=True) for index in range(3)]
        for stream in streams:
            next(stream)
        costs = [list(stream)[-1].reply.cost for stream in streams]
        plan = build_plan(demo.spec, demo.tensors, llm._engine.capacity)
        assert sum(costs, Cost()) == llm.cost() == sum(map(plan.cost, runs), Cost())
    assert {extent.phase for extent in runs} == {"model", "draft"}


def charged(plan, *chunks):
    bills = {Bill(): chunk for chunk in chunks}
    Meter(plan).charge(bills)
    return [bill.cost() for bill in bills]


@pytest.mark.parametrize("rows", [1, 2, 30])
def test_a_batch_shares_the_experts_that_it_meets(rows):
    plan = build_plan(MOE, seeded_tensors(MOE), Capacity(64, 3, 3))
    first, second = Chunk(0, 5, [0], [0], [Draw()]), Chunk(1, 0, [0] * rows, [1])
    (alone,), shares = charged(plan, first), charged(plan, first, second)
    assert alone == plan.cost(Extent(1, 1, 1, 6, 6))
    assert sum(shares, Cost()) == plan.cost(Extent(1 + rows, 2, 1, 6, 6 + rows * (rows + 1) // 2))
    assert shares[0].total_ops == alone.total_ops and shares[0].memory_read_bytes < alone.memory_read_bytes


def test_a_step_with_no_output_does_not_read_the_head(tiny_checkpoint):
    plan = build_plan(tiny_checkpoint.spec, tiny_checkpoint.tensors, Capacity(64, 1, 1))
    (cost,) = charged(plan, Chunk(0, 0, [0], [0]))
    spared = 2 * 256 * (832 + 3 * 512) + 2 * 4 * 256  # The head, the last MLP and their norms.
    assert cost.memory_read_bytes == plan.cost(Extent(1, 1, 0, 1, 1)).memory_read_bytes - spared


@needs_shared
def test_decoding_a_token_reads_little_more_than_the_weights_and_the_state():
    spec, tensors = read_bare_config(SHARED / "configs" / "Qwen3.5-0.8B.json", "q4")
    plan = build_plan(spec, tensors, Capacity(64, 1, 1))
    weights = sum(buffer.nbytes(plan.sizes) for buffer in plan.used.values() if buffer.role is Role.WEIGHT)
    state = 18 * 4 * (16 * 128 * 128 + 3 * 6144)
    (cost,) = charged(plan, Chunk(0, 32, [0], [0], [Draw()]))
    assert 450e6 < weights + state < cost.memory_read_bytes < 1.05 * (weights + state)
