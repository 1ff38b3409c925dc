import tracemalloc
from contextlib import suppress

import gguf
import numpy as np
import pytest

from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.formats.codebooks import CODEBOOKS
from deltaloom.formats.dtypes import IQ2_S, Q8_0, TENSOR_TYPES, TQ1_0, TQ2_0, WEIGHT_TYPES
from tests.formats.files import write_llama_gguf

pytestmark = pytest.mark.filterwarnings("error")

EXACT = [*CODEBOOKS, TQ1_0, TQ2_0]
ROUNDED = [dtype for dtype in TENSOR_TYPES.values() if dtype not in (*WEIGHT_TYPES, *EXACT)]


def opened(folder, dtype, rows=300):
    """A matrix of seeded blocks as it loads from a file, and as the gguf package decodes it."""
    kind = gguf.GGMLQuantizationType[dtype.name]
    blocks = np.random.default_rng(0).integers(256, size=(rows * 512 // dtype.block, dtype.block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        blocks[~np.isfinite(gguf.dequantize(blocks, kind)).all(axis=1)] = 0
    stored = blocks.reshape(rows, -1)
    stored[0] = 0
    path = write_llama_gguf(folder / "m.gguf", {}, {"output.weight": (stored, kind)})
    return open_checkpoint(path).tensors["lm_head"], gguf.dequantize(stored, kind)


def test_every_type_that_the_gguf_package_decodes_is_known_by_its_number_and_size():
    decodable = {}
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        with suppress(NotImplementedError):
            gguf.dequantize(np.zeros((1, sizes[1]), np.uint8), kind)
            decodable[kind.value] = kind.name, *sizes
    # A type with a layout may be newer than the package.
    declared = {code: dtype for code, dtype in TENSOR_TYPES.items() if code in decodable or not dtype.layout}
    assert {code: (dtype.name, dtype.block, dtype.block_bytes) for code, dtype in declared.items()} == decodable


@pytest.mark.parametrize("dtype", EXACT, ids=str)
def test_a_type_without_kernels_loads_exactly_as_one_that_has_them(tmp_path, dtype):
    tensor, expected = opened(tmp_path, dtype)
    assert tensor.dtype in WEIGHT_TYPES
    assert tensor.read(0, 300).shape == (300, tensor.row_bytes)
    for start, stop in [(0, 300), (7, 290), (299, 300)]:
        np.testing.assert_array_equal(tensor.floats(start, stop), expected[start:stop], strict=True)


@pytest.mark.parametrize("dtype", ROUNDED, ids=str)
def test_any_other_type_loads_within_the_rounding_of_q8_0(tmp_path, dtype):
    tensor, expected = opened(tmp_path, dtype)
    assert tensor.dtype == Q8_0
    error, size = (np.abs(x).reshape(-1, 32).max(axis=1) for x in (tensor.array() - expected, expected))
    assert (error <= size / 240).all()


def test_converting_holds_only_a_few_rows_in_floats(tmp_path):
    tensor, expected = opened(tmp_path, IQ2_S, rows=8192)
    tracemalloc.start()
    try:
        tensor.read(0, tensor.rows)
        assert tracemalloc.get_traced_memory()[1] < expected.nbytes / 2
    finally:
        tracemalloc.stop()
