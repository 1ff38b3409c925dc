import json
import runpy
from dataclasses import asdict
from pathlib import Path

import pytest
import typer

from deltaloom.bench.figures import Reading, summarize
from deltaloom.bench.runner import Report
from deltaloom.bench.workloads import find_workload

grid = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "grid.py"))


def report(*readings):
    return asdict(Report("m", "1.0", "a CPU", 2, "b1", {"workload": summarize(readings)}))


def test_every_cell_is_a_workload():
    assert all(find_workload(cell.workload) for cell in grid["CELLS"].values())


def test_the_mean_and_the_lists_take_only_the_rows_that_count():
    prefill, decode = Reading("prefill", "tokens/s", 80, 10), Reading("decode", "tokens/s", 10, 10)
    results = {
        "4B": report(prefill, decode, Reading("bandwidth", "GB/s", 40), Reading("share", "%", 90))
        | {"prefill_limit": 200},
        "conversation": report(Reading("all", "s", 5, 5, True), Reading("computed", "tokens", 1, 100, True)),
        "run": report(Reading("whole", "s", 2, 1, True), Reading("whole", "s", 4, 1, True)),
    }
    table = grid["table"](results)
    assert "| 4B | prefill, tokens/s | 80.0 | 10.0 | 8.00x | 1 | 40% |" in table
    assert "| whole, s | 3.00 | 1.00 | 0.38x † | 2 (0.25-0.50) |" in table
    assert "the 3 rows without †: 2.00x" in table
    assert "Under 1.5x: 0.8B over HTTP, the conversation: all (1.00x)." in table
    assert "of the limit or more: 4B: decode (1.00x)." in table
    assert "slower than llama.cpp: 0.8B, `run`: whole (0.38x)." in table


def test_a_cell_that_is_run_again_changes_only_its_own_result_and_one_that_fails_stops_no_other(tmp_path, monkeypatch):
    def measure(_, cell):
        return None if cell.label == "2B" else report(*[Reading("new", "s", 1, 2, True)] * cell.rounds)

    monkeypatch.setitem(grid["main"].__globals__, "measure", measure)
    old = report(Reading("old", "s", 1, 2, True))
    (file := tmp_path / "grid.json").write_text(json.dumps({"4B": old, "9B": old}))
    with pytest.raises(SystemExit, match="2B"):
        grid["main"](tmp_path, file, ["2B", "9*=2"])
    results = json.loads(file.read_text())
    assert (list(results), results["4B"]) == (["4B", "9B"], old)
    assert len(results["9B"]["workloads"]["workload"][0]["rounds"]) == 2
    with pytest.raises(typer.BadParameter, match="the cells are"):
        grid["main"](tmp_path, file, ["9B=0"])
