"""Real models' configs and tensor listings, over files that hold only a header and a hole."""

import ast
import json
import math
import os
import re
import shutil

import gguf
import numpy as np
import pytest

from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.formats.fields import Fields
from deltaloom.formats.hf import config as hf_config
from deltaloom.models.decoder import build_plan
from deltaloom.plan.buffers import Role
from deltaloom.plan.inputs import Capacity
from deltaloom.report.plan import report_plan
from tests.formats.files import LLAMA_METADATA, SHARED, TINY, needs_shared

pytestmark = needs_shared

VISION = re.compile(r"model\.visual\.")


def config_path(model):
    return SHARED / "configs" / f"{model.replace('3.8', '3.5')}.json"


def listing(name):
    rows = (line.split("\t") for line in (SHARED / "tensors" / f"{name}.tsv").read_text().splitlines())
    return [
        (tensor, tuple(np.atleast_1d(ast.literal_eval(shape)).tolist()), kind.upper()) for tensor, shape, kind in rows
    ]


def nbytes(shape, kind):
    return math.prod(shape) * (4 if kind == "F32" else 2)


def write_hollow_folder(folder, model, tensors):
    header, end = {}, 0
    for name, shape, kind in tensors:
        start, end = end, end + nbytes(shape, kind)
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(folder / "model.safetensors", 8 + len(text) + end)
    shutil.copy(config_path(model), folder / "config.json")
    shutil.copy(TINY / "tokenizer.json", folder)
    return folder


def write_hollow_gguf(folder, model, tensors):
    spec = hf_config.read_config(Fields.load(config_path(model))).spec
    blocks = len({name.split(".")[1] for name, _, _ in tensors if name.startswith("blk.")})
    settings = {
        "vocab_size": spec.vocab,
        "block_count": blocks,
        "nextn_predict_layers": blocks - len(spec.layers),
        "context_length": spec.max_context,
        "embedding_length": spec.hidden,
        "expert_shared_feed_forward_length" if spec.moe else "feed_forward_length": spec.intermediate,
        "attention.head_count": spec.attention.heads,
        "attention.head_count_kv": spec.attention.kv_heads,
        "attention.key_length": 256,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": 64,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": spec.gdn.value_heads,
        "ssm.inner_size": spec.gdn.value_heads * 128,
    }
    if spec.moe:
        settings |= {"expert_count": 256, "expert_used_count": 8, "expert_feed_forward_length": 512}
    metadata = {f"{spec.architecture}.{key}": value for key, value in settings.items()}
    metadata |= {key: value for key, value in LLAMA_METADATA.items() if key.startswith("tokenizer.")}
    writer = gguf.GGUFWriter(path := folder / "m.gguf", spec.architecture)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, shape, kind in tensors:
        writer.add_tensor_info(name, shape[::-1], np.float32, nbytes(shape, kind), gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + 32 + sum(nbytes(shape, kind) + 32 for _, shape, kind in tensors))
    return path


@pytest.mark.parametrize(
    ("size", "layers", "value_heads", "tied"),
    [("0.8B", 24, 16, True), ("2B", 24, 16, True), ("4B", 32, 32, True), ("9B", 32, 32, False), ("27B", 64, 48, False)],
)
def test_dense_configs_give_their_shapes(size, layers, value_heads, tied):
    spec = hf_config.read_config(Fields.load(config_path(f"Qwen3.5-{size}"))).spec
    assert spec.layers == ("gdn", "gdn", "gdn", "attention") * (layers // 4)
    assert (spec.gdn.value_heads, spec.tied_head, spec.attention.rotary_dim) == (value_heads, tied, 64)


@pytest.mark.parametrize("path", sorted(SHARED.glob("configs/*.json")), ids=lambda path: path.stem)
def test_every_config_can_be_planned_and_has_about_the_weights_that_its_name_says(path):
    report = report_plan(str(path), {"memory": 1 << 40, "context": 1024, "device": "reference"})
    plan = report.fitted.plan
    weights = sum(math.prod(each.extents(plan.sizes)) for each in plan.used.values() if each.role is Role.WEIGHT)
    assert weights == pytest.approx(1e9 * float(re.search(r"-([0-9.]+)B", path.stem)[1]), rel=0.1)


@pytest.mark.parametrize("name", sorted(path.stem for path in SHARED.glob("tensors/*.tsv")))
def test_every_listed_tensor_but_the_vision_towers_is_bound_by_the_plan_in_its_full_size(tmp_path, name):
    container, model = name.split(".", 1)
    write = write_hollow_folder if container == "safetensors" else write_hollow_gguf
    checkpoint = open_checkpoint(write(tmp_path, model, listing(name)))
    capacity = Capacity(context=1024, slots=1, pages=16, rows=64, depth=1, shortlist=1024)
    plan = build_plan(checkpoint.spec, checkpoint.tensors, capacity)
    bound = {}
    for tensor in (checkpoint.tensors[key] for key, each in plan.used.items() if each.role is Role.WEIGHT):
        bound[tensor.origin] = bound.get(tensor.origin, 0) + math.prod(tensor.shape)
    del bound["rope_frequencies"]
    assert bound == {tensor: math.prod(shape) for tensor, shape, _ in listing(name) if not VISION.match(tensor)}


def test_a_published_generation_config_gives_the_sampling_defaults():
    generation = Fields.load(SHARED / "templates" / "generation_config.Qwen3.6-27B.json")
    assert hf_config.read_sampling(generation) == {"temperature": 1.0, "top_k": 20, "top_p": 0.95}
