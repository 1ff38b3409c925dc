from dataclasses import replace
from pathlib import Path

import pytest

import deltaloom
from deltaloom.plan.cost import Cost
from deltaloom.report import speed
from deltaloom.report.limits import Limits
from deltaloom.report.plan import report_plan
from deltaloom.report.steps import fold, kernel_table, steps_as_dicts
from deltaloom.report.text import plan_text, steps_text

OPTIONS = {"context": 1024, "slots": 2, "snapshots": 1}


@pytest.fixture(scope="module")
def report():
    return report_plan("demo", {**OPTIONS, "device": "cpu"})


def test_folded_layers_stand_for_every_step(report):
    blocks = fold(report.fused)
    assert sum(len(block.steps) * (len(block.layers) or 1) for block in blocks) == len(report.fused.steps)
    assert any(len(block.layers) > 1 for block in blocks)
    assert replace(blocks[0], layers=[0, 1, 2, 4, 8, 9]).title == "model: layers 0-2, 4, 8-9"


def test_a_models_name_cannot_pass_for_a_row(report):
    assert plan_text(replace(report, model="a\ntotal\u2028b")).splitlines()[0].startswith("a total b | device: cpu")


def test_a_step_has_its_condition_its_shapes_and_code_for_each_batch(report):
    steps = [step for block in steps_as_dicts(report) for step in block["steps"]]
    product = next(step for step in steps if step["kernel"] == "matmul")
    weight = {"buffer": "layers.0.linear_attn.in_proj_qkv", "role": "weight", "dtype": "Q8_0", "shape": (1024, 256)}
    assert product["bindings"]["weight"] == {"access": "read", **weight}
    assert {use: code["name"] for use, code in product["code"].items()} == {
        "prefill": "slab_matmul",
        "decode": "matmul",
    }
    assert next(step for step in steps if step["kernel"] == "delay")["condition"] == "mtp"
    assert "layers.0.linear_attn.in_proj_qkv  Q8_0[1024, 256]" in steps_text(report)


def test_every_source_file_holds_the_code_that_it_is_named_for(device):
    _, *rows = kernel_table(report_plan("demo", {**OPTIONS, "device": device}))
    assert rows
    for *_, code, sources in rows:
        for name, source in zip(code.split("+"), sources.split(), strict=True):
            text = (Path(deltaloom.__file__).parent / source).read_text("utf-8")
            assert "fn main(" in text if source.endswith(f"/{name}.wgsl") else f"def {name}(" in text


def test_a_curve_has_the_memory_of_a_plan_with_those_options(report):
    assert report.kv_tokens == 2 * 1024
    assert report.curves()["2 slots"][1024] == report.fitted.memory.total_bytes


def test_speed_follows_whichever_limit_binds(report, monkeypatch):
    monkeypatch.setattr(speed, "STEP_SECONDS", 0)
    monkeypatch.setattr(speed, "RUN_SECONDS", 0)
    _, decode = speed.forecasts(report, Limits(1e9, 1e30, 1e30))
    moved = sum((row.cost for row in decode.rows), Cost()).total_bytes
    assert decode.rate == pytest.approx(speed.BANDWIDTH_SHARE * 1e9 / moved)
    prefill, _ = speed.forecasts(report, Limits(1e30, 1e9, 1e30))
    assert prefill.rate == pytest.approx(512 * speed.PEAK_SHARE * 1e9 / report.counts["prefill"].matmul_ops)
