"""The drafter that copies: it finds where the sequence's end occurred before, and guesses what followed it there."""

from dataclasses import dataclass

import numpy as np

from deltaloom.engine.radix import Tokens

LONGEST_MATCH = 16


@dataclass(frozen=True)
class Copy:
    matched: int  # How many of the sequence's last tokens came before `tokens`, up to LONGEST_MATCH.
    tokens: list[int]


def look_up(sequence: Tokens, count: int) -> Copy | None:
    """`count` tokens from after the longest match, and the latest of those. A scan needs no index, and no memory."""
    tokens = np.frombuffer(sequence.tobytes(), np.int32)  # A view that a profiler kept would stop the array growing.
    ends, matched = np.flatnonzero(tokens[:-1] == tokens[-1]), 1
    if not len(ends):
        return None
    while matched < LONGEST_MATCH and ends[-1] >= matched:
        ends_with_room = ends[ends.searchsorted(matched) :]
        longer = ends_with_room[tokens[ends_with_room - matched] == tokens[-1 - matched]]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    following = sequence[ends[-1] + 1 : ends[-1] + 1 + count].tolist()
    return Copy(matched, (following * count)[:count])  # A match near the end is a loop, which is likely to go on.
