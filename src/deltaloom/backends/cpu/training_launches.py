"""`launches` for the kernels that only training runs."""

from dataclasses import replace

from deltaloom.backends.cpu.isa import Isa
from deltaloom.backends.cpu.launches import Launch, variant
from deltaloom.backends.cpu.panels import dense_tiling, panels_of
from deltaloom.backends.cpu.splitting import LEAST_BLOCK_ROWS
from deltaloom.backends.cpu.tiling import (
    ATTENDED_ROWS,
    DENSE_COLUMNS,
    DENSE_DEPTH,
    DENSE_ROWS,
    DENSE_TILE_ROWS,
    SLAB_SPACE,
    STRIP,
    TURNED_ROWS,
    WIDTH,
)
from deltaloom.errors import ModelError
from deltaloom.formats.dtypes import DType
from deltaloom.plan.buffers import Sizes

_WORK_FLOATS = SLAB_SPACE + TURNED_ROWS * (DENSE_DEPTH + WIDTH)
# Each kernel whose item is a row: its code, and the constant that it is compiled for.
_BY_ROW = {
    "scale": ("elements.scale", None),
    "scale_dx": ("elements.scale", None),
    "silu": ("elements.activate", "silu"),
    "silu_dx": ("elements.activate", "silu"),
    "sigmoid_dx": ("elements.activate", "sigmoid"),
    "silu_gate_dx": ("elements.gate_dx", "silu"),
    "sigmoid_gate_dx": ("elements.gate_dx", "sigmoid"),
    "log_decay_dx": ("elements.log_decay_dx", None),
    "slice_dx": ("gathers.slice_dx", None),
    **{kernel: (f"heads.{kernel}", None) for kernel in ("rms_norm_dx", "l2_norm_dx", "rope_dx")},
    **{kernel: (f"conv.{kernel}", None) for kernel in ("convolve", "convolve_dx")},
}


def training_launch(isa: Isa, threads: int, kernel: str, dtype: DType, n: Sizes) -> Launch | None:
    """None for any other kernel."""

    def run(module: str, constant: object, items: int, floats: int = 0) -> Launch:
        return Launch(variant(f"training.{module}.{kernel}", constant), items, 4 * floats)

    def product(module: str, constant: object, items: int, floats: int) -> Launch:
        how = run(module, constant, items, _WORK_FLOATS + floats)
        return replace(how, split=0, extra={"route_count": n.get("routes", 0)})  # A port has the variable's name.

    tiling = dense_tiling(isa)
    match kernel:
        case "matmul_dx":
            across = _blocks(n["depth"], DENSE_COLUMNS)
            rows = _block_rows(threads, n["rows"], across)
            how = product(
                "matmul", panels_of(isa, dtype), across * _blocks(n["rows"], rows), DENSE_ROWS * DENSE_COLUMNS
            )
            return replace(how, extra={"block_rows": rows})
        case "expert_matmul_dx":
            items = _blocks(n["depth"], DENSE_COLUMNS)
            return product("matmul", panels_of(isa, dtype), items, DENSE_ROWS * DENSE_COLUMNS)
        case "matmul_dweight" | "expert_matmul_dweight":
            items = _blocks(n["depth"], TURNED_ROWS) * _blocks(n["width"], DENSE_COLUMNS)
            return product("matmul", tiling, items, TURNED_ROWS * (DENSE_COLUMNS + DENSE_DEPTH))
        case "self_attention" | "self_attention_dq" | "self_attention_dkv":
            _require(n, "dim", STRIP)
            items = _blocks(n["rows"], ATTENDED_ROWS) * n["kv_heads" if kernel.endswith("kv") else "heads"]
            return product("attention", tiling, items, ATTENDED_ROWS * (2 * (n["dim"] + ATTENDED_ROWS) + n["rows"]))
        case "delta_scan" | "delta_scan_dx":
            _require(n, "key_dim", STRIP)
            _require(n, "value_dim", STRIP)
            widest = max(n["key_dim"], n["value_dim"])
            floats = (n["interval"] + 2) * (7 * widest + WIDTH) + widest * (2 * widest + STRIP)
            forward = kernel == "delta_scan"
            return run("delta", None if forward else tiling, n["value_heads" if forward else "key_heads"], floats)
        case "cross_entropy" | "cross_entropy_dx":
            return run("loss", None, n["outputs"])
        case "convolve_dweight":
            return run("conv", None, n["channels"] // WIDTH)
        case "rms_norm_dweight":
            return run("heads", None, 1, n["dim"])
        case "log_decay_dweights":
            return run("elements", None, 1)
        case "embed_dtable":
            return run("gathers", isa, n["width"])
        case "take_rows_dx":
            return run("gathers", None, _blocks(n["width"], WIDTH))
        case "mix_experts_dx":
            return run("gathers", None, n["rows"], 2 * n["active"])
        case _ if kernel in _BY_ROW:
            code, constant = _BY_ROW[kernel]
            return Launch(variant(f"training.{code}", constant), n["rows"])
    return None


def _blocks(size: int, block: int) -> int:
    return -(-size // block)


def _block_rows(threads: int, rows: int, across: int) -> int:
    """As many as fit, since each block decodes the matrix again, unless that leaves too few items."""
    wanted = min(_blocks(2 * threads, across), rows // LEAST_BLOCK_ROWS)
    return DENSE_TILE_ROWS * max(1, _blocks(rows, DENSE_TILE_ROWS * max(1, wanted, _blocks(rows, DENSE_ROWS))))


def _require(n: Sizes, name: str, multiple: int) -> None:
    if n[name] % multiple:
        raise ModelError(
            f"training on the CPU needs each head's {name} to be a multiple of {multiple}, and this model's is "
            f"{n[name]}; use --device reference"
        )
