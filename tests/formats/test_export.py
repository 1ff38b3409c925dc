"""A written checkpoint has the source's names and forms, and reads back as what was put in."""

import json
import tracemalloc

import numpy as np
import pytest
from safetensors import deserialize
from safetensors.numpy import load_file, save_file

from deltaloom.errors import ModelError
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.formats.hf.export import check_exportable, write_checkpoint
from deltaloom.formats.tensor import Tensor
from tests.formats.adapters import shaken
from tests.formats.files import TINY, copy_tiny, edit_json, llama_weights, write_llama_folder
from tests.models import seeded

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def stored(folder):
    return {name: info for path in folder.glob("*.safetensors") for name, info in deserialize(path.read_bytes())}


@pytest.mark.parametrize("model", seeded.CONFIGS)
def test_putting_back_every_tensor_gives_the_source(tmp_path, out, model):
    source = seeded.write_folder(tmp_path / model, model)
    write_checkpoint(out, source, open_checkpoint(source).tensors, keep_types=False)
    written, expected = load_file(out / "model.safetensors"), seeded.weights(model)
    assert written.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(written[name], values, rtol=0, atol=5e-7, err_msg=name, strict=True)


@pytest.mark.parametrize("model", ["qwen3_5_moe", "qwen3_next-yarn"])
@pytest.mark.parametrize("parity", [0, 1])
def test_changed_tensors_read_back_beside_the_unchanged_parts_of_what_they_are_fused_with(tmp_path, out, model, parity):
    source = open_checkpoint(folder := seeded.write_folder(tmp_path / model, model))
    changed = dict(list(shaken(source).items())[parity::2])
    write_checkpoint(out, folder, changed, keep_types=False)
    again = open_checkpoint(out)
    assert again.spec == source.spec and again.spec.mtp
    for name, tensor in {**source.tensors, **changed}.items():
        np.testing.assert_allclose(again.tensors[name].array(), tensor.array(), rtol=1e-6, atol=1e-7, err_msg=name)


def test_what_is_unchanged_keeps_its_bytes_and_the_rest_is_not_rounded(tmp_path, out):
    source = copy_tiny(tmp_path)
    edit_json(source / "config.json", {"torch_dtype": "bfloat16"})
    for name in "LICENSE", "README.md", "pytorch_model.bin", "adapter_config.json", "preprocessor_config.json":
        (source / name).write_text("{}")
    values = np.random.default_rng(0).standard_normal((256, 512), np.float32)
    write_checkpoint(out, source, {"layers.0.mlp.down_proj": Tensor.of("new", values)}, keep_types=False)
    new = {"dtype": "F32", "shape": [256, 512], "data": values.tobytes()}
    assert stored(out) == stored(TINY) | {"model.layers.0.mlp.down_proj.weight": new}
    config = json.loads((source / "config.json").read_text()) | {"dtype": "float32", "torch_dtype": "float32"}
    assert json.loads((out / "config.json").read_text()) == config
    left = {path.name for path in source.iterdir()} - {path.name for path in out.iterdir()}
    assert left == {"README.md", "pytorch_model.bin", "adapter_config.json", "expected.json"}


def test_bfloat16_rounds_to_nearest_and_ties_to_even(out):
    name, step = "layers.0.linear_attn.dt_bias", 2**-7
    given = 1 + step * np.array([0.49, 0.5, 0.51, 1.5, 2.5, 127.5, -256.5, -257.5])
    write_checkpoint(out, TINY, {name: Tensor.of(name, given)}, keep_types=True)
    rounded = open_checkpoint(out).tensors[name].array()
    assert ((rounded - 1) / step).tolist() == [0, 0, 1, 2, 2, 128, -256, -258]
    assert (out / "config.json").read_bytes() == (TINY / "config.json").read_bytes()


def test_shards_a_vision_tower_and_a_tied_head_that_is_stored_twice_are_kept(tmp_path, out):
    source, weights = write_llama_folder(tmp_path / "llama", {"tie_word_embeddings": True}), llama_weights()
    (source / "model.safetensors").unlink()
    table = weights["model.embed_tokens.weight"] = weights["model.embed_tokens.weight"].astype(np.float16)
    del weights["lm_head.weight"]
    tower = {"model.visual.patches": np.ones((3, 1, 1, 1, 1), np.uint8), "model.visual.count": np.array(7)}
    shards = {"one.safetensors": weights, "two.safetensors": {"lm_head.weight": table} | tower}
    for name, tensors in shards.items():
        save_file(tensors, source / name)
    files = {key: name for name, tensors in shards.items() for key in tensors}
    edit_json(source / "model.safetensors.index.json", {"weight_map": files})

    write_checkpoint(out, source, {"embed_tokens": Tensor.of("new", table * 2)}, keep_types=True)
    weights["model.embed_tokens.weight"] = shards["two.safetensors"]["lm_head.weight"] = table * 2
    np.testing.assert_equal({name: load_file(out / name) for name in shards}, shards)
    size = sum(len(info["data"]) for info in stored(source).values())
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index == {"metadata": {"total_size": size}, "weight_map": files}
    assert open_checkpoint(out).spec.tied_head


def test_memory_does_not_grow_with_a_tensor(tmp_path, out):
    table = np.ones((1 << 17, 64), np.float32)
    tables = {"model.embed_tokens.weight": table, "lm_head.weight": table}
    source = write_llama_folder(tmp_path / "llama", {"vocab_size": len(table)}, tables)
    changed = {"lm_head": open_checkpoint(source).tensors["lm_head"]}
    tracemalloc.start()
    write_checkpoint(out, source, changed, keep_types=True)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < table.nbytes / 3


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("norm", np.full(256, np.nan), "model.norm.weight would hold NaN"),
        ("norm", np.full(256, 3.4e38), "too large for BF16"),
        ("layers.0.linear_attn.decay_rate", np.ones(8), "A_log would hold NaN"),
        ("norm", np.ones(8), "no tensor norm of shape"),
        ("lm_head", np.ones((832, 256)), "no tensor lm_head"),
    ],
)
def test_what_cannot_be_stored_is_refused(out, name, values, message):
    with pytest.raises(ModelError, match=message):
        write_checkpoint(out, TINY, {name: Tensor.of(name, values)}, keep_types=True)


def test_only_float_safetensors_can_be_copied(tmp_path):
    fp8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    check_exportable(TINY)
    with pytest.raises(ModelError, match="FP8"):
        check_exportable(write_llama_folder(tmp_path, fp8))
    with pytest.raises(ModelError, match="GGUF"):
        check_exportable("demo")
