import numpy as np
import pytest

from deltaloom.backends.tally import HostTally
from deltaloom.engine.drafting.shortlist import Shortlist

VOCAB, SIZE, COMMON = 24_000, 4000, 3000


class Model:
    """Feeds a shortlist. Its common tokens have logits a little higher than the rest."""

    def __init__(self, shortlist, rng):
        self.shortlist, self.rng, self.logits = shortlist, rng, np.empty((1, VOCAB), np.float32)
        self.tally = HostTally(self.logits.__getitem__, VOCAB, shortlist.learnt_count)

    def hit_rate(self, common, tokens):
        hits = 0
        for _ in range(tokens):
            self.rng.standard_normal(dtype=np.float32, out=self.logits)
            self.logits[0, common] += 1.5
            hits += (token := int(self.logits.argmax())) in self.shortlist.tokens
            self.shortlist.learn([token], self.tally, range(1))
        return hits / tokens


@pytest.mark.parametrize("where", ["high", "scattered"])
def test_it_learns_the_common_tokens_wherever_they_lie_and_again_when_the_language_changes(where):
    model = Model(Shortlist(VOCAB, SIZE), rng := np.random.default_rng(0))
    order = np.arange(VOCAB)[::-1] if where == "high" else rng.permutation(VOCAB)
    for common in order[:COMMON], order[COMMON : 2 * COMMON]:
        assert model.hit_rate(common, 20) < 0.5
        model.hit_rate(common, 300)
        assert model.hit_rate(common, 100) > 0.85


def test_a_list_that_serves_is_left_alone():
    shortlist = Shortlist(VOCAB, SIZE)
    assert Model(shortlist, np.random.default_rng(0)).hit_rate(np.arange(COMMON), 100) > 0.9
    assert (shortlist.tokens[:COMMON] == np.arange(COMMON)).all()


def test_a_prompts_tokens_are_listed_at_once_and_the_last_ones_if_there_are_too_many():
    shortlist = Shortlist(VOCAB, SIZE)
    shortlist.notice([5, 20_000, 20_000, 23_999])
    assert {5, 20_000, 23_999} <= set(shortlist.tokens)
    shortlist.notice(range(10_000, 20_000))
    assert set(range(19_900, 20_000)) | set(range(COMMON)) <= set(shortlist.tokens)
