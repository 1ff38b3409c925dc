"""Contracts of the kernels that only this back end has. Each computes what the steps that it replaces do."""

from dataclasses import replace
from functools import cache

from deltaloom.backends.fusion import GATED_DELTA_NET, sum_of
from deltaloom.formats.dtypes import F32, I8, I32, WEIGHT_TYPES, DType
from deltaloom.plan import kernels as op
from deltaloom.plan.adapters import LORA_UP
from deltaloom.plan.buffers import Sizes
from deltaloom.plan.contract import Access, KernelSpec, Port, reads, writes
from deltaloom.plan.cost import Cost


@cache
def quantize(activations: DType) -> KernelSpec:
    """y = x in int8 records, after an RMS norm if `norm` is bound."""
    ports = (
        reads("x", "rows width"),
        reads("norm", "norm_width", optional=True),
        writes("y", "tile_rows width", activations),
    )
    return KernelSpec(
        "quantize",
        ports,
        lambda n: sum_of([(op.SIGMOID, {}), (op.RMS_NORM, {"groups": 1, "dim": n.get("norm_width", 0)})], n),
        ("eps",),
    )


@cache
def matmul(activations: DType = F32) -> KernelSpec:
    """y = x @ weight.T * silu(gate) + residual"""
    ports = (
        reads("x", "tile_rows depth", activations),
        reads("weight", "width depth", *WEIGHT_TYPES),
        reads("gate", "rows width", optional=True),
        reads("residual", "rows width", optional=True),
        writes("y", "rows width"),
    )
    return KernelSpec("matmul", ports, op.MATMUL.operations)


@cache
def with_residual(kernel: KernelSpec) -> KernelSpec:
    """A backward kernel that adds an earlier gradient to its dx."""
    *ports, dx = kernel.ports
    return replace(kernel, ports=(*ports, reads("residual", dx.shape), dx))


@cache
def adapted_matmul(activations: DType = F32) -> KernelSpec:
    """The same, with a LORA_UP between the product and the rest."""
    ports = *(port for port in LORA_UP.ports if port.name not in ("x", "y")), *matmul(activations).ports
    return KernelSpec("adapted_matmul", ports, lambda n: sum_of([(op.MATMUL, {}), (LORA_UP, {})], n), LORA_UP.params)


@cache
def expert_matmul(activations: DType = F32, gate_activations: DType = F32) -> KernelSpec:
    """The plan's, times silu of the same for `gate_x` and `gate_weight`."""
    _, weight, routes, y = op.EXPERT_MATMUL.ports
    ports = (
        reads("x", "tile_rows depth", activations),
        weight,
        reads("gate_x", "gate_rows depth", gate_activations, optional=True),
        replace(weight, name="gate_weight", optional=True),
        routes,
        y,
    )

    def operations(n: Sizes) -> Cost:
        return sum_of([(op.EXPERT_MATMUL, {})] * (1 + ("gate_rows" in n)), n)

    return KernelSpec("expert_matmul", ports, operations, op.EXPERT_MATMUL.params)


def _page_ports(kv: DType, access: Access) -> tuple[Port, ...]:
    scales = (replace(port, optional=kv != I8) for port in op.kv_scale_ports(access))
    return *op.PAGE_PORTS, *op.kv_ports(kv, access), *scales


@cache
def store_kv(kv: DType) -> KernelSpec:
    """Attention's first stage: every key must be in its page before any row reads it."""
    ports = (
        reads("k", "rows kv_heads*dim"),
        reads("v", "rows kv_heads*dim"),
        *_page_ports(kv, Access.WRITE),
        replace(writes("turns", "rows heads 2", I32), optional=True),
    )
    return KernelSpec("store_kv", ports, lambda _: Cost())


@cache
def attend(kv: DType) -> KernelSpec:
    """The second stage. `turns` holds a 64-bit count of merged segments, and `softmax` the running peak and mass.

    `gate` is sliced as `SLICE` does, and is a sigmoid gate.
    """
    ports = (
        reads("q", "rows heads*dim"),
        reads("gate", "rows heads*period", optional=True),
        *_page_ports(kv, Access.READ),
        Port("turns", Access.UPDATE, "rows heads 2", (I32,)),
        writes("softmax", "rows heads 2"),
        writes("y", "rows heads*dim"),
    )
    return KernelSpec("attend", ports, op.ATTENTION.operations, ("period", "offset", "skipped"))


# The shared one, with a 64-bit count for each key head of a sequence, by which its pieces find the last to finish.
SPLIT_DELTA_NET = replace(
    GATED_DELTA_NET, ports=(*GATED_DELTA_NET.ports, Port("arrivals", Access.UPDATE, "sequences 2*key_heads", (I32,)))
)

# y = table[shortlist], in panels. `held` has one more than the token in each row of y, so only changes are copied.
GATHER_ROWS = KernelSpec(
    "gather_rows",
    (
        Port("table", Access.READ, "width depth", WEIGHT_TYPES, touched=lambda _: (0, 0)),
        reads("shortlist", "listed", I32),
        Port("held", Access.UPDATE, "listed", (I32,)),
        Port("y", Access.WRITE, "listed depth", WEIGHT_TYPES, touched=lambda _: (0, 0)),
    ),
    lambda _: Cost(),
)

# The second stage of ROUTE, whose first only chooses.
SORT_ROUTES = KernelSpec(
    "sort_routes",
    (reads("scores", "rows experts"), Port("y", Access.UPDATE, "rows*active 5", (I32,))),
    lambda _: Cost(),
    op.ROUTE.params,
)

# y[:, shortlist] = x, and minus infinity elsewhere
SPREAD = KernelSpec(
    "spread",
    (reads("x", "rows listed"), reads("shortlist", "listed", I32), writes("y", "rows width")),
    lambda _: Cost(),
)
