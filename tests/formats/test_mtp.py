import gguf
import numpy as np
import pytest
from safetensors import deserialize
from safetensors.numpy import save_file

from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.formats.dtypes import F32, Q4_K
from deltaloom.formats.locate import locate
from tests.formats.files import TINY, changed, copy_tiny, read_whole_gguf, write_gguf

TABLE = np.random.default_rng(0).standard_normal((832, 256), np.float32)


def tiny_weights():
    """The file's bfloat16 values, widened."""
    return {
        name: (np.frombuffer(stored["data"], np.uint16).astype(np.uint32) << 16)
        .view(np.float32)
        .reshape(stored["shape"])
        for name, stored in deserialize((TINY / "model.safetensors").read_bytes())
    }


def head_of(checkpoint):
    return {name.removeprefix("layers.4."): t for name, t in checkpoint.tensors.items() if name.startswith("layers.4.")}


def open_gguf(folder, changes, metadata=None):
    original, tensors = read_whole_gguf(locate("demo")[1])
    return open_checkpoint(write_gguf(folder / "m.gguf", changed(original, metadata), changed(tensors, changes)))


def open_folder(folder, changes):
    file = copy_tiny(folder) / "model.safetensors"
    save_file(changed(tiny_weights(), changes), file)
    return open_checkpoint(file.parent)


@pytest.mark.parametrize("model", ["demo", TINY])
def test_the_head_is_the_layer_after_the_last_and_its_norms_are_plain_multipliers(model):
    checkpoint, stored = open_checkpoint(model), tiny_weights()
    head = head_of(checkpoint)
    assert (checkpoint.spec.mtp, len(checkpoint.spec.layers), len(head)) == (True, 4, 15)
    renamed = {"mtp.embedding_norm": "mtp.pre_fc_norm_embedding", "mtp.hidden_norm": "mtp.pre_fc_norm_hidden"}
    for name, tensor in head.items():
        origin = renamed.get(name, name) if name.startswith("mtp.") else f"mtp.layers.0.{name}"
        expected = stored[f"{origin}.weight"] + name.endswith("norm")
        tolerance = 1e-6 if name.endswith("norm") else 0.005 * np.abs(expected).max()
        np.testing.assert_allclose(tensor.array(), expected, rtol=0, atol=tolerance, err_msg=name)


def test_quant_covers_the_heads_matrices():
    head = head_of(open_checkpoint(TINY, quant="q4"))
    assert head["mtp.fc"].dtype == Q4_K
    assert all((tensor.dtype == F32) == name.endswith("norm") for name, tensor in head.items())


def test_a_head_may_have_its_own_embedding_and_output_tables(tmp_path):
    own = {"blk.4.nextn.embed_tokens.weight": TABLE, "blk.4.nextn.shared_head_head.weight": -TABLE}
    head = head_of(open_gguf(tmp_path, own))
    np.testing.assert_array_equal(head["mtp.embed_tokens"].array(), TABLE)
    np.testing.assert_array_equal(head["mtp.lm_head"].array(), -TABLE)


def test_a_head_without_a_last_norm_uses_the_trunks(tmp_path):
    checkpoint = open_gguf(tmp_path, {"blk.4.nextn.shared_head_norm.weight": None})
    np.testing.assert_array_equal(head_of(checkpoint)["mtp.norm"].array(), checkpoint.tensors["norm"].array())


def test_only_the_first_of_several_blocks_is_the_head(tmp_path):
    counts = {"qwen35.block_count": 6, "qwen35.nextn_predict_layers": 2, "qwen35.attention.recurrent_layers": None}
    for checkpoint in (
        open_gguf(tmp_path, {"blk.5.attn_norm.weight": TABLE[0]}, counts),
        open_folder(tmp_path, {"mtp.layers.1.input_layernorm.weight": TABLE[0]}),
    ):
        assert checkpoint.tensors.keys() == open_checkpoint("demo").tensors.keys()


def test_a_model_that_declares_a_head_and_has_none_loads_quietly(tmp_path, caplog):
    packed = [name for name in read_whole_gguf(locate("demo")[1])[1] if name.startswith("blk.4.")]
    plain = [name for name in tiny_weights() if name.startswith("mtp.")]
    for checkpoint in open_gguf(tmp_path, dict.fromkeys(packed)), open_folder(tmp_path, dict.fromkeys(plain)):
        assert (checkpoint.spec.mtp, head_of(checkpoint), caplog.text) == (False, {}, "")


@pytest.mark.parametrize(
    ("open_changed", "changes", "cause"),
    [
        (open_gguf, {"blk.4.nextn.enorm.weight": None}, "has no mtp.embedding_norm"),
        (open_gguf, {"blk.4.nextn.eh_proj.weight": TABLE}, "needs [256, 512]"),
        (open_gguf, {"blk.4.attn_q.bias": TABLE[0]}, "blk.4.attn_q.bias is not supported"),
        (
            open_gguf,
            {"blk.4.attn_k.weight": (np.zeros((256, 36), np.uint8), gguf.GGMLQuantizationType.Q1_0)},
            "has type Q1_0",
        ),
        (open_folder, {"mtp.fc.weight": None}, "has no mtp.fc"),
        (open_folder, {"mtp.fc.weight": np.zeros((256, 512), np.int8)}, "has type I8"),
        (open_folder, {"mtp.fc.bias": TABLE[0]}, "mtp.fc.bias is not supported"),
    ],
)
def test_a_bad_head_is_left_out_with_a_warning(tmp_path, caplog, open_changed, changes, cause):
    checkpoint = open_changed(tmp_path, changes)
    assert (checkpoint.spec.mtp, head_of(checkpoint)) == (False, {})
    assert "runs without its MTP head" in caplog.text
    assert cause in caplog.text
