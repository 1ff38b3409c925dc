import errno
import os
import sys
import threading
import tracemalloc
from array import array
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from deltaloom.engine import disk
from deltaloom.errors import CheckpointError
from tests.engine.states import (
    FINGERPRINT,
    Network,
    Toy,
    files_in,
    place_of,
    refusing,
    reopened,
    restored_length,
    size_of,
    some_tokens,
    stow,
)


@pytest.mark.parametrize("kv", ["f16", "q8"])
def test_a_restart_continues_with_the_same_bits(tiny_checkpoint, device, kv, tmp_path):
    tokens = some_tokens(280)
    with closing(Network(tiny_checkpoint, device, kv)) as first:
        first.logits(place_of(0), tokens[:275])
        with reopened(tmp_path, first) as tier:
            tier.offer(tokens[:275], place_of(275), lambda: True)
        expected = first.logits(place_of(275), tokens[275:])
    with closing(Network(tiny_checkpoint, device, kv)) as second, reopened(tmp_path, second) as tier:
        tier.find(array("i", tokens), 0).restore(second.store, place_of(275, 1))
        assert np.array_equal(second.logits(place_of(275, 1), tokens[275:]), expected)


@pytest.mark.parametrize("length", [1, 255, 256, 257, 512, 700])
def test_a_restore_writes_the_valid_data_and_nothing_else(tmp_path, length):
    toy, tokens = Toy(split=True), some_tokens(length)
    stow(tmp_path, [tokens])
    expected = toy.with_state(tokens, place_of(length, 1))
    with reopened(tmp_path, toy) as tier:
        tier.find(tokens, 0).restore(toy.store, place_of(length, 1))
    assert toy.holds(expected)


def test_find_gives_the_longest_prefix_whoever_wrote_it(tmp_path):
    tokens = some_tokens(900)
    with reopened(tmp_path, Toy()) as tier:
        assert tier.find(tokens, 0) is None
        stow(tmp_path, [tokens[:10], tokens[:300], tokens[:600], [*tokens[:699], 701], some_tokens(800, seed=1)])
        assert [tier.find(tokens[:length], 0).length for length in (900, 600, 599, 10)] == [600, 600, 300, 10]
        assert tier.find([*tokens[:20], 701, *tokens[21:]], 0).length == 10
        assert tier.find(tokens, 599).length == 600
        assert tier.find(tokens, 600) is tier.find(tokens[:9], 0) is tier.find([], 0) is None


def test_a_later_turn_writes_only_its_new_blocks_and_its_head(tmp_path):
    stow(tmp_path, [some_tokens(1100)])
    before = {path: path.stat().st_ino for path in files_in(tmp_path)}
    stow(tmp_path, [some_tokens(1300), some_tokens(1100)])
    assert {path: path.stat().st_ino for path in before} == before
    assert sorted(path.name.split("-")[1] for path in files_in(tmp_path) - before.keys()) == ["1280", "1300"]


def cut(path: Path) -> None:
    path.write_bytes(path.read_bytes()[:-100])


def alter(path: Path) -> None:
    data = bytearray(path.read_bytes())
    data[-40] ^= 1
    path.write_bytes(data)


def swap(tokens, fingerprint=FINGERPRINT):
    def replace_file(path: Path) -> None:
        stow(other := path.parents[2] / "other", [tokens], fingerprint=fingerprint)
        next(other.glob(f"*/*-{path.name.split('-')[1]}-*")).replace(path)

    return replace_file


@pytest.mark.parametrize("victim", [512, 600], ids=["block", "head"])
@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (cut, "cut short"),
        (alter, "checksum is wrong"),
        (swap(some_tokens(600), "e" * 64), "other weights"),
        (swap([701, *some_tokens(600)[1:]]), "other tokens"),
        (swap([*some_tokens(511), *[701] * 89]), "other tokens"),
    ],
)
def test_a_bad_file_is_skipped_with_its_reason_and_written_again(tmp_path, caplog, victim, damage, reason):
    folder, tokens = tmp_path / "cache", some_tokens(600)
    stow(folder, [tokens[:300], tokens])
    damage(path := next(folder.glob(f"*/*-{victim}-*")))
    assert restored_length(folder, tokens) == 300
    assert reason in caplog.text and path.name in caplog.text
    stow(folder, [tokens])
    assert restored_length(folder, tokens) == 600


def test_a_bad_file_that_cannot_be_removed_is_forgotten(tmp_path, monkeypatch):
    stow(tmp_path, [some_tokens(10), some_tokens(20)])
    alter(next(tmp_path.glob("*/*-20-*")))
    monkeypatch.setattr(os, "unlink", refusing(errno.EROFS))
    assert restored_length(tmp_path, some_tokens(30)) == 10


def test_a_file_evicted_after_it_was_found_fails_the_restore(tmp_path):
    toy, tokens = Toy(), some_tokens(300)
    stow(tmp_path, [tokens])
    with reopened(tmp_path, toy) as tier:
        stored = tier.find(tokens, 0)
        next(tmp_path.glob("*/*-256-*")).unlink()
        with pytest.raises(CheckpointError, match="No such file"):
            stored.restore(toy.store, place_of(300))
        assert tier.find(tokens, 0) is None


def test_another_models_files_are_skipped_with_one_warning_and_kept(tmp_path, caplog):
    stow(tmp_path, [some_tokens(300)])
    with reopened(tmp_path, Toy(), "e" * 64) as tier:
        assert tier.find(some_tokens(400), 0) is tier.find(some_tokens(500), 0) is None
    assert len(caplog.records) == 1 and "other weights" in caplog.text
    assert restored_length(tmp_path, some_tokens(400)) == 300


def test_memory_that_is_reused_at_any_point_of_a_write_is_never_stored(tmp_path):
    tokens, outcomes = some_tokens(300), []
    for moment in range(1, 20):
        toy, answers = Toy(), []

        def alive(toy=toy, answers=answers, moment=moment):
            answers.append(len(answers) < moment)
            if len(answers) == moment:  # Just after this answer, which is still True.
                toy.compute(some_tokens(300, seed=1))
            return answers[-1]

        with reopened(tmp_path / str(moment), toy) as tier:
            tier.offer(tokens, toy.compute(tokens), alive)
        outcomes.append(restored_length(tmp_path / str(moment), tokens))
        stow(tmp_path / str(moment), [tokens])  # It builds on whatever blocks were finished.
        assert restored_length(tmp_path / str(moment), tokens) == 300
    assert set(outcomes) == {0, 300}
    assert not list(tmp_path.rglob("*.tmp"))


@pytest.mark.parametrize(("limit", "value"), [("MOST_OFFERS", 3), ("MOST_OFFERED_BYTES", 3 * 40)])
def test_offers_never_wait_and_the_oldest_give_way(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(disk, limit, value)
    toy, entered, released = Toy(), threading.Event(), threading.Event()
    with reopened(tmp_path, toy) as tier:
        tier.offer([0], place_of(1), lambda: entered.set() or released.wait(10))
        assert entered.wait(10)
        for seed in range(6):
            tier.offer(some_tokens(10, seed), place_of(10), lambda: True)
        released.set()
    assert [bool(tier.find(some_tokens(10, seed), 0)) for seed in range(6)] == [False] * 3 + [True] * 3


def test_a_large_state_is_streamed(tmp_path):
    toy, tokens = Toy(width=1024), some_tokens(2000)
    tracemalloc.start()
    try:
        with reopened(tmp_path, toy) as tier:
            tier.offer(tokens, place_of(2000), lambda: True)
        tier.find(tokens, 0).restore(toy.store, place_of(2000, 1))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size_of(tmp_path) > 10_000_000 and peak < 3_000_000


def test_no_checkpoints_name_is_interned_since_some_pythons_never_free_one(tmp_path, monkeypatch):
    toy, tokens, interned = Toy(), some_tokens(300), []
    toy.compute(tokens)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "intern", lambda name: interned.append(name) or name)
        with closing(disk.DiskTier(tmp_path, 1 << 30, toy.store, FINGERPRINT)) as tier:
            tier.offer(tokens, place_of(300), lambda: True)
        tier.find(tokens, 0).restore(toy.store, place_of(300))
        disk.DiskTier(tmp_path, 1, toy.store, FINGERPRINT).close()
    assert not files_in(tmp_path)
    assert [name for name in interned if ".ckpt" in name] == []
