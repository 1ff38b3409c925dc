from dataclasses import replace

import pytest

from deltaloom.backends.backend import load_program
from deltaloom.errors import PlanError
from deltaloom.formats.dtypes import F32, I32, Q8_0
from deltaloom.plan import kernels as op
from deltaloom.plan.buffers import Buffer, Dim, Role
from deltaloom.plan.plan import Plan, Step

ROWS, WIDTH = Dim("rows"), Dim("width")
SIZES = {"rows": 3, "width": 64}
X = Buffer("x", Role.INPUT, F32, (ROWS, WIDTH))
Y = Buffer("y", Role.OUTPUT, F32, (ROWS, WIDTH))
STEP = Step(op.SIGMOID, {"x": "x", "y": "y"})


def plan_of(*buffers, step=STEP):
    return Plan(SIZES, {buffer.name: buffer for buffer in (X, Y, *buffers)}, (step,))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (Step(op.SIGMOID, {"y": "y"}), r"step 0 \(sigmoid\): port x is not bound"),
        (Step(op.SIGMOID, {"x": "x", "y": "y", "z": "x"}), "no port z"),
        (Step(op.SIGMOID, {"x": "z", "y": "y"}), "z, which is no buffer"),
        (Step(op.SIGMOID, {"x": "y", "y": "y"}), "y is read before it is written"),
        (Step(op.SIGMOID, {"x": "x", "y": "x"}), "the input x is written"),
        (Step(op.L2_NORM, STEP.bindings, {"dim": 8}), "takes the parameters"),
        (Step(op.L2_NORM, STEP.bindings, {"dim": 7, "scale": 1.0}), "x has an axis of 64"),
    ],
)
def test_a_step_that_breaks_its_contract_is_refused(step, message):
    with pytest.raises(PlanError, match=message):
        plan_of(step=step)


@pytest.mark.parametrize(
    ("buffer", "message"),
    [
        (replace(Y, shape=(ROWS, WIDTH * 2)), "y has an axis of 128"),
        (replace(Y, shape=(ROWS,)), r"y has the shape \[3\]"),
        (replace(X, dtype=I32), "does not take x, which is I32"),
        (replace(X, role=Role.STATE), "state buffers and state ports go together"),
        (replace(X, name="memory", role=Role.STATE), "no step binds the state buffer memory"),
        (replace(X, name="twin", dtype=I32, alias_of="x"), "twin cannot be an alias of x"),
    ],
)
def test_a_buffer_that_does_not_fit_is_refused(buffer, message):
    with pytest.raises(PlanError, match=message):
        plan_of(buffer)


def test_aliases_and_unused_optional_buffers_need_no_memory():
    plan = plan_of(replace(X, name="twin", alias_of="x"), replace(X, name="spare", optional=True))
    assert list(plan.used) == ["x", "y"]


def test_a_kernel_that_the_back_end_lacks_is_refused_at_load():
    plan = plan_of(step=replace(STEP, kernel=replace(op.SIGMOID, name="unheard_of")))
    with pytest.raises(PlanError, match="unheard_of"):
        load_program("reference", plan, {}, threads=1)


def test_sizes_follow_dimensions_and_blocks():
    assert [dim.size(SIZES) for dim in (ROWS * 5, ROWS // 2, (ROWS * 5).aligned(8))] == [15, 2, 16]
    assert replace(X, dtype=Q8_0).nbytes(SIZES) == 3 * 2 * 34
