from itertools import islice
from xml.etree import ElementTree

import numpy as np
import pytest

from deltaloom.errors import OptionError
from deltaloom.train.history import History
from deltaloom.train.learner import Sample
from deltaloom.train.plot import loss_plot
from deltaloom.train.schedule import make_schedule, pack
from deltaloom.train.settings import Settings


@pytest.fixture
def schedule_of(corpus_of):
    """Ten conversations of two samples each."""
    corpus = corpus_of([{"instruction": f"{n}?", "output": "Yes.", "history": [[f"{n}!", "No."]]} for n in range(10)])
    return lambda **settings: make_schedule(corpus, Settings(lr=1.0, context=4096, **settings))


def taken(schedule, first, steps):
    return [[sample.tokens.tobytes() for sample in batch] for batch in islice(schedule.batches(first), steps)]


def test_an_epoch_has_each_sample_once_in_an_order_of_its_own(schedule_of):
    steps = taken(schedule_of(), 0, 6)
    first, second = ([sample for batch in epoch for sample in batch] for epoch in (steps[:3], steps[3:]))
    assert [len(batch) for batch in steps] == [8, 8, 4] * 2
    assert len(set(first)) == 20 and set(first) == set(second) and first != second
    assert taken(schedule_of(), 2, 4) == steps[2:]
    assert taken(schedule_of(seed=1), 0, 6) != steps


@pytest.mark.parametrize(("holdout", "records"), [(None, 0), (0, 0), (0.01, 1), (0.3, 3), (4, 4)])
def test_whole_records_are_held_out(schedule_of, holdout, records):
    schedule = schedule_of(holdout=holdout)
    held, trained = (set(schedule.corpus.records[part]) for part in (schedule.held_out, schedule.trained))
    assert (len(held), len(trained)) == (records, 10 - records)


def test_something_must_be_left_to_train_on(schedule_of):
    with pytest.raises(OptionError, match="leaves none"):
        schedule_of(holdout=10)


@pytest.mark.parametrize(
    ("settings", "steps"),
    [({}, 60), ({"steps": 7}, 7), ({"epochs": 1.5}, 5), ({"epochs": 2, "steps": 9}, 6), ({"epochs": 1e-6}, 1)],
)
def test_a_runs_length(schedule_of, settings, steps):
    assert schedule_of(**settings).steps == steps


@pytest.mark.parametrize(
    ("decay", "rates"), [("cosine", [1, 0.854, 0.5, 0.146]), ("linear", [1, 0.75, 0.5, 0.25]), ("none", [1] * 4)]
)
def test_the_rate_warms_up_and_decays(schedule_of, decay, rates):
    schedule = schedule_of(steps=6, warmup=2, decay=decay)
    assert [schedule.rate(step) for step in range(6)] == pytest.approx([0.5, 1, *rates], abs=1e-3)


def test_samples_are_packed_into_few_passes():
    samples = [Sample(np.zeros(length, np.int32), np.ones(length, bool)) for length in (2, 5, 4, 7, 10, 3, 6, 3)]
    assert [[len(sample.tokens) for sample in part] for part in pack(samples, 10)] == [[10], [7, 3], [6, 4], [5, 3, 2]]


@pytest.mark.parametrize("losses", [[0.0], [3.0, 2.0], list(np.linspace(5, 1, 100_000))], ids=len)
def test_the_plot_is_a_small_picture_with_every_point_inside(losses):
    plot = loss_plot(History(len(losses), losses, {0: losses[0], len(losses): losses[-1]}))
    lines = ElementTree.fromstring(plot).findall("{*}polyline")
    points = np.array([point.split(",") for line in lines for point in line.get("points").split()], float)
    assert len(lines) == 2 and len(plot) < 20_000
    assert ((points > 0) & (points < [720, 408])).all()
