"""Carried state against plain decode, bit for bit, with a drafter that is wrong wherever the test says."""

import random
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import product

import pytest

from deltaloom.backends.backend import load_program
from deltaloom.backends.step import Chunk, Draw, run_step, write_shortlist
from deltaloom.engine.checkpoint import Checkpoint
from deltaloom.engine.drafting.shortlist import Shortlist
from deltaloom.engine.store import Place, StateStore
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.models.decoder import build_plan
from deltaloom.plan.inputs import Capacity
from tests.backends.harness import fetch

LENGTH, VOCAB, LANES = 100, 832, 3
SPARE = LANES  # A slot for snapshots.
TEXT = random.Random(0).choices(range(VOCAB), k=LENGTH)


@dataclass
class Rig:
    program: object
    store: StateStore

    @classmethod
    def load(cls, device, depth):
        model = open_checkpoint("demo")
        capacity = Capacity(128, LANES, 2 * LANES, outputs=64, snapshots=1, depth=depth, shortlist=VOCAB)
        plan = build_plan(model.spec, model.tensors, capacity)
        program = load_program(device, plan, model.tensors, 2)
        write_shortlist(program, Shortlist(VOCAB, VOCAB).tokens)
        return cls(program, StateStore(program, plan))

    def chunk(self, lane, position, tokens, **fields):
        return Chunk(lane, position, tokens, (2 * lane, 2 * lane + 1), [Draw()] * len(tokens), **fields)

    def state(self, lane, position, slot=None):
        place = Place(lane if slot is None else slot, (2 * lane, 2 * lane + 1), position)
        return Checkpoint.capture(self.store, place, TEXT[:position], "").data

    def guess(self, lane, position):
        chunk = self.chunk(lane, position, TEXT[position : position + 1], carry=self.store.stashes[lane])
        return run_step(self.program, [chunk], "draft").logits.tobytes()

    def close(self):
        self.program.close()


@pytest.fixture(scope="module")
def plain(device):
    """By position: a row's logits, and the state and the MTP head's logits before it."""
    logits, states, guesses = {}, {}, {}
    with closing(Rig.load(device, 0)) as rig:
        for at in range(LENGTH):
            if at:
                states[at], guesses[at] = hash(rig.state(0, at)), rig.guess(0, at)
            logits[at] = run_step(rig.program, [rig.chunk(0, at, TEXT[at : at + 1])]).logits.tobytes()
    return logits, states, guesses


@pytest.mark.parametrize("depth", range(1, 9))
def test_logits_and_flushed_state_equal_plain_decode_whatever_is_accepted(device, plain, depth):
    logits, states, guesses = plain
    rng, positions, seen = random.Random(depth), [0] * LANES, set()
    patterns = [(drafts, right) for drafts in range(1, depth + 1) for right in range(drafts + 1)]
    wanted = {*patterns, *product(["write back"], [False, True]), "prefill after pending", "flush of many"}
    wanted |= {"checkpoint", "snapshot", "reuse"}
    with closing(Rig.load(device, depth)) as rig:
        stashes, steps = rig.store.stashes, 0
        while seen != wanted or steps < 30:
            batch, kept, steps = [], [], steps + 1
            for lane in rng.sample(range(LANES), rng.randint(1, LANES)):
                if positions[lane] > LENGTH - 12:  # The slot goes to a new sequence, with rows still pending.
                    seen |= {"reuse"} if stashes[lane].pending else set()
                    stashes.discard(lane)
                    positions[lane] = 0
                at = positions[lane]
                if at and rng.random() < 0.85:
                    seen.add(pattern := rng.choice(sorted(set(patterns) - seen) or patterns))
                    rows, right = 1 + pattern[0], 1 + pattern[1]
                    carry = stashes.carry(lane, rows)
                    seen |= {("write back", carry.write_back)} if carry.pending else set()
                else:
                    rows = right = rng.choice([1, 10])
                    carry = stashes.carry(lane, 0)
                    seen |= {"prefill after pending"} if carry.pending and rows > 1 else set()
                tokens = [(token + (row >= right)) % VOCAB for row, token in enumerate(TEXT[at : at + rows])]
                batch.append(rig.chunk(lane, at, tokens, carry=carry))
                kept.append(right)
            outputs = run_step(rig.program, batch)
            for chunk, right in zip(batch, kept, strict=True):
                for row in range(right):
                    assert outputs.logits[row].tobytes() == logits[chunk.position + row]
                outputs = outputs[len(chunk.tokens) :]
                stashes.accept(chunk.slot, chunk.carry, right)
                positions[chunk.slot] += right

            lane, event = batch[0].slot, rng.choice(["checkpoint", "snapshot", "flush of many", *[None] * 6])
            assert rig.guess(lane, positions[lane]) == guesses[positions[lane]]
            if event and all(stashes[chunk.slot].pending for chunk in batch) and len(batch) > 1:
                seen.add(event)
                if event == "snapshot":
                    rig.store.copy_slot(lane, SPARE)
                elif event == "flush of many":
                    stashes.flush(range(LANES))
                    assert not any(stashes[other].pending for other in range(LANES))
                slot = SPARE if event == "snapshot" else lane
                assert hash(rig.state(lane, positions[lane], slot)) == states[positions[lane]]


def test_a_verify_leaves_the_stored_state_alone_until_its_stash_would_overflow(device):
    with closing(Rig.load(device, 4)) as rig:
        run_step(rig.program, [rig.chunk(0, 0, TEXT[:5])])
        changes = []
        for at in range(5, 11):
            before, carry = fetch(rig.program, "layers.0.delta_state"), rig.store.stashes.carry(0, 5)
            run_step(rig.program, [replace(rig.chunk(0, at, TEXT[at : at + 5]), carry=carry)])
            rig.store.stashes.accept(0, carry, 1)
            changes.append(bool((fetch(rig.program, "layers.0.delta_state") != before).any()))
    assert changes == [False, False, False, False, True, False]
