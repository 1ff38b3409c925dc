import re

import pytest

from deltaloom.engine.sizing import LEAST_CONTEXT, SAFE_SHARE, USEFUL_CONTEXT, fit_plan
from deltaloom.errors import OptionError
from deltaloom.plan.arena import ARENA_ROLES, lay_out

MIB = 2**20
PAGE_BYTES = 64 * 2 * 2 * 128 * 2 + 4  # Keys and values of 2 heads of 128 in F16, and an entry in the page table.


@pytest.fixture
def fit(tiny_checkpoint):
    return lambda free, context=None, slots=None: fit_plan(
        tiny_checkpoint.spec, tiny_checkpoint.tensors, context, slots, free
    )


def planned_bytes(plan):
    own = sum(buffer.nbytes(plan.sizes) for buffer in plan.used.values() if buffer.role not in ARENA_ROLES)
    return own + lay_out(plan, [[step] for step in plan.steps]).nbytes


def test_with_room_every_slot_gets_the_models_whole_context(fit):
    _, capacity = fit(2**34)
    assert (capacity.context, capacity.slots, capacity.pages) == (32768, 8, 8 * 512)


def test_the_default_context_is_the_longest_within_the_safe_share(fit):
    plan, capacity = fit(40 * MIB, slots=1)
    assert plan.sizes["context"] == capacity.context > LEAST_CONTEXT
    assert 0 <= 40 * MIB * SAFE_SHARE - planned_bytes(plan) < PAGE_BYTES


def test_default_slots_give_way_to_a_useful_context(fit):
    _, capacity = fit(100 * MIB)
    assert capacity.slots == 4  # Each takes 16 MiB of KV, and the rest of the plan about 12.
    assert capacity.context >= USEFUL_CONTEXT


def test_a_context_that_cannot_fit_is_refused_with_one_that_does(fit):
    with pytest.raises(OptionError, match="would fit") as refusal:
        fit(40 * MIB, context=32768, slots=2)
    offered = int(re.search(r"(\d+) would fit", str(refusal.value))[1])
    assert fit(40 * MIB, context=offered, slots=2)[1].context == offered
    with pytest.raises(OptionError):
        fit(40 * MIB, context=offered + 1, slots=2)


def test_a_model_that_cannot_fit_is_refused(fit):
    with pytest.raises(OptionError, match="smaller model"):
        fit(MIB)


def test_a_context_past_the_models_maximum_is_refused(fit):
    with pytest.raises(OptionError, match="maximum of 32768"):
        fit(2**34, context=32769)
