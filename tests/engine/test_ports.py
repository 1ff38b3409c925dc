import json
from dataclasses import replace

import pytest

from deltaloom.engine.ports import match_ports, parse_ports, state_ports
from deltaloom.errors import CheckpointError, PlanError
from deltaloom.models.decoder import build_plan
from deltaloom.plan.buffers import Layout, Storage
from deltaloom.plan.inputs import Capacity
from tests.engine.states import KEEP, toy_plan

PORTS = state_ports(toy_plan())


def test_a_models_ports_are_named_by_their_kernels_whatever_the_capacity(tiny_checkpoint):
    small, large = (
        state_ports(build_plan(tiny_checkpoint.spec, tiny_checkpoint.tensors, capacity))
        for capacity in (Capacity(64, 1, 1), Capacity(999, 3, 50, snapshots=4))
    )
    assert small == large
    assert [(port.layer, port.kernel, port.ordinal, port.role, port.shape) for port in small[-4:]] == [
        (2, "causal_conv", 6, "window", (3, 1024)),
        (2, "delta_rule", 9, "state", (8, 64, 64)),
        (3, "attention", 6, "keys", (2, 128)),
        (3, "attention", 7, "values", (2, 128)),
    ]


def test_only_a_prefix_grows_with_its_tokens():
    assert [port.nbytes(10) for port in PORTS] == [16, 160, 40, 8]


def test_ports_survive_json():
    assert parse_ports(json.loads(json.dumps([port.to_json() for port in PORTS]))) == PORTS


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"offset": 0}, "unknown field 'offset'"),
        ({"layout": "ring"}, "unknown layout 'ring'"),
        ({"storage": ["paged"]}, "unknown storage"),
        ({"dtype": "Q4_K"}, "unknown dtype"),
        ({"ordinal": -1}, "ordinal"),
        ({"ordinal": True}, "ordinal"),
        ({"layer": 1.0}, "layer"),
        ({"role": 3}, "role"),
        ({"shape": [0]}, "shape"),
        ({"shape": [2**31]}, "shape"),
        ({"shape": [1] * 9}, "shape"),
        ({"shape": 4}, "shape"),
    ],
)
def test_the_serialised_form_is_strict(change, reason):
    with pytest.raises(CheckpointError, match=reason):
        parse_ports([PORTS[0].to_json() | change])


def test_a_missing_field_and_a_duplicate_are_refused():
    record = PORTS[0].to_json()
    with pytest.raises(CheckpointError, match="duplicate"):
        parse_ports([record, PORTS[1].to_json(), record | {"role": "other"}])
    del record["storage"]
    with pytest.raises(CheckpointError, match="lacks the field 'storage'"):
        parse_ports([record])


@pytest.mark.parametrize(
    ("saved", "reason"),
    [
        ((replace(PORTS[0], ordinal=9), *PORTS[1:]), "an ordinal at which that kernel has no state"),
        ((replace(PORTS[0], layer=9), *PORTS[1:]), "this model has no 'value'"),
        ((replace(PORTS[0], storage=Storage.PAGED), *PORTS[1:]), "storage of 'value' .* is paged, not contiguous"),
        ((replace(PORTS[0], shape=(2, 2)), *PORTS[1:]), "shape of 'value'"),
        (PORTS[:-1], "lacks 'last'"),
        (PORTS[::-1], "another order"),
    ],
)
def test_another_layout_is_refused_with_its_first_difference(saved, reason):
    with pytest.raises(CheckpointError, match=reason):
        match_ports(saved, PORTS)


def test_a_state_that_two_steps_use_has_one_port():
    plan = toy_plan()
    assert state_ports(replace(plan, steps=plan.steps * 2)) == PORTS


def test_two_states_under_one_name_are_refused():
    plan = toy_plan()
    (step,) = plan.steps
    second = replace(step, bindings={**step.bindings, "value": "other"})
    buffers = {**plan.buffers, "other": replace(plan.buffers["value"], name="other")}
    with pytest.raises(PlanError, match="duplicate"):
        state_ports(replace(plan, buffers=buffers, steps=(step, second)))


def test_a_state_with_two_layouts_is_refused():
    plan = toy_plan()
    *others, last = KEEP.ports
    kernel = replace(KEEP, ports=(*others, replace(last, state=(Layout.PREFIX, Storage.PAGED))))
    with pytest.raises(PlanError, match="declared twice"):
        state_ports(replace(plan, steps=(*plan.steps, replace(plan.steps[0], kernel=kernel))))


def test_a_state_without_memory_of_its_own_is_refused():
    plan = toy_plan()
    value = plan.buffers["value"]
    buffers = {**plan.buffers, "value": replace(value, alias_of="owner"), "owner": replace(value, name="owner")}
    with pytest.raises(PlanError, match="not one contiguous component"):
        state_ports(replace(plan, buffers=buffers))
