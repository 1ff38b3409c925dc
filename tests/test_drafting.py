"""Speculation changes the counts in `usage`, and nothing else."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from queue import SimpleQueue

import numpy as np
import pytest

from deltaloom import LLM, CheckpointError, OptionError
from deltaloom.engine import engine
from deltaloom.engine.drafting import shortlist, speculator
from deltaloom.engine.drafting.lookup import Copy
from deltaloom.formats.locate import locate
from tests.formats.files import read_whole_gguf, write_gguf

STORY = [{"role": "user", "content": "Tell me a story about a fox."}]
COUNT = [{"role": "user", "content": "Count to 12."}]
DRAFTING = [{}, {"draft": 3, "drafter": "mtp"}, {"draft": 8, "drafter": "lookup"}, {"draft": 16}]
SAMPLING = [
    {"temperature": 0},
    {"temperature": 1.2, "seed": 1, "top_k": 0, "top_p": 0.9},
    {"temperature": 0.8, "seed": 2, "repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.3},
]


@pytest.fixture
def load():
    with ExitStack() as stack:
        yield lambda model="demo", **options: stack.enter_context(LLM(model, **{"context": 512, "slots": 4, **options}))


@pytest.mark.parametrize("kv", ["f16", "q8"])
@pytest.mark.parametrize("drafting", DRAFTING, ids=str)
def test_text_is_the_same_alone_in_a_batch_and_after_a_cache_hit(load, same_logits, drafting, kv):
    plain, llm = load(draft="off", snapshots=0, kv=kv), load(**drafting, kv=kv)
    requests = [(messages, sampling) for messages in (STORY, COUNT) for sampling in SAMPLING]

    def ask(model, request):
        return model.chat(request[0], think=False, max_tokens=90, ignore_eos=True, logprobs=2, **request[1])

    expected = [ask(plain, request) for request in requests]
    alone = [ask(llm, request) for request in requests]
    with ThreadPoolExecutor(len(requests)) as pool:
        together = list(pool.map(lambda request: ask(llm, request), requests))
    for replies in alone, together:
        assert [(reply.text, reply.scores) for reply in replies] == [(reply.text, reply.scores) for reply in expected]
    assert all(reply.usage.cached_tokens for reply in together)
    assert 0 < sum(reply.usage.accepted_tokens for reply in alone) < sum(reply.usage.drafted_tokens for reply in alone)
    assert not any(reply.usage.drafted_tokens for reply in expected)


def test_the_head_drafts_as_well_from_a_cache_hit_or_a_checkpoint_as_from_a_cold_start(load):
    llm, other = (load(draft=3, drafter="mtp") for _ in range(2))
    prompt, settings = llm.chat_tokens(STORY, think=False), {"max_tokens": 60, "temperature": 0.8, "seed": 1}
    cold, hit = (llm.generate(prompt, **settings).usage for _ in range(2))
    forked = other.fork(llm.checkpoint(prompt[:-1]), prompt[-1:], **settings).usage
    assert [usage.cached_tokens for usage in (cold, hit, forked)] == [0, len(prompt) - 1, len(prompt) - 1]
    assert len({(usage.drafted_tokens, usage.accepted_tokens) for usage in (cold, hit, forked)}) == 1
    assert cold.accepted_tokens > cold.drafted_tokens / 2


@pytest.mark.parametrize("ending", ["max_tokens", "stop", "eos"])
def test_an_ending_inside_an_accepted_run_ends_the_text_and_the_cached_state_there(load, monkeypatch, ending):
    plain = load(draft="off", snapshots=0)
    prompt = plain.chat_tokens(COUNT, think=False)
    script = prompt + plain.generate(prompt, temperature=0, ignore_eos=True, max_tokens=80).token_ids
    monkeypatch.setattr(speculator, "look_up", lambda tokens, count: Copy(16, script[len(tokens) :][:count]))
    settings = {"temperature": 0} | {"max_tokens": {"max_tokens": 11}, "stop": {"stop": "6"}, "eos": {}}[ending]
    llm = load(draft=16, drafter="lookup")
    reply, expected = (each.generate(prompt, **settings) for each in (llm, plain))
    assert (reply.token_ids, reply.text, reply.finish_reason) == (
        expected.token_ids,
        expected.text,
        expected.finish_reason,
    )
    assert reply.usage.accepted_tokens >= len(reply.token_ids) - 3

    whole = prompt + reply.token_ids
    assert llm.generate(whole, max_tokens=1).usage.cached_tokens == len(whole) - 1
    assert llm.checkpoint(whole) == plain.checkpoint(whole)


def test_sampling_with_drafts_follows_the_models_distribution(load):
    """A chi-squared test on the second and third tokens, which are the first that a verify samples."""
    llm, draws, temperature = load(draft=2, drafter="mtp", slots=1), 1500, 2.5
    prompt = llm.chat_tokens(STORY, think=False) + llm.tokenize("Once there was")

    def chances(tokens):
        logits = llm.logits(tokens)[-1].astype(np.float64)
        best = np.argsort(logits)[-3:]
        weights = np.exp(logits[best] / temperature)
        return zip(best.tolist(), weights / weights.sum(), strict=True)

    expected = {(): 1.0}
    for _ in range(3):
        expected = {(*at, token): p * q for at, p in expected.items() for token, q in chances([*prompt, *at])}
    settings = {"max_tokens": 4, "temperature": temperature, "top_k": 3, "top_p": 1.0, "ignore_eos": True}
    replies = [llm.generate(prompt, seed=seed, **settings) for seed in range(draws)]
    counts = Counter(tuple(reply.token_ids[:3]) for reply in replies)
    common = [tokens for tokens, p in expected.items() if p * draws >= 5]
    cells = [(counts[tokens], draws * expected[tokens]) for tokens in common]
    cells.append((draws - sum(seen for seen, _ in cells), max(draws - sum(due for _, due in cells), 1)))
    assert counts.keys() <= expected.keys() and len(common) >= 5
    assert sum((seen - due) ** 2 / due for seen, due in cells) < len(common) + 4 * (2 * len(common)) ** 0.5
    accepted, drafted = (sum(getattr(r.usage, f"{kind}_tokens") for r in replies) for kind in ("accepted", "drafted"))
    assert 0.1 < accepted / drafted < 0.95


@pytest.mark.parametrize("seed", range(6))
def test_a_scripted_drafter_in_a_crowded_engine_changes_no_logit(load, same_logits, monkeypatch, seed):
    """Long prompts join running verifies."""
    rng, plain = random.Random(seed), load(draft="off", snapshots=0)
    stem = rng.choices(range(700), k=150)
    prompts = [stem[: rng.randint(1, 150)] + rng.choices(range(700), k=rng.randint(1, 60)) for _ in range(8)]
    settings = {"max_tokens": 45, "temperature": 1.0, "seed": seed, "ignore_eos": True}
    scripts = [prompt + plain.generate(prompt, **settings).token_ids for prompt in prompts]

    def look_up(tokens, count):
        script = next(script for script in scripts if script[: len(tokens)] == tokens.tolist())
        return Copy(16, [token + (rng.random() < 0.2) for token in script[len(tokens) :][: rng.randint(0, count)]])

    monkeypatch.setattr(speculator, "look_up", look_up)
    llm = load(context=256, slots=2, snapshots=seed, draft=seed + 3, drafter="auto" if seed % 2 else "lookup")
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda prompt: llm.generate(prompt, **settings), prompts))
    assert [prompt + reply.token_ids for prompt, reply in zip(prompts, replies, strict=True)] == scripts
    assert sum(reply.usage.accepted_tokens for reply in replies) > 50


@pytest.mark.parametrize("seed", range(3))
def test_what_is_cancelled_or_set_aside_with_rows_pending_is_cached_whole(load, same_logits, monkeypatch, seed):
    rng, plain, endings = random.Random(seed), load(draft="off", snapshots=0), SimpleQueue()
    with monkeypatch.context() as patch:
        lanes_of = engine.Lanes
        patch.setattr(engine, "Lanes", lambda capacity, *rest: lanes_of(replace(capacity, pages=5), *rest))
        llm = load(context=192, draft=4, snapshots=20)
    stem, settings = llm.chat_tokens(STORY, think=False), {"max_tokens": 90, "temperature": 0.8, "ignore_eos": True}

    def start(index, cancel_after):
        call, pieces = llm.prepare(stem, seed=index, **settings), []

        def on_event(piece):
            pieces.append(piece)
            if isinstance(piece, Exception) or piece.reply:
                endings.put((index, piece))
            elif len(pieces) == cancel_after:
                call.cancel()

        call.start(on_event)

    def check(count):
        for index, piece in [endings.get(timeout=60) for _ in range(count)]:
            tokens = piece.reply.token_ids
            assert tokens == plain.generate(stem, seed=index, **settings).token_ids[: len(tokens)]
            after, expected = (each.generate(stem + tokens, max_tokens=1, temperature=0) for each in (llm, plain))
            assert after.token_ids == expected.token_ids
        return after.usage.cached_tokens - len(stem + tokens)

    start(0, rng.randint(5, 40))
    assert check(1) == -1
    for index in range(1, 7):  # Four sequences of two pages each, in five pages.
        start(index, rng.randint(50, 150))
    check(6)


def test_a_short_shortlist_lowers_acceptance_until_it_has_learnt_and_changes_no_text(load, monkeypatch):
    def ask(llm):
        return llm.chat(STORY, think=False, temperature=0, max_tokens=60)

    whole = ask(load(draft=1, drafter="mtp"))
    monkeypatch.setattr(shortlist, "LEAST_TOKENS", 1)
    llm = load(draft=1, drafter="mtp")
    first, *_, last = replies = [ask(llm) for _ in range(4)]
    assert all(reply.token_ids == whole.token_ids for reply in replies)
    assert first.usage.accepted_tokens < 0.9 * whole.usage.accepted_tokens <= last.usage.accepted_tokens


def test_a_draft_that_leads_a_grammar_to_a_dead_end_fails_nothing(load):
    endless = {"$ref": "#/$defs/endless"}
    schema = {"$defs": {"endless": endless}, "type": "object", "properties": {"a": endless, "b": {"type": "null"}}}
    plain, llm = load(draft="off"), load(draft=8, drafter="lookup")
    bias = {plain.tokenize("b")[0]: 100, plain.tokenize('"')[0]: 50}
    settings = {"json_schema": schema, "temperature": 0, "logit_bias": bias, "max_tokens": 20}
    assert llm.generate('{"a":1} {"a":1} ', **settings).text == plain.generate('{"a":1} {"a":1} ', **settings).text


def test_drafts_stop_at_the_end_of_the_context(load):
    replies = [load(context=64, draft=draft).chat(STORY, temperature=0, ignore_eos=True) for draft in ("off", 8)]
    assert replies[0].token_ids == replies[1].token_ids
    assert replies[1].usage.prompt_tokens + replies[1].usage.completion_tokens == 64


def test_a_model_that_declares_a_head_and_has_none_drafts_by_lookup(load, tmp_path):
    metadata, tensors = read_whole_gguf(locate("demo")[1])
    trunk = {name: tensor for name, tensor in tensors.items() if not name.startswith("blk.4.")}
    headless = write_gguf(tmp_path / "headless.gguf", metadata, trunk)
    reply = load(headless, draft=4).chat([{"role": "user", "content": "Repeat: red fox key bell"}], temperature=0)
    assert "red fox key bell" in reply.text and reply.usage.accepted_tokens
    with pytest.raises(OptionError, match="no MTP head"):
        load(headless, drafter="mtp")


def test_a_checkpoint_serves_every_depth_but_needs_the_head_on_both_sides_or_neither(load):
    with_head, without = load(draft=2).checkpoint("Once there"), load(draft="off").checkpoint("Once there")
    assert load().fork(with_head, " was", max_tokens=1).usage.cached_tokens == with_head.length
    assert load(drafter="lookup").fork(without, " was", max_tokens=1).usage.cached_tokens == without.length
    with pytest.raises(CheckpointError, match="another"):
        load().fork(without, " was")
