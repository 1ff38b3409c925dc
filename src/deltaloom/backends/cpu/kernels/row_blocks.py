"""A product in blocks of rows, for a matrix that has too few panels to go round the threads."""

from deltaloom.backends.cpu.tiling import MATMUL_WORDS
from deltaloom.backends.cpu.vector.bridge import routine
from deltaloom.backends.cpu.vector.threads import address_of, call_kernel, pack_arguments
from deltaloom.backends.cpu.vector.values import I64
from deltaloom.backends.cpu.vector.views import Bytes, Bytes2, Floats2, rows_from, typed


@routine
def blocked_matmul(
    _: None,
    start: int,
    stop: int,
    scratch: Bytes,
    x: Bytes2,
    weight: Bytes2,
    residual: Floats2,
    gate: Floats2,
    y: Floats2,
    rows: int,
    width: int,
    depth: int,
    product: int,
    block_rows: int,
    block_items: int,
) -> None:
    """`product` is the address of a kernel of `matmul`. An item is one of its `block_items`, for one block of rows."""
    words = typed(scratch, I64)
    for block in range(start // block_items, (stop - 1) // block_items + 1):
        row, before = block * block_rows, block * block_items
        ends = rows_from(residual, row), rows_from(gate, row), rows_from(y, row)
        pack_arguments(words, rows_from(x, row), weight, *ends, min(block_rows, rows - row), width, depth)
        first, last = max(start - before, 0), min(stop - before, block_items)
        call_kernel(product, address_of(words), first, last, address_of(words + MATMUL_WORDS))
