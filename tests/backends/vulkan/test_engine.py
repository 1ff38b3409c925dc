"""The engine on a GPU: batches, drafts, the cache and the cache folder change no bit."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from deltaloom import LLM

PROMPTS = "Tell me a story about a fox.", "Count to 12."
SAMPLING = {"temperature": 0}, {"temperature": 0.8, "seed": 2, "repetition_penalty": 1.3, "regex": "[a-zA-Z0-9 ,.]+"}
REQUESTS = [(prompt, sampling) for prompt in PROMPTS for sampling in SAMPLING]

load = partial(LLM, "demo", device="vulkan", context=128, slots=4)


def ask(llm, request):
    prompt, sampling = request
    return llm.chat([{"role": "user", "content": prompt}], think=False, max_tokens=24, logprobs=2, **sampling)


def answers(replies):
    return [(reply.token_ids, reply.scores) for reply in replies]


@pytest.mark.usefixtures("same_logits")
def test_text_is_the_same_drafted_in_a_batch_from_the_cache_and_after_a_restart(tmp_path):
    with load(draft="off", snapshots=0) as plain:
        expected = [ask(plain, request) for request in REQUESTS]
    with load(draft=3, cache_dir=tmp_path) as llm, ThreadPoolExecutor(len(REQUESTS)) as pool:
        alone = [ask(llm, request) for request in REQUESTS]
        together = list(pool.map(partial(ask, llm), REQUESTS))
    with load(draft=3, cache_dir=tmp_path) as llm:
        restarted = ask(llm, REQUESTS[1])
    assert answers(alone) == answers(together) == answers(expected)
    assert answers([restarted]) == answers(expected[1:2])
    assert all(reply.usage.cached_tokens for reply in (*together, restarted))
    assert 0 < sum(reply.usage.accepted_tokens for reply in alone) < sum(reply.usage.drafted_tokens for reply in alone)
