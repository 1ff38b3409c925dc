"""For each kernel of a fused plan: which compiled code runs it, in how many items, with how much scratch."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache

from deltaloom.backends.cpu.isa import Isa
from deltaloom.backends.cpu.native import Variant
from deltaloom.backends.cpu.panels import FloatPanels, Panels, float_tiling, panels_of
from deltaloom.backends.cpu.splitting import key_head_pieces, product_rows, row_pieces, streaming_split
from deltaloom.backends.cpu.tiling import (
    CHUNK,
    DENSE_COLUMNS,
    DENSE_ROWS,
    DENSE_TILE_ROWS,
    DOWN_ROWS,
    EXPERT_COLUMNS,
    EXPERT_ROWS,
    MATMUL_WORDS,
    MOST_HEADS,
    RUN_TOKENS,
    SEGMENT,
    SLAB_PANELS,
    SLAB_SPACE,
    STRIP,
    WIDTH,
)
from deltaloom.errors import ModelError, PlanError
from deltaloom.formats.dtypes import F16, WEIGHT_TYPES, DType
from deltaloom.plan.buffers import Sizes
from deltaloom.plan.inputs import PAGE_TOKENS, RANK_STEP

BLOCK_ROWS = 16  # The most rows that share one reading of a segment of KV.

_COMBINATIONS = "add", "silu_gate", "sigmoid_gate"
_BY_ROW = {
    "sigmoid": "plain",
    "log_decay": "plain",
    "slice": "plain",
    "concat": "plain",
    "spread": "plain",
    "recall": "windows",
    "rms_norm": "plain",
    "l2_norm": "plain",
    "rope_angles": "rope",
    "rotate": "rope",
}
_RECURRENT = {"delta_rule": "delta.delta_rule", "gated_delta_net": "gdn.gated_delta_net"}
_MULTIPLES = {
    "rms_norm": {"dim": WIDTH},
    "l2_norm": {"dim": WIDTH},
    "rotate": {"dim": WIDTH},
    "attend": {"dim": 32},
    "expert_matmul": {"width": EXPERT_COLUMNS, "depth": WIDTH},
    "lora_down": {"depth": WIDTH},
    "mix_experts": {"width": EXPERT_COLUMNS},
    "causal_conv": {"channels": WIDTH},
    "delay": {"channels": WIDTH},
    "recall": {"channels": WIDTH},
    "delta_rule": {"value_dim": STRIP},
    "gated_delta_net": {"key_dim": WIDTH, "value_dim": STRIP},
}


@dataclass(frozen=True)
class Launch:
    variant: Variant
    items: int
    scratch_bytes: int = 0  # For each thread.
    split: int = 2  # A thread claims what is left over `split * threads`, or one item at a time if this is 0.
    extra: Mapping[str, int] = field(default_factory=dict)  # Arguments beyond the step's own.
    callees: Mapping[str, Variant] = field(default_factory=dict)  # Those that are the addresses of other kernels.


def variant(kernel: str, constant: object = None) -> Variant:
    return Variant(f"{__package__}.kernels.{kernel}", constant)


def launch(isa: Isa, threads: int, kernel: str, dtype: DType, n: Sizes, gate: DType | None = None) -> Launch:
    """`dtype` and any `gate` matrix's select the code, and `n` has the step's shape variables for one batch."""
    for name, multiple in _MULTIPLES.get(kernel, {}).items():
        if n[name] % multiple:
            raise ModelError(
                f"the CPU back end needs {kernel}'s {name} to be a multiple of {multiple}, and this model's is "
                f"{n[name]}; use --device reference"
            )
    match kernel:
        case "matmul":
            return _in_row_blocks(isa, threads, _matmul(isa, threads, dtype, n), n["rows"])
        case "expert_matmul":
            return _expert_matmul(isa, threads, {"": dtype, "gate_": gate or dtype}, n)
        case "adapted_matmul":
            return _adapted_matmul(isa, threads, dtype, n)
        case "lora_down":
            items = -(-n["rows"] // DOWN_ROWS) * (n["low_width"] // RANK_STEP)
            return Launch(variant("adapters.lora_down", isa), items, 4 * DOWN_ROWS * n["depth"], split=1)
        case "route" | "sort_routes":
            items = n["rows"] if kernel == "route" else int(n["rows"] > 1)
            return Launch(variant(f"experts.{kernel}"), items, 4 * (n["experts"] + WIDTH))
        case "mix_experts":
            pieces = row_pieces(threads, n["rows"], n["width"])
            return _in_pieces(variant("experts.mix_experts"), n["rows"], pieces, 4 * n["active"])
        case "quantize":
            pieces = 1 if "norm_width" in n else row_pieces(threads, n["rows"], n["width"])  # A norm reads all of it.
            return _in_pieces(variant("quantize.quantize", _quantizers(isa)[dtype]), n["rows"], pieces, 4 * n["width"])
        case "embed":
            return Launch(variant("weights.embed", panels_of(isa, dtype)), n["rows"])
        case "gather_rows":
            return Launch(variant("weights.gather_rows", panels_of(isa, dtype)), -(-n["listed"] // isa.panel))
        case "store_kv":
            return Launch(variant("pages.store_kv", isa), n["rows"], extra={"heads": n.get("heads", 0)})
        case "attend":
            return _attend(isa, threads, n)
        case "causal_conv" | "delay":
            return Launch(variant("windows.slide"), n["sequences"], 4 * n["history"] * n["channels"])
        case "delta_rule" | "gated_delta_net":
            if n.get("stash_rows", 0) > RUN_TOKENS:
                raise PlanError(f"the CPU back end verifies at most {RUN_TOKENS} rows of a sequence at once")
            row, spare = 2 * n["key_dim"] + n["value_dim"] + 2, STRIP * n["key_dim"]
            scratch_bytes = 4 * ((RUN_TOKENS + 2 * n.get("history", 0) + 1) * row + spare)
            heads, group = n["sequences"] * n["key_heads"], n["value_heads"] // n["key_heads"]
            pieces = key_head_pieces(threads, heads, group) if kernel == "gated_delta_net" else 1
            return _in_pieces(variant(_RECURRENT[kernel]), heads, pieces, scratch_bytes)
        case "take_rows":
            return Launch(variant("plain.take_rows"), n["outputs"])
        case "sample":
            return Launch(variant("sampling.sample"), n["outputs"], 4 * (2 * CHUNK + 3) * -(-n["vocab"] // CHUNK))
        case _ if kernel in _COMBINATIONS:
            return Launch(variant("plain.combine", kernel), n["rows"])
        case _ if kernel in _BY_ROW:
            return Launch(variant(f"{_BY_ROW[kernel]}.{kernel}"), n["rows"])
    raise PlanError(f"the CPU back end has no kernel {kernel}")


def catalogue(isa: Isa, dtypes: Collection[DType] = WEIGHT_TYPES) -> Iterator[Variant]:
    """Every variant that a model with these types can need. None depends on its sizes, so models share them."""
    layouts = [panels_of(isa, dtype) for dtype in WEIGHT_TYPES if dtype in dtypes]
    for panels in layouts:
        yield variant("matmul.matmul", panels)
        yield from (variant(f"weights.{kernel}", panels) for kernel in ("repack", "embed", "gather_rows"))
        yield _many_rows(panels)
    inputs = dict.fromkeys(panels.activations for panels in layouts if isinstance(panels, Panels))
    yield from (variant("quantize.quantize", _quantizers(isa)[dtype]) for dtype in inputs)
    yield variant("row_blocks.blocked_matmul")
    yield variant("experts.expert_matmul", isa)
    yield from (variant(f"experts.{kernel}") for kernel in ("route", "sort_routes", "mix_experts"))
    yield from (variant("adapters.lora_down", isa), variant("adapters.adapted_matmul", panels_of(isa, F16)))
    yield variant("pages.store_kv", isa)
    yield from (variant("attention.attend", float_tiling(isa, heads)) for heads in range(1, MOST_HEADS + 1))
    yield from map(variant, _RECURRENT.values())
    yield from (variant("plain.combine", kernel) for kernel in _COMBINATIONS)
    yield from (variant(f"{module}.{kernel}") for kernel, module in _BY_ROW.items())
    yield from map(variant, ("windows.slide", "plain.take_rows", "sampling.sample", "crew.work", "crew.dismiss"))


@cache
def _quantizers(isa: Isa) -> dict[DType, Panels]:
    every = (panels_of(isa, dtype) for dtype in WEIGHT_TYPES)
    return {panels.activations: panels for panels in every if isinstance(panels, Panels)}


def _in_pieces(code: Variant, wholes: int, pieces: int, scratch_bytes: int) -> Launch:
    return Launch(code, wholes * pieces, scratch_bytes, extra={"pieces": pieces})


def _matmul(isa: Isa, threads: int, dtype: DType, n: Sizes) -> Launch:
    panels, items = panels_of(isa, dtype), -(-n["width"] // isa.panel)
    if n["rows"] > isa.streaming.most_rows:
        if isinstance(panels, Panels):
            scratch_bytes = panels.slab_bytes + 4 * SLAB_PANELS * n["tile_rows"] * isa.panel
        else:
            scratch_bytes = 4 * (SLAB_SPACE + min(n["rows"] + DENSE_TILE_ROWS, DENSE_ROWS) * DENSE_COLUMNS)
        return Launch(_many_rows(panels), items, scratch_bytes)
    streams = isa.streaming.streams
    items, sums = -(-items // streams) * bool(n["rows"]), 4 * streams * isa.tile_rows * isa.panel
    return Launch(variant("matmul.matmul", panels), items, sums, streaming_split(threads))


def _many_rows(panels: Panels | FloatPanels) -> Variant:
    return variant("matmul.slab_matmul" if isinstance(panels, Panels) else "dense.dense_matmul", panels)


def _in_row_blocks(isa: Isa, threads: int, product: Launch, rows: int) -> Launch:
    if (block_rows := product_rows(isa, threads, rows, product.items)) >= rows:
        return product
    return Launch(
        variant("row_blocks.blocked_matmul"),
        product.items * -(-rows // block_rows),
        8 * MATMUL_WORDS + product.scratch_bytes,
        extra={"block_rows": block_rows, "block_items": product.items},
        callees={"product": product.variant},
    )


def _expert_matmul(isa: Isa, threads: int, matrices: Mapping[str, DType], n: Sizes) -> Launch:
    """`matrices` has each one's type, by the prefix of its arguments."""
    products = {
        prefix + name: _matmul(isa, threads, dtype, {**n, "rows": rows, "tile_rows": rows})
        for prefix, dtype in matrices.items()
        for name, rows in (("few", 1), ("many", EXPERT_ROWS))
    }
    inner_bytes = 8 * MATMUL_WORDS + max(product.scratch_bytes for product in products.values())
    return Launch(
        variant("experts.expert_matmul", isa),
        n["routes"] * -(-n["width"] // (isa.panel * isa.streaming.streams)),
        4 * EXPERT_ROWS * (n["width"] + n["depth"]) + inner_bytes,
        callees={name: product.variant for name, product in products.items()},
    )


def _adapted_matmul(isa: Isa, threads: int, dtype: DType, n: Sizes) -> Launch:
    few, product = (_matmul(isa, threads, dtype, {**n, "rows": rows}) for rows in (1, n["rows"]))
    strips = -(-n["width"] // (isa.panel * isa.streaming.streams))
    block_rows = product_rows(isa, threads, max(n["rows"], 1), strips)
    return Launch(
        variant("adapters.adapted_matmul", panels_of(isa, F16)),
        strips * -(-n["rows"] // block_rows),
        8 * MATMUL_WORDS + max(few.scratch_bytes, product.scratch_bytes),
        product.split,
        extra={"block_rows": block_rows},
        callees={"few": few.variant, "many": product.variant},
    )


def _attend(isa: Isa, threads: int, n: Sizes) -> Launch:
    group = n["heads"] // n["kv_heads"]
    tile_heads = max(heads for heads in range(1, MOST_HEADS + 1) if group % heads == 0)
    block_rows = max(1, min(BLOCK_ROWS, n["rows"] // (2 * threads)))
    items = -(-n["longest"] // SEGMENT) * -(-n["rows"] // block_rows) * (n["heads"] // tile_heads)
    scratch_bytes = 4 * (tile_heads * (SEGMENT + PAGE_TOKENS + n["dim"]) + WIDTH)
    code = variant("attention.attend", float_tiling(isa, tile_heads))
    return Launch(code, items, scratch_bytes, split=0, extra={"block_rows": block_rows})
