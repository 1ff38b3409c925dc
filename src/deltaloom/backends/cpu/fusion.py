"""Rewrites a plan into the kernels of this back end. Fusing changes no bit of any result."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from deltaloom.backends.cpu import fused
from deltaloom.backends.cpu.isa import Isa
from deltaloom.backends.cpu.panels import Panels, panels_of
from deltaloom.backends.fusion import gated_delta_net, head_slice, rotate, step_like
from deltaloom.formats.dtypes import F32, I32
from deltaloom.plan import kernels as op
from deltaloom.plan.buffers import Buffer, Role
from deltaloom.plan.inputs import PAIR, SHORTLIST
from deltaloom.plan.plan import Plan, Step
from deltaloom.plan.rewrite import Graph, rewrite


def fuse(plan: Plan, isa: Isa) -> Plan:
    for rule in gated_delta_net, rotate, _attention, _listed_matmul, _matmul, partial(_quantize, isa):
        plan = rewrite(plan, rule)
    return plan


def _attention(graph: Graph, step: Step) -> Sequence[Step] | None:
    if step.kernel in (op.STORE_KV, op.STORE_KV_Q8):
        return [replace(step, kernel=fused.store_kv(graph.buffers[step.bindings["keys"]].dtype))]
    gated = None
    if step.kernel is op.SIGMOID_GATE:
        gated = graph.source(step, "x", op.ATTENTION) or graph.source(step, "x", op.ATTENTION_Q8)
    if (attention := gated or step).kernel not in (op.ATTENTION, op.ATTENTION_Q8):
        return None
    n, bindings, y = graph.plan.variables(attention), dict(attention.bindings), graph.buffers[step.bindings["y"]]
    place: dict[str, float] = {"period": n["dim"], "offset": 0}
    if gated:
        bindings["gate"], place = head_slice(graph, step, "other", n["dim"])
    for name, dtype in ("turns", I32), ("softmax", F32):
        shape = y.shape[0], y.shape[1] // n["dim"], PAIR
        bindings[name] = graph.declare(Buffer(f"{y.name}.{name}", Role.ACTIVATION, dtype, shape, y.layer))
    kv = graph.buffers[bindings["keys"]].dtype
    attend = step_like(step, fused.attend(kv), bindings, **place, **attention.params)
    return [step_like(step, fused.store_kv(kv), bindings), attend]


def _listed_matmul(graph: Graph, step: Step) -> Sequence[Step] | None:
    """A row of a panel cannot be read alone, so the listed rows get panels of their own."""
    if step.kernel is not op.LISTED_MATMUL:
        return None
    x, table, y = (graph.buffers[step.bindings[port]] for port in ("x", "weight", "y"))
    rows = graph.declare(Buffer(f"{table.name}.listed", Role.STASH, table.dtype, (SHORTLIST, table.shape[1])))
    held = graph.declare(Buffer(f"{table.name}.held", Role.STASH, I32, (SHORTLIST,)))
    products = graph.declare(Buffer(f"{y.name}.listed", Role.ACTIVATION, F32, (y.shape[0], SHORTLIST)))
    listed = {"shortlist": step.bindings["shortlist"]}
    return [
        replace(step, kernel=fused.GATHER_ROWS, bindings={"table": table.name, **listed, "held": held, "y": rows}),
        replace(step, kernel=op.MATMUL, bindings={"x": x.name, "weight": rows, "y": products}),
        replace(step, kernel=fused.SPREAD, bindings={"x": products, **listed, "y": y.name}),
    ]


def _matmul(graph: Graph, step: Step) -> Sequence[Step] | None:
    if step.kernel is op.MATMUL:
        return [step_like(step, fused.matmul(), dict(step.bindings))]
    port = {op.ADD: "residual", op.SILU_GATE: "gate"}.get(step.kernel)
    if port and (product := graph.source(step, "x", op.MATMUL)):
        return [step_like(step, fused.matmul(), {**product.bindings, port: step.bindings["other"]})]
    return None


def _quantize(isa: Isa, graph: Graph, step: Step) -> Sequence[Step] | None:
    """Gives a quantised matrix its int8 input.

    The first product of an input makes it in every type that the others take, so that all can share one stage.
    """
    if step.kernel is not fused.matmul():
        return None
    x = graph.buffers[step.bindings["x"]]
    products = [
        other for other in graph.readers[x.name] if other.kernel is step.kernel and other.bindings["x"] == x.name
    ]
    layouts = {product: panels_of(isa, graph.plan.dtype(product)) for product in products}
    types = {product: panels.activations for product, panels in layouts.items() if isinstance(panels, Panels)}
    source, eps = {"x": x.name}, 0.0
    if (norm := graph.source(step, "x", op.RMS_NORM, readers=None)) and graph.plan.variables(norm)["groups"] == 1:
        source, eps = {"x": norm.bindings["x"], "norm": norm.bindings["weight"]}, norm.params["eps"]
    steps = []
    for dtype in dict.fromkeys(types.values()) if step is products[0] else ():
        shape = x.shape[0].aligned(isa.tile_rows), x.shape[1]
        y = graph.declare(Buffer(f"{x.name}.{dtype}", Role.ACTIVATION, dtype, shape, x.layer))
        steps.append(replace(step, kernel=fused.quantize(dtype), bindings=source | {"y": y}, params={"eps": eps}))
    if step in types:
        step = step_like(step, fused.matmul(types[step]), {**step.bindings, "x": f"{x.name}.{types[step]}"})
    return [*steps, step]
