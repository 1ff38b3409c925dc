"""Real models' configs and tensor listings, over files that hold only a header and a hole."""

import ast
import json
import math
import os
import shutil

import gguf
import numpy as np
import pytest

from deltaloom.errors import ModelError
from deltaloom.formats import gguf_model, hf_config
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.formats.fields import Fields
from deltaloom.formats.gguf_file import GgufFile, TensorEntry
from deltaloom.formats.stored import WeightFile
from deltaloom.formats.strings import StringArray
from tests.formats.files import SHARED, TINY, needs_shared

pytestmark = needs_shared


def config(model):
    return Fields.load(SHARED / "configs" / f"{model}.json")


def listing(name):
    rows = (line.split("\t") for line in (SHARED / "tensors" / f"{name}.tsv").read_text().splitlines())
    return [
        (tensor, tuple(np.atleast_1d(ast.literal_eval(shape)).tolist()), kind.upper()) for tensor, shape, kind in rows
    ]


def assert_complete(spec, tensors):
    gdn, attention, hidden = spec.gdn, spec.attention, spec.hidden
    values, queries = gdn.value_heads * gdn.value_dim, attention.heads * attention.head_dim
    channels = 2 * gdn.key_heads * gdn.key_dim + values
    assert tensors["embed_tokens"].shape == (spec.vocab, hidden)
    assert tensors["layers.0.linear_attn.conv1d"].shape == (channels, gdn.conv_taps)
    assert tensors["layers.0.linear_attn.out_proj"].shape == (hidden, values)
    assert tensors["layers.3.self_attn.q_proj"].shape == (2 * queries, hidden)
    assert tensors["rope_frequencies"].shape == (32,)
    trunk = 14 * spec.layers.count("gdn") + 11 * spec.layers.count("attention") + 4 - spec.tied_head
    assert len(tensors) == trunk + 15 * spec.mtp


@pytest.mark.parametrize(
    ("size", "layers", "value_heads", "tied"),
    [("0.8B", 24, 16, True), ("2B", 24, 16, True), ("4B", 32, 32, True), ("9B", 32, 32, False), ("27B", 64, 48, False)],
)
def test_dense_configs_give_their_shapes(size, layers, value_heads, tied):
    spec = hf_config.read_config(config(f"Qwen3.5-{size}")).spec
    assert spec.layers == ("gdn", "gdn", "gdn", "attention") * (layers // 4)
    assert (spec.gdn.value_heads, spec.tied_head, spec.attention.rotary_dim) == (value_heads, tied, 64)


@pytest.mark.parametrize(("model", "kind"), [("Qwen3.6-35B-A3B", "qwen3_5_moe"), ("Qwen3-Next-80B-A3B", "qwen3_next")])
def test_other_members_of_the_family_are_refused_by_name(model, kind):
    with pytest.raises(ModelError, match=kind):
        hf_config.read_config(config(model))


def test_a_real_safetensors_listing_loads_with_its_mtp_head_and_without_its_vision_tower(tmp_path):
    header, end = {}, 0
    for name, shape, kind in listing("safetensors.Qwen3.5-0.8B"):
        start, end = end, end + math.prod(shape) * (4 if kind == "F32" else 2)
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    (tmp_path / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(tmp_path / "model.safetensors", 8 + len(text) + end)
    shutil.copy(SHARED / "configs" / "Qwen3.5-0.8B.json", tmp_path / "config.json")
    shutil.copy(SHARED / "templates" / "generation_config.Qwen3.6-27B.json", tmp_path / "generation_config.json")
    shutil.copy(TINY / "tokenizer.json", tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    assert_complete(checkpoint.spec, checkpoint.tensors)
    assert checkpoint.spec.mtp
    assert checkpoint.sampling == {"temperature": 1.0, "top_k": 20, "top_p": 0.95}


@pytest.mark.parametrize("model", ["Qwen3.5-0.8B", "Qwen3.5-4B", "Qwen3.5-9B", "Qwen3.8-27B"])
def test_a_real_gguf_listing_loads(tmp_path, model):
    expected = hf_config.read_config(config(model.replace("3.8", "3.5"))).spec
    entries = {
        name: TensorEntry(gguf.GGMLQuantizationType[kind].value, shape[::-1], 0)
        for name, shape, kind in listing(f"gguf-bf16.{model}")
    }
    blocks = len({name.split(".")[1] for name in entries if name.startswith("blk.")})
    settings = {
        "vocab_size": expected.vocab,
        "block_count": blocks,
        "nextn_predict_layers": blocks - len(expected.layers),
        "context_length": expected.max_context,
        "embedding_length": expected.hidden,
        "feed_forward_length": expected.intermediate,
        "attention.head_count": expected.attention.heads,
        "attention.head_count_kv": expected.attention.kv_heads,
        "attention.key_length": 256,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": 64,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": expected.gdn.value_heads,
        "ssm.inner_size": expected.gdn.value_heads * 128,
    }
    metadata = {f"qwen35.{key}": value for key, value in settings.items()}
    metadata |= {"general.architecture": "qwen35", "tokenizer.ggml.tokens": StringArray.of([])}
    file = GgufFile(WeightFile(tmp_path, 1 << 40, 0), Fields(tmp_path, metadata), entries, 0)
    spec, tensors = gguf_model.read_network(file)
    assert (spec.layers, spec.tied_head, spec.mtp) == (expected.layers, expected.tied_head, blocks > len(spec.layers))
    assert_complete(spec, tensors)
