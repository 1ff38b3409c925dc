import json

import numpy as np
import pytest

from deltaloom.errors import ModelError
from deltaloom.formats.bare_config import read_bare_config
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.formats.dtypes import Q8_0
from deltaloom.formats.hf.config import load_config, read_config
from deltaloom.formats.hf.model import read_network
from tests.models import seeded

MODEL, BLOCK = "qwen3_5_moe", (24, 48)  # It divides few of the sizes, so blocks at the edges are partial.
CONFIG = {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": BLOCK}}
Q_PROJ = "model.language_model.layers.1.self_attn.q_proj.weight"


def widened(codes):
    """An E4M3 number's fields, moved into a float16's, give 2^-8 of its value."""
    codes = codes.astype(np.uint16)
    return (codes >> 7 << 15 | (codes & 127) << 7).view(np.float16).astype(np.float32) * 256


def fp8_weights():
    """Codes and scales for the matrices that Qwen converts, and the floats that they stand for."""
    rng, stored, floats = np.random.default_rng(0), {}, {}
    for name, values in seeded.weights(MODEL).items():
        if name.removesuffix(".weight").endswith(("_proj", "qkv", "_z")):
            *stack, rows, width = values.shape
            codes = rng.choice(np.r_[0:127, 128:255].astype(np.uint8), values.shape)
            scales = rng.uniform(5e-4, 1e-3, (*stack, -(-rows // BLOCK[0]), -(-width // BLOCK[1]))).astype(np.float32)
            stored |= {name: codes, f"{name}_scale_inv": scales}
            floats[name] = widened(codes) * scales.repeat(BLOCK[0], -2).repeat(BLOCK[1], -1)[..., :rows, :width]
    return stored, floats


def write_fp8(folder, config=CONFIG, changes=None):
    """NumPy has no FP8, so the codes are saved as bytes and their type is renamed."""
    path = seeded.write_folder(folder, MODEL, config, fp8_weights()[0] | (changes or {})) / "model.safetensors"
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.dumps(json.loads(content[8:end])).replace('"U8"', '"F8_E4M3"').encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + content[end:])
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    floats = seeded.write_folder(tmp_path_factory.mktemp("floats"), MODEL, tensors=fp8_weights()[1])
    return write_fp8(tmp_path_factory.mktemp("fp8")), floats


def test_fused_and_separate_matrices_decode_exactly_from_any_row(folders):
    fp8, expected = folders[0], open_checkpoint(folders[1]).tensors
    _, tensors = read_network(fp8, read_config(load_config(fp8 / "config.json")), fp8_as_floats=True)
    assert tensors.keys() == expected.keys()
    for name, tensor in tensors.items():
        for start in 0, tensor.rows // 3, tensor.rows:
            np.testing.assert_array_equal(tensor.floats(start, tensor.rows), expected[name].floats(start, tensor.rows))


def test_fp8_loads_as_q8_0_as_its_bare_config_says(folders):
    tensors, floats = open_checkpoint(folders[0]).tensors, open_checkpoint(folders[1], quant="q8").tensors
    bare = read_bare_config(folders[0] / "config.json")[1]
    assert {name: each.dtype for name, each in tensors.items()} == {name: each.dtype for name, each in bare.items()}
    name = "layers.0.mlp.experts.up_proj"
    assert tensors[name].dtype == Q8_0
    np.testing.assert_array_equal(tensors[name].array(), floats[name].array())


def test_quant_applies_to_the_decoded_weights(folders):
    tensors, expected = (open_checkpoint(folder, quant="q4").tensors for folder in folders)
    for name in "layers.1.self_attn.o_proj", "layers.2.mlp.experts.down_proj":
        np.testing.assert_array_equal(tensors[name].read(0, 128), expected[name].read(0, 128))


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        ({}, {}, "is FP8, so it needs"),
        (CONFIG, {f"{Q_PROJ}_scale_inv": None}, r"q_proj\.weight is FP8, so it needs"),
        (CONFIG, {f"{Q_PROJ}_scale_inv": np.ones((3, 22), np.float32)}, r"need \[22, 3\]"),
        (CONFIG, {Q_PROJ: np.ones((512, 128), np.float32)}, "scale_inv is not supported"),
    ],
)
def test_scales_that_do_not_fit_are_refused_by_name(tmp_path, config, changes, message):
    with pytest.raises(ModelError, match=message):
        open_checkpoint(write_fp8(tmp_path, config, changes))
