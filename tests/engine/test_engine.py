import random
import threading
import time
from queue import SimpleQueue

import numpy as np
import pytest

from deltaloom.engine.engine import Engine
from deltaloom.engine.request import Request
from deltaloom.errors import RequestError
from deltaloom.models.decoder import build_plan
from deltaloom.plan.inputs import Capacity
from tests.fakes import SummingProgram, next_token

CAPACITY = Capacity(context=128, slots=2, pages=4, rows=16, outputs=4)
VOCAB = 832


@pytest.fixture
def program(tiny_checkpoint):
    return SummingProgram(build_plan(tiny_checkpoint.spec, tiny_checkpoint.tensors, CAPACITY))


@pytest.fixture
def engine(program):
    engine = Engine(program, program.plan, CAPACITY, lambda: "sums")
    yield engine
    engine.close()


@pytest.fixture
def gate(program, engine):
    """No step ends before this is set."""
    event = threading.Event()
    program.before_step = event.wait
    yield event
    event.set()


def submit(engine, prompt, **fields):
    """The request, and a function that waits for its ending."""
    endings = SimpleQueue()
    request = Request(prompt, endings.put, **fields)
    engine.submit(request)
    return request, lambda: endings.get(timeout=10)


def continuation(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens, VOCAB))
    return tokens[len(prompt) :]


def test_requests_share_steps_wait_for_slots_and_get_their_own_results(engine, program, gate):
    rng = random.Random(0)
    prompts = [rng.choices(range(VOCAB), k=rng.randint(1, 60)) for _ in range(12)]
    endings = [submit(engine, prompt, max_tokens=20)[1] for prompt in prompts]
    gate.set()
    assert [ending().token_ids for ending in endings] == [continuation(prompt, 20) for prompt in prompts]
    assert max(extent.sequences for extent in program.extents) == CAPACITY.slots


def test_generation_ends_with_length_at_the_context(engine):
    outcome = submit(engine, [1] * 120, max_tokens=500)[1]()
    assert (outcome.finish_reason, outcome.usage.prompt_tokens, outcome.usage.completion_tokens) == ("length", 120, 8)


def test_a_stop_is_decided_before_the_model_reads_the_token(engine, program):
    third = continuation([5], 3)[-1]
    outcome = submit(engine, [5], on_token=lambda token, _: token == third)[1]()
    assert (outcome.finish_reason, outcome.token_ids, len(program.extents)) == ("stop", continuation([5], 3), 3)


def test_logits_come_for_every_row_within_the_output_limit(engine):
    prompt, logits = list(range(50)), np.zeros((50, VOCAB), np.float32)
    assert submit(engine, prompt, logits=logits, max_tokens=0)[1]().token_ids == []
    assert logits[:, 0].tolist() == [next_token(prompt[: row + 1], VOCAB) for row in range(50)]


def test_cancelling_frees_running_and_waiting_requests_within_a_step(engine, gate):
    cancelled = [submit(engine, [1]) for _ in range(3)]
    _, last = submit(engine, [2], max_tokens=3)
    for request, _ in cancelled:
        request.cancel()
    gate.set()
    for outcome in (ending() for _, ending in cancelled):
        assert outcome.finish_reason == "cancelled"
        assert len(outcome.token_ids) <= 1
    assert last().token_ids == continuation([2], 3)


def test_failing_callbacks_harm_no_other_request(engine, gate):
    _, good = submit(engine, [1], max_tokens=9)
    _, bad = submit(engine, [2], on_token=lambda *_: 1 / 0)
    engine.submit(Request([3], on_finish=lambda _: 1 / 0, max_tokens=1))
    gate.set()
    assert isinstance(bad(), ZeroDivisionError)
    assert good().token_ids == continuation([1], 9)


def test_the_engine_outlives_a_failed_step(engine, program):
    program.before_step = lambda: 1 / 0
    assert isinstance(submit(engine, [1])[1](), ZeroDivisionError)
    program.before_step = lambda: None
    assert submit(engine, [1], max_tokens=2)[1]().token_ids == continuation([1], 2)


@pytest.mark.parametrize(
    ("prompt", "fields", "message"),
    [
        ([], {}, "empty"),
        ([1] * 129, {}, "129 tokens is longer than the context of 128"),
        ([1] * 128, {}, "no room"),
        ([1, VOCAB], {}, "832 is out of range"),
        ([-1], {}, "-1 is out of range"),
        ([1], {"sampling": {"logit_bias": {VOCAB: 1.0}}}, "832 is out of range"),
    ],
)
def test_a_bad_request_is_refused_before_any_step(engine, program, prompt, fields, message):
    with pytest.raises(RequestError, match=message):
        submit(engine, prompt, **fields)
    assert not program.extents


def test_closing_fails_requests_in_flight_and_later_ones(engine, program):
    program.before_step = lambda: time.sleep(0.05)
    endings = [submit(engine, [1])[1] for _ in range(4)]
    engine.close()
    assert program.closed
    assert all(isinstance(ending(), RequestError) for ending in endings)
    with pytest.raises(RequestError, match="closed"):
        submit(engine, [1])
