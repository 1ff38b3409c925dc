import io
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from deltaloom.backends.host import HostProgram
from deltaloom.engine import store
from deltaloom.engine.store import Place, StateStore
from deltaloom.errors import PlanError
from tests.engine.states import Network, Toy, place_of, some_tokens

pytestmark = pytest.mark.filterwarnings("error")
either_arrangement = pytest.mark.parametrize("split", [False, True])


@either_arrangement
@pytest.mark.parametrize("length", [1, 15, 16, 63, 64, 65, 200])
def test_exactly_the_valid_data_is_read_and_written(length, split, monkeypatch):
    monkeypatch.setattr(store, "PIECE_BYTES", 44)  # Pieces then end inside rows.
    toy, tokens = Toy(split=split), some_tokens(length)
    pieces = list(toy.store.read(toy.compute(tokens), toy.store.ports))
    assert b"".join(pieces) == toy.bytes_after(tokens)
    assert max(map(len, pieces)) <= 44

    expected = toy.with_state(tokens, place_of(length, 1))
    toy.store.write(place_of(length, 1), toy.store.ports, io.BytesIO(b"".join(pieces)).read)
    assert toy.holds(expected)


@either_arrangement
@pytest.mark.parametrize("start", [1, 64, 70, 100])
def test_a_start_skips_prefix_rows_and_no_boundary_value(start, split):
    toy, tokens = Toy(split=split), some_tokens(100)
    value, rows, codes, last = toy.state_after(tokens).values()
    expected = b"".join(array.tobytes() for array in (value, rows[start:], codes[start:], last))
    assert b"".join(toy.store.read(toy.compute(tokens), toy.store.ports, start)) == expected


@either_arrangement
@pytest.mark.parametrize("tokens", [1, 16, 37, 64])
def test_a_fork_copies_only_what_is_valid(tokens, split):
    toy, prompt = Toy(split=split), some_tokens(tokens)
    source, target = toy.compute(prompt), place_of(tokens, 1)
    expected = toy.with_state(prompt, target)
    toy.store.copy_slot(source.slot, target.slot, tokens)
    toy.store.copy_page(source.pages[0], target.pages[0], tokens)
    assert toy.holds(expected)


def test_a_slot_of_unknown_length_is_copied_whole():
    toy = Toy()
    expected = toy.arrays
    for name in "value", "rows":
        expected[name][2] = expected[name][0]
    toy.store.copy_slot(0, 2)
    toy.store.copy_page(0, 1, 0)
    assert toy.holds(expected)


@pytest.mark.parametrize("kv", ["f16", "q8"])
def test_a_fork_continues_with_the_same_bits(tiny_checkpoint, device, kv):
    with closing(Network(tiny_checkpoint, device, kv)) as network:
        tokens, source = some_tokens(90), place_of(85)
        network.logits(place_of(0), tokens[:85])
        fork = Place(2, (source.pages[0], 0), 85)
        network.store.copy_slot(source.slot, fork.slot)
        network.store.copy_page(source.pages[1], 0, 85 - 64)
        assert np.array_equal(network.logits(source, tokens[85:]), network.logits(fork, tokens[85:]))


@pytest.mark.parametrize(
    "change", [{"slot": 3}, {"slot": -1}, {"pages": (0,)}, {"pages": (0, 0)}, {"pages": (0, 64)}, {"length": 0}]
)
def test_a_bad_place_is_refused_before_any_write(change):
    toy = Toy()
    before = toy.arrays
    with pytest.raises(PlanError):
        toy.store.write(replace(place_of(100), **change), toy.store.ports, bytes)
    assert toy.holds(before)


def test_a_copy_out_of_range_is_refused():
    states = Toy().store
    for copy in lambda: states.copy_slot(0, -1), lambda: states.copy_page(64, 0, 1), lambda: states.copy_page(0, 1, 65):
        with pytest.raises(PlanError):
            copy()


@pytest.mark.parametrize(
    ("view", "reason"),
    [
        (np.zeros((3, 8), np.float32)[:, :4], "not one contiguous component"),
        (np.broadcast_to(np.zeros(4, np.float32), (3, 4)), "not one contiguous component"),
        (np.zeros((3, 4), np.float16), "type and shape"),
        (np.zeros((4, 3), np.float32), "type and shape"),
    ],
)
def test_memory_that_is_not_the_plans_tensor_is_refused(view, reason):
    toy = Toy()

    class Misshapen(HostProgram):
        plan = toy.plan

        def view(self, name):
            return view if name == "value" else toy.view(name)

    with pytest.raises(PlanError, match=reason):
        StateStore(Misshapen(), toy.plan)
