"""Rewrites a plan into the kernels of this back end. Fusing changes no bit of any result."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from deltaloom.backends.cpu import fused
from deltaloom.backends.cpu.isa import Isa
from deltaloom.backends.cpu.panels import Panels, panels_of
from deltaloom.backends.fusion import (
    gated_delta_net,
    gated_experts,
    head_slice,
    lora_down,
    rotate,
    row_norm,
    step_like,
    whole_product,
)
from deltaloom.formats.dtypes import F32, I32, DType
from deltaloom.plan import kernels as op
from deltaloom.plan.adapters import LORA_DOWN, LORA_UP
from deltaloom.plan.buffers import Buffer, Role
from deltaloom.plan.contract import KernelSpec
from deltaloom.plan.inputs import PAIR, SEQUENCES, SHORTLIST
from deltaloom.plan.plan import Plan, Step
from deltaloom.plan.rewrite import Graph, rewrite

# Each kind of product, from its kernel for floats to that for other inputs.
_PRODUCTS: dict[KernelSpec, Callable[..., KernelSpec]] = {
    kind(): kind for kind in (fused.matmul, fused.adapted_matmul, fused.expert_matmul)
}
_ADDING = op.MATMUL.backward_kernels[0], *op.SLICE.backward_kernels
_INPUTS = {"weight": "x", "gate_weight": "gate_x"}


def fuse(plan: Plan, isa: Isa) -> Plan:
    for rule in _delta_net, rotate, _attention, _listed_matmul, _matmul, _experts, partial(_quantize, isa):
        plan = rewrite(plan, rule)
    return rewrite(plan, _gradient_sum) if plan.trained else plan


def _gradient_sum(graph: Graph, step: Step) -> Sequence[Step] | None:
    for kernel in _ADDING if step.kernel is op.ADD else ():
        if share := graph.source(step, "x", kernel):
            bindings = {**share.bindings, "residual": step.bindings["other"], "dx": step.bindings["y"]}
            return [replace(share, kernel=fused.with_residual(kernel), bindings=bindings)]
    return None


def _delta_net(graph: Graph, step: Step) -> Sequence[Step] | None:
    if not (steps := gated_delta_net(graph, step)):
        return None
    (layer,) = steps
    shape = SEQUENCES, PAIR * int(layer.params["key_heads"])
    arrivals = graph.declare(Buffer("arrivals", Role.COUNTER, I32, shape))
    return [replace(layer, kernel=fused.SPLIT_DELTA_NET, bindings={**layer.bindings, "arrivals": arrivals})]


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
    if step.kernel is LORA_DOWN:
        return [lora_down(graph, step)]
    ending = {op.ADD: "residual", op.SILU_GATE: "gate"}.get(step.kernel)
    if not (product := whole_product(graph, step, "x" if ending else None)):
        return None
    bindings = {**product.bindings, **({ending: step.bindings["other"]} if ending else {})}
    kind = fused.adapted_matmul if product.kernel is LORA_UP else fused.matmul
    return [step_like(step, kind(), bindings, **product.params)]


def _experts(graph: Graph, step: Step) -> Sequence[Step] | None:
    if step.kernel is op.ROUTE:
        return [step, replace(step, kernel=fused.SORT_ROUTES)]
    if step.kernel is op.EXPERT_MATMUL:
        return [replace(step, kernel=fused.expert_matmul())]
    if not (products := gated_experts(graph, step)):
        return None
    up, gate = products
    bindings = {**up.bindings, "gate_x": gate.bindings["x"], "gate_weight": gate.bindings["weight"]}
    return [step_like(step, fused.expert_matmul(), bindings, **up.params)]


def _quantize(isa: Isa, graph: Graph, step: Step) -> Sequence[Step] | None:
    """Gives a quantised matrix its int8 input.

    The first product of an input makes it in every type that the others take, so that all can share one stage.
    """
    if step.kernel not in _PRODUCTS:
        return None
    x = graph.buffers[step.bindings["x"]]
    products = [other for other in graph.readers[x.name] if other.kernel in _PRODUCTS and other.bindings["x"] == x.name]
    steps = []
    if step is products[0]:
        source, eps = row_norm(graph, step)
        wanted = (dtype for product in products for dtype in _input_types(isa, graph, product).values() if dtype != F32)
        for dtype in dict.fromkeys(wanted):
            shape = x.shape[0].aligned(isa.tile_rows), x.shape[1]
            y = graph.declare(Buffer(f"{x.name}.{dtype}", Role.ACTIVATION, dtype, shape, x.layer))
            steps.append(replace(step, kernel=fused.quantize(dtype), bindings=source | {"y": y}, params={"eps": eps}))
    types = _input_types(isa, graph, step)
    if inputs := {port: f"{x.name}.{dtype}" for port, dtype in types.items() if dtype != F32}:
        step = replace(step, kernel=_PRODUCTS[step.kernel](*types.values()), bindings={**step.bindings, **inputs})
    return [*steps, step]


def _input_types(isa: Isa, graph: Graph, product: Step) -> dict[str, DType]:
    """By port."""
    matrices = {x: graph.buffers[product.bindings[port]] for port, x in _INPUTS.items() if port in product.bindings}
    layouts = {x: panels_of(isa, matrix.dtype) for x, matrix in matrices.items()}
    return {x: panels.activations if isinstance(panels, Panels) else F32 for x, panels in layouts.items()}
