from itertools import combinations

import pytest

from deltaloom.models.decoder import build_plan
from deltaloom.plan.arena import ALIGNMENT, lay_out, stages
from deltaloom.plan.buffers import Role
from deltaloom.plan.inputs import Capacity


@pytest.fixture(scope="module")
def plan(tiny_checkpoint):
    return build_plan(tiny_checkpoint.spec, tiny_checkpoint.tensors, Capacity(64, 1, 1, rows=7, outputs=3))


@pytest.fixture(params=["one step at a time", "stages"])
def groups(request, plan):
    return stages(plan) if request.param == "stages" else [[step] for step in plan.steps]


def test_buffers_that_are_live_together_never_overlap(plan, groups):
    arena = lay_out(plan, groups)
    bound = [{name for step in group for name in step.bindings.values()} for group in groups]
    for index in range(len(groups)):
        live = set().union(*bound[: index + 1]) & set().union(*bound[index:])
        activations = [plan.buffers[name] for name in live if plan.buffers[name].role is Role.ACTIVATION]
        spans = sorted((arena.placements[buffer.name].offset, buffer.nbytes(plan.sizes)) for buffer in activations)
        assert all(start % ALIGNMENT == 0 and start + size <= arena.nbytes for start, size in spans)
        assert all(start + size <= later for (start, size), (later, _) in combinations(spans, 2))


def test_memory_is_reused(plan, groups):
    arena = lay_out(plan, groups)
    assert arena.nbytes < sum(place.nbytes for place in arena.placements.values()) / 5


def test_stages_keep_the_order_and_join_only_independent_steps(plan):
    groups = stages(plan)
    assert [step for group in groups for step in group] == list(plan.steps)
    assert len(groups) < len(plan.steps)
    for first, second in (pair for group in groups for pair in combinations(group, 2)):
        assert first.bindings["y"] not in second.bindings.values()
