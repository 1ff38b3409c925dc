"""How finely a step is cut for a number of threads. No cut changes a result.

The sizes are reasoned from the work in an item. They have not been timed, since that takes more than two cores.
"""

from deltaloom.backends.cpu.isa import Isa

ITEMS_A_THREAD = 4  # Of a long stage, so that its last items, or a slow core's, are a small part of it.
LEAST_BLOCK_ROWS = 48  # Each block of a product's rows unpacks the matrix again.
LEAST_COLUMNS = 512  # Fewer take less time than claiming them does.


def streaming_split(threads: int) -> int:
    """Two threads take half of a matrix each, since a claim starts its streams cold. More may be on unequal cores."""
    return 1 if threads <= 2 else 2


def product_rows(isa: Isa, threads: int, rows: int, items: int) -> int:
    """The rows that a product takes at once, in whole tiles, if its matrix has this many items."""
    wanted = -(-ITEMS_A_THREAD * threads // max(items, 1)) if threads > 2 or items < threads else 1
    blocks = max(1, min(wanted, rows // LEAST_BLOCK_ROWS))
    return -(-rows // (blocks * isa.tile_rows)) * isa.tile_rows


def row_pieces(threads: int, rows: int, width: int) -> int:
    """For a kernel that does little with each column, and so mostly waits for what other cores wrote."""
    return max(1, min(threads // (2 * max(rows, 1)), width // LEAST_COLUMNS))


def key_head_pieces(threads: int, key_heads: int, group: int) -> int:
    """One for each of a key head's value heads, or one in all. Each piece convolves the queries and keys again."""
    return group if threads > 2 and key_heads < 2 * threads else 1
