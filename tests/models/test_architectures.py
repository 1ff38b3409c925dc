"""Seeded models of each architecture, in every form that their files take, against transformers' logits."""

import re

import gguf
import numpy as np
import pytest

from deltaloom import LLM
from deltaloom.errors import ModelError
from deltaloom.formats.checkpoint import open_checkpoint
from tests.formats.files import changed, write_gguf, write_parts
from tests.models import seeded

MOE, NEXT = "qwen3_5_moe", "qwen3_next-yarn"


def assert_gives_transformers_logits(path, model, device="reference"):
    with LLM(path, device=device, slots=1, context=64, draft="off") as llm:
        logits = llm.logits(seeded.TOKENS)[seeded.KEPT]
    expected = seeded.recorded(model)
    np.testing.assert_allclose(logits, expected["logits"], rtol=0, atol=1e-3 * expected["largest"])


def head_of(path, **options):
    tensors = open_checkpoint(path, **options).tensors
    return {name: tensor.array() for name, tensor in tensors.items() if name.startswith("layers.2.")}


@pytest.mark.parametrize("model", seeded.CONFIGS)
def test_both_containers_give_transformers_logits_and_the_same_mtp_head(tmp_path, model):
    folder, file = seeded.write_folder(tmp_path, model), seeded.write_converted(tmp_path / "m.gguf", model)
    for path in folder, file:
        assert_gives_transformers_logits(path, model)
    assert len(head_of(folder)) == (20 if model in (MOE, NEXT) else 0)
    np.testing.assert_equal(head_of(file), head_of(folder))


@pytest.mark.parametrize("model", [NEXT, "qwen3-yarn"])
def test_the_cpu_back_end_gives_transformers_logits(tmp_path, model):
    assert_gives_transformers_logits(seeded.write_folder(tmp_path, model), model, "cpu")


def test_yarn_lengthens_the_context_by_its_factor(tmp_path):
    for path in seeded.write_folder(tmp_path, NEXT), seeded.write_converted(tmp_path / "m.gguf", NEXT):
        assert open_checkpoint(path).spec.max_context == 4 * 256


def test_yarns_attn_factor_is_ignored_in_both_containers(tmp_path):
    """DeepSeek-R1-0528-Qwen3-8B's. transformers does not read it, and the converter writes it as the whole gain."""
    scaling = seeded.CONFIGS[NEXT]["rope_scaling"] | {"attn_factor": 0.878}
    assert_gives_transformers_logits(seeded.write_folder(tmp_path, NEXT, {"rope_scaling": scaling}), NEXT)
    metadata = {"qwen3next.rope.scaling.yarn_attn_factor": 0.878}
    assert_gives_transformers_logits(seeded.write_converted(tmp_path / "m.gguf", NEXT, metadata), NEXT)


def test_yarns_gain_reaches_a_sidecar_that_was_converted_without_yarn(tmp_path):
    folder = seeded.write_folder(tmp_path, NEXT)
    plain = dict.fromkeys(key for key in seeded.gguf_metadata(NEXT) if "rope.scaling" in key)
    sidecar = seeded.write_converted(tmp_path / "mtp.gguf", NEXT, plain)
    np.testing.assert_equal(head_of(folder, mtp=sidecar), head_of(folder))


def test_a_flat_config_loads_as_a_nested_one(tmp_path):
    flat = seeded.CONFIGS[MOE]["text_config"] | {"text_config": None}
    weights = seeded.weights(MOE)
    renamed = {name.replace("language_model.", ""): values for name, values in weights.items()}
    assert_gives_transformers_logits(seeded.write_folder(tmp_path, MOE, flat, dict.fromkeys(weights) | renamed), MOE)


def fused_experts(path):
    tensors, changes = seeded.gguf_tensors(MOE), {}
    for block in range(3):
        gate, up = f"blk.{block}.ffn_gate_exps.weight", f"blk.{block}.ffn_up_exps.weight"
        changes |= {gate: None, up: None, gate.replace("gate", "gate_up"): np.hstack([tensors[gate], tensors[up]])}
    return seeded.write_converted(path, MOE, tensors=changes)


def shared_gate_as_a_vector(path):
    gates = {name: values.ravel() for name, values in seeded.gguf_tensors(MOE).items() if "inp_shexp" in name}
    return seeded.write_converted(path, MOE, tensors=gates)


def ollamas(path):
    """As Ollama's converter writes it. The head keeps its safetensors names, but for those that a layer has."""
    at, source = "qwen35moe", seeded.weights(MOE)
    metadata = {
        f"{at}.block_count": 2,
        f"{at}.nextn_predict_layers": None,
        f"{at}.attention.recurrent_layers": None,
        f"{at}.full_attention_interval": None,
        f"{at}.attention.head_count_kv": [0, 2],
        f"{at}.feed_forward_length": 0,
        f"{at}.rope.dimension_sections": [3, 3, 2],
        f"{at}.ssm.v_head_reordered": True,
        f"{at}.vision.block_count": 1,
        "tokenizer.ggml.eos_token_ids": [257, 258],
        "tokenizer.ggml.token_type": [1] * 257 + [3, 3] + [4] * (seeded.VOCAB - 259),
    }
    tensors = {
        "v.blk.0.attn_q.weight": (np.zeros((2, 2), np.int8), gguf.GGMLQuantizationType.I8),
        "v.patch_embed.weight": np.zeros((2, 2, 2, 2), np.float16),
        **{name: values for name, values in source.items() if re.match(r"mtp\.(?!layers)|mtp.*\.experts\.", name)},
    }
    for name, values in seeded.gguf_tensors(MOE).items():
        if not re.match(r"blk\.2\.(nextn|ffn_\w+_exps)", name):
            tensors[name.replace("blk.2.", "mtp.layers.0.").replace("ssm_dt.bias", "ssm_dt")] = values
    return write_gguf(path, changed(seeded.gguf_metadata(MOE), metadata), tensors)


def in_parts(path):
    return write_parts(path, seeded.gguf_metadata(MOE), seeded.gguf_tensors(MOE), 3)[0]


def in_parts_with_a_sidecar(path):
    metadata, tensors = seeded.gguf_metadata(MOE), seeded.gguf_tensors(MOE)
    head = {name: tensors.pop(name) for name in list(tensors) if name.startswith("blk.2.")}
    write_gguf(path.with_name(f"mtp-{path.name}"), metadata, head)
    return write_parts(path, metadata, tensors, 2)[1]


@pytest.mark.parametrize("write", [fused_experts, shared_gate_as_a_vector, ollamas, in_parts, in_parts_with_a_sidecar])
def test_each_dialect_of_gguf_gives_transformers_logits_and_the_same_mtp_head(tmp_path, write):
    path = write(tmp_path / "m-F32.gguf")
    assert_gives_transformers_logits(path, MOE)
    np.testing.assert_equal(head_of(path), head_of(seeded.write_folder(tmp_path / "folder", MOE)))


def test_a_head_that_is_declared_but_absent_changes_no_logit(tmp_path):
    head = dict.fromkeys(name for name in seeded.gguf_tensors(MOE) if name.startswith("blk.2."))
    assert_gives_transformers_logits(seeded.write_converted(tmp_path / "m.gguf", MOE, tensors=head), MOE)


def test_ollamas_stop_tokens_count_and_its_padding_has_no_text(tmp_path):
    tokenizer = open_checkpoint(ollamas(tmp_path / "sha256-0")).load_tokenizer()
    assert tokenizer.stop_tokens == {257, 258}
    assert (tokenizer.decode([259]), len(tokenizer.encode("[PAD0]"))) == ("", 6)


def test_an_old_qwen3_next_file_with_one_input_projection_loads(tmp_path):
    fused = {"blk.0.ssm_in.weight": seeded.weights(NEXT)["model.layers.0.linear_attn.in_proj_qkvz.weight"]}
    fused |= {"blk.0.attn_qkv.weight": None, "blk.0.attn_gate.weight": None}
    assert_gives_transformers_logits(seeded.write_converted(tmp_path / "m.gguf", NEXT, tensors=fused), NEXT)


def test_a_matrixs_own_scale_is_refused_rather_than_dropped(tmp_path):
    path = seeded.write_converted(tmp_path / "m.gguf", MOE, tensors={"blk.0.ffn_up_exps.scale": np.ones(6, "f")})
    with pytest.raises(ModelError, match=r"ffn_up_exps\.scale is not supported"):
        open_checkpoint(path)


EXPERT = "model.layers.0.mlp.experts"


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({}, {f"{EXPERT}.3.up_proj.weight": None}, "one of 5, which are not experts 0 to 5"),
        ({}, {f"{EXPERT}.3.up_proj.weight": np.ones((32, 128), np.float16)}, r"3\.up_proj\.weight is F16 .* unlike"),
        ({}, {f"{EXPERT}.gate_up_proj": np.ones((6, 64, 128), np.float32)}, "twice"),
        ({}, {f"{EXPERT}.gate_up_proj": np.ones((6, 128, 64), np.float32)}, "not 384 rows"),
        ({}, {"model.layers.0.mlp.up_proj.weight": np.ones((96, 128), np.float32)}, "is not supported"),
        ({"linear_num_value_heads": 4}, {}, r"in_proj_\w+\.weight has shape"),
        ({"num_experts_per_tok": 7}, {}, "number of experts for a token is 7"),
        ({"num_experts": 1 << 20}, {}, "number of experts is"),
        ({"mlp_only_layers": [0]}, {}, "mlp_only_layers"),
    ],
)
def test_experts_or_projections_that_do_not_fit_are_refused_by_name(tmp_path, config, tensors, message):
    with pytest.raises(ModelError, match=message):
        open_checkpoint(seeded.write_folder(tmp_path, NEXT, config, tensors))
