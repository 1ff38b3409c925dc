"""Conversations pay only for new tokens, and get what a fresh engine with no cache would give."""

import logging
import random
from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pytest

from deltaloom import LLM, Checkpoint, CheckpointError, RequestError
from deltaloom.backends.cpu.tiling import RUN_TOKENS, SEGMENT
from deltaloom.engine import engine, stepper
from deltaloom.engine.policy import SHORT
from deltaloom.engine.radix import common_length
from deltaloom.plan.inputs import PAGE_TOKENS, Capacity
from tests.chat.steering import tool

TEMPLATES = Path(__file__).parents[2] / "shared" / "data" / "templates"
WORDS = ["red", "fox", "key", "river", "snowy", "bell", "cave", "map"]
SETTINGS = {"max_tokens": 12, "temperature": 0.9, "seed": 3}


def text(seed, words):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def user(seed, words=20):
    return {"role": "user", "content": text(seed, words)}


def called(number):
    call = {"type": "function", "function": {"name": "read_file", "arguments": {"path": text(number, 1)}}}
    return {"role": "assistant", "reasoning_content": "I look.", "content": "", "tool_calls": [call]}


TOOLS = [tool("get_weather", {"city": {"type": "string"}, "days": {"type": "integer"}}), tool("read_file")]
SYSTEM = {"role": "system", "content": text("system", 2000)}


def shared_length(a, b):
    return common_length(array("i", a), array("i", b))


@pytest.fixture
def load():
    with ExitStack() as stack:
        yield lambda model="demo", **options: stack.enter_context(
            LLM(model, **{"context": 16384, "slots": 1, **options})
        )


@pytest.fixture(params=["its own", "qwen3_5_nothink", "qwen3_6", "qwen3_8"])
def template(request):
    if request.param != "its own" and not TEMPLATES.exists():
        pytest.skip("Qwen's templates are not part of the repository")
    return None if request.param == "its own" else TEMPLATES / f"{request.param}.jinja"


@pytest.fixture
def ask(load, same_logits):
    """Chats, and holds the reply to that of an engine with no cache."""
    colds = {}

    def ask(llm, messages, think=False, template=None, **options):
        cold = colds[template] = colds.get(template) or load(snapshots=0, chat_template=template)
        reply, expected = (each.chat(messages, think=think, **SETTINGS | options) for each in (llm, cold))
        assert (reply.token_ids, expected.usage.cached_tokens) == (expected.token_ids, 0)
        return reply

    return ask


def before_generation_prompt(llm, messages, think=False, tools=None):
    token_ids, (opener,) = llm.chat_tokens(messages, think=think, tools=tools), llm.tokenize("<|im_start|>")
    return max(at for at, token in enumerate(token_ids) if token == opener)


@pytest.mark.parametrize(("think", "send_back"), [(False, False), (True, True), (True, False)])
def test_a_second_turn_reuses_the_first_prompt_and_the_reply_where_the_template_keeps_it(
    load, ask, template, think, send_back
):
    llm, first = load(chat_template=template), [SYSTEM, {"role": "user", "content": "Hello"}]
    reply = ask(llm, first, think, template, max_tokens=40, temperature=0)
    second = [*first, reply.message if send_back else {"role": "assistant", "content": reply.text}, user(2)]
    computed = llm.chat_tokens(first, think=think) + reply.token_ids[:-1]
    kept = shared_length(computed, llm.chat_tokens(second, think=think)) == len(computed)
    least = len(computed) if kept else before_generation_prompt(llm, first, think)
    assert ask(llm, second, think, template).usage.cached_tokens >= least


@pytest.mark.parametrize(("rounds", "snapshots", "tools"), [(3, None, TOOLS), (20, 6, None)])
def test_a_tool_loop_computes_only_new_tokens_and_the_next_question_reuses_the_last(
    load, ask, template, rounds, snapshots, tools
):
    llm, messages = load(chat_template=template, snapshots=snapshots), [SYSTEM, user(1)]
    question_end = before_generation_prompt(llm, messages, True, tools)
    ask(llm, messages, True, template, tools=tools)
    for number in range(rounds):
        known = before_generation_prompt(llm, messages, True, tools)
        words = {"role": "assistant", "reasoning_content": "I look.", "content": text(number, 5)}
        messages += [called(number) if tools else words, {"role": "tool", "content": text(-number, 40)}]
        assert llm.chat(messages, think=True, tools=tools, **SETTINGS).usage.cached_tokens >= known
    messages += [{"role": "assistant", "reasoning_content": "Done.", "content": "In the cave."}, user(2)]
    assert ask(llm, messages, True, template, tools=tools).usage.cached_tokens >= question_end


@pytest.mark.parametrize("think", [False, True])
def test_the_models_own_call_comes_back_as_the_tokens_that_it_wrote_and_is_not_computed_again(load, ask, think):
    llm, messages = load(), [{"role": "user", "content": "What is the weather in Paris for 3 days?"}]
    call = ask(llm, messages, think, tools=TOOLS, temperature=0, max_tokens=99)
    assert call.finish_reason == "tool_calls"
    messages += [call.message, {"role": "tool", "content": "sunny"}]
    usage = ask(llm, messages, think, tools=TOOLS).usage
    assert usage.cached_tokens >= call.usage.prompt_tokens + call.usage.completion_tokens - 1


@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_late_system_message_keeps_the_prefix_before_it(load, ask, template, role):
    llm, messages, late = load(chat_template=template), [SYSTEM, user(1)], {"role": role, "content": "Be brief."}
    answer = {"role": "assistant", "reasoning_content": "Done.", "content": "In the cave."}
    ask(llm, messages, True, template, tools=TOOLS)
    for added in [answer, late, user(2)], [called(1), {"role": "tool", "content": text(1, 40)}], [late], [late]:
        known = before_generation_prompt(llm, messages, True, tools=TOOLS)
        messages += added
        assert ask(llm, messages, True, template, tools=TOOLS).usage.cached_tokens >= known


def test_a_repeat_and_a_new_last_line_recompute_at_most_64_shared_tokens(load, ask, template):
    llm = load(chat_template=template)
    first, second = ([SYSTEM, {"role": "user", "content": f"{text(1, 300)}\nTime: 12:0{at}:00"}] for at in "12")
    ask(llm, first, template=template)
    for messages in first, second:
        shared = shared_length(llm.chat_tokens(first, think=False), llm.chat_tokens(messages, think=False))
        assert ask(llm, messages, template=template).usage.cached_tokens >= shared - 64


@pytest.mark.parametrize("words", [5, 40, 100, 200])
def test_with_room_for_8_snapshots_an_edit_is_cheap_and_the_first_branch_survives_it(load, ask, words):
    llm, messages = load(snapshots=8), [SYSTEM]
    for turn in range(1, 41):
        messages.append(user(turn, words))
        messages.append(llm.chat(messages, think=False, **SETTINGS).message)
    edited = [*messages[: 1 + 2 * 14], user("edit", words)]
    before = shared_length(llm.chat_tokens(edited), llm.chat_tokens(messages[:-1]))
    assert before - ask(llm, edited).usage.cached_tokens <= before / 4
    known = before_generation_prompt(llm, messages[:-1])
    assert ask(llm, [*messages, user(41, words)]).usage.cached_tokens >= known


def test_a_second_question_on_a_document_reuses_it_though_the_cache_is_full(load, ask):
    llm = load(snapshots=16)
    for other in range(8):
        llm.chat([SYSTEM, user(other, 300)], think=False, **SETTINGS)
    first, second = ([SYSTEM, {"role": "user", "content": f"{text(9, 800)}\n\n{text(at, 20)}"}] for at in "ab")
    ask(llm, first)
    usage = ask(llm, second).usage
    assert usage.prompt_tokens - usage.cached_tokens <= 64


def test_after_a_restart_the_system_prompt_comes_from_the_cache_folder(load, ask, template, tmp_path):
    with load(chat_template=template, cache_dir=tmp_path) as llm:
        llm.chat([SYSTEM, user(1)], think=False, **SETTINGS)
        shared = shared_length(*(llm.chat_tokens([SYSTEM, user(seed)], think=False) for seed in (1, 2)))
    reply = ask(load(chat_template=template, cache_dir=tmp_path), [SYSTEM, user(2)], template=template)
    assert reply.usage.cached_tokens >= shared - 8  # All but the user turn's header.


@pytest.mark.parametrize("harm", ["cut", "altered", "other model"])
def test_a_file_that_is_cut_altered_or_another_models_is_skipped_with_a_reason(
    load, ask, tiny_folder, tmp_path, caplog, harm
):
    with load(tiny_folder if harm == "other model" else "demo", cache_dir=tmp_path) as llm:
        llm.chat([SYSTEM, user(1)], think=False, **SETTINGS)
    for path in (path for path in tmp_path.rglob("*") if path.is_file() and harm != "other model"):
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data[: len(data) // 2] if harm == "cut" else data)
    with caplog.at_level(logging.INFO, "deltaloom"):
        assert ask(load(cache_dir=tmp_path), [SYSTEM, user(2)]).usage.cached_tokens == 0
    assert caplog.records


def test_a_prefix_that_is_served_from_memory_is_written_again_once_the_folder_has_lost_it(load, tmp_path):
    with load(cache_dir=tmp_path / "chats") as llm:
        llm.chat([SYSTEM, user(1)], **SETTINGS)
    with load(cache_dir=tmp_path / "chats") as llm:
        llm.chat([SYSTEM, user(2)], **SETTINGS)
        for path in (tmp_path / "chats").rglob("*"):
            if path.is_file():
                path.unlink(missing_ok=True)
        llm.chat([SYSTEM, user(3)], **SETTINGS)
    assert load(cache_dir=tmp_path / "chats").chat([SYSTEM, user(4)], **SETTINGS).usage.cached_tokens > 2000


def test_a_cancelled_answer_is_kept_though_the_model_closes_at_once(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with load(cache_dir="~/chats") as llm:
        pieces = llm.stream([1, 2, 3], ignore_eos=True, temperature=0)
        next(pieces)
        pieces.close()
    again = load(cache_dir=tmp_path / "chats")
    tokens = load().generate([1, 2, 3], ignore_eos=True, temperature=0, max_tokens=2000).token_ids
    assert again.generate([1, 2, 3, *tokens], max_tokens=1).usage.cached_tokens >= 3


def test_a_closed_model_refuses_a_fork(load):
    with load() as llm:
        checkpoint = llm.checkpoint("Once")
    with pytest.raises(RequestError, match="closed"):
        llm.fork(checkpoint, " there")


def test_nothing_reaches_the_disk_without_a_cache_folder(load):
    assert load()._engine._disk is None


def test_prompts_never_see_each_others_secrets(load, same_logits):
    llm, cold = load(slots=4, snapshots=6), load(snapshots=0)
    chats = [[SYSTEM, {"role": "user", "content": f"Repeat: {word} {word}"}] for word in WORDS[:6]]
    expected = [cold.chat(chat, think=False, **SETTINGS).token_ids for chat in chats]

    def answer(index):
        if index == 2:
            pieces = llm.stream(chats[2], think=False, max_tokens=500, ignore_eos=True)
            next(pieces)
            pieces.close()
        return llm.chat(chats[index], think=False, **SETTINGS).token_ids

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(answer, range(6))) == expected
    assert list(map(answer, range(6))) == expected


@pytest.mark.parametrize("kv", ["f16", "q8"])
@pytest.mark.parametrize("block", sorted({4, 16, RUN_TOKENS, PAGE_TOKENS, SEGMENT, Capacity.rows, 1024}))
@pytest.mark.parametrize("draft", ["off", 4])
def test_prompts_around_each_block_size_repeat_and_extend_exactly(load, same_logits, block, kv, draft):
    llm, cold = load(kv=kv, draft=draft), load(snapshots=0, kv=kv, draft="off")
    for length in range(2 * block - 1, 2 * block + 3):
        tokens = random.Random(length).choices(range(700), k=length + 50)
        for end, least in (length, 0), (length, length - 1), (length + 1, length - 1), (length + 50, length - 1):
            reply, expected = (each.generate(tokens[:end], **SETTINGS | {"max_tokens": 6}) for each in (llm, cold))
            assert reply.token_ids == expected.token_ids
            assert least * (length > SHORT) <= reply.usage.cached_tokens < end


def test_a_cancelled_prefill_stops_within_a_step_and_its_retry_goes_on_from_there(load, ask, monkeypatch):
    llm, steps, run_step = load(), [], stepper.run_step

    def cancel_in_the_fourth(program, batch):
        steps.append(batch[0].position + len(batch[0].tokens))
        if len(steps) == 4:
            next(iter(llm._engine._jobs.values())).request.cancel()
        return run_step(program, batch)

    with monkeypatch.context() as patch:
        patch.setattr(stepper, "run_step", cancel_in_the_fourth)
        assert llm.chat([SYSTEM, user(1)], think=False).finish_reason == "cancelled"
    assert len(steps) == 4
    assert ask(llm, [SYSTEM, user(1)]).usage.cached_tokens == steps[-1]


@pytest.mark.parametrize("snapshots", [0, 4])
def test_a_saved_checkpoint_forks_in_another_engine(load, same_logits, tmp_path, device, snapshots):
    first, prompt = load(device=device), text(1, 70)
    first.checkpoint(prompt).save(tmp_path / "state")
    checkpoint, second = Checkpoint.load(tmp_path / "state"), load(device=device, context=512, snapshots=snapshots)
    assert list(checkpoint.token_ids) == first.tokenize(prompt)
    for more in " fox", " key map":
        reply = second.fork(checkpoint, more, **SETTINGS)
        assert reply.usage.cached_tokens == checkpoint.length
        assert reply.token_ids == first.generate(prompt + more, **SETTINGS).token_ids


def test_a_checkpoint_of_other_weights_or_another_layout_is_refused(load, tiny_folder):
    checkpoint = load().checkpoint("Once there was")
    for other in load(tiny_folder), load(kv="q8"), load(device="reference"):
        with pytest.raises(CheckpointError):
            other.fork(checkpoint, " a")
    with pytest.raises(RequestError, match="at least one more"):
        load().fork(checkpoint, "")


@pytest.mark.parametrize("seed", range(6))
def test_random_traffic_under_a_tight_budget_gives_cold_results_and_leaks_nothing(
    load, same_logits, monkeypatch, tmp_path, seed
):
    rng, cold = random.Random(seed), load(snapshots=0)
    stems = [rng.choices(range(700), k=300) for _ in range(3)]
    checkpoints = [cold.checkpoint(stem[: rng.randint(1, 200)]) for stem in stems]
    with monkeypatch.context() as patch:
        lanes_of = engine.Lanes
        patch.setattr(engine, "Lanes", lambda capacity, *rest: lanes_of(replace(capacity, pages=10), *rest))
        llm = load(context=512, slots=4, snapshots=1 + seed % 4, cache_dir=tmp_path if seed % 2 else None)

    def request(number):
        rng = random.Random(f"{seed} {number}")
        checkpoint = rng.choice([None, None, *checkpoints[:2]])
        more = rng.choices(range(700), k=rng.randint(1, 40))
        stem = list(checkpoint.token_ids) if checkpoint else rng.choice(stems)[: rng.choice([0, 64, 130, 300])]
        settings = {"max_tokens": rng.randint(1, 120), "seed": number, "temperature": 1.5, "ignore_eos": True}
        if checkpoint:
            got = llm.fork(checkpoint, more, **settings).token_ids
        else:
            pieces = llm.stream(stem + more, **settings)
            got = [token for piece in islice(pieces, rng.choice([3, 500])) for token in piece.token_ids]
            pieces.close()
        return got, cold.generate(stem + more, **settings).token_ids

    with ThreadPoolExecutor(7) as pool:
        for got, expected in pool.map(request, range(30)):
            assert got in (expected, expected[:3])
    llm.logits([1])  # By its end, every cancelled request has gone.
    lanes = llm._engine._scheduler.lanes
    kept = [snapshot.place for snapshot in lanes.cache]
    assert not lanes.running
    assert sum(lanes.slots.holders) == len(kept)
    assert sum(lanes.pages.holders) == sum(len(place.pages) for place in kept)
