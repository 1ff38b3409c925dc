import os

import numpy as np
import pytest

from deltaloom import LLM
from deltaloom.errors import ModelError
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.formats.gguf.sidecar import choose_sidecar
from deltaloom.report.plan import report_plan
from tests.formats.files import TINY, write_llama_gguf, write_split_demo

MODEL = "Qwen3.5-4B-UD-Q4_K_M.gguf"


@pytest.fixture
def trunk(tmp_path):
    return tmp_path / "tiny-5M-Q8_0.gguf"


@pytest.fixture
def sidecar(tmp_path):
    return tmp_path / "mtp-tiny-Q8_0.gguf"


@pytest.mark.parametrize(
    ("chosen", "others"),
    [
        ("mtp-Qwen3.5-4B-Q4_K_M.gguf", ["mtp-Qwen3.5-4B-Q8_0.gguf", "mtp-Qwen3.5-9B-Q4_K_M.gguf"]),
        ("MTP/mtp-qwen3.5-4b.q4_0.gguf", ["MTP/mtp-Qwen3.5-4B-BF16.gguf", "mtp-Qwen3.5-Q4_K_M.gguf"]),
        ("mtp-Qwen3.5-4B.gguf", ["mtp-Qwen3.5-4B-IQ4_XS.gguf", "Qwen3.5-9B-Q8_0.gguf"]),
        ("mtp-Qwen3.5-BF16.gguf", ["Qwen3.5-4B-Q8_0.gguf", "mmproj-F16.gguf", "Qwen3.6-27B-Q8_0.gguf"]),
        (None, ["mtp-Qwen3.5-BF16.gguf", "Qwen3.5-9B-Q8_0.gguf"]),
        (None, ["mtp-Qwen3.5-4B-Base-Q8_0.gguf", "mtp-Qwen3.5-9B-Q8_0.gguf", "mtp-F16.gguf"]),
        (None, ["old/mtp-Qwen3.5-4B-Q8_0.gguf", "mtp-Qwen3.5-4B-Q8_0.gguf.part"]),
    ],
)
def test_a_sidecar_is_chosen_only_if_it_is_plainly_named_after_the_model(chosen, others):
    assert choose_sidecar(MODEL, [MODEL, *others, *filter(None, [chosen])]) == chosen


@pytest.mark.parametrize(
    ("chosen", "others"),
    [
        ("MTP/mtp-m-4B-Q4_0.gguf", ["Q4_0/mtp-m-4B-Q8_0.gguf"]),
        ("Q8_0/mtp-m-4B-Q4_0.gguf", ["mtp-m-4B-Q8_0.gguf"]),
        (None, ["mtp-m-Q8_0.gguf", "9B/m-9B-Q8_0.gguf"]),
    ],
)
def test_the_folder_above_is_tried_after_the_models_own(chosen, others):
    model = "Q8_0/m-4B-Q8_0.gguf"
    assert choose_sidecar(model, [model, *others, *filter(None, [chosen])]) == chosen


@pytest.mark.parametrize("model", ["m-MXFP4_MOE.gguf", "m-UD-TQ1_0.gguf", "m-IQ4_XS-00001-of-00002.gguf"])
def test_a_models_name_ends_before_any_type_or_part_number(model):
    assert choose_sidecar(model, [model, "mtp-m-Q8_0.gguf"]) == "mtp-m-Q8_0.gguf"


def test_a_trunk_and_the_sidecar_beside_it_are_the_whole_model_with_the_trunks_tables(trunk, sidecar):
    write_split_demo(trunk, sidecar, tensors={"token_embd.weight": np.zeros((832, 256), np.float32)})
    joined, whole = open_checkpoint(trunk), open_checkpoint("demo")
    assert (joined.spec, joined.tensors.keys(), joined.sidecar) == (whole.spec, whole.tensors.keys(), sidecar)
    for name, tensor in joined.tensors.items():
        np.testing.assert_array_equal(tensor.array(), whole.tensors[name].array(), name)


def test_a_sidecar_of_any_name_can_be_given_and_replaces_a_models_own_head(trunk, tmp_path):
    write_split_demo(trunk, head := tmp_path / "head", tensors={"blk.4.nextn.enorm.weight": np.zeros(256, np.float32)})
    assert not open_checkpoint(trunk).spec.mtp
    for model in trunk, "demo", TINY:
        assert not open_checkpoint(model, mtp=str(head)).tensors["layers.4.mtp.embedding_norm"].array().any()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"metadata": {"qwen35.embedding_length": 512}}, "another model, with hidden = 512 where this one has 256"),
        ({"metadata": {"qwen35.vocab_size": 1000}}, "another model, with vocab = 1000"),
        ({"tensors": {"blk.4.attn_q.weight": None}}, "has no self_attn.q_proj"),
        ({"tensors": {"blk.4.nextn.enorm.weight": np.ones(8, np.float32)}}, "has shape"),
        ({}, "is cut short"),
    ],
)
def test_a_bad_sidecar_is_an_error_if_named_and_a_warning_if_found(trunk, sidecar, caplog, changes, cause):
    write_split_demo(trunk, sidecar, **changes)
    if not changes:
        os.truncate(sidecar, sidecar.stat().st_size // 2)
    with pytest.raises(ModelError, match=f"{sidecar.name}.*{cause}"):
        open_checkpoint(trunk, mtp=sidecar)
    found = open_checkpoint(trunk)
    assert (found.spec.mtp, found.sidecar, cause in caplog.text) == (False, None, True)


def test_a_named_file_must_hold_a_head_for_this_architecture(trunk, sidecar, tmp_path):
    write_split_demo(trunk, sidecar)
    with pytest.raises(ModelError, match="holds no MTP head"):
        open_checkpoint("demo", mtp=trunk)
    with pytest.raises(ModelError, match="architecture = qwen35 where this one has llama"):
        open_checkpoint(write_llama_gguf(tmp_path / "llama.gguf"), mtp=sidecar)


def test_the_option_reaches_the_engine_and_the_plan(sidecar):
    with pytest.raises(ModelError, match=f"cannot read .*{sidecar.name}"):
        LLM("demo", mtp=sidecar)
    with pytest.raises(ModelError, match=f"cannot read .*{sidecar.name}"):
        report_plan("demo", {"mtp": sidecar})
