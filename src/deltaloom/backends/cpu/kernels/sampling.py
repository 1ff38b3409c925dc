"""Draws tokens as `plan.kernels.SAMPLE` says, without sorting. An item is a row of logits.

The winner of the race is found first and checked against top-p afterwards: if it lies outside, so does all below it,
and the race is run again above it. That takes 1 / top_p rounds or so, each a pass over the vocabulary.
"""

import math

from deltaloom.backends.cpu.tiling import WIDTH
from deltaloom.backends.cpu.vector.bridge import inline, routine
from deltaloom.backends.cpu.vector.maths import exp, minus_log1m
from deltaloom.backends.cpu.vector.tiles import any_lane, convert, full, iota, largest, maximum, total, where
from deltaloom.backends.cpu.vector.values import F32, I32, U32, Index, Number, Tile, View, as_tile
from deltaloom.backends.cpu.vector.views import Bytes, Floats2, Floats3, Ints, Ints2, load, load_below, store, typed
from deltaloom.plan.inputs import EDIT_COUNT, MASKED, MIN_P, POSITION, SEED_HIGH, SEED_LOW, TEMPERATURE, TOP_K, TOP_P

LANES = 2 * WIDTH  # One word of a mask.
DROPPED = -math.inf
LOWEST = -3.4028234e38  # The floor that only dropped tokens are under.
SMALLEST = 1.1754944e-38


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
    end = (vocab + LANES - 1) // LANES * LANES
    scores = typed(scratch, F32)
    for row in range(start, stop):
        counts, levels = draw_counts[row], draw_levels[row]
        _copy(logits[row], scores, vocab)
        _edit(scores, edit_tokens[row], edit_amounts[row], counts[EDIT_COUNT])
        if counts[MASKED]:
            _mask(scores, masks[row], end)
        best = _best(scores, end)
        if levels[TEMPERATURE] >= SMALLEST:
            floor = _kth_largest(scores, end, counts[TOP_K], scores + end) if 0 < counts[TOP_K] < vocab else LOWEST
            _weigh(scores, end, scores[best], floor, 1 / convert(levels[TEMPERATURE], F32))
            best = _draw(scores, end, counts, levels, best)
        y[row] = best


@routine
def _copy(logits: View, scores: View, vocab: int) -> None:
    whole = vocab & -LANES
    for at in range(0, whole, LANES):
        store(scores, at, load(logits, at, LANES))
    store(scores, whole, load_below(logits, whole, LANES, vocab, DROPPED))


@routine
def _edit(scores: View, tokens: View, amounts: View, count: int) -> None:
    for index in range(count):
        score, penalty, bias = scores[tokens[index]], amounts[index, 0], amounts[index, 1]
        scores[tokens[index]] = (score / penalty if score > 0 else score * penalty) + bias


@routine
def _mask(scores: View, mask: View, end: int) -> None:
    for at in range(0, end, LANES):
        allowed = (full(mask[at // LANES], LANES, 1, I32) >> iota(LANES) & 1) > 0
        store(scores, at, where(allowed, load(scores, at, LANES), DROPPED))


@routine
def _best(scores: View, end: int) -> int:
    """The first of the largest scores, or token 0 if all are dropped or not numbers."""
    best, peak = 0, convert(DROPPED, F32)
    for at in range(0, end, LANES):
        if any_lane(load(scores, at, LANES) > peak):
            for token in range(at, at + LANES):
                if scores[token] > peak:
                    best, peak = token, scores[token]
    return best


@routine
def _kth_largest(scores: View, end: int, k: int, heap: View) -> float:
    """Keeps the k largest so far in a heap with the least on top, which nearly every vector fails to beat."""
    for index in range(k):
        heap[index] = LOWEST
    for at in range(0, end, LANES):
        if any_lane(load(scores, at, LANES) > heap[0]):
            for token in range(at, at + LANES):
                if scores[token] > heap[0]:
                    _replace_top(heap, k, scores[token])
    least: float = heap[0]
    return least


@routine
def _replace_top(heap: View, size: int, value: float) -> None:
    parent = 0
    while 2 * parent + 1 < size:
        child = 2 * parent + 1
        if child + 1 < size and heap[child + 1] < heap[child]:
            child += 1
        if heap[child] >= value:
            break
        heap[parent], parent = heap[child], child
    heap[parent] = value


@routine
def _weigh(scores: View, end: int, peak: float, floor: float, coldness: Number) -> None:
    """Turns scores into probabilities relative to the best, with 0 under the floor."""
    for at in range(0, end, LANES):
        values, weights = load(scores, at, LANES), full(0, LANES)
        if any_lane(values >= floor):
            weights = where(values >= floor, exp((values - peak) * coldness), 0)
        store(scores, at, weights)


@routine
def _draw(weights: View, end: int, counts: View, levels: View, best: int) -> int:
    floor = maximum(levels[MIN_P], SMALLEST)
    while True:
        winner = _race(weights, end, floor, counts, best)
        if winner == best or levels[TOP_P] >= 1:
            return winner
        above, everything, next_up = _mass_above(weights, end, weights[winner])
        if above < levels[TOP_P] * everything or above == 0:
            return winner
        floor = next_up


@routine
def _mass_above(weights: View, end: int, level: float) -> tuple[Number, Number, Number]:
    """The sum of the weights above a level, the sum of all, and the least that is above it."""
    above, everything, least = full(0, WIDTH), full(0, WIDTH), full(DROPPED, WIDTH)
    for at in range(0, end, WIDTH):
        values = load(weights, at, WIDTH)
        above += where(values > level, values, 0)
        everything += values
        least = maximum(least, where(values > level, -values, DROPPED))
    return total(above), total(everything), -largest(least)


def _mix(word: Tile) -> Tile:
    word = (word ^ word >> 16) * 0x85EBCA6B
    word = (word ^ word >> 13) * 0xC2B2AE35
    return word ^ word >> 16


@inline
def _uniform(counts: View, first: Index, lanes: int) -> Tile:
    """The noise's 32 bits, for `lanes` tokens from `first` on."""
    low, high, position = (counts[column].bits(U32) for column in (SEED_LOW, SEED_HIGH, POSITION))
    first_key = _mix(_mix(low + 0x9E3779B9) ^ position)
    second_key = _mix(_mix(high ^ first_key) + position)
    tokens = iota(lanes, U32) + first if lanes > 1 else as_tile(first, U32)
    return _mix(_mix(tokens ^ first_key) + second_key)


@inline
def _at_most_noise(bits: Tile) -> Tile:
    """A little under the uniform variate, which its exponential one is never under."""
    return (bits >> 9).bits(I32).to(F32) * (0.999 / 2**23)


@routine
def _race(weights: View, end: int, floor: Number, counts: View, best: int) -> int:
    """The token with the most weight over noise. The exact noise is taken only where a bound leaves a chance."""
    winner, record = best, 1 / minus_log1m(_uniform(counts, best, 1))
    for at in range(0, end, WIDTH):
        values = load(weights, at, WIDTH)
        if any_lane(values >= floor) and any_lane(values > _at_most_noise(_uniform(counts, at, WIDTH)) * record):
            for token in range(at, at + WIDTH):
                if weights[token] >= floor:
                    speed = weights[token] / minus_log1m(_uniform(counts, token, 1))
                    if speed > record:
                        winner, record = token, speed
    return winner
