import json
import math
import subprocess
import sys
from dataclasses import replace
from functools import wraps

import numpy as np
import pytest

from deltaloom import LLM
from deltaloom.backends.reference import experts, recurrent
from deltaloom.check import answers, weights
from deltaloom.check.report import SAMPLE, check_model
from deltaloom.check.text import check_text
from deltaloom.engine import job, scheduler
from deltaloom.errors import ModelError, OptionError
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.formats.dtypes import Q8_0, WEIGHT_TYPES
from deltaloom.formats.locate import locate
from deltaloom.formats.tensor import Tensor
from tests.backends.cases import seeded_matrix
from tests.backends.harness import Net, single_chunks
from tests.models import seeded


def check(*arguments):
    command = [sys.executable, "-m", "deltaloom", "check", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_the_demo_passes_every_check():
    result = check("demo", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["passed"], report["damage"]) == (0, True, {})
    assert list(report["same_bits"].values()) == [True] * 3
    assert len(report["layers"]) == 2 * len(open_checkpoint("demo").spec.layers) + 2
    assert all(0 < layer["error"] < 0.05 for layer in report["layers"][1:])
    assert 0 < report["accepted"] <= report["drafted"]


def test_a_gpu_is_checked_too():
    report = check_model("demo", {"device": "vulkan", "slots": 1, "snapshots": 0})
    assert report.passed and list(report.same_bits.values()) == [True, None, None]
    assert check_text(report).count("not tried") == 2


def test_a_damaged_file_fails_with_the_tensor_named(tmp_path):
    stored = open_checkpoint("demo").tensors["layers.1.mlp.up_proj"].read(3, 4).tobytes()
    path = tmp_path / "damaged.gguf"
    path.write_bytes(locate("demo")[1].read_bytes().replace(stored, b"\xff" * len(stored)))
    result = check(path)
    assert result.returncode == 1 and str(tmp_path) not in result.stdout
    assert "blk.1.ffn_up.weight: row 3 has a value that is not finite" in result.stdout


def test_damage_is_sought_in_the_file_and_not_in_what_quant_makes_of_it(tmp_path):
    name = "model.layers.1.mlp.up_proj.weight"
    spoilt = {name: seeded.weights("qwen3")[name] * np.nan}
    report = check_model(str(seeded.write_folder(tmp_path, "qwen3", tensors=spoilt)), {"quant": "q6"})
    assert list(report.damage.values()) == ["row 0 has a value that is not finite"]


@pytest.mark.parametrize("dtype", WEIGHT_TYPES, ids=str)
def test_any_word_that_spoils_a_block_is_found_in_its_row(dtype):
    whole = seeded_matrix(Net(single_chunks(1)), dtype, 4, 512)
    for at in range(0, dtype.block_bytes - 1, 2):
        stored = whole.read(0, 4).copy()
        stored[2, at : at + 2] = 255
        tensor = replace(whole, read=lambda start, stop, stored=stored: stored[start:stop])
        with np.errstate(all="ignore"):
            expected = None if np.isfinite(tensor.array()).all() else "row 2 has a value that is not finite"
        assert weights._fault(tensor) == expected


def test_a_long_run_of_zeros_is_damage_and_a_short_one_is_padding(monkeypatch):
    monkeypatch.setattr(weights, "PIECE_ELEMENTS", 8)
    monkeypatch.setattr(weights, "LONGEST_ZEROS", 32)
    rows = {"padded": [1, 1, 1, 0, 0, 0], "holed": [1, 0, 0, 0, 0, 1], "empty": [0, 0], "vector": [0]}
    tensors = {name: Tensor.of(name, np.outer(column, np.ones(8))) for name, column in rows.items()}
    unscaled = np.array([[0, 0, *range(32)]] * 2, np.uint8)
    tensors["faint"] = Tensor("faint", Q8_0, (2, 32), lambda start, stop: unscaled[start:stop])
    assert not tensors["faint"].array().any()
    assert list(weights.find_damage(tensors, 2, lambda *_: None)) == ["holed", "empty"]


def test_a_kernel_that_differs_from_the_reference_fails_in_its_layers_alone(monkeypatch):
    real = recurrent.delta_rule
    monkeypatch.setattr(recurrent, "delta_rule", wraps(real)(lambda v, **rest: real(v=v[:, ::-1], **rest)))
    report = check_model("demo", {})
    assert all(layer.passed != ("gdn" in layer.layer) for layer in report.layers)
    assert not report.passed and "Please report it" in check_text(report)


def test_wrong_experts_fail_however_little_they_add_beside_attention(tmp_path, monkeypatch):
    faint = {name: values / 1000 for name, values in seeded.weights("qwen3_5_moe").items() if "down_proj" in name}
    real = experts.expert_matmul
    monkeypatch.setattr(experts, "expert_matmul", wraps(real)(lambda **operands: real(**operands)[::-1]))
    report = check_model(str(seeded.write_folder(tmp_path, "qwen3_5_moe", tensors=faint)), {})
    assert [layer.layer for layer in report.layers if not layer.passed] == ["0 (experts)", "1 (experts)"]
    assert list(report.same_bits.values()) == [True] * 3


def test_logits_that_are_not_numbers_fail_with_the_layers_still_compared(monkeypatch):
    def refuse(*_):
        raise ModelError("the model's logits are not numbers")

    monkeypatch.setattr(job.Job, "_generate", refuse)
    report = check_model("demo", {})
    assert not report.passed and report.layers and "logits are numbers        FAILED" in check_text(report)


def test_a_perplexity_that_is_not_a_number_fails(monkeypatch):
    monkeypatch.setattr("deltaloom.check.report.measure_perplexity", lambda *_: answers.Perplexity(math.nan, 9, 512))
    assert not check_model("demo", {}).passed


def test_a_cache_folder_is_left_alone(tmp_path):
    assert check_model("demo", {"cache_dir": tmp_path}).passed and not any(tmp_path.iterdir())


def test_every_step_of_the_batched_answer_is_shared(monkeypatch):
    real, sizes = scheduler.Scheduler.schedule, []

    def counted(self):
        sizes.append(len(shares := real(self)))
        return shares

    monkeypatch.setattr(scheduler.Scheduler, "schedule", counted)
    with LLM("demo", context=32768, slots=2, draft="off") as llm:  # The companion outlasts any delay of ours.
        answers.compare_ways(llm, llm.tokenize(SAMPLE))
    assert sizes.count(2) >= answers.REPEATED_TOKENS


def test_one_wrong_bit_in_a_way_is_found(monkeypatch):
    real, calls = job.score, iter(range(10**6))

    def drifting(*arguments):
        score = real(*arguments)
        return replace(score, logprob=math.nextafter(score.logprob, -1)) if next(calls) == 2 else score

    monkeypatch.setattr(job, "score", drifting)
    with LLM("demo", context=256) as llm:
        assert list(answers.compare_ways(llm, llm.tokenize(SAMPLE))[1].values()) == [False] * 3


def test_perplexity_scores_every_token_but_the_first_once():
    with LLM("demo", context=64) as llm:
        tokens = llm.tokenize(SAMPLE)[:150]
        logits = np.concatenate([llm.logits(tokens[first : min(first + 63, 149)]) for first in (0, 63, 126)])
        measured = answers.measure_perplexity(llm, tokens, lambda *_: None)
    losses = np.logaddexp.reduce(logits.astype(float), axis=1) - logits[range(149), tokens[1:]]
    assert measured.tokens == 149 and measured.value == pytest.approx(np.exp(losses.mean()), rel=1e-4)


def test_a_text_is_measured_as_text_however_it_was_saved(tmp_path):
    (clean := tmp_path / "clean.txt").write_bytes(b"Once there was a fox.\n<|im_end|>")
    (saved := tmp_path / "saved.txt").write_bytes(b"\xef\xbb\xbfOnce there was a fox.\r\n<|im_end|>\r\n")
    first, second = (check_model("demo", {}, path).perplexity for path in (clean, saved))
    plain = open_checkpoint("demo").load_tokenizer().encode(clean.read_text(), special=False)
    assert first == second and first.tokens == len(plain) - 1


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("fox".encode("utf-16"), "not UTF-8"),
        ("fox".encode("utf-16-le"), "not UTF-8"),
        (b" \n", "too little text"),
        (None, "more than 16"),
    ],
)
def test_a_bad_text_is_refused(tmp_path, data, message):
    (path := tmp_path / "text").write_bytes(data or b"a" * (17 << 20))
    with pytest.raises(OptionError, match=message):
        check_model("demo", {}, path)
