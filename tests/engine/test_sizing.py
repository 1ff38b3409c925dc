import random
import re
from dataclasses import replace

import pytest

from deltaloom.backends.backend import backend
from deltaloom.engine import sizing
from deltaloom.engine.budget import plan_memory
from deltaloom.engine.fitter import FEW_SNAPSHOTS, SMALL_CONTEXT, USEFUL_CONTEXT
from deltaloom.engine.sizing import SAFE_SHARE, fit
from deltaloom.errors import OptionError
from deltaloom.formats.bare_config import read_bare_config
from deltaloom.options import EngineOptions
from deltaloom.options.checks import check_options
from tests.backends.test_invariance import MOE, seeded_tensors
from tests.formats.files import SHARED, needs_shared

MIB, GIB = 2**20, 2**30
PAGE_BYTES = 64 * 2 * 2 * 128 * 2  # Keys and values of 2 heads of 128 in F16.


@pytest.fixture
def fitted(tiny_checkpoint):
    def fitted(available=64 * GIB, **options):
        checked = check_options(EngineOptions, {"threads": 2, "draft": "off", **options}, OptionError)
        return fit(tiny_checkpoint.spec, tiny_checkpoint.tensors, checked, available)

    return fitted


@pytest.fixture
def floor(fitted):
    """The least that the model loads in."""
    return fitted(context=256, slots=1, snapshots=0).memory.total_bytes


def test_with_room_every_slot_gets_the_models_whole_context(fitted):
    chosen = fitted()
    capacity = chosen.capacity
    assert (capacity.context, capacity.slots, capacity.snapshots, capacity.pages) == (32768, 8, 60, 8 * 512)
    assert (chosen.device, chosen.plan.sizes["slots"], chosen.plan.sizes["pages"]) == ("cpu", 68, 8 * 512)


@pytest.mark.parametrize(("snapshots", "pages"), [(0, 17), (1, 32)])
def test_one_slot_gets_a_second_context_of_pages_only_for_snapshots(fitted, snapshots, pages):
    assert fitted(context=1000, slots=1, snapshots=snapshots).capacity.pages == pages


def test_q8_about_halves_the_kv(fitted):
    f16, q8 = (fitted(kv=kv).memory.parts["kv"] for kv in ("f16", "q8"))
    assert f16 == 8 * 512 * PAGE_BYTES
    assert f16 / 2 < q8 < 0.6 * f16


def test_defaults_fill_a_budget_and_only_a_safe_share_of_a_machine(fitted, floor):
    budget = floor + 30 * MIB
    for chosen in fitted(memory=budget), fitted(int(budget / SAFE_SHARE) + 1):
        assert SMALL_CONTEXT < chosen.capacity.context < 32768
        assert 0 <= budget - chosen.memory.total_bytes < 2 * PAGE_BYTES


def test_a_budget_past_the_machines_memory_is_cut_to_it(fitted, floor):
    assert fitted(floor + 20 * MIB, memory="1T").capacity == fitted(floor + 20 * MIB).capacity


def test_the_machines_limit_counts_the_interpreter_once(monkeypatch, fitted, floor):
    monkeypatch.setattr(sizing, "free_memory", lambda: floor - 20 * MIB)
    monkeypatch.setattr(sizing, "resident_memory", lambda: 20 * MIB)
    assert fitted(None).limit_bytes == floor


def test_default_slots_give_way_to_a_useful_context(fitted):
    three = fitted(context=USEFUL_CONTEXT, slots=3, snapshots=FEW_SNAPSHOTS)
    spare_pages = three.capacity.pages - USEFUL_CONTEXT // 64 - 1
    capacity = fitted(memory=three.memory.total_bytes - spare_pages * PAGE_BYTES).capacity
    assert 3 <= capacity.slots < 8


@needs_shared
def test_snapshots_take_a_third_of_what_the_slots_and_a_small_context_leave():
    spec, tensors = read_bare_config(SHARED / "configs" / "Qwen3.5-27B.json", "q4")
    chosen = fit(spec, tensors, {"threads": 8, "draft": "off", "memory": 24 * GIB}, 64 * GIB)
    parts, each = chosen.memory.parts, chosen.memory.parts["snapshots"] / chosen.capacity.snapshots
    assert 145 * MIB < each < 155 * MIB
    bare = {"threads": 8, "draft": "off", "context": SMALL_CONTEXT, "slots": chosen.capacity.slots, "snapshots": 0}
    least = fit(spec, tensors, bare, 64 * GIB).memory
    taken = least.total_bytes - least.parts["kv"] * (1 - 1 / chosen.capacity.slots)  # Slots share one context's pages.
    assert abs((24 * GIB - taken) / 3 - parts["snapshots"]) < each


def test_what_is_given_is_kept_and_the_rest_fits(fitted, floor):
    rng = random.Random(0)
    for _ in range(25):
        choices = {"context": [2, 100, 3000], "slots": [1, 3], "snapshots": [0, 2]}
        given = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.5}
        budget = floor + rng.randrange(12 * MIB, 80 * MIB)
        chosen = fitted(memory=budget, device=rng.choice(["cpu", "auto"]), **given)
        assert chosen.capacity == replace(chosen.capacity, **given)
        assert chosen.memory.total_bytes <= budget
        assert (chosen.capacity.pages - 1) * 64 >= chosen.capacity.context


def offers(fitted, **options):
    with pytest.raises(OptionError, match="would fit with") as refusal:
        fitted(**options)
    texts = str(refusal.value).partition("would fit with")[2].split(", or with")
    return [{name: int(x) if x.isdigit() else x for name, x in re.findall(r"--(\w+) (\w+)", text)} for text in texts]


def test_a_refusal_offers_the_most_of_each_option_that_fits(fitted, floor):
    asked = {"memory": floor + 87 * MIB, "context": 16384, "slots": 8, "snapshots": 40}
    offered = offers(fitted, **asked)
    assert [list(offer) for offer in offered] == [["context"], ["slots"], ["snapshots"], ["memory"]]
    for offer in offered:
        fitted(**asked | offer)
    for offer in offered[:3]:
        offers(fitted, **asked | {name: value + 1 for name, value in offer.items()})


def test_where_no_one_option_helps_a_refusal_offers_them_all(fitted, floor):
    (offer,) = offers(fitted, available=floor + 8 * MIB, context=32768, slots=200)
    assert list(offer) == ["context", "slots", "snapshots"]
    fitted(floor + 8 * MIB, **offer)


def test_a_model_that_cannot_fit_is_refused(fitted, floor):
    fitted(floor)
    with pytest.raises(OptionError, match=r"this machine has .* free; use a smaller model"):
        fitted(floor - 1)


def test_a_context_past_the_models_maximum_is_refused(fitted):
    with pytest.raises(OptionError, match="maximum of 32768"):
        fitted(context=32769)


def test_drafting_adds_the_heads_kv_and_rows_of_logits(fitted):
    off, auto, fixed = (fitted(slots=8, draft=draft) for draft in ("off", "auto", 4))
    assert auto.memory.parts["kv"] == 2 * off.memory.parts["kv"]  # The toy has one attention layer of its own.
    assert [each.capacity.outputs for each in (off, auto, fixed)] == [8, 16, 40]


def test_a_wide_batch_of_experts_is_announced_at_the_size_that_it_is_loaded():
    fitted = fit(MOE, seeded_tensors(MOE), {"device": "cpu", "context": 64, "slots": 32, "draft": 15}, 64 * GIB)
    loaded = plan_memory(
        backend("cpu").footprint(fitted.plan, fitted.threads), fitted.plan.sizes, {}, gguf=False, gpu_apart=False
    )
    assert fitted.memory.total_bytes == loaded.total_bytes


def test_default_drafting_gives_way_to_a_small_context_and_a_few_snapshots(fitted):
    wanted = {"context": SMALL_CONTEXT, "slots": 1, "snapshots": FEW_SNAPSHOTS}
    for options in {"draft": "auto"}, {"draft": "auto", "drafter": "lookup"}, {"draft": "off"}:
        ample = fitted(**wanted, **options)
        needed = ample.memory.total_bytes - ample.memory.parts["kv"] // ample.capacity.pages * 31
        capacity = fitted(memory=needed, draft=None).capacity
        assert (capacity.depth, capacity.shortlist) == (ample.capacity.depth, ample.capacity.shortlist)
        assert (capacity.context, capacity.snapshots) == (SMALL_CONTEXT, FEW_SNAPSHOTS)


def test_a_depth_that_does_not_fit_is_refused_with_the_way_out(fitted, floor):
    assert {"draft": "off"} in offers(fitted, memory=floor, draft=16)
