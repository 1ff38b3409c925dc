"""PEFT's adapters give PEFT's logits, ours come back as they were, and what we would not apply is refused."""

import json
import random
import tracemalloc

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from deltaloom.errors import ModelError
from deltaloom.formats.adapter import CONFIG_FILE, WEIGHTS_FILE, adapter_ranks, projections, read_adapter, write_adapter
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.formats.hf.safetensors import Outgoing, write_safetensors
from tests.formats import adapters
from tests.formats.adapters import peft_tensors, random_adapter, write_model, write_peft
from tests.formats.test_corrupt import ODD_VALUES, scrambled
from tests.train.gradients import seeded_adapter

pytestmark = pytest.mark.filterwarnings("error")

ROUNDS = 100
MOE = "qwen3_5_moe"
ROOT = "base_model.model."
Z = f"{ROOT}model.layers.0.linear_attn.in_proj_z"
SOME = np.ones((3, 128), np.float32)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    parent = tmp_path_factory.mktemp("models")
    return {model: write_model(parent, model) for model in adapters.SETTINGS}


@pytest.fixture(scope="module")
def moe(models):
    return open_checkpoint(models[MOE][1])


def read(folder, source):
    return read_adapter(folder, source.spec, source.tensors)


def deltas(adapter):
    return {name: lora.scale * lora.up.astype(float) @ lora.down for name, lora in adapter.items()}


@pytest.mark.parametrize("gguf", [False, True])
@pytest.mark.parametrize("model", adapters.SETTINGS)
def test_an_adapter_from_peft_gives_its_logits(models, tmp_path, model, gguf):
    record = adapters.recorded(model)
    logits = adapters.logits(models[model][gguf], adapter=write_peft(tmp_path, model))
    limit = 5e-2 if gguf and model == "tiny-hybrid" else 1e-3  # The demo is quantised.
    np.testing.assert_allclose(logits[adapters.KEPT], record["logits"], rtol=0, atol=limit * record["largest"])


@pytest.mark.parametrize("model", adapters.SETTINGS)
def test_what_is_written_for_a_gguf_file_reads_back_and_has_the_tensors_that_peft_has(models, tmp_path, model):
    source = open_checkpoint(models[model][1])
    write_adapter(tmp_path, adapter := random_adapter(source), source)
    assert load_file(tmp_path / WEIGHTS_FILE).keys() == peft_tensors(model).keys()
    again = read(tmp_path, source)
    assert list(again) == projections(source.spec, source.tensors)
    assert adapter_ranks(tmp_path, source.spec, source.tensors) == {name: len(again[name].down) for name in adapter}
    for name, delta in deltas(again).items():
        np.testing.assert_allclose(delta, deltas({name: adapter[name]})[name], atol=1e-7, err_msg=name)


def test_one_part_of_a_fused_module_leaves_the_other_unchanged(models, tmp_path):
    source, name = open_checkpoint(models["qwen3_next-yarn"][0]), "layers.0.linear_attn.in_proj_z"
    write_adapter(tmp_path, adapter := {name: random_adapter(source)[name]}, source)
    again = deltas(read(tmp_path, source))
    assert not again.pop("layers.0.linear_attn.in_proj_qkv").any()
    np.testing.assert_equal(again, deltas(adapter))


def test_the_bytes_depend_only_on_the_adapter_and_carry_a_version(moe, tmp_path):
    adapter, written = random_adapter(moe), []
    for name, items in ("one", adapter.items()), ("other", reversed(adapter.items())):
        (folder := tmp_path / name).mkdir()
        write_adapter(folder, dict(items), moe)
        written.append({path.name: path.read_bytes() for path in folder.iterdir()})
    assert written[0] == written[1]
    with safe_open(folder / WEIGHTS_FILE, "np") as file:
        assert file.metadata() == {"format": "pt", "deltaloom_adapter_version": "1"}
    with pytest.raises(ModelError, match="later version"):
        read(write_peft(tmp_path, MOE, metadata={"deltaloom_adapter_version": "2"}), moe)


def test_the_multimodal_class_and_half_precision_are_read_and_the_tower_is_skipped(moe, tmp_path):
    plain = {"alpha_pattern": None}
    expected = read(write_peft(tmp_path, MOE, plain), moe)
    tensors = peft_tensors(MOE)
    moved = {name.replace(".layers", ".language_model.layers"): each.astype("f2") for name, each in tensors.items()}
    moved |= {f"{ROOT}{name}.lora_A.weight": SOME for name in ("model.visual.blocks.0.attn.qkv", "mtp.fc")}
    found = read(write_peft(tmp_path, MOE, plain, dict.fromkeys(tensors) | moved), moe)
    assert found.keys() == expected.keys()
    for name, lora in expected.items():
        np.testing.assert_equal((found[name].down, found[name].up), (lora.down.astype("f2"), lora.up.astype("f2")))


def test_bfloat16_is_read(moe, tmp_path):
    tops = {name: (values.view("u4") >> 16).astype("u2") for name, values in peft_tensors(MOE).items()}
    widened = {name: (top.astype("u4") << 16).view("f4") for name, top in tops.items()}
    expected = deltas(read(write_peft(tmp_path, MOE, tensors=widened), moe))
    (tmp_path / WEIGHTS_FILE).unlink()
    halves = {name: Outgoing("BF16", top.shape, top.nbytes, [top]) for name, top in tops.items()}
    write_safetensors(tmp_path / WEIGHTS_FILE, halves, {})
    np.testing.assert_equal(deltas(read(tmp_path, moe)), expected)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"peft_type": "IA3"}, {}, "only LORA"),
        ({"task_type": "SEQ_CLS"}, {}, "task_type"),
        ({"use_dora": True}, {}, "DoRA"),
        ({"lora_bias": True}, {}, "bias"),
        ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
        ({"target_parameters": ["gate_up_proj"]}, {}, "target_parameters"),
        ({"alora_invocation_tokens": [1]}, {}, "activated LoRA"),
        ({"layer_replication": [[0, 2]]}, {}, "layer_replication"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "changes the base weights"),
        ({"r": 4}, {}, r"shape \[3, 128\].* need \[4, 128\]"),
        ({"lora_alpha": "16"}, {}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, {}, "malformed"),
        ({"alpha_pattern": {"q_proj": None}}, {}, "q_proj is missing"),
        ({"rank_pattern": {f"x{{{count}}}": 1 for count in range(65)}}, {}, "at most 64 regular expressions"),
        ({"alpha_pattern": dict.fromkeys(map(str, range(5000)), 1)}, {}, "at most 4096 patterns"),
        ({}, {f"{Z}.lora_magnitude_vector": SOME}, "DoRA"),
        ({}, {f"{Z}.lora_B.bias": SOME}, "a bias"),
        ({}, {f"{ROOT}model.embed_tokens.lora_embedding_A": SOME}, "the embedding"),
        ({}, {f"{ROOT}lm_head.lora_A.weight": SOME}, "the output head"),
        ({}, {f"{ROOT}model.layers.0.mlp.experts.lora_A.weight": SOME}, "routed experts"),
        ({}, {f"{ROOT}model.layers.0.mlp.shared_expert_gate.lora_A.weight": SOME}, "shared expert's gate"),
        ({}, {f"{ROOT}model.norm.weight": SOME}, "not a LoRA factor"),
        ({}, {f"{ROOT}model.layers.2.self_attn.q_proj.lora_A.weight": SOME}, "another model"),
        ({}, {f"{Z}.lora_A.weight": np.ones((5, 64), np.float32)}, "another model"),
        ({}, {f"{Z}.lora_A.weight": np.ones((5, 128), np.int32)}, "has type I32"),
        ({}, {f"{Z}.lora_B.weight": None}, "in_proj_z has no lora_B"),
        ({}, {f"{Z.replace('.layers', '.language_model.layers')}.lora_A.weight": SOME}, "twice"),
    ],
)
def test_what_would_not_be_applied_is_refused_from_the_headers(moe, tmp_path, config, tensors, message):
    with pytest.raises(ModelError, match=message):
        adapter_ranks(write_peft(tmp_path, MOE, config, tensors), moe.spec, moe.tensors)


def test_a_diverged_an_empty_a_pickled_and_a_missing_adapter_are_refused(moe, tmp_path):
    with pytest.raises(ModelError, match=r"in_proj_z\.lora_A\.weight holds NaN"):
        read(write_peft(tmp_path, MOE, tensors={f"{Z}.lora_A.weight": np.full((5, 128), np.inf, np.float32)}), moe)
    with pytest.raises(ModelError, match="no LoRA weights"):
        read(write_peft(tmp_path, MOE, tensors=dict.fromkeys(peft_tensors(MOE))), moe)
    (tmp_path / WEIGHTS_FILE).rename(tmp_path / "adapter_model.bin")
    with pytest.raises(ModelError, match="pickle"):
        read(tmp_path, moe)
    with pytest.raises(ModelError, match="no folder"):
        read(tmp_path / "absent", moe)


def test_a_pattern_that_makes_a_backtracking_matcher_hang_is_read(moe, tmp_path):
    adapter = read(write_peft(tmp_path, MOE, {"alpha_pattern": {"(.*)*(.*)*!": 99}}), moe)
    assert adapter["layers.0.linear_attn.in_proj_z"].scale == 1


def test_a_damaged_adapter_is_read_or_refused(moe, tmp_path):
    rng, refused = random.Random(0), 0
    config, weights = adapters.recorded(MOE)["config"], (write_peft(tmp_path, MOE) / WEIGHTS_FILE).read_bytes()
    end = 8 + int.from_bytes(weights[:8], "little")
    odd_patterns = [{"rank_pattern": {value: 3}} for value in ODD_VALUES if isinstance(value, str)]
    for settings in [config | each for each in odd_patterns] + [scrambled(config, rng) for _ in range(ROUNDS)]:
        (tmp_path / CONFIG_FILE).write_text(json.dumps(settings))
        refused += not reads(tmp_path, moe)
    (tmp_path / CONFIG_FILE).write_text(json.dumps(config))
    for _ in range(ROUNDS):
        header = json.dumps(scrambled(json.loads(weights[8:end]), rng)).encode()
        flipped = bytearray(weights)
        flipped[rng.randrange(end)] = rng.randrange(256)
        cut = weights[: rng.randrange(len(weights))]
        for damaged in len(header).to_bytes(8, "little") + header + weights[end:], flipped, cut:
            (tmp_path / WEIGHTS_FILE).write_bytes(damaged)
            refused += not reads(tmp_path, moe)
    assert 2 * ROUNDS < refused < 4 * ROUNDS


def reads(folder, source):
    try:
        adapter = read(folder, source)
    except ModelError:
        return False
    for name, lora in adapter.items():
        assert (len(lora.up), lora.down.shape[1]) == source.tensors[name].shape and np.isfinite(np.float32(lora.scale))
    return True


def test_writing_holds_no_second_copy_of_an_adapter(models, tmp_path):
    source = open_checkpoint(models["qwen3_next-yarn"][0])
    adapter = seeded_adapter(source, rank=256)
    tracemalloc.start()
    write_adapter(tmp_path, adapter, source)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < sum(lora.down.nbytes + lora.up.nbytes for lora in adapter.values()) / 2
