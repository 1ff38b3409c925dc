"""Numbers as messages and reports show them."""

import math
from collections.abc import Iterable
from itertools import groupby


def ranges_text(numbers: Iterable[int]) -> str:
    """Such as "1-3, 7"."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda at: at[1] - at[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def size_text(nbytes: int, *, up: bool = True) -> str:
    """A size as an option takes it, rounded up or down to a MiB or, from 1 GiB, to a hundredth of one."""
    rounded = math.ceil if up else math.floor
    return f"{rounded(nbytes / 2**20)}M" if nbytes < 2**30 else f"{rounded(100 * nbytes / 2**30) / 100:.2f}G"
