import json
import shutil
import sys
from dataclasses import fields

import pytest

from deltaloom.plan.cost import Cost
from tests.cli.command import deltaloom, output, refusal


def test_a_bare_config_plans_as_its_folder_does_and_compiles_nothing(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    options = "--json", "--memory", "240M", "--slots", "2", "--quant", "q8", "--no-speed"
    config = shutil.copy(tiny_folder / "config.json", tmp_path / "tiny.txt")
    listing_imports = [sys.executable, "-X", "importtime", "-m", "deltaloom"]
    _, bare, imports = deltaloom("plan", config, *options, command=listing_imports)
    reports = [json.loads(bare), json.loads(output("plan", tiny_folder, *options))]
    for report in reports:
        del report["model"], report["memory"]["free_bytes"]
    assert reports[0] == reports[1]
    assert "numba" not in imports and not (tmp_path / "cache").exists()
    memory, decode, prefill = (reports[0][key] for key in ("memory", "decode", "prefill"))
    assert sum((memory["allocations"] | memory["allowances"]).values()) == memory["total_bytes"] <= 240 << 20
    assert list(decode) == list(prefill) == [field.name for field in fields(Cost)]
    assert prefill["recurrence_ops"] == 512 * decode["recurrence_ops"] > 0
    assert prefill["attention_ops"] == 512 * 513 // 2 * decode["attention_ops"] > 0


def test_a_budget_past_this_machine_is_planned_and_said_to_be():
    shown = output("plan", "demo", "--memory", "900T", "--context", "1000", "--snapshots", "60000")
    rows = {line.split()[0]: line.split()[1] for line in shown.splitlines() if line}
    assert (rows["context"], rows["slots"]) == ("1,000", "8")
    assert float(rows["total"].replace(",", "")) > 20_000
    assert "for a larger machine" in shown
    assert float(rows["decode"].replace(",", "")) > 0


def test_training_is_planned_with_its_backward_steps_and_a_page(tmp_path):
    options = "--train", "--rank", 4, "--context", 64, "--device", "reference", "--json", "--html", tmp_path / "page"
    report = json.loads(output("plan", "demo", *options))
    assert (report["rank"], report["context"], report["speed"]) == (4, 64, None)
    assert report["memory"]["allocations"]["optimiser"] >= 2 * 4 * report["trained_values"] > 0
    backward = {step["kernel"] for block in report["steps"] if block["phase"] == "backward" for step in block["steps"]}
    assert {"delta_scan_dx", "self_attention_dkv"} <= backward
    assert "delta_scan_dx" in (tmp_path / "page").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "--memory", "10M"], "would fit with --memory"),
        (["demo", "--memory", "lots"], "must be a size"),
        (["demo", "--rank", "4"], "go with --train"),
        (["demo", "--train", "--slots", "2"], "--slots has no part in training"),
    ],
)
def test_a_mistake_is_one_message(arguments, message):
    assert message in refusal("plan", *arguments)
