import random

import pytest

from deltaloom.engine.sampler import Sampler


def test_edits_equal_those_counted_from_scratch_after_every_token():
    rng = random.Random(0)
    prompt, bias, answer = [1, 2, 2, 3], {3: 4.0, 9: -2.0, 99: 1.0}, []
    settings = {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.25, "logit_bias": bias}
    sampler = Sampler(settings, prompt)
    for _ in range(60):
        edits = sampler.draws[0].edits
        assert sorted(zip(edits.tokens, edits.penalties, edits.biases, strict=True)) == [
            (
                token,
                1.5 if token in prompt + answer else 1,
                bias.get(token, 0) - 0.5 * (token in answer) - 0.25 * answer.count(token),
            )
            for token in sorted({*prompt, *answer, *bias})
        ]
        answer.append(rng.randrange(20))
        sampler.accept(0, answer[-1])


def test_presence_ignores_the_prompt():
    sampler = Sampler({"presence_penalty": 1.0}, [1, 2])
    assert sampler.draws[0].edits is None
    sampler.accept(0, 7)
    assert sampler.draws[0].edits.tokens.tolist() == [7]


@pytest.mark.parametrize("settings", [{"temperature": 1e-40}, {"temperature": 1.0, "top_p": 0.0}])
def test_settings_that_leave_one_token_are_greedy(settings):
    assert Sampler(settings, [1]).draws[0].temperature == 0


def test_each_request_gets_its_own_seed_unless_one_is_given():
    assert Sampler({}, [1]).draws[0].seed != Sampler({}, [1]).draws[0].seed
    assert Sampler({"seed": 0}, [1]).draws[0].seed == 0
