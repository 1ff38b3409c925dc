"""The contracts of the kernels that only training uses.

A batch holds whole sequences, end to end, and `positions` alone tells them apart. So these kernels have no state: a row
reads back as far as its sequence's position 0. Keys and values stay in F32.
"""

from deltaloom.formats.dtypes import I32
from deltaloom.plan import kernels as op
from deltaloom.plan.contract import Backward, KernelSpec, reads, writes
from deltaloom.plan.cost import Cost

_POSITIONS = reads("positions", "rows", I32)
_QKV = "q", "k", "v"
_ATTENDED = *_QKV, "positions", "log_sums", "y"
_SCANNED = *_QKV, "log_decay", "beta"

# y = x * factor
SCALE = KernelSpec("scale", op.SIGMOID.ports, op.SIGMOID.operations, ("factor",), (Backward("scale_dx", ("x",)),))

# y = silu(x)
SILU = KernelSpec("silu", op.SIGMOID.ports, op.SIGMOID.operations, backward=(Backward("silu_dx", ("x",), ("x",)),))

# CAUSAL_CONV before its silu.
CONVOLVE = KernelSpec(
    "convolve",
    (*op.CAUSAL_CONV.ports[:2], _POSITIONS, op.CAUSAL_CONV.ports[-1]),
    lambda n: Cost(recurrence_ops=op.CAUSAL_CONV.operations(n).recurrence_ops),
    backward=(
        Backward("convolve_dx", ("x",), ("weight", "positions")),
        Backward("convolve_dweight", ("weight",), ("x", "positions"), adds=True),
    ),
)

# ATTENTION. `log_sums` has the logarithm of each softmax's denominator, so that no score need be kept. Each backward
# kernel computes the scores and their gradients again, and then takes one more product or two.
SELF_ATTENTION = KernelSpec(
    "self_attention",
    (*op.ATTENTION.ports[:3], _POSITIONS, writes("log_sums", "rows heads"), op.ATTENTION.ports[-1]),
    op.ATTENTION.operations,
    ("dim",),
    (
        Backward("self_attention_dq", ("q",), _ATTENDED, work=1.5),
        Backward("self_attention_dkv", ("k", "v"), _ATTENDED, work=2),
    ),
)

# DELTA_RULE. `states` has the state before every `interval`th row, from which the backward kernel computes the rest.
DELTA_SCAN = KernelSpec(
    "delta_scan",
    (
        *op.DELTA_RULE.ports[:5],
        _POSITIONS,
        writes("states", "intervals value_heads key_dim value_dim"),
        op.DELTA_RULE.ports[-1],
    ),
    op.DELTA_RULE.operations,
    ("tiled", "interval"),
    (Backward("delta_scan_dx", _SCANNED, (*_SCANNED, "positions", "states", "y"), work=4),),
)

# y = -log(softmax(x)[target])
CROSS_ENTROPY = KernelSpec(
    "cross_entropy",
    (reads("x", "outputs vocab"), reads("targets", "outputs", I32), writes("y", "outputs")),
    op.SAMPLE.operations,
    backward=(Backward("cross_entropy_dx", ("x",), ("x", "targets", "y"), in_place=True),),
)
