import numpy as np
import pytest

from deltaloom.engine.drafting.shortlist import Shortlist

VOCAB, SIZE, COMMON = 24_000, 4000, 3000


def hit_rate(shortlist, common, rng, tokens):
    """Feeds it a model whose common tokens have logits a little higher than the rest."""
    hits = 0
    for _ in range(tokens):
        logits = rng.standard_normal((1, VOCAB), np.float32)
        logits[0, common] += 1.5
        hits += (token := int(logits.argmax())) in shortlist.tokens
        shortlist.learn([token], logits)
    return hits / tokens


@pytest.mark.parametrize("where", ["high", "scattered"])
def test_it_learns_the_common_tokens_wherever_they_lie_and_again_when_the_language_changes(where):
    rng, shortlist = np.random.default_rng(0), Shortlist(VOCAB, SIZE)
    order = np.arange(VOCAB)[::-1] if where == "high" else rng.permutation(VOCAB)
    for common in order[:COMMON], order[COMMON : 2 * COMMON]:
        assert hit_rate(shortlist, common, rng, 20) < 0.5
        hit_rate(shortlist, common, rng, 300)
        assert hit_rate(shortlist, common, rng, 100) > 0.85


def test_a_list_that_serves_is_left_alone():
    shortlist = Shortlist(VOCAB, SIZE)
    assert hit_rate(shortlist, np.arange(COMMON), np.random.default_rng(0), 100) > 0.9
    assert (shortlist.tokens[:COMMON] == np.arange(COMMON)).all()


def test_a_prompts_tokens_are_listed_at_once_and_the_last_ones_if_there_are_too_many():
    shortlist = Shortlist(VOCAB, SIZE)
    shortlist.notice([5, 20_000, 20_000, 23_999])
    assert {5, 20_000, 23_999} <= set(shortlist.tokens)
    shortlist.notice(range(10_000, 20_000))
    assert set(range(19_900, 20_000)) | set(range(COMMON)) <= set(shortlist.tokens)
