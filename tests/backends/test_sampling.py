"""The sampling kernel: its contract on every back end, and the very tokens of the reference."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from deltaloom.backends.step import Chunk, Draw, Edits
from deltaloom.plan import kernels as op
from deltaloom.plan.inputs import OUTPUTS
from tests.backends.harness import Net, reference

QWEN_VOCAB = 248_320
FILTERS = [
    {},
    {"top_k": 1},
    {"top_k": 20},
    {"top_k": 5000},
    {"top_p": 0.0},
    {"top_p": 1e-9},
    {"top_p": 0.31},
    {"top_p": 0.93},
    {"min_p": 0.05},
    {"min_p": 1.0},
    {"top_k": 20, "top_p": 0.79, "min_p": 0.02},
]


def drawn(backend, logits, draws, position=0):
    """A token for each draw, at consecutive positions. `logits` has a row for each, or one for all."""
    vocab = np.shape(logits)[-1]
    chunk = Chunk(0, position, [0] * len(draws), [0] * (position + len(draws)), draws)
    net = Net([[chunk]], vocab)
    net(op.SAMPLE, "y", logits=net.input(np.broadcast_to(np.float32(logits), (len(draws), vocab)), OUTPUTS))
    return net.run(backend)["y"][0, :-1]


def mask(allowed):
    return np.packbits(np.pad(allowed, (0, -len(allowed) % 32), constant_values=True), bitorder="little").view(np.int32)


def edits(tokens, penalties, biases):
    return Edits(np.array(tokens, np.int32), np.array(penalties, np.float32), np.array(biases, np.float32))


def distribution(logits, draw):
    """The contract, word for word."""
    logits = np.array(logits, np.float64)
    weights, larger = np.exp((logits - logits.max()) / draw.temperature), logits[None, :] > logits[:, None]
    weights *= larger.sum(axis=1) < (draw.top_k or len(logits))
    weights *= (larger @ weights < draw.top_p * weights.sum()) & (weights >= draw.min_p)
    return weights / weights.sum()


@cache
def seeded_draws(vocab, count):
    """Every filter at several temperatures. Some rows have many ties, some a mask and some edits."""
    random, draws = np.random.default_rng(vocab), []
    logits = random.standard_normal((count, vocab), np.float32) * 3
    logits[::4] = logits[::4].round()
    for row in range(count):
        temperature = float(random.choice([0, 1e-30, 1e-3, 0.6, 0.6, 1, 1, 2, 1000]))
        seed = int(random.integers(2**64, dtype=np.uint64))
        draw = Draw(temperature, seed=seed, **FILTERS[row % len(FILTERS)])
        if row % 3 == 0:
            allowed = random.random(vocab) < 0.3
            allowed[random.integers(vocab)] = True
            draw = replace(draw, mask=mask(allowed))
        if row % 5 < 2:
            tokens = np.union1d(np.argsort(logits[row])[-5:], random.integers(vocab, size=30))
            amounts = random.uniform(0.5, 2, len(tokens)), random.normal(0, 2, len(tokens))
            draw = replace(draw, edits=edits(tokens, *amounts))
        draws.append(draw)
    return logits, draws, drawn(reference, logits, draws, 1000)


@pytest.mark.parametrize(("vocab", "count"), [(1, 22), (31, 600), (64, 600), (833, 600), (QWEN_VOCAB, 44)])
def test_a_back_end_draws_the_tokens_of_the_reference(backend, vocab, count):
    logits, draws, expected = seeded_draws(vocab, count)
    np.testing.assert_array_equal(drawn(backend, logits, draws, 1000), expected)


def test_greedy_takes_the_lowest_id_among_equals(any_backend):
    logits = np.full((3, 100), -5.0)
    logits[1, [40, 41, 99]] = logits[2, 99] = -1
    assert drawn(any_backend, logits, [Draw(seed=7, top_k=3)] * 3).tolist() == [0, 40, 99]


def test_a_penalty_shrinks_a_logit_of_either_sign_before_the_bias_and_the_mask(any_backend):
    logits = [[4, 3, 0], [-2, -3, -9], [4, 3, 0], [4, 3, 0]]
    draws = [
        Draw(edits=edits([0], [2], [0])),
        Draw(edits=edits([0], [2], [0])),
        Draw(edits=edits([0], [2], [1.5])),
        Draw(edits=edits([0], [1], [1e4]), mask=mask([False, False, True])),
    ]
    assert drawn(any_backend, logits, draws).tolist() == [1, 1, 0, 2]


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 1},
        {"top_k": 3},
        {"top_k": 4},
        {"top_p": 0.01},
        {"top_p": 0.45},
        {"top_p": 0.75},
        {"top_k": 6, "top_p": 0.75},
        {"min_p": 1.0},
        {"min_p": 0.5},
        {"min_p": 0.5, "top_p": 0.75},
        {"min_p": 0.5, "temperature": 2.0},
    ],
    ids=str,
)
def test_the_tokens_that_can_be_drawn_are_those_of_the_definition(any_backend, settings):
    logits = np.full(40, -30.0)
    logits[[39, 3, 17, 32, 0, 8, 31, 20]] = np.log([10, 10, 7, 6, 6, 4, 3, 3])
    draw = Draw(**{"temperature": 1.0} | settings)
    kept = np.flatnonzero(distribution(logits, draw) > 1e-4)
    np.testing.assert_array_equal(np.unique(drawn(any_backend, logits, [draw] * 250)), kept)


@pytest.mark.parametrize("over", ["positions", "low seed words", "high seed words"])
@pytest.mark.parametrize("draw", [Draw(1.0), Draw(0.7, top_k=12, top_p=0.9, min_p=0.05)], ids=["all", "filtered"])
def test_draws_follow_the_filtered_distribution(any_backend, draw, over):
    count, logits = 2000, np.random.default_rng(0).permutation(np.linspace(-2, 1, 20))
    if over == "positions":
        tokens = drawn(any_backend, logits, [draw] * count)
    else:
        shift = 32 * over.startswith("high")
        net = Net([[Chunk(seed, 9, [0], [0], [replace(draw, seed=seed << shift)]) for seed in range(count)]], 20)
        net(op.SAMPLE, "y", logits=net.input(np.tile(logits, (count, 1)), OUTPUTS))
        tokens = net.run(any_backend)["y"][0, :-1]
    expected, seen = count * distribution(logits, draw), np.bincount(tokens, minlength=len(logits))
    kept = expected > 0
    assert not seen[~kept].any()
    chi_square, freedom = np.sum((seen - expected)[kept] ** 2 / expected[kept]), kept.sum() - 1
    assert chi_square < freedom * (1 - 2 / (9 * freedom) + 3.1 * (2 / (9 * freedom)) ** 0.5) ** 3  # p = 0.001


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("vocab", [5, 70])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38, -3e38])
def test_logits_that_are_no_usable_numbers_still_give_a_token(any_backend, vocab, value):
    draws = [Draw(heat, **settings) for heat in (0, 1e-42, 1e-30, 1, 1e38, np.inf) for settings in FILTERS]
    draws += [replace(draw, mask=mask([False] * vocab)) for draw in draws]
    for spoilt in slice(None), slice(1), slice(1, None, 2):
        logits = np.linspace(-1, 1, vocab)
        logits[spoilt] = value
        tokens = drawn(any_backend, logits, draws)
        assert ((tokens >= 0) & (tokens < vocab)).all()


@pytest.mark.parametrize("temperature", [1e-30, 1, 1000])
def test_a_token_with_a_logit_of_minus_infinity_is_never_drawn(any_backend, temperature):
    logits = np.full(70, -np.inf)
    logits[[33, 69]] = -1e4
    draws = [Draw(temperature, **settings) for settings in FILTERS] * 4
    assert set(drawn(any_backend, logits, draws).tolist()) == {33, 69}
