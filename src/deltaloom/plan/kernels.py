"""The contract of every kernel that a model may use. All are unfused, and their activations are F32.

A kernel with a state reads it as zero for a sequence whose first row is at position 0, so a slot needs no clearing.

A boundary state is carried: a step of guessed tokens logs each row in a stash, and leaves the state alone. For each
sequence, by its row of `carries`, a kernel with a stash:

 1. replays the first PENDING rows of stash number STASH on the state, with the arithmetic of an ordinary row;
 2. if WRITE_BACK, stores the result, which empties the stash;
 3. runs the sequence's rows: if TENTATIVE on a copy, logging them after the stash's pending rows, or else in place.

So rejecting a row costs nothing, and a flush is a sequence with no rows.

Training puts the kernels of `training_kernels` in the place of those with a state, and they have the backward rules.
"""

from dataclasses import replace

from deltaloom.formats.dtypes import F16, I8, I32, WEIGHT_TYPES, DType
from deltaloom.plan.buffers import Layout, Sizes, Storage
from deltaloom.plan.contract import Access, Backward, KernelSpec, Port, reads, writes
from deltaloom.plan.cost import Cost

L2_NORM_EPS = 1e-6
HALF_MAX = 65504.0  # Keys and values are clipped to it, as an infinity would spoil the rest of their sequence.
KV_BLOCK = 32  # Channels of an int8 key or value that share a scale. An outlier coarsens only its own block.
LARGEST_CODE = 127
ROW, EXPERT, FIRST, END, PLACE = range(5)  # Columns of the table that ROUTE writes.


def _free(_: Sizes) -> Cost:
    return Cost()


def _activation(n: Sizes) -> Cost:
    return Cost(activation_ops=n["rows"] * n["width"])


def _normalization(n: Sizes) -> Cost:
    return Cost(normalization_ops=6 * n["rows"] * n["groups"] * n["dim"])


def _boundary(name: str, *variables: str) -> Port:
    def touched(n: Sizes) -> tuple[int, int]:
        elements = n["sequences"]
        for variable in variables:
            elements *= n[variable]
        return elements, elements

    shape = " ".join(("slots", *variables))
    return Port(name, Access.UPDATE, shape, state=(Layout.BOUNDARY, Storage.CONTIGUOUS), touched=touched)


def _stash(name: str, width: str) -> Port:
    return Port(name, Access.UPDATE, f"stashes stash_rows {width}", optional=True, touched=lambda _: (0, 0))


def _paged(name: str, access: Access, dtype: DType, width: str) -> Port:
    def touched(n: Sizes) -> tuple[int, int]:
        row = n["kv_heads"] * n[width]
        return n["attended"] * row * (Access.READ in access), n["rows"] * row * (Access.WRITE in access)

    shape = f"pages page_tokens kv_heads {width}"
    return Port(name, access, shape, (dtype,), state=(Layout.PREFIX, Storage.PAGED), touched=touched)


def kv_ports(dtype: DType, access: Access = Access.UPDATE) -> tuple[Port, ...]:
    return tuple(_paged(name, access, dtype, "dim") for name in ("keys", "values"))


def kv_scale_ports(access: Access = Access.UPDATE) -> tuple[Port, ...]:
    return tuple(_paged(name, access, F16, "blocks") for name in ("key_scales", "value_scales"))


def _gathered(name: str, shape: str, count: str, *, weight: bool = False) -> Port:
    dtypes = WEIGHT_TYPES if weight else WEIGHT_TYPES[:1]
    return Port(name, Access.READ, shape, dtypes, touched=lambda n: (n[count] * n["width"], 0))


_X, _Y = reads("x", "rows width"), writes("y", "rows width")
_QKV = reads("q", "rows heads*dim"), reads("k", "rows kv_heads*dim"), reads("v", "rows kv_heads*dim")
_HEADS = writes("y", "rows heads*dim")
_BOTH, _MIXED = ("x", "other"), ("x", "scores", "shared", "shared_gate")
_POSITIONS = reads("positions", "rows", I32)
_SLOT_PORTS = reads("sequence_slots", "sequences", I32), reads("carries", "sequences 4", I32)
SEQUENCE_PORTS = _POSITIONS, reads("spans", "sequences 2", I32), *_SLOT_PORTS
PAGE_PORTS = _POSITIONS, reads("row_sequences", "rows", I32), reads("page_table", "sequences sequence_pages", I32)
WINDOW_PORT = _boundary("window", "history", "channels")
DELTA_STATE_PORT = _boundary("state", "value_heads", "key_dim", "value_dim")
WINDOW_STASH_PORT = _stash("window_stash", "channels")  # Raw rows of x.
DELTA_STASH_PORTS = (
    _stash("decay_stash", "value_heads"),
    _stash("key_stash", "key_heads*key_dim"),
    _stash("update_stash", "value_heads*value_dim"),
)

# y = table[tokens]
EMBED = KernelSpec(
    "embed",
    (_gathered("table", "vocab width", "rows", weight=True), reads("tokens", "rows", I32), _Y),
    _free,
    backward=(Backward("embed_dtable", ("table",), ("tokens",), adds=True),),
)

# y = x[output_rows]
TAKE_ROWS = KernelSpec(
    "take_rows",
    (_gathered("x", "rows width", "outputs"), reads("output_rows", "outputs", I32), writes("y", "outputs width")),
    _free,
    backward=(Backward("take_rows_dx", ("x",), ("output_rows",), adds=True),),
)

# y = columns [offset, offset + dim) of each `period` columns of x
SLICE = KernelSpec(
    "slice",
    (reads("x", "rows groups*period"), writes("y", "rows groups*dim")),
    _free,
    ("period", "offset", "dim"),
    (Backward("slice_dx", ("x",)),),
)

# y = [x, other]
CONCAT = KernelSpec("concat", (_X, reads("other", "rows width"), writes("y", "rows 2*width")), _free)

# y = x @ weight.T
MATMUL = KernelSpec(
    "matmul",
    (reads("x", "rows depth"), reads("weight", "width depth", *WEIGHT_TYPES), _Y),
    lambda n: Cost(matmul_ops=2 * n["rows"] * n["width"] * n["depth"]),
    backward=(Backward("matmul_dx", ("x",), ("weight",)), Backward("matmul_dweight", ("weight",), ("x",), adds=True)),
)

# The same in the columns that `shortlist` names, and minus infinity in the rest.
LISTED_MATMUL = KernelSpec(
    "listed_matmul",
    (
        reads("x", "rows depth"),
        Port("weight", Access.READ, "width depth", WEIGHT_TYPES, touched=lambda n: (n["listed"] * n["depth"], 0)),
        reads("shortlist", "listed", I32),
        _Y,
    ),
    lambda n: Cost(matmul_ops=2 * n["rows"] * n["listed"] * n["depth"]),
)

# Sends each row to the `active` experts with its largest scores, the lower index first among equals. These routes are
# sorted by expert and then by row, and y has each one's ROW and EXPERT, and that expert's routes [FIRST, END).
# y[row * active + rank, PLACE] is the route of a row's choice, best first. Even NaNs give valid routes.
ROUTE = KernelSpec(
    "route",
    (reads("scores", "rows experts"), writes("y", "rows*active 5", I32)),
    lambda n: Cost(activation_ops=n["rows"] * n["experts"]),
    ("active",),
)

# y[route] = x[its ROW] @ weight[its EXPERT].T, where `weight` stacks the experts. If `routed`, x has a row for each
# route already. It reads an expert once, however many routes it has.
EXPERT_MATMUL = KernelSpec(
    "expert_matmul",
    (
        reads("x", "rows depth"),
        Port(
            "weight",
            Access.READ,
            "experts*width depth",
            WEIGHT_TYPES,
            touched=lambda n: (min(n["routes"], n["experts"]) * n["width"] * n["depth"], 0),
        ),
        reads("routes", "routes 5", I32),
        writes("y", "routes width"),
    ),
    lambda n: Cost(matmul_ops=2 * n["routes"] * n["width"] * n["depth"]),
    ("routed",),
    (
        Backward("expert_matmul_dx", ("x",), ("weight", "routes")),
        Backward("expert_matmul_dweight", ("weight",), ("x", "routes"), adds=True),
    ),
)

# y = shared * sigmoid(shared_gate) + the sum of share * x[route] over a row's routes, best first, + residual
# The shares are the softmax of the chosen scores, which is that of all scores, renormalised.
MIX_EXPERTS = KernelSpec(
    "mix_experts",
    (
        reads("x", "rows*active width"),
        reads("scores", "rows experts"),
        reads("routes", "rows*active 5", I32),
        reads("shared", "rows width"),
        reads("shared_gate", "rows 1"),
        reads("residual", "rows width"),
        _Y,
    ),
    lambda n: Cost(activation_ops=2 * n["rows"] * (n["active"] + 1) * n["width"]),
    ("active",),
    (Backward("mix_experts_dx", _MIXED, (*_MIXED, "routes"), work=2),),
    passes=("residual",),
)

# y = x + other
ADD = KernelSpec("add", (_X, reads("other", "rows width"), _Y), _activation, passes=_BOTH)

# y = x * silu(other)
SILU_GATE = KernelSpec("silu_gate", ADD.ports, _activation, backward=(Backward("silu_gate_dx", _BOTH, _BOTH, work=2),))

# y = x * sigmoid(other)
SIGMOID_GATE = KernelSpec(
    "sigmoid_gate", ADD.ports, _activation, backward=(Backward("sigmoid_gate_dx", _BOTH, _BOTH, work=2),)
)

# y = x / sqrt(mean(x^2) + eps) * weight, in each group of `dim` columns
RMS_NORM = KernelSpec(
    "rms_norm",
    (reads("x", "rows groups*dim"), reads("weight", "dim"), writes("y", "rows groups*dim")),
    _normalization,
    ("eps",),
    (Backward("rms_norm_dx", ("x",), ("x", "weight")), Backward("rms_norm_dweight", ("weight",), ("x",), adds=True)),
)

# y = x / sqrt(sum(x^2) + L2_NORM_EPS) * scale, in each group of `dim` columns
L2_NORM = KernelSpec(
    "l2_norm",
    (reads("x", "rows groups*dim"), writes("y", "rows groups*dim")),
    _normalization,
    ("dim", "scale"),
    (Backward("l2_norm_dx", ("x",), ("x",)),),
)

# y = [cos(a), sin(a)], where a = position * frequencies, rounded to F32
ROPE_ANGLES = KernelSpec(
    "rope_angles",
    (_POSITIONS, reads("frequencies", "pairs"), writes("y", "rows 2*pairs")),
    lambda n: Cost(activation_ops=2 * n["rows"] * n["pairs"]),
)

# In each head of `dim` columns, turns (x[i], x[i + pairs]) by the i-th angle. The columns after those are copied.
ROPE = KernelSpec(
    "rope",
    (reads("x", "rows groups*dim"), reads("angles", "rows 2*pairs"), writes("y", "rows groups*dim")),
    lambda n: Cost(activation_ops=2 * n["rows"] * n["groups"] * n["pairs"]),
    ("dim",),
    (Backward("rope_dx", ("x",), ("angles",)),),
)

# Stores k and v in their pages. Then y = softmax(q . keys / sqrt(dim)) @ values, over the row's sequence up to the
# row itself, but for its first `skipped` positions, which a row must lie past. Query head h reads KV head
# h // (heads / kv_heads).
ATTENTION = KernelSpec(
    "attention",
    (*_QKV, *PAGE_PORTS, *kv_ports(F16), _HEADS),
    lambda n: Cost(attention_ops=4 * n["attended"] * n["heads"] * n["dim"]),
    ("skipped",),
)

# The same, where each block of KV_BLOCK channels of a token is stored as scale * codes:
#     scale = max(|x|) / LARGEST_CODE, rounded to F16;  codes = x / scale, rounded to even and clipped to LARGEST_CODE
# Codes are 0 where the scale is 0 or NaN.
ATTENTION_Q8 = replace(
    ATTENTION, name="attention_q8", ports=(*_QKV, *PAGE_PORTS, *kv_ports(I8), *kv_scale_ports(), _HEADS)
)

# The first half of each: they only store.
STORE_KV = KernelSpec("store_kv", (*_QKV[1:], *PAGE_PORTS, *kv_ports(F16, Access.WRITE)), _free)
STORE_KV_Q8 = KernelSpec(
    "store_kv_q8", (*_QKV[1:], *PAGE_PORTS, *kv_ports(I8, Access.WRITE), *kv_scale_ports(Access.WRITE)), _free
)

# y[t] = x[t - history], through a window as in CAUSAL_CONV.
DELAY = KernelSpec(
    "delay",
    (reads("x", "rows channels"), *SEQUENCE_PORTS, WINDOW_PORT, WINDOW_STASH_PORT, writes("y", "rows channels")),
    _free,
)

# For sequences of one row each: y = guesses[guess_rows] or, where that is -1, the newest row that DELAY has been given
# and that is not tentative.
RECALL = KernelSpec(
    "recall",
    (
        reads("guesses", "kept channels"),
        reads("guess_rows", "rows", I32),
        *_SLOT_PORTS,
        replace(WINDOW_PORT, access=Access.READ),
        replace(WINDOW_STASH_PORT, access=Access.READ),
        writes("y", "rows channels"),
    ),
    _free,
)

# y[t] = silu(sum over j of weight[:, j] * x[t - history + j]). The window holds the last `history` = taps - 1 rows
# of x, the oldest first.
CAUSAL_CONV = KernelSpec(
    "causal_conv",
    (
        reads("x", "rows channels"),
        reads("weight", "channels taps"),
        *SEQUENCE_PORTS,
        WINDOW_PORT,
        WINDOW_STASH_PORT,
        writes("y", "rows channels"),
    ),
    lambda n: Cost(recurrence_ops=2 * n["rows"] * n["channels"] * n["taps"], activation_ops=n["rows"] * n["channels"]),
)

# y = rate * softplus(x + bias): the logarithm of the delta rule's decay
LOG_DECAY = KernelSpec(
    "log_decay",
    (_X, reads("rate", "width"), reads("bias", "width"), _Y),
    _activation,
    backward=(
        Backward("log_decay_dx", ("x",), ("x", "rate", "bias")),
        Backward("log_decay_dweights", ("rate", "bias"), ("x", "rate", "bias"), adds=True, work=2),
    ),
)

# y = sigmoid(x)
SIGMOID = KernelSpec("sigmoid", (_X, _Y), _activation, backward=(Backward("sigmoid_dx", ("x",), ("x",)),))

# For each value head and token in turn, with a = exp(log_decay):
#     u = beta * (v - a * S^T k);  S = a * S + k u^T;  y = S^T q
# The stashes hold a, k and u. `tiled` is 1 where value head j reads key head j % key_heads, and 0 where heads are
# grouped.
DELTA_RULE = KernelSpec(
    "delta_rule",
    (
        reads("q", "rows key_heads*key_dim"),
        reads("k", "rows key_heads*key_dim"),
        reads("v", "rows value_heads*value_dim"),
        reads("log_decay", "rows value_heads"),
        reads("beta", "rows value_heads"),
        *SEQUENCE_PORTS,
        DELTA_STATE_PORT,
        *DELTA_STASH_PORTS,
        writes("y", "rows value_heads*value_dim"),
    ),
    lambda n: Cost(recurrence_ops=7 * n["rows"] * n["value_heads"] * n["key_dim"] * n["value_dim"]),
    ("tiled",),
)

# Draws a token for each row of logits, which it leaves as they are. In this order:
#  1. Each edited token's logit is divided by its penalty if positive and multiplied by it if not, then gets its
#     bias. Where the row is masked, token t is dropped unless bit t % 32 of word t // 32 is set.
#  2. At temperature 0 the largest logit wins, and the lowest id among equals. Otherwise logits are divided by it.
#  3. A token stays if fewer than top_k logits are larger (0: no limit), if the larger ones hold less than top_p of
#     the probability that top_k left, and if it is at least min_p times as likely as the best.
#  4. The winner has the largest probability over its exponential noise, which depends on (seed, position, token)
#     alone: `reference.sampling.noise` defines it.
SAMPLE = KernelSpec(
    "sample",
    (
        reads("logits", "outputs vocab"),
        reads("draw_counts", "outputs 6", I32),
        reads("draw_levels", "outputs 3"),
        Port("edit_tokens", Access.READ, "outputs vocab", (I32,), touched=lambda _: (0, 0)),
        Port("edit_amounts", Access.READ, "outputs vocab 2", touched=lambda _: (0, 0)),
        Port("masks", Access.READ, "outputs mask_words", (I32,), touched=lambda _: (0, 0)),
        writes("y", "outputs", I32),
    ),
    lambda n: Cost(activation_ops=n["outputs"] * n["vocab"]),
)
