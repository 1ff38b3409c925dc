import random

import pytest

from deltaloom.engine.scheduler import Lane, Scheduler
from deltaloom.plan.inputs import PAGE_TOKENS, Capacity


def step(scheduler):
    shares = scheduler.schedule()
    for share in shares:
        scheduler.commit(share)
        if share.outputs and not share.lane.every_output:
            share.lane.tokens.append(0)
    return shares


def test_a_long_prompt_is_chunked_and_only_its_last_row_gets_an_output():
    scheduler = Scheduler(Capacity(256, 1, 4, rows=100))
    scheduler.add(Lane([0] * 250))
    assert [step(scheduler)[0][1:] for _ in range(4)] == [(100, 0), (100, 0), (50, 1), (1, 1)]


def test_a_decoding_lane_is_not_held_up_by_an_earlier_prompt():
    scheduler = Scheduler(Capacity(256, 2, 8, rows=16))
    scheduler.add(long := Lane([0] * 200))
    scheduler.add(short := Lane([0]))
    assert [(share.lane, share.rows) for share in step(scheduler)] == [(short, 1), (long, 15)]


def test_lanes_get_a_slot_in_order_of_arrival_and_reuse_the_lowest_pages():
    scheduler = Scheduler(Capacity(256, 1, 4))
    lanes = [Lane([0] * length) for length in (200, 100, 1)]
    for lane in lanes:
        scheduler.add(lane)
    for lane, pages in zip(lanes, [[0, 1, 2, 3], [0, 1], [0]], strict=True):
        assert [share.lane for share in step(scheduler)] == [lane]
        assert lane.pages == pages
        scheduler.release(lane)


@pytest.mark.parametrize("seed", range(20))
def test_random_arrivals_and_cancels_keep_every_limit_and_leak_nothing(seed):
    rng = random.Random(seed)
    slots = rng.randint(1, 5)
    capacity = Capacity(3 * PAGE_TOKENS, slots, 3 * slots, rows=rng.randint(1, 80), outputs=rng.randint(1, 6))
    scheduler = Scheduler(capacity)
    live = []
    for _ in range(300):
        if rng.random() < 0.3:
            live.append(Lane([0] * rng.randint(1, capacity.context - 1), every_output=rng.random() < 0.2))
            scheduler.add(live[-1])
        shares = step(scheduler)
        assert bool(shares) == bool(live)
        assert sum(share.rows for share in shares) <= capacity.rows
        assert sum(share.outputs for share in shares) <= capacity.outputs
        assert scheduler.running == live[:slots]
        assert all(len(lane.pages) == -(-lane.computed // PAGE_TOKENS) for lane in live)
        for lane in list(live):
            if len(lane.tokens) in (lane.computed, capacity.context) or rng.random() < 0.03:
                scheduler.release(lane)
                live.remove(lane)
        assert sorted(scheduler.free_slots + [lane.slot for lane in scheduler.running]) == list(range(slots))
        held = [page for lane in live for page in lane.pages]
        assert sorted(scheduler.free_pages + held) == list(range(capacity.pages))
