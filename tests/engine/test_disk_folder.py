import errno
import os
import shutil
import threading
import time

import numpy as np

from deltaloom.engine.disk import DiskTier
from tests.engine.states import (
    AMPLE,
    FINGERPRINT,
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


def test_the_least_recently_used_checkpoint_is_evicted(tmp_path):
    first, second, third = (some_tokens(600, seed) for seed in range(3))
    stow(tmp_path, [first, second])
    cap = size_of(tmp_path)
    assert restored_length(tmp_path, first) == 600
    stow(tmp_path, [third], cap)
    assert size_of(tmp_path) <= cap
    assert [restored_length(tmp_path, tokens) for tokens in (first, second, third)] == [600, 0, 600]


def test_eviction_keeps_to_the_cap_and_never_takes_a_block_that_a_head_needs(tmp_path):
    dice, cap, prompts = np.random.default_rng(0), 70_000, []
    for _ in range(60):
        branch, rest = dice.integers(1, 900), some_tokens(dice.integers(1, 600), dice.integers(1, 4))
        prompts.append(some_tokens(branch // 300 * 300) + rest)
        stow(tmp_path, prompts[-1:], cap)
        assert size_of(tmp_path) <= cap
        with reopened(tmp_path, Toy()) as tier:
            whole = {tuple(tokens) for tokens in prompts if tier.find(tokens, len(tokens) - 1)}
        assert tuple(prompts[-1]) in whole
        assert len(whole) == len(files_in(tmp_path / "deltaloom-heads"))
    assert len(whole) < 20


def test_a_checkpoint_is_evicted_from_its_end(tmp_path):
    stow(tmp_path, [some_tokens(1100)])
    DiskTier(tmp_path, size_of(tmp_path) * 2 // 3, Toy().store, FINGERPRINT).close()
    assert {path.name.split("-")[1] for path in files_in(tmp_path)} == {"256", "512"}


def test_a_checkpoint_over_the_cap_evicts_nothing(tmp_path, caplog):
    stow(tmp_path, [some_tokens(10), some_tokens(2000)], 10_000)
    assert restored_length(tmp_path, some_tokens(2000)) == 10
    assert "cap is 10000" in caplog.text


def test_only_our_own_files_are_removed(tmp_path):
    stow(tmp_path, [some_tokens(300)])
    head = next(tmp_path.glob("*/*-300-*"))
    foreign = {tmp_path / head.name, head.with_name("notes.ckpt"), head.with_name("a.tmp"), head.with_suffix(".bak")}
    stale, fresh = (head.with_name(f"{head.name}.{word}.tmp") for word in ("stale", "fresh"))
    for path in *foreign, stale, fresh:
        path.write_text("text")
        os.utime(path, (time.time() - 3600 * (path != fresh),) * 2)
    DiskTier(tmp_path, AMPLE, Toy().store, FINGERPRINT).close()
    assert (stale.exists(), fresh.exists(), head.exists()) == (False, True, True)
    DiskTier(tmp_path, 0, Toy().store, FINGERPRINT).close()
    assert files_in(tmp_path) == foreign


def test_files_and_folders_are_for_their_owner_alone(tmp_path):
    mask = os.umask(0)
    try:
        stow(tmp_path / "new" / "cache", [some_tokens(300)])
    finally:
        os.umask(mask)
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_a_folder_that_is_deleted_comes_back(tmp_path):
    toy, tokens, entered = Toy(), some_tokens(10), threading.Event()
    with reopened(tmp_path / "cache", toy) as tier:
        tier.offer(tokens, place_of(10), lambda: bool(entered.set()))
        assert entered.wait(10)
        shutil.rmtree(tmp_path / "cache")
        assert tier.find(tokens, 0) is None
        tier.offer(tokens, toy.compute(tokens), lambda: True)
    assert restored_length(tmp_path / "cache", tokens) == 10


def test_a_full_disk_costs_one_warning_and_the_writes_until_there_is_room(tmp_path, monkeypatch, caplog):
    def fdopen(descriptor, mode, real=os.fdopen):
        file = real(descriptor, mode)
        if next(failures, False):
            file.write = refusing(errno.ENOSPC)
        return file

    toy, failures = Toy(), iter([True] * 3)
    monkeypatch.setattr(os, "fdopen", fdopen)
    with reopened(tmp_path, toy) as tier:
        for length in range(10, 14):
            tier.offer(some_tokens(length), place_of(length), lambda: True)
    assert [path.name.split("-")[1] for path in files_in(tmp_path)] == ["13"]
    assert len(caplog.records) == 1 and "No space left" in caplog.text


def test_a_read_only_disk_costs_one_warning_and_is_still_read(tmp_path, monkeypatch, caplog):
    toy, tokens = Toy(), some_tokens(400)
    stow(tmp_path, [tokens[:300]])
    for name in "open", "mkdir", "chmod", "utime", "unlink":
        monkeypatch.setattr(os, name, refusing(errno.EROFS))
    with reopened(tmp_path, toy) as tier:
        tier.offer(tokens, toy.compute(tokens), lambda: True)
    tier.find(tokens, 0).restore(toy.store, place_of(300, 1))
    assert toy.stored(place_of(300, 1)) == toy.bytes_after(tokens[:300])
    assert len(caplog.records) == 1 and "Read-only" in caplog.text


def test_a_file_in_place_of_the_folder_costs_one_warning(tmp_path, caplog):
    (tmp_path / "cache").touch()
    with reopened(tmp_path / "cache", Toy()) as tier:
        tier.offer([1], place_of(1), lambda: True)
    assert tier.find([1], 0) is None
    assert len(caplog.records) == 1
