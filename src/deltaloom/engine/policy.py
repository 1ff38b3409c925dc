"""Where snapshots are taken, and which are given up first. Storage is in `cache`.

A state cannot be cut back, so a prefix can be reused only from a position where a snapshot was taken. The worth of one
follows Marconi (arXiv 2411.19379): how recently it served, and how much compute it saves for its bytes.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

# The chance that a later request goes on from a snapshot, by the kind of place.
LIKELY = 1.0  # An anchor, a fork, the last token of a raw prompt, or wherever a sequence stopped.
REVISED = 0.2  # Just before a prompt's last line.
POSSIBLE = 0.1  # Any other message boundary.
UNLIKELY = 0.02
SPENT = 0.005  # The conversation has gone on from it, or gone another way.
EDITED = 0.3  # That a conversation is changed before its end. Tuned on 40 turns with room for 8 snapshots.

TAIL = 64  # A prompt that comes back with another last line recomputes at most this many of the tokens before it.
NEAR = 32  # A snapshot costs about as much as a few tokens, and is not worth taking this close to another.
SHORT = 16  # So few tokens of a raw prompt cost less to compute again than the further step that a snapshot takes.
BOUNDARY_GAP = 128
SPREAD_GAP = 1024
SPREAD_PARTS = 4


@dataclass(frozen=True)
class Outline:
    """The offsets at which a prompt's messages start, and those of them where later prompts are likely to part."""

    boundaries: Sequence[int] = ()
    anchors: Sequence[int] = ()


@dataclass
class Record:
    """What is known of a snapshot's use. Time counts requests."""

    length: int
    chance: float
    used: int  # When a request last started from it, or asked for it.
    passed: int  # When a request last had its tokens as a prefix.
    ending: bool = False  # A sequence stopped here.
    hits: int = 0

    def meet(self, now: int, *, hit: bool, wanted: float) -> None:
        """Notes a request with this prefix. It starts here if `hit`, and would give a snapshot here `wanted`."""
        self.passed, self.hits = now, self.hits + hit
        if hit or wanted:
            self.used = now
        # A conversation goes on from a place once. If a second request starts there too, many are likely to.
        self.chance = LIKELY if self.hits > 1 else max(wanted, SPENT)


def choose_marks(outline: Outline, length: int, start: int, shared: int) -> dict[int, float]:
    """The positions of a prompt to take snapshots at, each with its chance.

    The first `start` tokens are restored, and the first `shared` are the same as an earlier sequence's.
    """
    marks = {at: LIKELY for at in outline.anchors or [length - 1] * (length > SHORT) if 0 < at < length}
    spread = max(SPREAD_GAP, length // SPREAD_PARTS)
    candidates = [
        (shared, LIKELY, NEAR),
        (length - TAIL, REVISED, 1),
        *((at, POSSIBLE, BOUNDARY_GAP) for at in outline.boundaries),
        *((at, UNLIKELY, spread // 2) for at in range(spread, length, spread)),
    ]
    for at, chance, gap in candidates:
        if start + gap <= at < length and all(abs(at - other) >= gap for other in marks):
            marks[at] = chance
    return marks


def prospects(record: Record, before: Iterable[Record], after: Sequence[Record], now: int) -> tuple[float, int]:
    """A snapshot's chance of use, and the tokens that it would save.

    `before` lie above it in the tree, nearest first, and `after` just below it.
    """
    chance = record.chance / (1 + now - record.used)
    if after:  # It also serves an edit anywhere up to the next snapshot on the branch that is in use.
        following = max(after, key=lambda other: (other.passed, other.length)).length
        chance += EDITED * (following - record.length) / following / (1 + now - record.passed)
    # One that stands just before it for the last line's sake takes none of its credit, and so goes first.
    return chance, record.length - next((other.length for other in before if other.chance != REVISED), 0)
