"""Sizes that a kernel and the code that launches it must agree on."""

WIDTH = 16  # Lanes that a plain loop takes at once. The widths of norms and convolutions are multiples of it.

# A product of many rows works on a slab of this many weights from each of this many panels at once. Tuned for 32 KiB of
# L1, which holds one panel's slab, and 512 KiB of L2, which holds those columns of 256 rows of activations.
SLAB_WEIGHTS = 16_384
SLAB_PANELS = 8

EXPERT_ROWS = 96  # Of one expert, that a product takes at once. Whole tiles on every instruction set.
EXPERT_COLUMNS = 32  # An expert's width is a multiple of it, so that each starts a panel.
MATMUL_WORDS = 16  # Room for a product's arguments.

DOWN_ROWS = 3  # Rows in a tile of LoRA's first product, whose sums then take 12 registers.

STRIP = 32  # Columns of a delta state that are stored together. With 128 rows, they fill half of L1.
RUN_TOKENS = 32  # Tokens that pass over one strip before the next is taken up.

SEGMENT = 256  # Positions that attention takes at once. Part of the numerics: results change with it.
MOST_HEADS = 6  # Query heads in one attention tile, at two registers each.

# A product of many rows with a float matrix works on a slab of 256 KiB, for this many rows at once.
DENSE_DEPTH, DENSE_COLUMNS, DENSE_ROWS = 256, 256, 516
DENSE_TILE_ROWS = 6
SLAB_SPACE = (DENSE_TILE_ROWS + DENSE_COLUMNS) * DENSE_DEPTH  # Floats, with a tile of those rows.
TURNED_ROWS = 192  # Of a left matrix that has to be transposed first.
ATTENDED_ROWS = 96  # Queries or keys that attention takes at once in training.

CHUNK = 256  # Tokens of the vocabulary that the sampler skips at once.

# Words of a tape entry, and of the team's control block. Words that different threads write lie 128 bytes apart.
KERNEL, ARGUMENTS, ITEMS, SPLIT, STAGE_ITEMS, STAGE_END = range(6)
TICKET, PENDING, SLEEPERS, CLOSED, TAPE = 0, 16, 32, 48, 49
ASLEEP, LOCK, MARKS, MOST_MARKS = range(4)
TAPE_WORDS, CONTROL_WORDS, MEMBER_WORDS = 6, 64, 16
