"""Rewrites a model's plan into the forward half of a training plan."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from deltaloom.formats.dtypes import F32
from deltaloom.plan import kernels as op
from deltaloom.plan import training_kernels as whole
from deltaloom.plan.buffers import Buffer, Dim, Role
from deltaloom.plan.contract import KernelSpec
from deltaloom.plan.inputs import ONE, OUTPUTS, ROWS
from deltaloom.plan.plan import Plan, Step
from deltaloom.plan.rewrite import Graph, rewrite

LOSSES = "losses"
INTERVAL = 128  # Rows between the delta states that are kept. With heads of 128, they take as much room as y.


class LoraShape(NamedTuple):
    rank: int
    scale: float


def lora_names(matrix: str) -> tuple[str, str]:
    """Of the down and the up projection beside a matrix."""
    return f"{matrix}.lora_down", f"{matrix}.lora_up"


def with_loss(plan: Plan) -> Plan:
    """For whole sequences, ending in LOSSES. The steps on output rows become the phase "loss"."""
    return rewrite(rewrite(plan, _stateless), _loss)


def with_loras(plan: Plan, loras: Mapping[str, LoraShape]) -> Plan:
    """Adds a low-rank product to that of each named matrix."""
    return rewrite(plan, partial(_lora, loras))


def _stateless(graph: Graph, step: Step) -> Sequence[Step] | None:
    y = graph.buffers[step.bindings["y"]]

    def beside(name: str, *shape: Dim) -> str:
        return graph.declare(replace(y, name=f"{y.name}.{name}", shape=shape))

    match step.kernel:
        case op.CAUSAL_CONV:
            sums = beside("sums", *y.shape)
            return [_instead(step, whole.CONVOLVE, {"y": sums}), _instead(step, whole.SILU, {"x": sums})]
        case op.ATTENTION:
            n = graph.plan.variables(step)
            log_sums = beside("log_sums", ROWS, ONE * n["heads"])
            return [_instead(step, whole.SELF_ATTENTION, {"log_sums": log_sums}, dim=n["dim"])]
        case op.DELTA_RULE:
            states = beside("states", ROWS // INTERVAL, *graph.buffers[step.bindings["state"]].shape[1:])
            return [_instead(step, whole.DELTA_SCAN, {"states": states}, interval=INTERVAL, **step.params)]
    return None


def _loss(graph: Graph, step: Step) -> Sequence[Step] | None:
    if graph.buffers[step.bindings["y"]].shape[0].name != OUTPUTS.name:
        return None
    step = replace(step, phase="loss")
    if step.kernel is op.TAKE_ROWS:  # Each piece of the outputs reads it again, so the arena may not have it.
        graph.declare(replace(graph.buffers[step.bindings["x"]], role=Role.OUTPUT))
    if step.kernel is not op.SAMPLE:
        return [step]
    logits = graph.declare(replace(graph.buffers[step.bindings["logits"]], role=Role.ACTIVATION))
    losses = graph.declare(Buffer(LOSSES, Role.OUTPUT, F32, (OUTPUTS,)))
    return [_instead(step, whole.CROSS_ENTROPY, {"x": logits, "targets": "targets", "y": losses})]


def _lora(loras: Mapping[str, LoraShape], graph: Graph, step: Step) -> Sequence[Step] | None:
    if step.kernel is not op.MATMUL or (matrix := graph.buffers[step.bindings["weight"]]).name not in loras:
        return None
    (width, depth), y = matrix.shape, graph.buffers[step.bindings["y"]]
    rank, scale = ONE * loras[matrix.name].rank, loras[matrix.name].scale
    down, up = (
        graph.declare(replace(matrix, name=name, dtype=F32, shape=shape))
        for name, shape in zip(lora_names(matrix.name), [(rank, depth), (width, rank)], strict=True)
    )
    low, scaled, change, base = (
        graph.declare(replace(y, name=f"{y.name}.{name}", shape=(y.shape[0], size)))
        for name, size in {"low": rank, "scaled": rank, "change": width, "base": width}.items()
    )
    lora = replace(step, condition="lora")
    return [
        _instead(lora, op.MATMUL, {"weight": down, "y": low}),
        _instead(lora, whole.SCALE, {"x": low, "y": scaled}, factor=scale),
        _instead(lora, op.MATMUL, {"x": scaled, "weight": up, "y": change}),
        _instead(step, op.MATMUL, {"y": base}),
        _instead(lora, op.ADD, {"x": base, "other": change}),
    ]


def _instead(step: Step, kernel: KernelSpec, bindings: Mapping[str, str], **params: float) -> Step:
    """Ports that `bindings` leaves out are bound as the step's were."""
    given = {**step.bindings, **bindings}
    return replace(step, kernel=kernel, bindings={port.name: given[port.name] for port in kernel.ports}, params=params)
