import random
from array import array
from collections import Counter

import pytest

from deltaloom.engine.lanes import Lane, Lanes
from deltaloom.engine.scheduler import ROWS_BESIDE_STREAMS, Scheduler
from deltaloom.engine.stashes import Stashes
from deltaloom.plan.inputs import PAGE_TOKENS, Capacity


class Bench:
    """A scheduler over a store whose slots and pages hold the tokens themselves, which each step checks."""

    def __init__(self, capacity, **options):
        self.states, self.rows, self.computed = {}, {}, 0
        self.stashes = Stashes(None)
        self.lanes = Lanes(capacity, self)
        self.scheduler = Scheduler(capacity, self.lanes, **options)

    def copy_slot(self, source, target):
        self.states[target] = self.states[source]

    def copy_page(self, source, target, tokens):
        self.rows |= {(target, row): self.rows[source, row] for row in range(tokens)}

    def add(self, tokens, **fields):
        self.scheduler.add(lane := Lane(array("i", tokens), **fields))
        return lane

    def step(self):
        shares = self.scheduler.schedule()
        for lane, rows, _ in shares:
            assert not lane.computed or self.states[lane.slot] == lane.tokens[: lane.computed]
            end = lane.computed + rows
            self.states[lane.slot] = lane.tokens[:end]
            places = [(lane.pages[at // PAGE_TOKENS], at % PAGE_TOKENS) for at in range(end)]
            self.rows |= zip(places[lane.computed :], lane.tokens[lane.computed : end], strict=True)
            assert [self.rows[place] for place in places] == lane.tokens[:end].tolist()
            self.computed += rows
        for share in shares:
            self.lanes.advance(share.lane, share.rows)
            if share.outputs and not share.lane.every_output:
                share.lane.tokens.append(sum(share.lane.tokens) % 7)
        return shares

    def serve(self, *prompts):
        """Runs prompts together, each to its first token."""
        lengths = {self.add(prompt): len(prompt) for prompt in prompts}
        lanes = list(lengths)
        while lengths:
            self.step()
            for lane in [lane for lane, length in lengths.items() if len(lane.tokens) > length]:
                self.scheduler.release(lane)
                del lengths[lane]
        return lanes

    def assert_nothing_leaks(self):
        holders = [*self.lanes.running, *(snapshot.place for snapshot in self.lanes.cache)]
        for pool, held in (
            (self.lanes.slots, [holder.slot for holder in holders]),
            (self.lanes.pages, [page for holder in holders for page in holder.pages]),
        ):
            assert {number: count for number, count in enumerate(pool.holders) if count} == Counter(held)
            assert pool.free == pool.size - len(set(held))


def test_a_long_prompt_is_chunked_and_only_its_last_row_gets_an_output():
    bench = Bench(Capacity(256, 1, 4, rows=100))
    bench.add([0] * 250)
    assert [bench.step()[0][1:] for _ in range(4)] == [(100, 0), (100, 0), (50, 1), (1, 1)]


def test_a_prompt_beside_a_stream_gets_fewer_rows_as_attention_makes_them_dearer():
    bench = Bench(Capacity(2048, 2, 64), horizon=500)
    long, stream = bench.add([0] * 2000), bench.add([0])
    steps = []
    while long.computed < 1500:
        steps.append([(share.lane, share.rows) for share in bench.step()])
    assert steps[0] == [(stream, 1), (long, ROWS_BESIDE_STREAMS)]
    assert steps[-1] == [(stream, 1), (long, pytest.approx(ROWS_BESIDE_STREAMS / 4, abs=1))]


def test_a_cap_on_effort_shortens_the_steps_of_a_lone_prompt():
    bench = Bench(Capacity(2048, 1, 64), horizon=256, most_effort=256)
    bench.add([0] * 2000)
    assert [bench.step()[0].rows for _ in range(3)] == [256, 128, 103]


def test_lanes_get_a_slot_in_order_of_arrival_and_reuse_the_lowest_pages():
    bench = Bench(Capacity(256, 1, 4))
    lanes = [bench.add([0] * length) for length in (200, 100, 1)]
    for lane, pages in zip(lanes, [[0, 1, 2, 3], [0, 1], [0]], strict=True):
        assert [share.lane for share in bench.step()] == [lane]
        assert lane.pages == pages
        bench.scheduler.release(lane)


def test_a_short_prompt_does_not_pass_one_that_waits_for_pages():
    bench = Bench(Capacity(256, 3, 4))
    first, *_ = (bench.add([0] * length) for length in (130, 130, 1))
    assert [share.lane for share in bench.step()] == [first]


def test_when_pages_run_out_the_youngest_lane_is_set_aside_and_later_resumes():
    bench = Bench(Capacity(256, 2, 4))
    old, young = bench.add([1] * 120), bench.add([2] * 120)
    for _ in range(20):
        bench.step()
    assert (bench.lanes.running, list(bench.scheduler.waiting), len(young.tokens)) == ([old], [young], 129)
    bench.scheduler.release(old)
    bench.step()
    assert (len(young.tokens), young.cached) == (130, 0)


def test_prompts_that_arrive_together_compute_their_common_prefix_once_and_share_its_pages():
    bench = Bench(Capacity(2048, 4, 128, snapshots=4))
    lanes = bench.serve(*([5] * 1000 + [end] * 30 for end in range(4)))
    assert [lane.cached for lane in lanes] == [0, 1000, 1000, 1000]
    assert bench.computed == 1000 + 4 * 30
    assert bench.lanes.pages.size - bench.lanes.pages.free <= 16 + 4 * 2


def test_a_follower_goes_on_alone_when_its_leader_is_cancelled():
    bench = Bench(Capacity(2048, 2, 128, snapshots=4))
    leader, follower = (bench.add([5] * 1000 + [end]) for end in range(2))
    bench.step()
    bench.scheduler.release(leader)
    assert [share.lane for share in bench.step()] == [follower]
    assert follower.cached == 256


def test_the_third_prompt_to_part_at_one_place_starts_there():
    bench = Bench(Capacity(2048, 1, 128, snapshots=8))
    assert [bench.serve([5] * 500 + [end] * 300)[0].cached for end in range(3)] == [0, 0, 500]


def test_a_flood_of_short_prompts_does_not_push_out_a_long_one():
    bench = Bench(Capacity(2048, 1, 64, snapshots=4))
    bench.serve([5] * 2000)
    for token in range(10, 40):
        bench.serve([token] * 10)
    assert bench.serve([5] * 2000)[0].cached >= 2000 - 64


def test_the_state_of_a_failed_step_is_not_kept():
    bench = Bench(Capacity(2048, 1, 64, snapshots=4))
    lane = bench.add([5] * 900)
    bench.step()
    bench.scheduler.release(lane, intact=False)
    assert not list(bench.lanes.cache)


@pytest.mark.parametrize("seed", range(40))
def test_random_arrivals_cancels_and_forks_keep_every_limit_and_leak_nothing(seed):
    rng = random.Random(seed)
    slots, context = rng.randint(1, 5), 4 * PAGE_TOKENS
    capacity = Capacity(context, slots, rng.randint(4, 12), rng.randint(1, 150), rng.randint(1, 6), rng.randint(0, 5))
    bench, live, past = Bench(capacity), {}, [[]]
    for _ in range(400):
        if rng.random() < 0.2:
            stem = rng.choice(past)
            stem = stem[: rng.choice([len(stem), rng.randint(0, len(stem))])]
            prompt = (stem + rng.choices(range(7), k=rng.choice([1, 5, 100])))[: context - 1]
            live[bench.add(prompt, every_output=rng.random() < 0.1)] = min(context, len(prompt) + rng.randint(1, 90))
            past.append(prompt)
        shares = bench.step()
        assert bool(shares) == bool(live)
        assert len(bench.lanes.running) <= slots
        assert len(list(bench.lanes.cache)) <= capacity.snapshots
        assert sum(share.rows for share in shares) <= capacity.rows
        assert sum(share.outputs for share in shares) <= capacity.outputs
        for lane, limit in list(live.items()):
            if len(lane.tokens) in (lane.computed, limit) or rng.random() < 0.01:
                bench.scheduler.release(lane, intact=rng.random() < 0.9)
                past.append(lane.tokens.tolist())
                del live[lane]
        bench.assert_nothing_leaks()


def test_a_prompt_that_waits_for_the_only_slot_starts_where_it_parts_from_the_running_one():
    bench = Bench(Capacity(2048, 1, 128, snapshots=8))
    assert [lane.cached for lane in bench.serve(*([5] * 900 + [end] * 300 for end in range(2)))] == [0, 900]


def test_a_stale_conversation_gives_up_its_pages_before_a_recent_one():
    bench = Bench(Capacity(1024, 1, 16, snapshots=20))
    bench.serve([1] * 400)
    recent = bench.add([2] * 300)
    while len(recent.tokens) < 400:
        bench.step()
    bench.scheduler.release(recent)
    bench.serve([3] * 400)
    assert bench.serve([*recent.tokens, 0])[0].cached == 399
