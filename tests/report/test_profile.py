import io
import json
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from deltaloom import LLM
from deltaloom.backends.cpu import team
from deltaloom.backends.timeline import CLAIMING, PYTHON, WAITING, Run, Track
from deltaloom.engine.sizing import fit
from deltaloom.errors import OptionError
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.plan.inputs import Extent
from deltaloom.progress import silent
from deltaloom.report.charts import roofline
from deltaloom.report.profile import report_profile
from deltaloom.report.profile_text import profile_text
from deltaloom.report.sections import section
from deltaloom.report.trace import write_trace
from deltaloom.report.training import report_training
from deltaloom.report.training_profile import profile_training

TOKENS, STEPS = 12, 4


@pytest.fixture(scope="module")
def on_cpu():
    return report_profile("demo", {"device": "cpu", "threads": 3}, TOKENS, STEPS, silent)


@pytest.fixture(scope="module")
def on_vulkan():
    return report_profile("demo", {"device": "vulkan", "draft": "off"}, TOKENS, STEPS, silent)


@pytest.fixture(params=["on_cpu", "on_vulkan"])
def report(request):
    return request.getfixturevalue(request.param)


def test_the_rows_count_the_operations_of_the_unfused_plan(report):
    demo = open_checkpoint("demo")
    plan = fit(demo.spec, demo.tensors, {"device": "reference", "context": 128, "draft": "off"}).plan
    prefill, decode, *_ = report.sections
    extents = [Extent(1, 1, 1, length, length) for length in range(TOKENS + 1, TOKENS + STEPS + 1)]
    for part, runs in (prefill, [Extent(TOKENS, 1, 1, TOKENS, TOKENS * (TOKENS + 1) // 2)]), (decode, extents):
        for kind in "matmul_ops", "attention_ops", "recurrence_ops":
            assert getattr(part.cost, kind) == sum(getattr(plan.cost(extent), kind) for extent in runs) > 0


def test_the_rows_fill_the_time_from_the_first_token_to_the_last_run(report):
    decode = report.sections[1]
    bounds = decode.timeline.bounds()
    assert decode.measured_seconds == pytest.approx((bounds[decode.runs[-1], 1] - bounds[0, 1]) / 1e9, rel=0.01)
    assert report.sections[0].measured_seconds <= report.sections[0].wall_seconds
    assert decode.overheads["Python"] > 0 and decode.overheads["barrier waits"] > 0
    assert all(row.kernel.label in profile_text(report) for row in decode.rows)


def test_the_roofline_gives_a_kernel_the_share_that_the_table_does(on_cpu):
    decode = on_cpu.sections[1]
    row = next(row for row in decode.rows if row.op_rate)
    (dot,) = roofline([replace(decode, rows=[row], wall_seconds=4 * row.seconds)], on_cpu.limits).dots
    assert "25.0% of decode" in dot.tooltip


def test_a_servers_cache_folder_is_left_alone(tmp_path):
    options = {"device": "cpu", "draft": "off", "cache_dir": str(tmp_path / "cache")}
    assert report_profile("demo", options, TOKENS, 1, silent).sections[0].tokens == TOKENS
    assert not any(tmp_path.iterdir())


def test_a_verify_has_the_drafts_rows_and_the_head_that_guessed_them(on_cpu):
    verify = on_cpu.sections[2]
    assert verify.steps < verify.tokens <= 4 * verify.steps
    assert {row.kernel.phase for row in verify.rows} == {"model", "draft"}


def test_a_pass_of_training_does_the_products_that_its_plan_counts():
    options = {"device": "cpu", "context": TOKENS}
    (timed,) = profile_training("demo", options, 4, silent).sections
    assert {row.kernel.phase for row in timed.rows} == {"model", "loss", "loss_backward", "backward"}
    planned = report_training("demo", options, 4).counts["train"]
    assert 0.9 < timed.cost.matmul_ops / planned.matmul_ops < 1  # The last token has nothing to predict.
    assert timed.tokens == TOKENS and 0 < timed.measured_seconds <= timed.wall_seconds


def test_time_is_a_mean_over_threads_and_a_wait_counts_only_within_runs(on_cpu):
    real = on_cpu.sections[1].timeline
    extent, (step, *_) = real.runs[1]

    def track(marks):
        return Track("", np.array(list(marks)) * 10**9, np.array(list(marks.values())))

    leader = track({10: CLAIMING, 11: 0, 14: PYTHON, 20: 0, 22: WAITING, 26: PYTHON})
    other = track({3: WAITING, 12: 0, 13: WAITING, 21: 0, 26: WAITING, 40: PYTHON})
    timeline = replace(real, runs=[Run(extent, [step])] * 2, tracks=[leader, other])
    both, second = section("", timeline, range(2), 99), section("", timeline, range(1, 2), 99)
    assert [(row.calls, row.seconds) for row in both.rows] == [(2, (3 + 2 + 1 + 5) / 2)]
    assert both.overheads == {"barrier waits": (4 + 2 + 1 + 1) / 2, "claiming work": 1 / 2, "Python": 6}
    assert (both.measured_seconds, second.measured_seconds) == (16, 12)


def test_the_trace_has_a_track_for_each_thread_whose_slices_never_overlap(on_cpu):
    write_trace(on_cpu.sections, file := io.StringIO())
    events, slices = json.loads(file.getvalue())["traceEvents"], defaultdict(list)
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    for event in (event for event in events if event["ph"] == "X"):
        slices[names[event["tid"]]].append(event)
    assert list(names.values()) == ["steps", "thread 0", "thread 1", "thread 2"]
    assert {event["name"] for event in slices["steps"]} == {"prefill", "decode", "verify", "draft", "Python"}
    kernels = {event["name"] for track in slices.values() for event in track if "layer" in event["args"]}
    assert kernels == {row.kernel.label for part in on_cpu.sections for row in part.rows}
    for track in slices.values():
        assert all(0 <= a["ts"] <= a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in pairwise(track))


def test_timing_changes_no_token_and_a_full_log_is_refused(monkeypatch):
    with LLM("demo", device="cpu", context=64, snapshots=0, threads=2) as llm:
        replies = []

        def generate():
            replies.append(llm.generate("Once", max_tokens=5, temperature=0).token_ids)

        marks = max(len(track.times) for track in llm.time_kernels(generate).tracks)
        monkeypatch.setattr(team, "LOG_MARKS", marks // 9)
        with pytest.raises(OptionError, match="log of its work is full"):
            llm.time_kernels(generate)
        generate()
    assert replies[0] == replies[1] == replies[2]
