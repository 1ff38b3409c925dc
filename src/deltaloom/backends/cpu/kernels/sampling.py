"""Draws tokens as `plan.kernels.SAMPLE` says, without sorting. An item is a row of logits.

The vocabulary is taken in chunks. Only those that an edit or a mask changes are copied, and each one's largest score
is kept, so that a pass skips the chunks that lie under its floor. The winner of the race is found first and checked
against top-p afterwards: if it lies outside, so does all below it, and the race is run again above it. That takes
1 / top_p rounds or so.
"""

import math

from deltaloom.backends.cpu.tiling import CHUNK, WIDTH
from deltaloom.backends.cpu.vector.bridge import inline, routine
from deltaloom.backends.cpu.vector.maths import exp, minus_log1m
from deltaloom.backends.cpu.vector.threads import address_of, view_at
from deltaloom.backends.cpu.vector.tiles import any_lane, convert, full, iota, largest, magnitude, maximum, total, where
from deltaloom.backends.cpu.vector.values import F32, I32, I64, U32, Index, Number, Tile, View, as_tile
from deltaloom.backends.cpu.vector.views import (
    Bytes,
    Floats2,
    Floats3,
    Ints,
    Ints2,
    load,
    load_below,
    prefetch,
    rows_of,
    store,
    typed,
)
from deltaloom.plan.inputs import EDIT_COUNT, MASKED, MIN_P, POSITION, SEED_HIGH, SEED_LOW, TEMPERATURE, TOP_K, TOP_P

LANES = 32  # One word of a mask.
SHORT = 8
DROPPED = -math.inf
LOWEST = -3.4028234e38  # The floor that only dropped tokens are under.
SMALLEST = 1.1754944e-38
HOPELESS = 2.0**-39  # Noise lies between 2^-33 and 23, so a token with less weight than this never beats the best.


@routine
def sample(
    _: None,
    start: int,
    stop: int,
    scratch: Bytes,
    logits: Floats2,
    draw_counts: Ints2,
    draw_levels: Floats2,
    edit_tokens: Ints2,
    edit_amounts: Floats3,
    masks: Ints2,
    y: Ints,
    vocab: int,
) -> None:
    count = (vocab + CHUNK - 1) // CHUNK
    chunks = typed(scratch, I64)  # The address of each chunk's scores.
    peaks = typed(chunks + count, F32)
    copies = rows_of(peaks + count, CHUNK)
    for row in range(start, stop):
        counts, levels = draw_counts[row], draw_levels[row]
        for chunk in range(count):
            chunks[chunk] = address_of(logits[row] + chunk * CHUNK)
        if vocab % CHUNK:
            _own(chunks, copies, count - 1, vocab)
        _edit(chunks, copies, vocab, edit_tokens[row], edit_amounts[row], counts[EDIT_COUNT])
        if counts[MASKED]:
            _mask(chunks, copies, vocab, masks[row])
        best = _survey(chunks, peaks, count)
        if levels[TEMPERATURE] >= SMALLEST:
            top_k = counts[TOP_K]
            floor = _kth_largest(chunks, peaks, count, top_k, copies[count]) if 0 < top_k < vocab else LOWEST
            best = _draw(chunks, peaks, count, floor, counts, levels, best)
        y[row] = best


@inline
def _scores(chunks: View, chunk: Index) -> View:
    return view_at(chunks[chunk], F32)


@routine
def _own(chunks: View, copies: View, chunk: int, vocab: int) -> View:
    """A chunk's scores, moved to where they may be changed."""
    if chunks[chunk] != address_of(copies[chunk]):
        for at in range(0, CHUNK, LANES):
            store(copies[chunk], at, load_below(_scores(chunks, chunk), at, LANES, vocab - chunk * CHUNK, DROPPED))
        chunks[chunk] = address_of(copies[chunk])
    return _scores(chunks, chunk)


@routine
def _edit(chunks: View, copies: View, vocab: int, tokens: View, amounts: View, count: int) -> None:
    for index in range(count):
        scores, lane = _own(chunks, copies, tokens[index] // CHUNK, vocab), tokens[index] % CHUNK
        score, penalty, bias = scores[lane], amounts[index, 0], amounts[index, 1]
        scores[lane] = (score / penalty if score > 0 else score * penalty) + bias


@routine
def _mask(chunks: View, copies: View, vocab: int, mask: View) -> None:
    for token in range(0, vocab, LANES):
        scores, at = _own(chunks, copies, token // CHUNK, vocab), token % CHUNK
        allowed = (full(mask[token // LANES], LANES, 1, I32) >> iota(LANES) & 1) > 0
        store(scores, at, where(allowed, load(scores, at, LANES), DROPPED))


@routine
def _survey(chunks: View, peaks: View, count: int) -> int:
    """Fills `peaks`. Returns the first of the largest scores, or token 0 if all are dropped or not numbers."""
    best = 0
    for chunk in range(count):
        scores, running = _scores(chunks, chunk), full(DROPPED, LANES)
        for at in range(0, CHUNK, LANES):
            prefetch(scores, at + 2 * CHUNK, LANES)
            running = maximum(running, load(scores, at, LANES))
        peaks[chunk] = largest(running)
        if peaks[chunk] > peaks[best]:
            best = chunk
    for lane in range(CHUNK if peaks[best] > DROPPED else 0):
        if _scores(chunks, best)[lane] == peaks[best]:
            return best * CHUNK + lane
    return 0


@routine
def _kth_largest(chunks: View, peaks: View, count: int, k: int, heap: View) -> Number:
    """Keeps the k largest so far in a heap with the least on top. It starts at the k-th largest peak, a lower bound."""
    for index in range(k):
        heap[index] = LOWEST
    for chunk in range(count):
        _offer(heap, k, peaks[chunk])
    for index in range(k):
        heap[index] = heap[0]
    for chunk in range(count):
        scores = _scores(chunks, chunk)
        for at in range(0, CHUNK if peaks[chunk] > heap[0] else 0, SHORT):
            if any_lane(load(scores, at, SHORT) > heap[0]):
                for lane in range(at, at + SHORT):
                    _offer(heap, k, scores[lane])
    return heap[0]


@routine
def _offer(heap: View, size: int, value: float) -> None:
    if not value > heap[0]:
        return
    parent = 0
    while 2 * parent + 1 < size:
        child = 2 * parent + 1
        if child + 1 < size and heap[child + 1] < heap[child]:
            child += 1
        if heap[child] >= value:
            break
        heap[parent], parent = heap[child], child
    heap[parent] = value


@inline
def _weight(score: Tile, scale: tuple[Tile, Tile]) -> Tile:
    """A probability relative to the best token's. `scale` is that token's score, and the inverse temperature."""
    return exp((score - scale[0]) * scale[1])


@routine
def _draw(chunks: View, peaks: View, count: int, floor: Number, counts: View, levels: View, best: int) -> int:
    scale = peaks[best // CHUNK], 1 / convert(levels[TEMPERATURE], F32)
    least_weight, everything = maximum(levels[MIN_P], HOPELESS), convert(0, F32)
    while True:
        winner = _race(chunks, peaks, count, floor, scale, least_weight, counts, best)
        if winner == best or levels[TOP_P] >= 1:
            return winner
        everything = everything or _mass(chunks, peaks, count, floor, scale)
        floor = _next_above(_scores(chunks, winner // CHUNK)[winner % CHUNK])
        above = _mass(chunks, peaks, count, floor, scale)
        if not above or above < levels[TOP_P] * everything:
            return winner


@inline
def _next_above(score: Tile) -> Tile:
    step = where(score > 0, as_tile(1, I32), -1)
    return where(magnitude(score) < 2 * SMALLEST, 2 * SMALLEST, (score.bits(I32) + step).bits(F32))


@routine
def _mass(chunks: View, peaks: View, count: int, floor: Number, scale: tuple[Tile, Tile]) -> Tile:
    """The weight of the tokens that score `floor` or more."""
    mass = full(0, WIDTH)
    for chunk in range(count):
        if peaks[chunk] >= floor and _weight(peaks[chunk], scale) >= HOPELESS:
            for at in range(0, CHUNK, WIDTH):
                scores = load(_scores(chunks, chunk), at, WIDTH)
                if any_lane(scores >= floor):
                    mass += where(scores >= floor, _weight(scores, scale), 0)
    return total(mass)


def _mix(word: Tile) -> Tile:
    word = (word ^ word >> 16) * 0x85EBCA6B
    word = (word ^ word >> 13) * 0xC2B2AE35
    return word ^ word >> 16


@inline
def _keys(counts: View) -> tuple[Tile, Tile]:
    low, high, position = (counts[column].bits(U32) for column in (SEED_LOW, SEED_HIGH, POSITION))
    first = _mix(_mix(low + 0x9E3779B9) ^ position)
    return first, _mix(_mix(high ^ first) + position)


@inline
def _uniform(keys: tuple[Tile, Tile], first: Index, lanes: int) -> Tile:
    """The noise's 32 bits, for `lanes` tokens from `first` on."""
    tokens = iota(lanes, U32) + first if lanes > 1 else as_tile(first, U32)
    return _mix(_mix(tokens ^ keys[0]) + keys[1])


@inline
def _at_most_noise(bits: Tile) -> Tile:
    """A little under the uniform variate, which its exponential one is never under."""
    return (bits >> 9).bits(I32).to(F32) * (0.999 / 2**23)


@routine
def _race(
    chunks: View,
    peaks: View,
    count: int,
    floor: Number,
    scale: tuple[Tile, Tile],
    least_weight: Number,
    counts: View,
    best: int,
) -> int:
    """The token with the most weight over noise. Both are taken only where its chunk's peak would have a chance."""
    keys = _keys(counts)
    winner, record = best, 1 / minus_log1m(_uniform(keys, best, 1))
    for chunk in range(count):
        scores, first, most = _scores(chunks, chunk), chunk * CHUNK, _weight(peaks[chunk], scale)
        for at in range(0, CHUNK if peaks[chunk] >= floor and most >= least_weight else 0, WIDTH):
            needed = _at_most_noise(_uniform(keys, first + at, WIDTH)) * record
            if any_lane(needed < most) and any_lane(needed < _weight(load(scores, at, WIDTH), scale)):
                for lane in range(at, at + WIDTH):
                    if scores[lane] >= floor and _weight(scores[lane], scale) >= least_weight:
                        speed = _weight(scores[lane], scale) / minus_log1m(_uniform(keys, first + lane, 1))
                        if speed > record:
                            winner, record = first + lane, speed
    return winner
