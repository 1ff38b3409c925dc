import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from deltaloom.errors import ModelError
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.formats.dtypes import BF16, F16, F32, Q8_0
from deltaloom.formats.locate import locate
from tests.formats.files import (
    HIDDEN,
    LLAMA_CONFIG,
    TINY,
    copy_tiny,
    edit_json,
    llama_weights,
    read_whole_gguf,
    write_gguf,
    write_llama_folder,
    write_llama_gguf,
)


def tiled(name, values, gdn):
    """A tensor in safetensors' value-head order, put in GGUF's."""

    def reorder(rows):
        return rows.reshape(gdn.key_heads, gdn.value_heads // gdn.key_heads, -1).swapaxes(0, 1).reshape(rows.shape)

    if name.endswith(("in_proj_qkv", "conv1d")):
        keys = 2 * gdn.key_heads * gdn.key_dim
        return np.vstack([values[:keys], reorder(values[keys:])])
    if name.endswith(("in_proj_z", "in_proj_a", "in_proj_b", "decay_rate", "dt_bias")):
        return reorder(values)
    return reorder(values.T).T if name.endswith("out_proj") else values


def test_both_containers_of_the_hybrid_agree():
    packed, plain = open_checkpoint("demo"), open_checkpoint(TINY)
    assert (packed.spec.gdn.head_order, plain.spec.gdn.head_order) == ("tiled", "grouped")
    assert replace(packed.spec, gdn=replace(packed.spec.gdn, head_order="grouped")) == plain.spec
    assert plain.spec.layers == ("gdn", "gdn", "gdn", "attention")
    assert packed.tensors.keys() == plain.tensors.keys()
    for name, tensor in packed.tensors.items():
        expected = tiled(name, plain.tensors[name].array(), plain.spec.gdn)
        matrix = len(tensor.shape) == 2 and not name.endswith("conv1d")
        assert (tensor.dtype, plain.tensors[name].dtype) == ((Q8_0, BF16) if matrix else (F32, F32))
        tolerance = np.abs(expected).max() * (0.005 if matrix else 1e-6)
        np.testing.assert_allclose(tensor.array(), expected, rtol=0, atol=tolerance, err_msg=name)
    assert packed.chat_template == plain.chat_template == (TINY / "chat_template.jinja").read_text("utf-8")
    assert packed.template_tokens == plain.template_tokens == {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    assert packed.load_tokenizer().stop_tokens == plain.load_tokenizer().stop_tokens == {762, 764}
    assert packed.sampling == plain.sampling == {}


@pytest.mark.parametrize("alignment", [None, 256])
def test_both_containers_of_a_llama_agree_exactly(tmp_path, alignment):
    packed = open_checkpoint(write_llama_gguf(tmp_path / "m.gguf", {"general.alignment": alignment}))
    plain = open_checkpoint(write_llama_folder(tmp_path / "m"))
    assert packed.spec == plain.spec
    assert packed.tensors.keys() == plain.tensors.keys()
    for name, tensor in packed.tensors.items():
        np.testing.assert_array_equal(tensor.array(), plain.tensors[name].array(), name)
    np.testing.assert_array_equal(plain.tensors["norm"].array(), llama_weights()["model.norm.weight"])


@pytest.mark.parametrize(("model", "layer"), [("demo", 3), ("demo", 4), ("llama", 0)])
def test_fused_attention_projections_load_as_separate_ones(tmp_path, model, layer):
    path = locate(model)[1] if model == "demo" else write_llama_gguf(tmp_path / "m.gguf")
    metadata, tensors = read_whole_gguf(path)
    parts = [tensors.pop(f"blk.{layer}.attn_{letter}.weight") for letter in "qkv"]
    tensors[f"blk.{layer}.attn_qkv.weight"] = np.vstack([values for values, _ in parts]), parts[0][1]
    fused, plain = open_checkpoint(write_gguf(tmp_path / "fused.gguf", metadata, tensors)), open_checkpoint(path)
    assert fused.tensors.keys() == plain.tensors.keys()
    for name, tensor in fused.tensors.items():
        np.testing.assert_array_equal(tensor.array(), plain.tensors[name].array(), name)


def test_an_mtp_sidecar_is_no_model(tmp_path):
    metadata, tensors = read_whole_gguf(locate("demo")[1])
    sidecar = {name: tensor for name, tensor in tensors.items() if not re.match(r"blk\.[0-3]\.", name)}
    with pytest.raises(ModelError, match="only a multi-token prediction block"):
        open_checkpoint(write_gguf(tmp_path / "mtp.gguf", metadata, sidecar))


def test_a_fine_tune_saved_with_nested_prefixes_loads(tmp_path):
    weights = llama_weights()
    nested = {name.replace("model.", "model." + "language_model." * 3): values for name, values in weights.items()}
    nested["model.language_model.visual.pos_embed.weight"] = np.ones((2, 2), np.float32)
    tensors = open_checkpoint(write_llama_folder(tmp_path, tensors=dict.fromkeys(weights) | nested)).tensors
    assert len(tensors) == len(weights) + 1
    np.testing.assert_array_equal(tensors["layers.0.mlp.up_proj"].array(), weights["model.layers.0.mlp.up_proj.weight"])


def test_any_range_of_rows_reads_alike_from_any_thread(tmp_path):
    tensor = open_checkpoint(write_llama_gguf(tmp_path / "m.gguf")).tensors["layers.0.self_attn.q_proj"]
    expected = llama_weights()["model.layers.0.self_attn.q_proj.weight"].view(np.uint8)
    ranges = [(start, stop) for start in range(0, 65, 3) for stop in range(start, 65, 7)]
    with ThreadPoolExecutor(3) as pool:
        for (start, stop), rows in zip(ranges, pool.map(lambda span: tensor.read(*span), ranges), strict=True):
            assert rows.flags.c_contiguous
            np.testing.assert_array_equal(rows, expected[start:stop], strict=True)
    with pytest.raises(ModelError, match="has 64 rows"):
        tensor.read(60, 65)


def test_matrices_keep_their_type_and_vectors_become_f32(tmp_path):
    halves = {name: values.astype(np.float16) for name, values in llama_weights().items()}
    tensors = open_checkpoint(write_llama_folder(tmp_path, tensors=halves)).tensors
    assert (tensors["lm_head"].dtype, tensors["norm"].dtype) == (F16, F32)
    np.testing.assert_array_equal(tensors["norm"].array(), halves["model.norm.weight"])


def test_shards_are_found_through_the_index(tmp_path):
    (write_llama_folder(tmp_path) / "model.safetensors").unlink()
    weights = llama_weights()
    shards = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(weights)}
    for shard in set(shards.values()):
        save_file({name: weights[name] for name in weights if shards[name] == shard}, tmp_path / shard)
    edit_json(tmp_path / "model.safetensors.index.json", {"weight_map": shards})
    assert len(open_checkpoint(tmp_path).tensors) == len(weights) + 1
    (tmp_path / "part-1.safetensors").unlink()
    with pytest.raises(ModelError, match=r"part-1\.safetensors"):
        open_checkpoint(tmp_path)
    edit_json(tmp_path / "model.safetensors.index.json", {"weight_map": {"norm": "../other.safetensors"}})
    with pytest.raises(ModelError, match="not a plain file name"):
        open_checkpoint(tmp_path)


def test_a_single_file_wins_over_an_index_unless_that_lists_it(tmp_path):
    weights, index = llama_weights(), write_llama_folder(tmp_path) / "model.safetensors.index.json"
    edit_json(index, {"weight_map": dict.fromkeys(weights, "gone.safetensors")})
    assert len(open_checkpoint(tmp_path).tensors) == len(weights) + 1
    write_llama_folder(tmp_path, tensors={"lm_head.weight": None})
    save_file({"lm_head.weight": weights["lm_head.weight"]}, tmp_path / "head.safetensors")
    shards = dict.fromkeys(weights, "model.safetensors") | {"lm_head.weight": "head.safetensors"}
    edit_json(index, {"weight_map": shards})
    assert len(open_checkpoint(tmp_path).tensors) == len(weights) + 1


@pytest.mark.parametrize(("head", "tied"), [("absent", True), ("copied", True), ("trained", False), ("added", False)])
def test_a_head_said_to_be_tied_is_used_only_if_it_differs(tmp_path, head, tied):
    embedding = llama_weights()["model.embed_tokens.weight"]
    added = np.vstack([embedding[:-1], embedding[-1:] + 1])  # Only an added token's row was trained.
    stored = {"absent": None, "copied": embedding, "trained": embedding + 1, "added": added}[head]
    checkpoint = open_checkpoint(
        write_llama_folder(tmp_path, {"tie_word_embeddings": True}, {"lm_head.weight": stored})
    )
    assert checkpoint.spec.tied_head == tied == ("lm_head" not in checkpoint.tensors)


@pytest.mark.parametrize("outer", [False, True])
def test_either_level_of_a_nested_config_may_tie_the_head(tmp_path, outer):
    config = {"tie_word_embeddings": outer, "text_config": LLAMA_CONFIG | {"tie_word_embeddings": not outer}}
    assert open_checkpoint(write_llama_folder(tmp_path, config, {"lm_head.weight": None})).spec.tied_head


def test_metadata_that_llama_cpp_passes_over_does_not_refuse_a_model(tmp_path):
    odd = {"quantize.imatrix.file": "模型".encode()[:-1], "tokenizer.ggml.padding_token_id": -1}
    assert open_checkpoint(write_llama_gguf(tmp_path / "m.gguf", odd)).template_tokens.keys() == {
        "bos_token",
        "eos_token",
    }


def test_rope_scaling_is_folded_into_the_frequencies(tmp_path):
    def frequencies(path):
        return open_checkpoint(path).tensors["rope_frequencies"].array()

    plain = 50000.0 ** -(np.arange(8) / 8)
    linear = {"rope_scaling": {"type": "linear", "factor": 4}}
    np.testing.assert_allclose(frequencies(write_llama_folder(tmp_path, linear)), plain / 4, rtol=1e-6)
    linear = {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 4.0}
    np.testing.assert_allclose(frequencies(write_llama_gguf(tmp_path / "m.gguf", linear)), plain / 4, rtol=1e-6)

    # Wavelengths run 6, 24, 94, 363, 1405...: the fourth alone lies between 512 / 4 and 512 / 1.
    blend = (512 * plain[3] / (2 * np.pi) - 1) / 3
    divisors = np.float32([1, 1, 1, 1 / ((1 - blend) / 8 + blend), 8, 8, 8, 8])
    llama3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    folder = write_llama_folder(tmp_path, {"rope_scaling": llama3 | {"original_max_position_embeddings": 512}})
    np.testing.assert_allclose(frequencies(folder), plain / divisors, rtol=1e-6)
    path = write_llama_gguf(tmp_path / "m.gguf", tensors={"rope_freqs.weight": divisors})
    np.testing.assert_allclose(frequencies(path), plain / divisors, rtol=1e-6)


def test_only_declared_sampling_defaults_are_reported(tmp_path):
    declared = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.penalty_repeat": 1.1}
    expected = {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1}
    sampling = open_checkpoint(write_llama_gguf(tmp_path / "m.gguf", declared)).sampling
    assert sampling == expected
    assert type(sampling["top_k"]) is int
    edit_json(write_llama_folder(tmp_path) / "generation_config.json", expected | {"eos_token_id": [5, 6]})
    assert open_checkpoint(tmp_path).sampling == expected
    assert open_checkpoint(tmp_path).load_tokenizer().stop_tokens >= {5, 6}
    edit_json(tmp_path / "generation_config.json", {"do_sample": False, "top_k": -1})
    assert open_checkpoint(tmp_path).sampling == expected | {"temperature": 0, "top_k": 0}


@pytest.mark.parametrize(
    ("file", "value"),
    [
        ("tokenizer_config.json", "T"),
        ("tokenizer_config.json", [{"name": "rag", "template": "R"}, {"name": "default", "template": "T"}]),
        ("chat_template.json", "T"),
    ],
)
def test_a_template_is_found_where_older_models_keep_it(tmp_path, file, value):
    assert open_checkpoint(write_llama_folder(tmp_path)).chat_template is None
    edit_json(tmp_path / file, {"chat_template": value})
    assert open_checkpoint(tmp_path).chat_template == "T"


def test_files_saved_on_windows_load(tmp_path):
    folder = copy_tiny(tmp_path)
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    saved, original = open_checkpoint(folder), open_checkpoint(TINY)
    assert (saved.spec, saved.chat_template) == (original.spec, original.chat_template)
    assert saved.load_tokenizer().encode("Hello fox") == original.load_tokenizer().encode("Hello fox")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "qwen3_moe"}, "architecture 'qwen3_moe' is not supported. Download"),
        ({"model_type": "qwen3_5_moe"}, "shared_expert_intermediate_size is missing"),
        ({"num_experts": 8}, "num_experts = 8"),
        ({"norm_topk_prob": False}, "norm_topk_prob"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"output_gate_type": "sigmoid"}, "sigmoid"),
        ({"sliding_window": 4096}, "sliding_window"),
        ({"layer_types": ["sliding_attention"] * 4}, "sliding_attention"),
        ({"layer_types": ["linear_attention"] * 4}, "no full-attention layer"),
        ({"layer_types": ["full_attention"]}, "1 entries for 4 layers"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1}}, "rope_theta should be above 1"),
        ({"quantization_config": {"quant_method": "fp8"}}, "FP8 without block scales"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [0, 128]}}, "weight_block_size"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "'gptq' are not supported. Download a GGUF"),
        ({"quantization_config": {"quant_method": "awq"}}, "'awq'"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "'modelopt NVFP4'"),
        ({"quantization_config": {"load_in_4bit": True}}, "bitsandbytes"),
        ({"quantization": {"bits": 4}, "quantization_config": {"bits": 4}}, "MLX"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "256"}, "hidden_size should be an integer"),
        ({"hidden_size": True}, "hidden_size should be an integer"),
        ({"vocab_size": 0}, "vocab_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "cannot share 3 KV heads"),
        ({"linear_num_key_heads": 3}, "cannot share 3 key heads"),
        ({"linear_key_head_dim": 1 << 20}, "GDN head size"),
        ({"head_dim": 12}, "rotary size"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
    ],
)
def test_a_config_that_would_compute_wrongly_is_refused_by_name(tmp_path, config, message):
    (tmp_path / "config.json").write_bytes((TINY / "config.json").read_bytes())
    edit_json(tmp_path / "config.json", config)
    with pytest.raises(ModelError, match=message):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"model.layers.0.self_attn.q_proj.bias": np.ones(64, np.float32)}, r"q_proj\.bias is not supported"),
        ({"model.layers.0.self_attn.q_norm.weight": np.ones(16, np.float32)}, r"q_norm\.weight is not supported"),
        ({"model.layers.0.self_attn.qkv_proj.weight": np.ones((128, 64), np.float32)}, r"qkv_proj\.weight is not"),
        ({"lm_head.weight": np.ones((4, 4), np.int8)}, "has type I8"),
        ({"lm_head.weight": np.ones((2, 2, 2, 2), np.float32)}, r"shape \[2, 2, 2, 2\]"),
        ({"lm_head.weight": np.ones((0, 2), np.float32)}, r"shape \[0, 2\]"),
        ({"norm.weight": np.ones(HIDDEN, np.float32)}, "twice"),
    ],
)
def test_safetensors_that_would_compute_wrongly_are_refused_by_name(tmp_path, tensors, message):
    with pytest.raises(ModelError, match=message):
        open_checkpoint(write_llama_folder(tmp_path, tensors=tensors))


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "gemma3"}, {}, "architecture 'gemma3'"),
        ({"llama.expert_count": 8}, {}, "expert_count"),
        ({"llama.attention.sliding_window": 512}, {}, "sliding_window"),
        ({"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0}, {}, "yarn .* in a llama model"),
        ({"general.architecture": "clip"}, {}, "only a vision projector"),
        ({"llama.attention.head_count_kv": [2, 4]}, {}, r"head_count_kv should be the same .* not \[2, 4\]"),
        ({"llama.rope.dimension_count": 32}, {}, "rotary size"),
        ({"split.count": 3}, {}, "one of 3 parts, so its name should end"),
        ({"tokenizer.ggml.model": "llama"}, {}, "SentencePiece"),
        ({"tokenizer.ggml.pre": "tekken"}, {}, "pre-tokenizer 'tekken'"),
        ({"tokenizer.ggml.eos_token_id": 999}, {}, "eos_token_id"),
        ({}, {"blk.0.attn_q.bias": np.ones(64, np.float32)}, r"attn_q\.bias is not supported"),
        ({}, {"blk.1.attn_norm.weight": np.ones(64, np.float32)}, r"blk\.1\.attn_norm"),
        ({}, {"blk.0.attn_q.weight": np.ones((60, 64), np.float32)}, "not whole heads"),
        ({}, {"blk.0.attn_qkv.weight": np.ones((64, 64), np.float32)}, "not 128 rows"),
        ({}, {"rope_freqs.weight": np.ones(5, np.float32)}, "8 positive numbers"),
        ({}, {"output.weight": (np.ones((4, 18), np.uint8), gguf.GGMLQuantizationType.Q1_0)}, "Q1_0.*Download"),
    ],
)
def test_a_gguf_that_would_compute_wrongly_is_refused_by_name(tmp_path, metadata, tensors, message):
    with pytest.raises(ModelError, match=message):
        open_checkpoint(write_llama_gguf(tmp_path / "m.gguf", metadata, tensors))


@pytest.mark.parametrize(
    "change",
    [lambda path: os.truncate(path, 9000), lambda path: os.utime(path, (1, 1)), os.unlink],
    ids=["cut", "rewritten", "removed"],
)
def test_a_file_that_changes_after_opening_is_not_read(tmp_path, change):
    path = write_llama_gguf(tmp_path / "m.gguf")
    tensor = open_checkpoint(path).tensors["lm_head"]
    change(path)
    with pytest.raises(ModelError, match=r"m\.gguf"):
        tensor.read(0, tensor.rows)


def test_a_model_opened_by_a_relative_path_survives_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(TINY)
    checkpoint = open_checkpoint(".")
    monkeypatch.chdir(tmp_path)
    assert checkpoint.name == "tiny-hybrid"
    assert checkpoint.tensors["norm"].array().shape == (256,)
    assert checkpoint.load_tokenizer().encode("<think>") == [769]


@pytest.mark.parametrize(
    "name", ["", "modle", "./modle", "models/a.gguf", "a/b/c", "/no/such", "~nobody-here/x", "a\0b"]
)
def test_a_mistyped_path_is_called_one(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModelError, match="there is no file or folder"):
        open_checkpoint(name)


def test_the_wrong_kind_of_path_is_explained(tmp_path):
    with pytest.raises(ModelError, match=r"no config\.json"):
        open_checkpoint(tmp_path)
    write_llama_gguf(tmp_path / "m.gguf")
    with pytest.raises(ModelError, match=r"Name one of them: m\.gguf"):
        open_checkpoint(tmp_path)
    with pytest.raises(ModelError, match="not a GGUF file"):
        open_checkpoint(TINY / "model.safetensors")
    (write_llama_folder(tmp_path) / "tokenizer.json").unlink()
    with pytest.raises(ModelError, match=r"no tokenizer\.json"):
        open_checkpoint(tmp_path)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ModelError, match="Git LFS pointer"):
        open_checkpoint(tmp_path)


def test_opening_a_local_model_imports_nothing_slow_and_leaks_no_file():
    script = f"""
import json, sys
from deltaloom.formats.checkpoint import open_checkpoint
for checkpoint in (open_checkpoint("demo"), open_checkpoint({str(TINY)!r}, quant="q8")):
    checkpoint.load_tokenizer().encode("Hello")
    checkpoint.tensors["embed_tokens"].read(0, 1)
print(json.dumps(list(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-X", "dev", "-c", script], capture_output=True, text=True, check=True)
    assert not {"gguf", "huggingface_hub", "ml_dtypes", "numba"} & set(json.loads(result.stdout))
    assert not result.stderr
