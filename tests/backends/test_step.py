from dataclasses import replace

import numpy as np
import pytest

from deltaloom.backends.step import Carry, Chunk, Draw, Edits, run_step
from deltaloom.errors import PlanError
from deltaloom.models.decoder import build_plan
from deltaloom.plan.inputs import SEED_HIGH, SEED_LOW, TOP_K, Capacity, Extent
from tests.fakes import SummingProgram

GOOD = Chunk(slot=1, position=0, tokens=[1, 2], pages=[0], draws=[Draw()])


@pytest.fixture
def program(tiny_checkpoint):
    capacity = Capacity(context=128, slots=2, pages=4, rows=8, outputs=3, depth=1)
    return SummingProgram(build_plan(tiny_checkpoint.spec, tiny_checkpoint.tensors, capacity))


def editing(token):
    return [Draw(edits=Edits(np.array([0, token], np.int32), np.ones(2, np.float32), np.zeros(2, np.float32)))]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokens": [1] * 7}, "too many rows"),
        ({"tokens": [], "draws": []}, "an empty chunk"),
        ({"tokens": [1] * 3, "draws": [Draw()] * 3}, "too many outputs"),
        ({"tokens": [1], "draws": [Draw()] * 2}, "more outputs than rows"),
        ({"slot": 0}, "a slot twice"),
        ({"slot": 2}, "a slot out of range"),
        ({"slot": -1}, "a slot out of range"),
        ({"position": -1}, "outside the context"),
        ({"position": 127, "pages": [0, 1, 2]}, "outside the context"),
        ({"tokens": [832]}, "a token id out of range"),
        ({"tokens": [-1]}, "a token id out of range"),
        ({"position": 63}, "too few pages"),
        ({"pages": [4]}, "a page out of range"),
        ({"pages": [-1]}, "a page out of range"),
        ({"draws": [Draw(temperature=float("nan"))]}, "temperature"),
        ({"carry": Carry(stash=2)}, "a stash's row out of range"),
        ({"carry": Carry(pending=6, write_back=True), "position": 9}, "a stash's row out of range"),
        ({"carry": Carry(pending=4, tentative=True), "position": 9}, "more tentative rows than a stash holds"),
        ({"carry": Carry(pending=1), "position": 9}, "settled rows after pending ones"),
        ({"carry": Carry(tentative=True)}, "a stash in use at position 0"),
        ({"draws": [Draw(top_k=-1)]}, "top-k"),
        ({"draws": editing(832)}, "an edited token out of range"),
        ({"draws": editing(-1)}, "an edited token out of range"),
    ],
)
def test_a_bad_batch_reaches_no_kernel(program, changes, message):
    with pytest.raises(PlanError, match=message):
        run_step(program, [replace(GOOD, slot=0, pages=[3]), replace(GOOD, **changes)])
    assert not program.extents


def test_an_empty_batch_is_refused(program):
    with pytest.raises(PlanError, match="no sequences"):
        run_step(program, [])


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"position": 0}, "after a prefix"), ({"tokens": [1, 2]}, "one row"), ({"guess": 3}, "guess")],
)
def test_a_bad_draft_reaches_no_kernel(program, changes, message):
    with pytest.raises(PlanError, match=message):
        run_step(program, [replace(GOOD, **{"position": 5, "tokens": [1], **changes})], "draft")


def test_a_ragged_batch_fills_the_tables(program):
    draw = Draw(top_k=10**12, seed=0xFFFFFFFE_00000005)
    outputs = run_step(program, [Chunk(0, 63, [7, 8, 9], [3, 1], [Draw(), draw]), GOOD])
    assert program.extents == [Extent(rows=5, sequences=2, outputs=3, longest=66, attended=64 + 65 + 66 + 1 + 2)]
    assert program.view("positions")[:5].tolist() == [63, 64, 65, 0, 1]
    assert program.view("spans").tolist() == [[0, 3], [3, 5]]
    assert program.view("page_table")[0].tolist() == [3, 1]
    assert program.view("output_rows").tolist() == [1, 2, 4]
    assert program.view("draw_counts")[1, [TOP_K, SEED_LOW, SEED_HIGH]].tolist() == [832, 5, -2]
    assert outputs.tokens == [15 + 65, 24 + 66, 3 + 2]
