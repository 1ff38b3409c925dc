"""Small plans at awkward sizes: each kernel alone, and the chains of kernels that a back end may fuse."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from numpy.typing import NDArray

from deltaloom.backends.step import Carry, Chunk, Draw
from deltaloom.formats.dtypes import BF16, F16, F32, FLOAT_TYPES, IQ4_XS, Q2_K, Q4_K, Q6_K, Q8_0, WEIGHT_TYPES, DType
from deltaloom.formats.encoders import ENCODERS
from deltaloom.formats.quantize import quantize
from deltaloom.formats.tensor import Tensor
from deltaloom.plan import kernels as op
from deltaloom.plan.buffers import Buffer
from deltaloom.plan.builder import State
from deltaloom.plan.contract import KernelSpec
from deltaloom.plan.inputs import OUTPUTS, PAGE_TOKENS, ROWS
from tests.backends.harness import Batch, Net, fixed, single_chunks
from tests.formats.blocks import scale_bytes, seeded_blocks, set_units

BLOCK_TYPES = tuple(dtype for dtype in WEIGHT_TYPES if dtype not in FLOAT_TYPES)
ENCODED_TYPES = (*FLOAT_TYPES, *ENCODERS)
VOCAB = 77
FEW_ROWS = single_chunks(1, 7, 2)
EVERY_TILE = single_chunks(*range(1, 15), 25, 67)
CROWDED = single_chunks(1, 3, 30, 130)  # At the last, the most popular expert has more rows than it takes at once.


@dataclass(frozen=True)
class Case:
    """`tolerance` is relative to a result's largest value."""

    name: str
    batches: list[Batch]
    build: Callable[[Net], object]
    tolerance: float = 3e-6

    def net(self, *, exposed: bool = False) -> Net:
        net = Net(self.batches, VOCAB, exposed=exposed)
        self.build(net)
        return net


def ragged(*sequences: tuple[int, ...]) -> list[Batch]:
    """Each sequence is its first position, then its rows in each step. Slots, pages and batch order are shuffled."""
    random = np.random.default_rng(1)
    slots = random.permutation(len(sequences) + 1).tolist()
    page_counts = [-(-sum(sequence) // PAGE_TOKENS) for sequence in sequences]
    pages = np.split(random.permutation(sum(page_counts) + 2), np.cumsum(page_counts))
    batches = []
    for step in range(1, len(sequences[0])):
        batch = []
        for index in random.permutation(len(sequences)):
            if rows := sequences[index][step]:
                tokens, draws = random.integers(VOCAB, size=rows).tolist(), [Draw()] * min(rows, index % 3)
                batch.append(Chunk(slots[index], sum(sequences[index][:step]), tokens, pages[index].tolist(), draws))
        batches.append(batch)
    return batches


# Chunks shorter than a conv window and longer than a run of the delta rule, from position 0 and resumed.
RECURRENT = ragged((0, 1, 1, 2), (0, 33, 0, 70), (5, 2, 32, 1), (0, 0, 3, 0), (1, 1, 0, 0))
# Chunks that start on, end on and straddle the edges of pages and of attention's segments.
PAGED = ragged((0, 1, 2, 0), (0, 63, 1, 1), (250, 5, 1, 1), (511, 3, 0, 1), (760, 21, 0, 1))


def carried(batches: list[Batch], *carries: tuple[Carry, ...]) -> list[Batch]:
    """Gives each step's chunks these carries, in order of their slots."""
    ordered = zip((sorted(batch, key=lambda chunk: chunk.slot) for batch in batches), carries, strict=True)
    return [[replace(chunk, carry=carry) for chunk, carry in zip(*pair, strict=True)] for pair in ordered]


# Verifies that keep and that store their pending rows, a prompt longer than a run after pending rows, and a flush.
CARRIED = carried(
    ragged((4, 3, 6, 40), (9, 3, 6, 40)),
    (Carry(1, 0, False, True), Carry(0, 6, False, True)),
    (Carry(1, 2, False, True), Carry(0, 9, True, True)),
    (Carry(1, 7, True), Carry(0, 1, True)),
)
CARRIED.append([replace(chunk, tokens=(), draws=(), carry=Carry(chunk.slot, 2, True)) for chunk in CARRIED[0]])


def stored(dtype: DType, shape: tuple[int, int], data: NDArray) -> Tensor:
    rows = np.ascontiguousarray(data).view(np.uint8).reshape(shape[0], -1)
    return Tensor("matrix", dtype, shape, lambda start, stop: rows[start:stop])


def encoded(values: NDArray[np.float32], dtype: DType) -> Tensor:
    if dtype in FLOAT_TYPES:
        halves = (values.view(np.uint32) >> 16).astype(np.uint16)
        return stored(dtype, values.shape, {F32: values, F16: values.astype(np.float16), BF16: halves}[dtype])
    return stored(dtype, values.shape, quantize(Tensor.of("matrix", values), dtype).read(0, len(values)))


def seeded_matrix(net: Net, dtype: DType, width: int, depth: int) -> Tensor:
    if dtype not in ENCODED_TYPES:
        return random_blocks(net, dtype, width, depth)
    return encoded(net.normal(width, depth, scale=depth**-0.5), dtype)


def random_blocks(net: Net, dtype: DType, width: int, depth: int) -> Tensor:
    return stored(dtype, (width, depth), seeded_blocks(net.random, dtype, width, depth))


def exact_activations(net: Net, dtype: DType, depth: int) -> NDArray[np.float32]:
    """Rows that lose nothing in int8, with a scale for each block or for each 32 columns. One block is all zeros."""
    if dtype in FLOAT_TYPES:
        return net.normal(net.rows, depth)
    codes = net.random.integers(-126, 127, size=(net.rows, depth // dtype.block, dtype.block // 32, 32))
    peaks = net.random.integers(32, size=(*codes.shape[:3], 1))
    np.put_along_axis(codes, peaks, net.random.choice([-127, 127], peaks.shape), axis=3)
    codes[-1, 0] = 0
    scales = 2.0 ** net.random.integers(-8, -4, size=(*codes.shape[:2], 1, 1))
    return (codes * scales).reshape(net.rows, depth).astype(np.float32)


def boundary_state(net: Net, name: str, *shape: int) -> State:
    """NaN, but in the slots whose sequence is resumed."""
    initial = np.full((net.capacity.slots, *shape), np.nan, np.float32)
    for chunk in first_chunks(net):
        if chunk.position:
            initial[chunk.slot] = net.normal(*shape)
    return net.state(name, initial)


def paged_state(net: Net, name: str, *shape: int, scale: float = 1) -> State:
    """NaN, but for the tokens before each sequence's first chunk."""
    initial = np.full((net.capacity.pages, PAGE_TOKENS, *shape), np.nan, np.float16)
    for chunk in first_chunks(net):
        page, token = np.divmod(np.arange(chunk.position), PAGE_TOKENS)
        initial[np.array(chunk.pages)[page], token] = net.normal(chunk.position, *shape, scale=scale)
    return net.state(name, initial)


def coded_pages(net: Net, kv_heads: int, dim: int) -> dict[str, State]:
    """Codes of every value throughout, under scales that are NaN where `paged_state` is."""
    shape = net.capacity.pages, PAGE_TOKENS, kv_heads, dim
    codes = {name: net.state(name, net.random.integers(-128, 128, shape, np.int8)) for name in ("keys", "values")}
    names, blocks = ("key_scales", "value_scales"), dim // op.KV_BLOCK
    return codes | {name: paged_state(net, name, kv_heads, blocks, scale=0.01) for name in names}


def first_chunks(net: Net) -> list[Chunk]:
    return list({chunk.slot: chunk for batch in reversed(net.batches) for chunk in batch}.values())


def embed(net: Net, dtype: DType, matrix: Callable[..., Tensor]) -> None:
    net(op.EMBED, "y", table=net.weight(matrix(net, dtype, VOCAB, 3 * max(dtype.block, 7))))


def matmul(net: Net, dtype: DType, matrix: Callable[..., Tensor], width: int, depth: int) -> None:
    x = net.input(exact_activations(net, dtype, depth))
    net(op.MATMUL, "y", x=x, weight=net.weight(matrix(net, dtype, width, depth)))


def extreme_matmul(net: Net, dtype: DType) -> None:
    """The largest codes, scales and activations of each sign together: a sum that is too narrow overflows here."""
    fills, depth = list(product([0x00, 0x7F, 0x80, 0xFF], [0x7F, 0x80, 0xFF])), 512
    blocks = np.empty((len(fills), depth // dtype.block, dtype.block_bytes), np.uint8)
    for row, (codes, scales) in zip(blocks, fills, strict=True):
        row[:] = codes
        row[:, scale_bytes(dtype)] = scales
        set_units(row, dtype, np.ones)
    signs = [sign * (-1) ** (np.arange(depth) // run) for run in (depth, 1, 2, 16) for sign in (1, -1)]
    x = net.input(np.resize(127 * np.array(signs, np.float32), (net.rows, depth)))
    net(op.MATMUL, "y", x=x, weight=net.weight(stored(dtype, (len(fills), depth), blocks)))


def listed_matmul(net: Net, dtype: DType, matrix: Callable[..., Tensor]) -> None:
    x = net.input(exact_activations(net, dtype, depth := 2 * max(dtype.block, 13)))
    net(op.LISTED_MATMUL, "y", x=x, weight=net.weight(matrix(net, dtype, VOCAB, depth)))


def routed(net: Net, experts: int, active: int, output: str | None = None) -> tuple[Buffer, Buffer]:
    """Scores and their routes. Many tie, zeros have either sign, and later experts are more popular."""
    scores = net.input(np.round(net.normal(net.rows, experts) + np.linspace(-2, 1, experts, dtype=np.float32)))
    return scores, net(op.ROUTE, output, scores=scores, active=active, width=fixed(op.PLACE + 1))


def route(net: Net, experts: int, active: int) -> None:
    routed(net, experts, active, "y")


def expert_matmul(net: Net, dtype: DType, matrix: Callable[..., Tensor], grouped: int) -> None:
    depth, (_, routes) = 2 * max(dtype.block, 24), routed(net, 5, 2)
    x = np.concatenate([exact_activations(net, dtype, depth) for _ in range(1 + grouped)])
    x, weight = net.input(x, ROWS * (1 + grouped)), net.weight(matrix(net, dtype, 5 * 96, depth))
    net(op.EXPERT_MATMUL, "y", x=x, weight=weight, routes=routes, routed=grouped, width=fixed(96))


def mix_experts(net: Net, experts: int, active: int) -> None:
    scores, routes = routed(net, experts, active)
    x = net.input(net.normal(net.rows * active, 96), ROWS * active)
    others = {"shared": net.input(96), "shared_gate": net.input(1), "residual": net.input(96)}
    net(op.MIX_EXPERTS, "y", x=x, scores=scores, routes=routes, active=active, **others)


def gated_experts(net: Net, *types: DType) -> None:
    x, (_, routes) = net.input(exact_activations(net, Q4_K, 256)), routed(net, 5, 2)
    weights = (net.weight(seeded_matrix(net, dtype, 5 * 96, 256)) for dtype in types)
    up, gate = (net(op.EXPERT_MATMUL, x=x, weight=w, routes=routes, routed=0, width=fixed(96)) for w in weights)
    net(op.SILU_GATE, "y", x=up, other=gate)


def concat(net: Net) -> None:
    net(op.CONCAT, "y", x=net.input(21), other=net.input(21), width=fixed(42))


def take_rows(net: Net) -> None:
    net(op.TAKE_ROWS, "y", x=net.input(37))


def slice_columns(net: Net, groups: int, period: int, offset: int, dim: int) -> None:
    net(op.SLICE, "y", x=net.input(groups * period), period=period, offset=offset, dim=dim, width=fixed(groups * dim))


def combine(net: Net, kernel: KernelSpec, width: int) -> None:
    net(kernel, "y", x=net.input(width), other=net.input(net.normal(net.rows, width, scale=4)))


def sigmoid(net: Net) -> None:
    net(op.SIGMOID, "y", x=net.input(net.normal(net.rows, 19, scale=4)))


def log_decay(net: Net, width: int, output: str | None = "y") -> Buffer:
    rate, bias = net.weight(-np.exp(net.normal(width) - 2)), net.weight(net.normal(width))
    return net(op.LOG_DECAY, output, x=net.input(width), rate=rate, bias=bias)


def fading_rows(net: Net, width: int) -> Buffer:
    """From rows that dwarf a norm's epsilon, through rows that it dominates, to zeros."""
    sizes = np.append(np.geomspace(100, 1e-5, net.rows - 1, dtype=np.float32), np.float32(0))
    return net.input(net.normal(net.rows, width) * sizes[:, None])


def normed(net: Net, x: Buffer, dim: int, output: str | None = None) -> Buffer:
    return net(op.RMS_NORM, output, x=x, weight=net.weight(1 + net.normal(dim, scale=0.3)), eps=1e-3)


def rms_norm(net: Net, groups: int, dim: int) -> None:
    normed(net, fading_rows(net, groups * dim), dim, "y")


def l2_norm(net: Net, groups: int, dim: int) -> None:
    net(op.L2_NORM, "y", x=fading_rows(net, groups * dim), dim=dim, scale=0.3)


def rope_angles(net: Net) -> None:
    net(op.ROPE_ANGLES, "y", frequencies=net.weight(np.geomspace(1, 1e-7, 19)), width=fixed(38))


def rope(net: Net, groups: int, dim: int, pairs: int) -> None:
    net(op.ROPE, "y", x=net.input(groups * dim), angles=net.input(2 * pairs), dim=dim)


def attention(net: Net, kv_heads: int, group: int, dim: int, sharpness: float = 2, output: str | None = "y") -> Buffer:
    q = net.input(net.normal(net.rows, kv_heads * group * dim, scale=sharpness))
    pages = {name: paged_state(net, name, kv_heads, dim) for name in ("keys", "values")}
    return net(op.ATTENTION, output, skipped=0, q=q, k=net.input(kv_heads * dim), v=net.input(kv_heads * dim), **pages)


def attention_q8(net: Net, kv_heads: int, group: int, dim: int, output: str | None = "y") -> Buffer:
    """Blocks of keys and values are of all sizes, down to those whose scale is subnormal or zero."""
    sizes = net.random.choice(
        np.float32([2, 1, 0.1, 1e-3, 1e-5, 1e-7, 0]), (2, net.rows, kv_heads * dim // op.KV_BLOCK)
    )
    k, v = map(net.input, net.normal(2, net.rows, kv_heads * dim) * sizes.repeat(op.KV_BLOCK, axis=-1))
    q = net.input(kv_heads * group * dim)
    return net(op.ATTENTION_Q8, output, skipped=0, q=q, k=k, v=v, **coded_pages(net, kv_heads, dim))


def attention_past_row_0(net: Net) -> None:
    pages = {name: paged_state(net, name, 1, 32) for name in ("keys", "values")}
    net(op.ATTENTION, "y", skipped=1, q=net.input(64), k=net.input(32), v=net.input(32), **pages)


def store_kv(net: Net) -> None:
    pages = {name: paged_state(net, name, 2, 64) for name in ("keys", "values")}
    net.store(op.STORE_KV, k=net.input(128), v=net.input(128), **pages)


def store_kv_q8(net: Net) -> None:
    net.store(op.STORE_KV_Q8, k=net.input(128), v=net.input(128), **coded_pages(net, 2, 64))


def window_ports(net: Net, history: int, channels: int) -> dict[str, object]:
    return {"window": boundary_state(net, "window", history, channels), "window_stash": net.stash("rows", channels)}


def delta_ports(net: Net, key_heads: int, value_heads: int, key_dim: int, value_dim: int) -> dict[str, object]:
    return {
        "state": boundary_state(net, "state", value_heads, key_dim, value_dim),
        "decay_stash": net.stash("decays", value_heads, 0.5),
        "key_stash": net.stash("stashed_keys", key_heads * key_dim, key_dim**-0.5),
        "update_stash": net.stash("updates", value_heads * value_dim),
    }


def delay(net: Net, history: int) -> None:
    net(op.DELAY, "y", x=net.input(48), **window_ports(net, history, 48))


def recall(net: Net) -> None:
    net(op.RECALL, "y", guesses=net.input(48), **window_ports(net, 2, 48))


def causal_conv(net: Net, channels: int, taps: int, output: str | None = "y") -> Buffer:
    weight, window = net.weight(net.normal(channels, taps)), window_ports(net, taps - 1, channels)
    return net(op.CAUSAL_CONV, output, x=net.input(channels), weight=weight, **window)


def delta_rule(net: Net, key_heads: int, value_heads: int, key_dim: int, value_dim: int, tiled: int) -> None:
    q, k = (net.input(net.normal(net.rows, key_heads * key_dim, scale=key_dim**-0.5)) for _ in "qk")
    decay, beta = net.random.random((2, net.rows, value_heads), np.float32)
    gates = {"log_decay": net.input(-0.2 * decay), "beta": net.input(beta)}
    state = delta_ports(net, key_heads, value_heads, key_dim, value_dim)
    net(op.DELTA_RULE, "y", q=q, k=k, v=net.input(value_heads * value_dim), **gates, **state, tiled=tiled)


def sample(net: Net) -> None:
    net(op.SAMPLE, "y", logits=net.input(VOCAB, OUTPUTS))


def gated_delta_net(
    net: Net, key_heads: int, value_heads: int, key_dim: int, value_dim: int, tiled: int, taps: int
) -> None:
    keys, values = key_heads * key_dim, value_heads * value_dim
    x = causal_conv(net, channels := 2 * keys + values, taps, None)
    q, k, v = (
        net(op.SLICE, x=x, period=channels, offset=offset, dim=dim, width=fixed(dim))
        for offset, dim in [(0, keys), (keys, keys), (2 * keys, values)]
    )
    q, k = net(op.L2_NORM, x=q, dim=key_dim, scale=key_dim**-0.5), net(op.L2_NORM, x=k, dim=key_dim, scale=0.9)
    gates = {"log_decay": log_decay(net, value_heads, None), "beta": net(op.SIGMOID, x=net.input(value_heads))}
    state = delta_ports(net, key_heads, value_heads, key_dim, value_dim)
    y = net(op.DELTA_RULE, q=q, k=k, v=v, **gates, **state, tiled=tiled)
    net(op.SILU_GATE, "y", x=normed(net, y, value_dim), other=net.input(values))


def second_halves(net: Net, heads: int, dim: int) -> Buffer:
    return net(op.SLICE, x=net.input(2 * heads * dim), period=2 * dim, offset=dim, dim=dim, width=fixed(heads * dim))


def head_rope(net: Net, sliced: bool, norm: bool) -> None:
    x = second_halves(net, 3, 48) if sliced else net.input(3 * 48)
    net(op.ROPE, "y", x=normed(net, x, 48) if norm else x, angles=net.input(20), dim=48)


def gated_attention(net: Net, sliced: bool, attend: Callable[..., Buffer]) -> None:
    gate = second_halves(net, 6, 32) if sliced else net.input(6 * 32)
    net(op.SIGMOID_GATE, "y", x=attend(net, 2, 3, 32, output=None), other=gate)


def matmul_then(net: Net, dtype: DType, kernel: KernelSpec) -> None:
    x, weight = net.input(exact_activations(net, dtype, 1280)), net.weight(seeded_matrix(net, dtype, 45, 1280))
    net(kernel, "y", x=net(op.MATMUL, x=x, weight=weight), other=net.input(45))


def norm_then_matmuls(net: Net, *types: DType) -> None:
    x = normed(net, net.input(512), 512)
    for dtype in types or ENCODED_TYPES:
        net(op.MATMUL, f"y.{dtype}", x=x, weight=net.weight(seeded_matrix(net, dtype, 21, 512)))


def case(build: Callable[..., object], batches: list[Batch], *arguments: object, tolerance: float = 3e-6) -> Case:
    name = "-".join(getattr(part, "__name__", str(part)) for part in (build, *arguments)) + "-carried" * (
        batches is CARRIED
    )
    return Case(name, batches, lambda net: build(net, *arguments), tolerance)


MATRICES = [*product(ENCODED_TYPES, [seeded_matrix]), *product(BLOCK_TYPES, [random_blocks])]
GDN_HEADS = [(1, 1, 16, 32, 0), (2, 6, 48, 96, 0), (2, 6, 48, 96, 1), (3, 6, 128, 64, 0), (3, 6, 128, 64, 1)]

SINGLE_KERNELS = [
    *(case(embed, ragged((0, 1, 400)), dtype, matrix, tolerance=1e-30) for dtype, matrix in MATRICES),
    *(case(matmul, EVERY_TILE, dtype, matrix, 37, 3 * max(dtype.block, 13)) for dtype, matrix in MATRICES),
    *(case(matmul, single_chunks(2, 19), dtype, seeded_matrix, 1, dtype.block) for dtype in ENCODED_TYPES),
    # Over two slabs deep, and tall enough for one thread to take several groups of panels at once.
    *(case(matmul, single_chunks(3, 17), dtype, random_blocks, 715, 2304) for dtype in BLOCK_TYPES),
    *(case(matmul, single_chunks(3, 17), dtype, seeded_matrix, 131, 2307) for dtype in FLOAT_TYPES),
    *(case(extreme_matmul, single_chunks(8, 16), dtype) for dtype in BLOCK_TYPES),
    case(take_rows, [*RECURRENT, *single_chunks(3)]),
    *(case(slice_columns, FEW_ROWS, *sizes) for sizes in [(1, 50, 13, 37), (3, 64, 32, 32), (5, 7, 2, 3)]),
    *(case(combine, FEW_ROWS, *pair) for pair in product([op.ADD, op.SILU_GATE, op.SIGMOID_GATE], [1, 32, 53])),
    case(sigmoid, FEW_ROWS),
    case(log_decay, FEW_ROWS, 19),
    *(case(norm, FEW_ROWS, *sizes) for norm in (rms_norm, l2_norm) for sizes in [(1, 16), (3, 48), (1, 2576)]),
    case(rope_angles, ragged((0, 3, 1), (262_100, 44, 0), (4095, 1, 1))),
    *(case(rope, FEW_ROWS, *sizes) for sizes in [(1, 16, 1), (3, 48, 19), (2, 64, 32), (2, 256, 32)]),
    *(case(attention, PAGED, 2, group, 32) for group in range(1, 9)),
    *(case(attention, PAGED, *sizes) for sizes in [(3, 2, 96), (1, 4, 256)]),
    case(attention, PAGED, 1, 2, 64, 100, tolerance=2e-4),  # Scores in the hundreds, whose rounding is magnified.
    *(case(attention_q8, PAGED, 2, group, 64) for group in range(1, 9)),
    *(case(attention_q8, PAGED, *sizes) for sizes in [(1, 1, 32), (3, 2, 96), (1, 4, 256)]),
    *(case(causal_conv, RECURRENT, *sizes) for sizes in [(16, 1), (16, 2), (80, 4), (48, 7)]),
    *(case(delta_rule, RECURRENT, *sizes) for sizes in [*GDN_HEADS, (2, 4, 7, 32, 1)]),
    *(case(causal_conv, CARRIED, 48, taps) for taps in (1, 4, 7)),
    *(case(delta_rule, CARRIED, *sizes) for sizes in [*GDN_HEADS[1:3], (2, 4, 7, 32, 1)]),
    *(case(delay, batches, history) for batches in (RECURRENT, CARRIED) for history in (1, 3)),
    case(
        recall,
        [[Chunk(slot, 5, [0], [0], (), Carry(2 - slot, 2 * slot, True), slot // 2 * 2 - 1) for slot in range(3)]],
    ),
    *(case(build, PAGED) for build in (store_kv, store_kv_q8)),
    case(attention_past_row_0, ragged((1, 1, 2), (255, 3, 1))),
    *(case(listed_matmul, single_chunks(1, 7, 15), dtype, matrix) for dtype, matrix in MATRICES),
    *(case(route, CROWDED, *sizes) for sizes in [(1, 1), (5, 5), (37, 3), (512, 10)]),
    *(case(expert_matmul, single_chunks(3, 30), dtype, seeded_matrix, at % 2) for at, dtype in enumerate(WEIGHT_TYPES)),
    *(case(mix_experts, FEW_ROWS, *sizes) for sizes in [(3, 1), (37, 10)]),
    case(concat, FEW_ROWS),
    case(sample, RECURRENT),
]

CHAINS = [
    *(case(gated_delta_net, RECURRENT, *sizes, 4, tolerance=1e-5) for sizes in GDN_HEADS),
    *(case(gated_delta_net, CARRIED, *sizes, 4, tolerance=1e-5) for sizes in GDN_HEADS[1:4]),
    case(gated_delta_net, RECURRENT, 2, 2, 32, 32, 0, 2, tolerance=1e-5),
    *(case(head_rope, FEW_ROWS, *options) for options in [(True, True), (True, False), (False, True)]),
    *(case(gated_attention, PAGED, *pair) for pair in product([True, False], [attention, attention_q8])),
    *(case(matmul_then, single_chunks(1, 7, 15), *pair) for pair in product(ENCODED_TYPES, [op.ADD, op.SILU_GATE])),
    *(case(gated_experts, CROWDED, *pair) for pair in [(Q4_K, Q6_K), (Q8_0, F16), (BF16, F32)]),
    case(norm_then_matmuls, single_chunks(1, 7, 15), tolerance=0.02),  # A norm's result is not exact in int8.
    case(norm_then_matmuls, single_chunks(1, 7, 15), Q4_K, Q2_K, IQ4_XS, tolerance=0.02),
]
