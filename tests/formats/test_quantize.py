import gguf
import numpy as np
import pytest

from deltaloom.errors import ModelError, OptionError
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.formats.dtypes import F32, Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0
from deltaloom.formats.quantize import quantize
from deltaloom.formats.tensor import Tensor
from tests.formats.files import TINY, write_llama_folder
from tests.models import seeded

pytestmark = pytest.mark.filterwarnings("error")

# The RMS error that ggml's own quantisers leave on unit normal weights.
GGML_ERROR = {Q8_0: 0.00535, Q4_0: 0.0859, Q5_0: 0.0427, Q4_K: 0.0713, Q5_K: 0.0361, Q6_K: 0.0177}
each_type = pytest.mark.parametrize("dtype", GGML_ERROR, ids=str)


def normal(rows, width=512):
    return np.random.default_rng(0).standard_normal((rows, width), np.float32)


def round_trip(values, dtype):
    stored = quantize(Tensor.of("w", values), dtype).read(0, len(values))
    return gguf.dequantize(stored, gguf.GGMLQuantizationType[dtype.name])


@each_type
@pytest.mark.parametrize("size", [1.0, 0.02])
def test_the_error_is_no_worse_than_ggmls(dtype, size):
    values = normal(300) * size
    assert np.sqrt(np.mean((round_trip(values, dtype) - values) ** 2)) < 1.01 * GGML_ERROR[dtype] * size


@each_type
def test_rows_encode_alike_however_they_are_read(dtype):
    tensor = quantize(Tensor.of("w", normal(300)), dtype)
    whole = tensor.read(0, 300)
    assert whole.shape == (300, tensor.row_bytes)
    for start, stop in [(0, 1), (7, 290), (299, 300), (5, 5)]:
        np.testing.assert_array_equal(tensor.read(start, stop), whole[start:stop], strict=True)


@each_type
def test_degenerate_rows_survive(dtype):
    values = normal(8, 256)
    values[0], values[1], values[2], values[3] = 0, 3, -3, 1e-40
    values[4], values[5] = 10 + values[4] / 10, -10 + values[5] / 10
    values[6, 1:], values[7, :128] = 0, 0
    error = np.abs(round_trip(values, dtype) - values).max(axis=1)
    assert (error <= np.abs(values).max(axis=1) / 7 + 1e-30).all()


@each_type
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e12, 1e38])
def test_a_weight_that_no_block_can_hold_is_named(dtype, value):
    values = normal(2)
    values[1, 5] = value
    with pytest.raises(ModelError, match="tensor w holds NaN, or values too large"):
        round_trip(values, dtype)


def test_only_float_rows_of_whole_blocks_can_be_quantised():
    with pytest.raises(ModelError, match="rows of 96"):
        quantize(Tensor.of("w", normal(2, 96)), Q4_K)
    with pytest.raises(ModelError, match="only float"):
        quantize(quantize(Tensor.of("w", normal(2)), Q8_0), Q4_K)


@pytest.mark.parametrize(
    ("quant", "bulk", "sensitive"), [("q8", Q8_0, Q8_0), ("q6", Q6_K, Q6_K), ("q4", Q4_K, Q6_K)], ids=str
)
def test_each_setting_gives_sensitive_tensors_more_bits(quant, bulk, sensitive):
    tensors = open_checkpoint(TINY, quant=quant).tensors
    expected = {
        "embed_tokens": sensitive,
        "layers.0.mlp.up_proj": bulk,
        "layers.0.mlp.down_proj": bulk,
        "layers.3.mlp.down_proj": sensitive,
        "layers.3.self_attn.v_proj": sensitive,
        "layers.0.linear_attn.in_proj_a": Q8_0,
        "layers.0.linear_attn.conv1d": F32,
        "norm": F32,
    }
    assert {name: tensors[name].dtype for name in expected} == expected


def test_narrow_matrices_take_smaller_blocks_or_stay_float(tmp_path):
    folder = write_llama_folder(tmp_path, tensors={"model.layers.0.mlp.down_proj.weight": normal(64, 72)})
    tensors = open_checkpoint(folder, quant="q4").tensors
    assert [tensors[name].dtype for name in ("embed_tokens", "lm_head", "layers.0.mlp.down_proj")] == [Q5_0, Q8_0, F32]


def test_routers_stay_float_while_their_experts_are_quantised(tmp_path):
    tensors = open_checkpoint(seeded.write_folder(tmp_path, "qwen3_5_moe"), quant="q8").tensors
    for layer in range(3):  # The last is the MTP head.
        names = "router", "shared_gate", "gate_proj", "experts.gate_proj"
        assert [tensors[f"layers.{layer}.mlp.{name}"].dtype for name in names] == [F32, F32, Q8_0, Q8_0]


def test_a_quantised_file_is_left_alone_and_says_so(caplog):
    assert {tensor.dtype for tensor in open_checkpoint("demo", quant="q4").tensors.values()} == {Q8_0, F32}
    assert "quantised already" in caplog.text


def test_an_unknown_setting_is_refused():
    with pytest.raises(OptionError, match="q8, q6, q4"):
        open_checkpoint("demo", quant="q3")
