"""Kernels whose state is a window of their last rows, [slots, history, channels]. Weights are [taps, channels]."""

from deltaloom.backends.cpu.kernels.rows import copy_row, fill_row
from deltaloom.backends.cpu.tiling import WIDTH
from deltaloom.backends.cpu.vector.bridge import routine
from deltaloom.backends.cpu.vector.maths import silu
from deltaloom.backends.cpu.vector.tiles import fma
from deltaloom.backends.cpu.vector.values import F32, View
from deltaloom.backends.cpu.vector.views import (
    Bytes,
    Floats2,
    Floats3,
    Ints,
    Ints2,
    load,
    prefetch,
    present,
    rows_from,
    rows_of,
    store,
    typed,
)
from deltaloom.plan.inputs import PENDING, STASH, TENTATIVE, WRITE_BACK

TOKENS_AHEAD = 2  # Their rows lie too far apart for the hardware to prefetch.


@routine
def first_logged(carry: View) -> int:
    """The row of the stash at which a sequence's tentative rows start."""
    return 0 if carry[WRITE_BACK] else carry[PENDING]


@routine
def _row(window: View, stash: View, index: int, history: int) -> View:
    """The pending rows follow the window's."""
    row: View = window[index] if index < history else stash[index - history]
    return row


@routine
def copy_window(window: View, stash: View, copy: View, carry: View, channels: int, history: int, fresh: bool) -> None:
    """Fills `copy` with the window that `carry_window` would give, and changes nothing else."""
    for tap in range(history):
        if fresh:
            fill_row(copy[tap], channels, 0.0)
        else:
            copy_row(_row(window, stash, tap + carry[PENDING], history), copy[tap], channels)


@routine
def carry_window(
    x: View, window: View, stash: View, spare: View, carry: View, channels: int, history: int, fresh: bool, tokens: int
) -> View:
    """Readies some channels of a sequence's window for its rows `x`, and gives the window for them to move on."""
    for tap in range(history):
        if fresh:
            fill_row(window[tap], channels, 0.0)
        source = _row(window, stash, tap + carry[PENDING], history)
        if carry[TENTATIVE]:
            copy_row(source, spare[tap], channels)
        if carry[WRITE_BACK]:
            copy_row(source, window[tap], channels)
    if not carry[TENTATIVE]:
        return window
    for token in range(tokens):
        copy_row(x[token], stash[first_logged(carry) + token], channels)
    return spare


@routine
def convolve(x: View, weight: View, window: View, y: View, channels: int, history: int, tokens: int) -> None:
    """y[t] = silu(conv(x)[t]) for a run of tokens and a range of channels. Moves the window on."""
    for token in range(tokens):
        for at in range(0, channels, WIDTH):
            prefetch(x[token + TOKENS_AHEAD], at)
            newer = load(x[token], at, WIDTH)
            value = newer * load(weight[history], at, WIDTH)
            for tap in range(history - 1, -1, -1):
                older = load(window[tap], at, WIDTH)
                value = fma(older, load(weight[tap], at, WIDTH), value)
                store(window[tap], at, newer)
                newer = older
            store(y[token], at, silu(value))


@routine
def is_fresh(positions: View, first: int, tokens: int) -> bool:
    return tokens > 0 and positions[first] == 0


@routine
def slide(
    _: None,
    start: int,
    stop: int,
    scratch: Bytes,
    x: Floats2,
    weight: Floats2,
    positions: Ints,
    spans: Ints2,
    sequence_slots: Ints,
    carries: Ints2,
    window: Floats3,
    window_stash: Floats3,
    y: Floats2,
    channels: int,
    history: int,
) -> None:
    """A convolution or, with no `weight`, a delay. An item is a sequence."""
    spare = rows_of(typed(scratch, F32), channels)
    for sequence in range(start, stop):
        first, carry, stored = spans[sequence, 0], carries[sequence], window[sequence_slots[sequence]]
        inputs, out, tokens = rows_from(x, first), rows_from(y, first), spans[sequence, 1] - first
        fresh = is_fresh(positions, first, tokens)
        past = carry_window(inputs, stored, window_stash[carry[STASH]], spare, carry, channels, history, fresh, tokens)
        if present(weight):
            convolve(inputs, weight, past, out, channels, history, tokens)
        else:
            for at in range(tokens + history):
                target = out[at] if at < tokens else past[at - tokens]
                copy_row(past[at] if at < history else inputs[at - history], target, channels)


@routine
def recall(
    _: None,
    start: int,
    stop: int,
    guesses: Floats2,
    guess_rows: Ints,
    sequence_slots: Ints,
    carries: Ints2,
    window: Floats3,
    window_stash: Floats3,
    y: Floats2,
    channels: int,
    history: int,
) -> None:
    """An item is a row."""
    for row in range(start, stop):
        pending, stored = carries[row, PENDING], window[sequence_slots[row]]
        newest = window_stash[carries[row, STASH], pending - 1] if pending else stored[history - 1]
        copy_row(guesses[guess_rows[row]] if guess_rows[row] >= 0 else newest, y[row], channels)
