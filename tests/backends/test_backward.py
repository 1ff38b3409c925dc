"""Each backward kernel against finite differences of its forward kernel, and the CPU's against the reference's."""

from contextlib import closing
from functools import cache

import numpy as np
import pytest

from deltaloom.backends.cpu import library
from deltaloom.backends.cpu.footprint import CpuFootprint
from deltaloom.backends.host import read_flat
from deltaloom.formats.dtypes import F32, Q4_K, WEIGHT_TYPES
from deltaloom.formats.tensor import Tensor
from deltaloom.plan import kernels as op
from deltaloom.plan import training_kernels as whole
from deltaloom.plan.backward import trainable, with_backward
from deltaloom.plan.buffers import Buffer, Role, gradient_of
from deltaloom.plan.contract import Access, KernelSpec
from deltaloom.plan.inputs import ONE, OUTPUTS, ROWS, TABLES, Capacity, Extent
from deltaloom.plan.plan import Plan, Step
from deltaloom.progress import silent
from tests.backends.cases import seeded_matrix
from tests.backends.harness import ISAS, Net, assert_same_bits, on_cpu, reference, single_chunks

LENGTHS = 1, 150, 2, 117  # Of the sequences: under a conv's taps, and over an interval and a block of attention.
COUNT, PICKED, EXPERTS, ACTIVE = sum(LENGTHS), 23, 5, 2


class Trial:
    """One kernel. Its activations are rows of trained tables, so that their gradients are weights' gradients."""

    def __init__(self):
        self.random = np.random.default_rng(0)
        self.buffers, self.steps, self.tensors = dict(TABLES), [], {}

    def weight(self, *shape, scale=1.0, mean=0.0, dtype=F32):
        name = f"weight{len(self.tensors)}"
        values = Tensor.of(name, self.random.normal(mean, scale, shape))
        self.tensors[name] = values if dtype == F32 else seeded_matrix(Net(single_chunks(1)), dtype, *shape)
        self.buffers[name] = Buffer(name, Role.WEIGHT, dtype, tuple(ONE * size for size in shape))
        return name

    def rows(self, width, **spread):
        return self(op.EMBED, (ROWS, width), table=self.weight(COUNT, width, **spread))

    def buffer(self, *shape, dtype=F32):
        dims = tuple(ONE * size if isinstance(size, int) else size for size in shape)
        name = f"buffer{len(self.buffers)}"
        self.buffers[name] = Buffer(name, Role.ACTIVATION, dtype, dims)
        return name

    def __call__(self, kernel, shape, **arguments):
        given = {name: name for name in TABLES} | arguments
        given["y"] = self.buffer(*shape, dtype=kernel.ports[-1].dtypes[0])
        bindings = {port.name: given[port.name] for port in kernel.ports}
        self.steps.append(Step(kernel, bindings, {name: given[name] for name in kernel.params}))
        return given["y"]

    def plan(self):
        self.result = self.steps[-1].bindings["y"]
        output = Buffer(self.result, Role.OUTPUT, F32, self.buffers[self.result].shape)
        sizes = Capacity(COUNT, 1, 1, COUNT + 1, PICKED + 1).sizes()
        forward = Plan(sizes, self.buffers | {self.result: output}, tuple(self.steps))
        trained = [name for name in trainable(forward) if self.buffers[name].dtype == F32]
        return with_backward(forward, self.result, trained)


def experts(trial, routed, dtype=F32, depth=64):
    routes = trial(
        op.ROUTE,
        (ROWS * ACTIVE, 5),
        scores=trial(op.ROPE_ANGLES, (ROWS, 2 * EXPERTS), frequencies=trial.weight(EXPERTS)),
        active=ACTIVE,
    )

    def product(x, routed, width, depth):
        weight = trial.weight(2 * EXPERTS * width, depth, scale=depth**-0.5, dtype=dtype)
        return trial(op.EXPERT_MATMUL, (ROWS * ACTIVE, width), x=x, weight=weight, routes=routes, routed=routed)

    y = product(trial.rows(depth), 0, 160, depth)
    return (product(y, 1, 288, 160) if routed else y), routes


def mixed(trial):
    x, routes = experts(trial, routed=False)
    widths = {"scores": 2 * EXPERTS, "shared": 160, "shared_gate": 1, "residual": 160}
    others = {port: trial.rows(width) for port, width in widths.items()}
    trial(op.MIX_EXPERTS, (ROWS, 160), x=x, routes=routes, active=ACTIVE, **others)


def attention(trial, heads, kv_heads, dim):
    q, k, v = (trial.rows(count * dim) for count in (heads, kv_heads, kv_heads))
    trial(whole.SELF_ATTENTION, (ROWS, heads * dim), q=q, k=k, v=v, log_sums=trial.buffer(ROWS, heads), dim=dim)


def delta(trial, tiled, interval):
    inputs = {
        "q": trial.rows(2 * 64, scale=0.12),
        "k": trial.rows(2 * 64, scale=0.12),
        "v": trial.rows(4 * 32),
        "log_decay": trial.rows(4, mean=-0.1, scale=0.03),
        "beta": trial.rows(4, mean=0.5, scale=0.1),
        "states": trial.buffer(ROWS // interval, 4, 64, 32),
    }
    trial(whole.DELTA_SCAN, (ROWS, 4 * 32), tiled=tiled, interval=interval, **inputs)


def entropy(trial):
    trial(whole.CROSS_ENTROPY, (OUTPUTS,), x=trial(op.TAKE_ROWS, (OUTPUTS, 77), x=trial.rows(77, scale=3)))


def product(width, depth, dtype=F32):
    return lambda t: t(op.MATMUL, (ROWS, width), x=t.rows(depth), weight=t.weight(width, depth, dtype=dtype))


def angles(trial):
    return trial(op.ROPE_ANGLES, (ROWS, 20), frequencies=trial.weight(10))


CASES = {
    "slice": lambda t: t(op.SLICE, (ROWS, 14), x=t.rows(40), period=20, offset=9, dim=7),
    "matmul": product(301, 267),
    "narrow matmul": product(3, 40),
    "shallow matmul": product(40, 3),
    "expert_matmul": lambda t: experts(t, routed=True),
    "mix_experts": mixed,
    "add": lambda t: t(op.ADD, (ROWS, 21), x=(x := t.rows(21)), other=t(op.SIGMOID, (ROWS, 21), x=x)),
    "silu_gate": lambda t: t(op.SILU_GATE, (ROWS, 21), x=t.rows(21), other=t.rows(21)),
    "sigmoid_gate": lambda t: t(op.SIGMOID_GATE, (ROWS, 21), x=t.rows(21), other=t.rows(21)),
    "silu": lambda t: t(whole.SILU, (ROWS, 21), x=t.rows(21)),
    "scale": lambda t: t(whole.SCALE, (ROWS, 21), x=t.rows(21), factor=0.3),
    "rms_norm": lambda t: t(op.RMS_NORM, (ROWS, 96), x=t.rows(96), weight=t.weight(48), eps=0.1),
    "l2_norm": lambda t: t(op.L2_NORM, (ROWS, 96), x=t.rows(96), dim=48, scale=0.7),
    "rope": lambda t: t(op.ROPE, (ROWS, 64), x=t.rows(64), angles=angles(t), dim=32),
    "log_decay": lambda t: t(op.LOG_DECAY, (ROWS, 19), x=t.rows(19), rate=t.weight(19), bias=t.weight(19)),
    "convolve": lambda t: t(whole.CONVOLVE, (ROWS, 304), x=t.rows(304), weight=t.weight(304, 4)),
    "self_attention": lambda t: attention(t, 6, 2, 32),
    "wide self_attention": lambda t: attention(t, 1, 1, 288),
    "delta_scan": lambda t: delta(t, tiled=0, interval=128),
    "tiled delta_scan": lambda t: delta(t, tiled=1, interval=50),
    "cross_entropy": entropy,
}
FROZEN = {f"frozen {dtype}": product(75, 512, dtype) for dtype in WEIGHT_TYPES[1:]}
FROZEN["frozen Q4_K experts"] = lambda t: experts(t, routed=False, dtype=Q4_K, depth=256)


@cache
def prepared(name):
    (CASES | FROZEN)[name](trial := Trial())
    return trial, trial.plan()


@pytest.fixture(scope="module", autouse=True)
def compiled(request):
    """The kernels of the chosen tests at once, since each compilation starts its own processes."""
    chosen = {
        item.callspec.params.get("name")
        for item in request.session.items
        if item.module is request.module and hasattr(item, "callspec")
    }
    plans = [prepared(name)[1] for name in CASES | FROZEN if name in chosen]
    launches = (how for plan in plans for how in CpuFootprint.of(plan, 2, ISAS["host"]).fullest_launches(plan.sizes))
    library.require(ISAS["host"], dict.fromkeys(how.variant for how in launches), 2, silent)


def run(backend, name, *, threads=2, changed=None, passes=1):
    """The result, its seeded gradient, and each trained weight's gradient."""
    trial, plan = prepared(name)
    random, extent = np.random.default_rng(1), Extent(COUNT, 1, PICKED, max(LENGTHS), 0)
    tables = {
        "tokens": random.permutation(COUNT) // 2 * 2,  # So that some repeat.
        "positions": np.concatenate(list(map(np.arange, LENGTHS))),
        "output_rows": random.permutation(COUNT)[:PICKED],
        "targets": random.integers(77, size=PICKED),
    }
    with closing(backend(plan, trial.tensors | (changed or {}), threads)) as program:
        shape = plan.buffers[trial.result].extents({**plan.sizes, **extent.sizes()})
        dy = tables[gradient_of(trial.result)] = random.normal(size=shape)
        for table in tables.keys() & plan.used.keys():
            program.view(table)[: len(tables[table])] = tables[table]
        program.run(extent)
        y = program.view(trial.result)[: len(dy)].copy()
        for _ in range(passes):
            program.run(Extent(COUNT, 1, PICKED, max(LENGTHS), 0, "backward"))
        sizes = {weight: np.prod(trial.tensors[weight].shape) for weight in plan.trained}
        return y, dy, {w: read_flat(program.view(gradient_of(w)), 0, size).copy() for w, size in sizes.items()}


def test_every_backward_kernel_has_a_case():
    specs = {spec for module in (op, whole) for spec in vars(module).values() if isinstance(spec, KernelSpec)}
    covered = {step.kernel for name in CASES for step in prepared(name)[1].steps}
    assert {kernel for spec in specs for kernel in spec.backward_kernels} <= covered


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("device", [reference, on_cpu("host")], ids=["reference", "cpu"])
def test_gradients_match_finite_differences(device, name):
    trial, _ = prepared(name)
    _, dy, gradients = run(device, name)
    for weight, gradient in gradients.items():
        values = trial.tensors[weight].array()
        # Every element goes uphill by its own amount, so that errors cannot hide in a small sum.
        direction = np.where(gradient < 0, -1, 1) * np.random.default_rng(2).uniform(size=gradient.size)
        change = (direction * 2e-3 * values.std()).reshape(values.shape)
        up, down = (
            run(device, name, changed={weight: Tensor.of(weight, values + sign * change)}, passes=0)[0]
            for sign in (1, -1)
        )
        assert np.sum((up - down) * dy) / 2 == pytest.approx(gradient @ change.ravel(), rel=2e-3), weight


@pytest.mark.parametrize("name", [*CASES, *FROZEN])
def test_the_cpu_matches_the_reference_within_its_scratch(name, fences_hold):
    (expected_y, _, expected), (y, _, gradients) = run(reference, name), run(on_cpu("host"), name)
    assert fences_hold()
    if name in CASES:  # The others round their inputs to int8.
        np.testing.assert_allclose(y, expected_y, rtol=0, atol=1e-5 * np.abs(expected_y).max())
    for weight, gradient in expected.items():
        np.testing.assert_allclose(
            gradients[weight], gradient, rtol=0, atol=2e-5 * np.abs(gradient).max(), err_msg=weight
        )


@pytest.mark.parametrize("name", CASES)
def test_threads_change_no_bit(name):
    (y, _, one), (other_y, _, many) = (run(on_cpu("host"), name, threads=threads) for threads in (1, 5))
    assert_same_bits(other_y, y)
    for weight in one:
        assert_same_bits(many[weight], one[weight], weight)


def test_a_frozen_weight_gets_no_gradient():
    _, plan = prepared("frozen Q8_0")
    written = [name for step in plan.steps for port, name in step.writes if port.access is Access.UPDATE]
    assert written == [gradient_of("weight0")]
