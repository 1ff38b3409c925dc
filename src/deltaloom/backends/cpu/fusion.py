"""Rewrites a plan into the kernels of this back end. Fusing changes no bit of any result."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from deltaloom.backends.cpu import fused
from deltaloom.backends.cpu.isa import Isa
from deltaloom.backends.cpu.panels import Panels, panels_of
from deltaloom.formats.dtypes import F32, I32
from deltaloom.plan import kernels as op
from deltaloom.plan.buffers import Buffer, Role
from deltaloom.plan.contract import KernelSpec
from deltaloom.plan.inputs import PAIR, SHORTLIST
from deltaloom.plan.plan import Plan, Step
from deltaloom.plan.rewrite import Graph, rewrite


def fuse(plan: Plan, isa: Isa) -> Plan:
    for rule in _gated_delta_net, _rotate, _attention, _listed_matmul, _matmul, partial(_quantize, isa):
        plan = rewrite(plan, rule)
    return plan


def _step(like: Step, kernel: KernelSpec, bindings: dict[str, str], **params: float) -> Step:
    """A step that writes what `like` did, with those of `bindings` that the kernel has ports for."""
    given = {**bindings, "y": like.bindings["y"]}
    ports = {port.name: given[port.name] for port in kernel.ports if port.name in given}
    return replace(like, kernel=kernel, bindings=ports, params=params)


def _gated_delta_net(graph: Graph, step: Step) -> Sequence[Step] | None:
    norm = graph.source(step, "x", op.RMS_NORM) if step.kernel is op.SILU_GATE else None
    rule = graph.source(norm, "x", op.DELTA_RULE)
    q, k = (graph.source(rule, port, op.L2_NORM) for port in "qk")
    slices = graph.source(q, "x", op.SLICE), graph.source(k, "x", op.SLICE), graph.source(rule, "v", op.SLICE)
    conv, *others = {graph.source(part, "x", op.CAUSAL_CONV, readers=3) for part in slices}
    decay, beta = graph.source(rule, "log_decay", op.LOG_DECAY), graph.source(rule, "beta", op.SIGMOID)
    if not (norm and rule and q and k and conv and decay and beta) or others:
        return None
    n = graph.plan.variables(rule)
    keys = n["key_heads"] * n["key_dim"]
    found = [part.params["offset"] for part in slices if part], q.params["dim"], k.params["dim"]
    if (
        found != ([0, keys, 2 * keys], n["key_dim"], n["key_dim"])
        or graph.plan.variables(norm)["dim"] != n["value_dim"]
    ):
        return None
    bindings = {**rule.bindings, **decay.bindings, **conv.bindings, "norm": norm.bindings["weight"]}
    bindings |= {"decay": decay.bindings["x"], "beta": beta.bindings["x"], "gate": step.bindings["other"]}
    scales = {"query_scale": q.params["scale"], "key_scale": k.params["scale"]}
    params = {"key_heads": n["key_heads"], **rule.params, **scales, **norm.params}
    return [_step(step, fused.GATED_DELTA_NET, bindings, **params)]


def _head_slice(graph: Graph, step: Step, port: str, dim: float) -> tuple[str, dict[str, float]]:
    """Where the heads at `port` lie, looking past a slice: a buffer, their period and their offset."""
    if (part := graph.source(step, port, op.SLICE)) and part.params["dim"] == dim:
        return part.bindings["x"], {"period": part.params["period"], "offset": part.params["offset"]}
    return step.bindings[port], {"period": dim, "offset": 0}


def _rotate(graph: Graph, step: Step) -> Sequence[Step] | None:
    if step.kernel is not op.ROPE:
        return None
    dim, first, bindings, eps = step.params["dim"], step, dict(step.bindings), 0.0
    if (norm := graph.source(step, "x", op.RMS_NORM)) and graph.plan.variables(norm)["dim"] == dim:
        first, bindings["norm"], eps = norm, norm.bindings["weight"], norm.params["eps"]
    bindings["x"], place = _head_slice(graph, first, "x", dim)
    return [_step(step, fused.ROTATE, bindings, dim=dim, eps=eps, **place)]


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
        bindings["gate"], place = _head_slice(graph, step, "other", n["dim"])
    for name, dtype in ("turns", I32), ("softmax", F32):
        shape = y.shape[0], y.shape[1] // n["dim"], PAIR
        bindings[name] = graph.declare(Buffer(f"{y.name}.{name}", Role.ACTIVATION, dtype, shape, y.layer))
    kv = graph.buffers[bindings["keys"]].dtype
    attend = _step(step, fused.attend(kv), bindings, **place, **attention.params)
    return [_step(step, fused.store_kv(kv), bindings), attend]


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
        return [_step(step, fused.matmul(), dict(step.bindings))]
    port = {op.ADD: "residual", op.SILU_GATE: "gate"}.get(step.kernel)
    if port and (product := graph.source(step, "x", op.MATMUL)):
        return [_step(step, fused.matmul(), {**product.bindings, port: step.bindings["other"]})]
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
        step = _step(step, fused.matmul(types[step]), {**step.bindings, "x": f"{x.name}.{types[step]}"})
    return [*steps, step]
