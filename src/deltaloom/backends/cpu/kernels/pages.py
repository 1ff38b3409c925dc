"""Stores keys and values. A page of one head is a few float panels:

    keys     [kv_heads, pages, PAGE_TOKENS / panel, dim, panel]
    values   [kv_heads, pages, dim / panel, PAGE_TOKENS, panel]

They are F16, or int8 codes where scales [kv_heads, pages, dim / KV_BLOCK, PAGE_TOKENS] are bound.
"""

from deltaloom.backends.cpu.isa import Isa
from deltaloom.backends.cpu.kernels.quantize import MAGNITUDE
from deltaloom.backends.cpu.vector.bridge import inline, routine
from deltaloom.backends.cpu.vector.maths import ROUNDER
from deltaloom.backends.cpu.vector.tiles import clip, largest, split, where
from deltaloom.backends.cpu.vector.values import F16, F32, I8, I32, I64, Index, Tile, View
from deltaloom.backends.cpu.vector.views import (
    Bytes5,
    Floats2,
    Halves4,
    Ints,
    Ints2,
    Ints3,
    load,
    present,
    rows_from,
    scatter,
    store,
    typed,
)
from deltaloom.plan.inputs import PAGE_TOKENS
from deltaloom.plan.kernels import HALF_MAX, KV_BLOCK, LARGEST_CODE


@routine
def store_kv(
    isa: Isa,
    start: int,
    stop: int,
    k: Floats2,
    v: Floats2,
    positions: Ints,
    row_sequences: Ints,
    page_table: Ints2,
    keys: Bytes5,
    values: Bytes5,
    key_scales: Halves4,
    value_scales: Halves4,
    turns: Ints3,
    heads: int,
    kv_heads: int,
    dim: int,
) -> None:
    """An item is a row. Also resets the row's `turns` for `attend`."""
    for row in range(start, stop):
        page, token = page_table[row_sequences[row], positions[row] // PAGE_TOKENS], positions[row] % PAGE_TOKENS
        for head in range(kv_heads):
            key_page, value_page = keys[head, page], values[head, page]
            for block in range(dim // KV_BLOCK):
                at = block * KV_BLOCK
                key = clip(load(k[row], head * dim + at, KV_BLOCK), HALF_MAX)
                value = clip(load(v[row], head * dim + at, KV_BLOCK), HALF_MAX)
                if present(key_scales):
                    key_codes = _encode(key, key_scales[head, page, block] + token)
                    value_codes = _encode(value, value_scales[head, page, block] + token)
                    _place(isa, key_codes, value_codes, typed(key_page, I8), typed(value_page, I8), token, at)
                else:
                    _place(isa, key, value, typed(key_page, F16), typed(value_page, F16), token, at)
        for head in range(heads):
            typed(turns[row, head], I64)[0] = 0


@inline
def _encode(block: Tile, scale: View) -> Tile:
    """Stores a block's scale, and returns its codes."""
    scale[0] = largest(block.bits(I32) & MAGNITUDE).bits(F32) / LARGEST_CODE
    codes = where(scale[0] > 0, clip(block / scale[0], LARGEST_CODE), 0)
    return (codes + ROUNDER).bits(I32).to(I8)


@inline
def _place(isa: Isa, key: Tile, value: Tile, key_page: View, value_page: View, token: Index, at: Index) -> None:
    """Stores one token's channels from `at` on."""
    panel_bits = isa.panel.bit_length() - 1
    scatter(rows_from(key_page[token >> panel_bits], at), token & isa.panel - 1, key)
    for index, strip in enumerate(split(value, isa.panel)):
        store(value_page[(at >> panel_bits) + index, token], 0, strip)
