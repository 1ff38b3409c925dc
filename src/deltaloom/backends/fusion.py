"""Fused kernels that more than one back end has: their contracts, and the rules that find them."""

from collections.abc import Sequence
from dataclasses import replace

from deltaloom.plan import kernels as op
from deltaloom.plan.adapters import LORA_DOWN, LORA_UP
from deltaloom.plan.buffers import Sizes
from deltaloom.plan.contract import KernelSpec, reads, writes
from deltaloom.plan.cost import Cost
from deltaloom.plan.plan import Step
from deltaloom.plan.rewrite import Graph


def sum_of(parts: Sequence[tuple[KernelSpec, dict[str, int]]], n: Sizes) -> Cost:
    return sum((kernel.operations({**n, **variables}) for kernel, variables in parts), Cost())


# A slice, an RMS norm if `norm` is bound, then rope.
ROTATE = KernelSpec(
    "rotate",
    (
        reads("x", "rows groups*period"),
        reads("norm", "norm_width", optional=True),
        reads("angles", "rows 2*pairs"),
        writes("y", "rows groups*dim"),
    ),
    lambda n: sum_of([(op.ROPE, {}), (op.RMS_NORM, {"dim": n.get("norm_width", 0)})], n),
    ("period", "offset", "dim", "eps"),
)


# All of a GDN layer between its projections.
GATED_DELTA_NET = KernelSpec(
    "gated_delta_net",
    (
        reads("x", "rows channels"),
        reads("decay", "rows value_heads"),
        reads("beta", "rows value_heads"),
        reads("gate", "rows value_heads*value_dim"),
        reads("weight", "channels taps"),
        reads("rate", "value_heads"),
        reads("bias", "value_heads"),
        reads("norm", "value_dim"),
        *op.SEQUENCE_PORTS,
        op.WINDOW_PORT,
        op.WINDOW_STASH_PORT,
        op.DELTA_STATE_PORT,
        *op.DELTA_STASH_PORTS,
        writes("y", "rows value_heads*value_dim"),
    ),
    lambda n: sum_of(
        [
            (op.CAUSAL_CONV, {}),
            (op.L2_NORM, {"groups": 2 * n["key_heads"], "dim": n["key_dim"]}),
            (op.SIGMOID, {"width": 2 * n["value_heads"]}),
            (op.DELTA_RULE, {}),
            (op.RMS_NORM, {"groups": n["value_heads"], "dim": n["value_dim"]}),
            (op.SILU_GATE, {"width": n["value_heads"] * n["value_dim"]}),
        ],
        n,
    ),
    ("key_heads", "tiled", "query_scale", "key_scale", "eps"),
)


# LORA_DOWN after an RMS norm, so that it need not wait for a step that the products do not need.
NORMED_LORA_DOWN = KernelSpec(
    "lora_down",
    (*LORA_DOWN.ports, reads("norm", "norm_width", optional=True)),
    lambda n: sum_of([(LORA_DOWN, {}), (op.RMS_NORM, {"groups": 1, "dim": n.get("norm_width", 0)})], n),
    ("eps",),
)


def step_like(like: Step, kernel: KernelSpec, bindings: dict[str, str], **params: float) -> Step:
    """A step that writes what `like` did, with those of `bindings` that the kernel has ports for."""
    given = {**bindings, "y": like.bindings["y"]}
    ports = {port.name: given[port.name] for port in kernel.ports if port.name in given}
    return replace(like, kernel=kernel, bindings=ports, params=params)


def whole_product(graph: Graph, step: Step, port: str | None = None) -> Step | None:
    """The product that is this step, or that writes its `port`. A LORA_UP is given the inputs of its MATMUL."""
    last = graph.source(step, port, op.MATMUL) or graph.source(step, port, LORA_UP) if port else step
    if last and last.kernel is LORA_UP and (base := graph.source(last, "x", op.MATMUL)):
        return replace(last, bindings={**base.bindings, **last.bindings, "x": base.bindings["x"]})
    return last if last and last.kernel is op.MATMUL else None


def row_norm(graph: Graph, step: Step) -> tuple[dict[str, str], float]:
    """The bindings and the `eps` with which a step takes in any RMS norm of whole rows that writes its `x`."""
    if (norm := graph.source(step, "x", op.RMS_NORM, readers=None)) and graph.plan.variables(norm)["groups"] == 1:
        return {"x": norm.bindings["x"], "norm": norm.bindings["weight"]}, norm.params["eps"]
    return {"x": step.bindings["x"]}, 0.0


def lora_down(graph: Graph, step: Step) -> Step:
    source, eps = row_norm(graph, step)
    return step_like(step, NORMED_LORA_DOWN, {**step.bindings, **source}, eps=eps)


def gated_delta_net(graph: Graph, step: Step) -> Sequence[Step] | None:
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
    return [step_like(step, GATED_DELTA_NET, bindings, **params)]


def gated_experts(graph: Graph, step: Step) -> tuple[Step, Step] | None:
    """The two products of the experts' SwiGLU that ends in this step: the up projection, and its gate."""
    if step.kernel is not op.SILU_GATE:
        return None
    up, gate = (graph.source(step, port, op.EXPERT_MATMUL) for port in ("x", "other"))
    alike = up and gate and all(up.bindings[port] == gate.bindings[port] for port in ("x", "routes"))
    return (up, gate) if up and gate and alike else None


def head_slice(graph: Graph, step: Step, port: str, dim: float) -> tuple[str, dict[str, float]]:
    """Where the heads at `port` lie, looking past a slice: a buffer, their period and their offset."""
    if (part := graph.source(step, port, op.SLICE)) and part.params["dim"] == dim:
        return part.bindings["x"], {"period": part.params["period"], "offset": part.params["offset"]}
    return step.bindings[port], {"period": dim, "offset": 0}


def rotate(graph: Graph, step: Step) -> Sequence[Step] | None:
    if step.kernel is not op.ROPE:
        return None
    dim, first, bindings, eps = step.params["dim"], step, dict(step.bindings), 0.0
    if (norm := graph.source(step, "x", op.RMS_NORM)) and graph.plan.variables(norm)["dim"] == dim:
        first, bindings["norm"], eps = norm, norm.bindings["weight"], norm.params["eps"]
    bindings["x"], place = head_slice(graph, first, "x", dim)
    return [step_like(step, ROTATE, bindings, dim=dim, eps=eps, **place)]
