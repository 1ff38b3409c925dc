from dataclasses import replace

import pytest

from deltaloom.errors import ModelError
from deltaloom.models.decoder import build_plan
from deltaloom.plan.buffers import Role
from deltaloom.plan.inputs import Capacity, Extent

CAPACITY = Capacity(context=1024, slots=2, pages=32, rows=512)

# tiny-hybrid: three GDN layers of 4 key and 8 value heads of 64, and one attention layer of 4 and 2 heads of 128.
HIDDEN, VOCAB, CHANNELS = 256, 832, 2 * 4 * 64 + 8 * 64
GDN_WEIGHTS = HIDDEN * (CHANNELS + 512 + 8 + 8 + 512)
ATTENTION_WEIGHTS = HIDDEN * (2 * 512 + 256 + 256 + 512)
TRUNK_WEIGHTS = 3 * GDN_WEIGHTS + ATTENTION_WEIGHTS + 4 * 3 * HIDDEN * 512
BOUNDARY_BYTES = 3 * 4 * (8 * 64 * 64 + 3 * CHANNELS)
KV_BYTES = 2 * 2 * 128 * 2


@pytest.fixture(scope="module")
def plan(tiny_checkpoint):
    return build_plan(tiny_checkpoint.spec, tiny_checkpoint.tensors, CAPACITY)


def decode_at(length):
    return Extent(rows=1, sequences=1, outputs=1, longest=length, attended=length)


@pytest.mark.parametrize("extent", [decode_at(100), Extent(512, 1, 1, 512, 512 * 513 // 2)])
def test_operation_counts_follow_the_formulas(plan, extent):
    cost, rows = plan.cost(extent), extent.rows
    spared = rows - extent.outputs  # These end before the last layer's MLP.
    assert cost.matmul_ops == 2 * (rows * TRUNK_WEIGHTS - spared * 3 * HIDDEN * 512 + HIDDEN * VOCAB)
    assert cost.attention_ops == 4 * extent.attended * 4 * 128
    assert cost.recurrence_ops == 3 * rows * (7 * 8 * 64 * 64 + 2 * 4 * CHANNELS)
    normed = 4 * 2 * HIDDEN + 3 * (256 + 256 + 512) + 512 + 256
    assert cost.normalization_ops == 6 * (rows * normed - spared * HIDDEN + HIDDEN)
    activated = 4 * (2 * HIDDEN + 512) + 3 * (CHANNELS + 8 + 8 + 512) + 512 + (1 + 4 + 2) * 32
    assert cost.activation_ops == rows * activated - spared * (HIDDEN + 512) + VOCAB


def test_a_decode_step_reads_each_weight_and_state_once_and_the_valid_kv(plan):
    short, long = plan.cost(decode_at(1)), plan.cost(decode_at(1001))
    assert long.memory_read_bytes - short.memory_read_bytes == 1000 * KV_BYTES
    assert long.memory_write_bytes == short.memory_write_bytes
    bf16_weights = 2 * (TRUNK_WEIGHTS + HIDDEN * VOCAB)
    assert 1 < short.memory_read_bytes / (bf16_weights + BOUNDARY_BYTES) < 1.05
    gdn = 3 * CHANNELS + 5 * 512 + 4 * 8 + HIDDEN
    attention = 2 * 1024 + 512 + 2 * 768 + 2 * 512 + HIDDEN
    activations = 32 + 3 * HIDDEN + 3 * gdn + attention + 4 * (5 * HIDDEN + 3 * 512) + VOCAB + 1
    assert short.memory_write_bytes == 4 * activations + BOUNDARY_BYTES + KV_BYTES


def test_state_is_a_boundary_value_for_each_slot_and_kv_for_each_page(plan):
    states = sum(buffer.nbytes(plan.sizes) for buffer in plan.used.values() if buffer.role is Role.STATE)
    assert states == 2 * BOUNDARY_BYTES + 32 * 64 * KV_BYTES


def test_a_tied_head_shares_the_embeddings_memory(plan):
    assert plan.owner("lm_head").name == "embed_tokens"
    assert "lm_head" not in plan.used


def test_a_missing_tensor_is_named(tiny_checkpoint):
    tensors = {name: tensor for name, tensor in tiny_checkpoint.tensors.items() if name != "layers.2.mlp.up_proj"}
    with pytest.raises(ModelError, match=r"no tensor for layers\.2\.mlp\.up_proj"):
        build_plan(tiny_checkpoint.spec, tensors, CAPACITY)


def test_a_misshapen_tensor_is_named_with_both_shapes(tiny_checkpoint):
    with pytest.raises(ModelError, match=r"gate_proj.* \[512, 256\].* \[640, 256\]"):
        build_plan(replace(tiny_checkpoint.spec, intermediate=640), tiny_checkpoint.tensors, CAPACITY)
