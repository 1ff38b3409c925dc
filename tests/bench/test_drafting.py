from dataclasses import replace

import pytest

from deltaloom.bench.rig import Rig
from deltaloom.bench.runner import run_workloads
from deltaloom.bench.workloads.drafting import TextChangedError
from deltaloom.cli.bench import format_report
from deltaloom.llm import LLM
from tests.bench.fake_peer import fake_peer
from tests.formats.files import write_split_demo

DRAFTING = ["drafting", "editing", "drafting-streams", "drafting-prefill"]


class Engines:
    """A loader that notes each engine's drafting options and requests. `edit` changes a drafting engine's replies."""

    def __init__(self, edit=lambda reply: reply):
        self.edit, self.drafts, self.requests = edit, [], []

    def __call__(self, model, options):
        llm, drafting = LLM(model, **options), options["draft"] != "off"
        self.drafts.append((options["draft"], options.get("drafter")))
        generate = llm.generate

        def noted(prompt, **sampling):
            self.requests.append((drafting, prompt, sampling))
            reply = generate(prompt, **sampling)
            return self.edit(reply) if drafting else reply

        llm.generate = noted
        return llm


def run(names, engines=None, *, model="demo", against=None, rounds=1, **options):
    rig = Rig(str(model), {"device": "cpu", **options}, against, engines or Engines())
    return run_workloads(rig, names, rounds, print)


def by_name(report, workload):
    return {figure.name: figure for figure in report.workloads[workload]}


def with_counts(reply):
    return replace(reply, usage=replace(reply.usage, drafted_tokens=8, accepted_tokens=6))


def test_other_workloads_never_draft_whatever_the_user_asks():
    run(["decode"], engines := Engines(), draft=3, drafter="mtp")
    assert engines.drafts == [("off", None)]
    assert Rig("demo", {"draft": 3}).options(128)["draft"] == "off"  # These are a new process's flags.


@pytest.mark.parametrize(
    ("options", "drafters"),
    [({}, ["mtp", "auto", "auto", "mtp"]), ({"draft": 2, "drafter": "lookup"}, ["lookup", "lookup", "lookup", "mtp"])],
)
def test_each_workload_sets_a_plain_engine_beside_one_that_drafts_as_the_user_says(options, drafters):
    report = run(DRAFTING, engines := Engines(), **options)
    assert engines.drafts[::2] == [("off", None)] * 4
    assert engines.drafts[1::2] == [(options.get("draft"), drafter) for drafter in drafters]
    assert {"prose: accepted", "code: speed-up of decode alone"} <= by_name(report, "editing").keys()
    plain, drafted, kept = report.workloads["drafting-prefill"]
    assert kept.ours == pytest.approx(drafted.ours / plain.ours)


def test_both_engines_get_the_same_fresh_requests_and_take_turns_at_going_first():
    run(["drafting"], engines := Engines(), rounds=2)
    first, second = engines.requests[2::2], engines.requests[3::2]
    assert [request[1:] for request in first] == [request[1:] for request in second]
    assert [drafting for drafting, _, _ in first] == [False, False, True, True]
    assert [sampling["temperature"] for _, _, sampling in first] == [0, 0.7, 0, 0.7]
    assert len({tuple(prompt) for _, prompt, _ in first}) == 4


def test_a_speed_up_comes_with_the_drafts_of_all_its_streams():
    plain, drafted, speed_up, count, share = run(["drafting-streams"], Engines(with_counts)).workloads[
        "drafting-streams"
    ]
    assert speed_up.ours == pytest.approx(drafted.ours / plain.ours)
    assert (speed_up.details, count.ours, share.ours) == ({"drafted_tokens": 64, "accepted_tokens": 48}, 64, 75)


def test_a_changed_answer_fails_the_run():
    engines = Engines(lambda reply: replace(reply, token_ids=[*reply.token_ids[:5], -1, *reply.token_ids[6:]]))
    with pytest.raises(TextChangedError, match="changed the answer after 5 tokens"):
        run(["drafting"], engines)


def test_the_peer_runs_our_prompt_plain_and_at_each_depth_and_its_best_counts(tmp_path):
    fake = fake_peer(tmp_path)
    write_split_demo(trunk := tmp_path / "m.gguf", sidecar := tmp_path / "mtp-m.gguf")
    report = run(["drafting"], engines := Engines(with_counts), model=trunk, against=tmp_path)
    figures, (plain, *drafting) = by_name(report, "drafting"), fake.calls()[1:]
    assert "--spec" not in plain
    for depth, call in zip((1, 2, 3), drafting, strict=True):
        assert f"--spec-type draft-mtp --spec-draft-model {sidecar} --spec-draft-n-max {depth}" in call
        accepted = figures[f"greedy: llama.cpp at depth {depth}, accepted"]
        assert (accepted.ours, accepted.peer) == (75, 30 - 10 * depth)
    assert [request["prompt"] for request in fake.requests()[1::2]] == [engines.requests[2][1]] * 4
    *each, best = (figure for figure in figures.values() if figure.unit == "tokens/s" and figure.peer)
    assert (best.ours, best.peer) == (figures["greedy: with drafts"].ours, max(figure.peer for figure in each))
    assert "depth 3, accepted % 75.0 0.0" in " ".join(format_report(report).split())


def test_a_model_with_no_head_skips_only_what_needs_one(tmp_path):
    write_split_demo(trunk := tmp_path / "m.gguf", tmp_path / "unused")
    report = run(DRAFTING, model=trunk)
    assert list(report.workloads) == ["editing", "drafting-streams"]
    assert "drafting-prefill was skipped: m has no MTP head" in format_report(report)
    assert list(run(["drafting", "drafting-prefill"], model=trunk, drafter="lookup").workloads) == ["drafting"]
