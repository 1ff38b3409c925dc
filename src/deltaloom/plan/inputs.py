"""The tables that describe one ragged batch to a plan, and the limits that size them."""

from dataclasses import asdict, dataclass
from typing import Literal

from deltaloom.formats.dtypes import F32, I32, DType
from deltaloom.plan.buffers import Buffer, Dim, Role

PAGE_TOKENS = 64
LAZY_ROWS = 3  # A stash's rows beyond one verify's. They let a short verify leave the stored state unwritten.

# A run takes the steps of one phase: the model itself, or its MTP head guessing a token for each row.
# Training runs the model, then the loss and its backward steps for each piece of the outputs, then the rest backwards.
Phase = Literal["model", "draft", "loss", "loss_backward", "backward"]

# These three take the batch's own counts in each run, and their limits when memory is laid out.
ROWS = Dim("rows")
SEQUENCES = Dim("sequences")
OUTPUTS = Dim("outputs")

SLOTS = Dim("slots")
PAGES = Dim("pages")
PAGE = Dim("page_tokens")
VOCAB = Dim("vocab")
ONE, PAIR = Dim("one"), Dim("pair")
STASHES, STASH_ROWS = Dim("stashes"), Dim("stash_rows")
SHORTLIST = Dim("shortlist")

# Columns of `carries`, which holds each sequence's `backends.step.Carry`.
STASH, PENDING, WRITE_BACK, TENTATIVE = range(4)

# Columns of `draw_counts` and `draw_levels`, which hold each output row's sampling settings.
POSITION, TOP_K, SEED_LOW, SEED_HIGH, EDIT_COUNT, MASKED = range(6)
TEMPERATURE, TOP_P, MIN_P = range(3)

# Columns of the `places` of `plan.adapters`, whose ranks are multiples of RANK_STEP.
LORA_START, LORA_RANK, LORA_COLUMN = range(3)
RANK_STEP = 4


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class Capacity:
    """The most that one program holds."""

    context: int  # Tokens in one sequence.
    slots: int  # Sequences in one step.
    pages: int  # KV pages of PAGE_TOKENS tokens, shared by all slots.
    rows: int = 256  # Tokens in one step.
    outputs: int = 32  # Rows of one step that get logits.
    snapshots: int = 0  # Further slots, which keep the states of sequences that are not running.
    depth: int = 0  # Drafts of one sequence in one step.
    shortlist: int = 0  # Tokens that the MTP head chooses from. With none, the head is left out.

    def sizes(self) -> dict[str, int]:
        return asdict(self) | {
            "sequences": self.slots,
            "slots": self.slots + self.snapshots,
            "page_tokens": PAGE_TOKENS,
            "sequence_pages": pages_for(self.context),
            "stashes": self.slots,
            "stash_rows": self.depth and self.depth + 1 + LAZY_ROWS,
            "one": 1,
            "pair": 2,
            "carries": TENTATIVE + 1,
            "draw_counts": MASKED + 1,
            "draw_levels": MIN_P + 1,
        }


@dataclass(frozen=True)
class Extent:
    """How much of the capacity one batch uses."""

    rows: int
    sequences: int
    outputs: int
    longest: int  # The most tokens that a row attends to.
    attended: int  # The same, summed over the rows.
    phase: Phase = "model"

    def sizes(self) -> dict[str, int]:
        return {name: count for name, count in vars(self).items() if name != "phase"}


def _table(name: str, dtype: DType, *shape: Dim) -> tuple[str, Buffer]:
    return name, Buffer(name, Role.INPUT, dtype, shape, optional=True)


# A port with one of these names is bound to that table.
TABLES = dict(
    [
        _table("tokens", I32, ROWS),
        _table("positions", I32, ROWS),
        _table("row_sequences", I32, ROWS),
        _table("row_adapters", I32, ROWS),
        _table("spans", I32, SEQUENCES, PAIR),  # Each sequence's first row, and the row after its last.
        _table("sequence_slots", I32, SEQUENCES),
        _table("carries", I32, SEQUENCES, Dim("carries")),
        _table("page_table", I32, SEQUENCES, Dim("sequence_pages")),
        _table("output_rows", I32, OUTPUTS),
        _table("targets", I32, OUTPUTS),
        _table("output_adapters", I32, OUTPUTS),
        _table("draw_counts", I32, OUTPUTS, Dim("draw_counts")),
        _table("draw_levels", F32, OUTPUTS, Dim("draw_levels")),
        _table("edit_tokens", I32, OUTPUTS, VOCAB),
        _table("edit_amounts", F32, OUTPUTS, VOCAB, PAIR),  # A penalty and a bias.
        _table("masks", I32, OUTPUTS, VOCAB // 32),
        _table("guess_rows", I32, ROWS),
        _table("shortlist", I32, SHORTLIST),
    ]
)
