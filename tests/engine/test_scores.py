import numpy as np
import pytest

from deltaloom.engine.scores import score


@pytest.mark.parametrize("vocab", [3, 832, 50_000])
@pytest.mark.parametrize("alternatives", [0, 1, 20])
def test_a_score_is_that_of_a_full_softmax_and_sort(vocab, alternatives):
    logits = np.random.default_rng(vocab).normal(0, 4, vocab).round(1).astype(np.float32)  # Rounding makes ties.
    logits[1:30] += 50  # The best all lie in one group.
    expected = logits - np.logaddexp.reduce(logits.astype(np.float64))
    best = np.argsort(-logits, kind="stable")[:alternatives].tolist()
    result = score(logits, 0, alternatives)
    assert [token for token, _ in result.top] == best
    assert [result.logprob, *(logprob for _, logprob in result.top)] == pytest.approx(expected[[0, *best]], abs=1e-5)
