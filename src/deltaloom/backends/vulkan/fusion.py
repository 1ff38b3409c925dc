"""Rewrites a plan into few steps, since a GPU idles between dispatches. A GDN layer takes six, and attention seven."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from deltaloom.backends.fusion import (
    ROTATE,
    gated_delta_net,
    gated_experts,
    head_slice,
    lora_down,
    rotate,
    row_norm,
    whole_product,
)
from deltaloom.formats.dtypes import F16, FLOAT_TYPES, I8, I32, WEIGHT_TYPES, DType
from deltaloom.plan import kernels as op
from deltaloom.plan.adapters import LORA_DOWN
from deltaloom.plan.buffers import Role
from deltaloom.plan.contract import KernelSpec, Port, reads, writes
from deltaloom.plan.cost import Cost
from deltaloom.plan.plan import Plan, Step
from deltaloom.plan.rewrite import Graph, rewrite

ATTENDING = op.ATTENTION, op.ATTENTION_Q8
STORING = op.STORE_KV, op.STORE_KV_Q8


def fuse(plan: Plan) -> Plan:
    """The result has no operation counts: those are the unfused plan's."""
    for rule in gated_delta_net, rotate, _attention, _product, _experts, _siblings, _normed:
        plan = rewrite(plan, rule)
    return plan


@cache
def products(count: int) -> KernelSpec:
    """For each matrix: y = x @ weight.T * silu(x @ gate.T) + residual, after an RMS norm if `norm` is bound.

    A matrix whose `up` is bound has a LORA_UP straight after its product.
    """

    def lora(matrix: str, width: str) -> tuple[Port, Port]:
        up = reads(f"{matrix}_up", f"{matrix}_stacked {width}", F16, optional=True)
        return up, reads(f"{matrix}_places", "choices 3", I32, optional=True)

    ports = [
        reads("x", "rows depth"),
        reads("norm", "depth", optional=True),
        reads("gate", "width0 depth", *WEIGHT_TYPES, optional=True),
        reads("residual", "rows width0", optional=True),
        reads("low", "rows low_width", optional=True),
        reads("adapters", "rows", I32, optional=True),
        *lora("gate", "width0"),
    ]
    for part in range(count):
        ports += lora(f"weight{part}", f"width{part}")
        ports += reads(f"weight{part}", f"width{part} depth", *WEIGHT_TYPES), writes(f"y{part}", f"rows width{part}")
    return KernelSpec("products", tuple(ports), lambda _: Cost(), ("eps",))


# The same for one matrix of stacked experts, as `EXPERT_MATMUL` does it.
EXPERT_PRODUCTS = KernelSpec(
    "products",
    (
        reads("x", "rows depth"),
        reads("norm", "depth", optional=True),
        reads("gate", "experts*width0 depth", *WEIGHT_TYPES, optional=True),
        reads("weight0", "experts*width0 depth", *WEIGHT_TYPES),
        reads("routes", "routes 5", I32),
        writes("y0", "routes width0"),
    ),
    lambda _: Cost(),
    ("eps", "routed"),
)


@cache
def attention(kv: DType) -> KernelSpec:
    """Attention between its projections. `q` and `gate` are sliced as `SLICE` does. With no `q`, it only stores."""
    optional: tuple[Port, ...] = (
        reads("q", "rows heads*period"),
        reads("q_norm", "dim"),
        reads("k_norm", "dim"),
        reads("angles", "rows 2*pairs"),
        reads("gate", "rows heads*gate_period"),
        *op.kv_scale_ports(),
        writes("y", "rows heads*dim"),
    )
    ports = (
        reads("k", "rows kv_heads*dim"),
        reads("v", "rows kv_heads*dim"),
        *op.PAGE_PORTS,
        *op.kv_ports(kv),
        *(replace(port, optional=True) for port in optional),
    )
    params = "period", "offset", "gate_period", "gate_offset", "eps", "skipped"
    return KernelSpec("attention", ports, lambda _: Cost(), params)


def _attention(graph: Graph, step: Step) -> Sequence[Step] | None:
    gated = None
    if step.kernel is op.SIGMOID_GATE:
        gated = graph.source(step, "x", op.ATTENTION) or graph.source(step, "x", op.ATTENTION_Q8)
    if (core := gated or step).kernel not in (*ATTENDING, *STORING):
        return None
    dim, bindings = graph.plan.variables(core)["dim"], dict(core.bindings)
    params = {"period": dim, "offset": 0, "gate_period": dim, "gate_offset": 0, "eps": 0.0, "skipped": 0, **core.params}
    if gated:
        bindings["gate"], place = head_slice(graph, step, "other", dim)
        bindings["y"] = step.bindings["y"]
        params |= {f"gate_{name}": value for name, value in place.items()}
    for port, turn in _rotations(graph, core, dim).items():  # The queries come last, so their place is the one kept.
        names = {"x": port, "norm": f"{port}_norm", "angles": "angles"}
        bindings |= {names[old]: name for old, name in turn.bindings.items() if old in names}
        params |= {name: turn.params[name] for name in ("period", "offset", "eps")}
    return [replace(step, kernel=attention(I8 if "key_scales" in bindings else F16), bindings=bindings, params=params)]


def _rotations(graph: Graph, core: Step, dim: int) -> dict[str, Step]:
    """The steps that turn the keys and any queries, by port. None, unless they all do it alike and no key is sliced."""
    ports = [port for port in "kq" if port in core.bindings]
    turns = {port: turn for port in ports if (turn := graph.source(core, port, ROTATE)) and turn.params["dim"] == dim}
    forms = {(turn.bindings["angles"], "norm" in turn.bindings, turn.params["eps"]) for turn in turns.values()}
    return turns if len(turns) == len(ports) and len(forms) == 1 and turns["k"].params["period"] == dim else {}


def _product(graph: Graph, step: Step) -> Sequence[Step] | None:
    if step.kernel is LORA_DOWN:
        return [lora_down(graph, step)]
    if not (product := whole_product(graph, step, "x" if step.kernel in (op.ADD, op.SILU_GATE) else None)):
        return None
    bindings = {**_as_matrix(product, "weight0"), "y0": step.bindings["y"]}
    if step.kernel is op.ADD:
        bindings["residual"] = step.bindings["other"]
    elif step.kernel is op.SILU_GATE:
        gate = whole_product(graph, step, "other")
        if not gate or _input(graph, gate) != _input(graph, product):
            return None
        bindings |= _as_matrix(gate, "gate")
    return [replace(step, kernel=products(1), bindings=bindings, params={"eps": 0.0})]


def _as_matrix(product: Step, matrix: str) -> dict[str, str]:
    """A product's inputs, at the ports of one matrix of `products`."""
    ports = {"weight": matrix, "up": f"{matrix}_up", "places": f"{matrix}_places"}
    return {ports.get(port, port): name for port, name in product.bindings.items() if port != "y"}


def _experts(graph: Graph, step: Step) -> Sequence[Step] | None:
    product, bindings = step, {"y0": step.bindings.get("y", "")}
    if (pair := gated_experts(graph, step)) and _input(graph, pair[0]) == _input(graph, pair[1]):
        product, bindings["gate"] = pair[0], pair[1].bindings["weight"]
    elif step.kernel is not op.EXPERT_MATMUL:
        return None
    bindings |= {"weight0": product.bindings["weight"], **{port: product.bindings[port] for port in ("x", "routes")}}
    return [replace(step, kernel=EXPERT_PRODUCTS, bindings=bindings, params={"eps": 0.0, **product.params})]


def _input(graph: Graph, product: Step) -> tuple[str, bool]:
    """What a product stages: a buffer, as floats or as int8."""
    weight = product.bindings.get("weight") or product.bindings["weight0"]
    return product.bindings["x"], graph.buffers[weight].dtype in FLOAT_TYPES


def _siblings(graph: Graph, step: Step) -> Sequence[Step] | None:
    """The first plain product of an input computes them all."""

    def is_plain(other: Step) -> bool:
        return other.kernel is products(1) and not other.bindings.keys() & {"gate", "residual"}

    if not is_plain(step):
        return None
    readers = graph.readers[step.bindings["x"]]
    alike = [other for other in readers if is_plain(other) and _input(graph, other) == _input(graph, step)]
    if step is not alike[0]:
        return []
    ports = {port.replace("0", str(at)): name for at, part in enumerate(alike) for port, name in part.bindings.items()}
    return [replace(step, kernel=products(len(alike)), bindings=ports)]


def _normed(graph: Graph, step: Step) -> Sequence[Step] | None:
    """This one rule changes bits, so it spares the logits: they must be the same with an MTP head as without."""
    if step.kernel.name != "products" or graph.buffers[step.bindings["y0"]].role is not Role.ACTIVATION:
        return None
    source, eps = row_norm(graph, step)
    if "norm" not in source:
        return None
    return [replace(step, bindings={**step.bindings, **source}, params={**step.params, "eps": eps})]
