"""The choice of depths, on simulated machines and drafters."""

import random
from itertools import count, takewhile

import pytest

from deltaloom.engine.drafting.costs import Costs
from deltaloom.engine.drafting.odds import HEAD_CHANCES, Odds
from deltaloom.engine.drafting.speculator import Offer, choose_depths

PASS = 0.08


def memory_bound(rows):
    return 1 + 0.04 * (rows - 1) + 0.2 * (rows > 4)


def compute_bound(rows):
    return rows


def with_experts(rows):
    """The 8 of 256 experts that a row takes are a third of a plain step, and further rows mostly take others."""
    return memory_bound(rows) + (32 * (1 - (31 / 32) ** rows) - 1) / 3


def speedup(step_cost, chances, sequences=1, depth=None):
    """Over plain decode, with a noisy clock on a machine that slows down. `chances` has a draft's, for each step."""
    rng, costs, odds = random.Random(0), Costs(sequences), [Odds(HEAD_CHANCES) for _ in range(sequences)]
    tokens = spent = 0
    for step, chance in enumerate(chances):
        offers = [Offer(each.prospects(range(depth or 7)), from_head=True) for each in odds]
        depths = choose_depths(offers, 8, None if depth else costs)
        cost, pace = step_cost(sequences + sum(depths)), (1 + step / 200) * rng.uniform(0.9, 1.1)
        costs.record(sum(depths), cost * pace, PASS * pace if any(depths) else None)
        spent += cost + PASS * max(depths)
        for each, drafts in zip(odds, depths, strict=True):
            right = list(takewhile(bool, (rng.random() < chance for _ in range(drafts))))
            each.record(count(), [True] * drafts, [*right, False])
            tokens += len(right) + 1
    return tokens / spent * step_cost(sequences) / sequences


@pytest.mark.parametrize("step_cost", [memory_bound, with_experts])
@pytest.mark.parametrize("chance", [0.4, 0.75, 0.95])
def test_it_comes_close_to_the_best_fixed_depth(chance, step_cost):
    best = max(speedup(step_cost, [chance] * 2000, depth=depth) for depth in range(1, 8))
    assert speedup(step_cost, [chance] * 2000) > 0.93 * best


def test_drafts_that_keep_missing_cost_next_to_nothing():
    assert speedup(memory_bound, [0] * 160) > 0.98


def test_it_drafts_again_when_drafts_get_better():
    assert speedup(memory_bound, [0] * 200 + [0.9] * 200) > 1.6


def test_a_full_batch_backs_off():
    assert speedup(compute_bound, [0.75] * 300, sequences=8) > 0.98


def test_a_batch_drafts_where_rows_turn_out_to_be_cheap():
    assert speedup(lambda rows: 1 + rows / 100, [0.75] * 300, sequences=8) > 1.4


def test_the_next_sequence_starts_from_the_last_ones_record_and_soon_has_its_own():
    last = Odds(HEAD_CHANCES)
    for _ in range(50):
        last.record([0], [1], [2])
    odds = last.passed_on()
    assert odds.prospects([0]) < [0.2]
    for _ in range(4):
        odds.record([0], [1], [1])
    assert odds.prospects([0]) > [0.55] and last.prospects([0]) < [0.1]


def test_rows_go_to_the_likeliest_drafts():
    offers = [Offer([0.5, 0.2], True), Offer([0.9, 0.8, 0.7], False), Offer([], False)]
    assert [choose_depths(offers, rows, None) for rows in (0, 2, 4, 9)] == [[0, 0, 0], [0, 2, 0], [1, 3, 0], [2, 3, 0]]
