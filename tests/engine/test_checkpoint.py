import errno
import hashlib
import json
import os
import random
import struct
from contextlib import closing
from dataclasses import FrozenInstanceError, replace
from pathlib import Path

import numpy as np
import pytest

from deltaloom.engine.checkpoint import Checkpoint
from deltaloom.errors import CheckpointError, PlanError
from tests.engine.states import FINGERPRINT, TOY_CAPACITY, Network, Toy, files_in, place_of, refusing, some_tokens

SAMPLE = Path(__file__).parents[1] / "data" / "checkpoint-v1.ckpt"
SAMPLE_TOKENS = tuple(range(5, 705, 10))


def captured(tokens, toy=None):
    toy = toy or Toy()
    return Checkpoint.capture(toy.store, toy.compute(tokens), tokens, FINGERPRINT)


def split_sample():
    data = SAMPLE.read_bytes()
    end = 16 + int.from_bytes(data[12:16], "little")
    return data[16:end], data[end:-32]


def sealed(header: bytes, body: bytes, version: int = 1) -> bytes:
    """A file with a valid checksum, as docs/checkpoint-format.md lays it out."""
    data = b"DLOOMCKP" + struct.pack("<II", version, len(header)) + header + body
    return data + hashlib.sha256(data).digest()


@pytest.fixture
def load(tmp_path):
    def load(data: bytes) -> Checkpoint:
        (path := tmp_path / "file").unlink(missing_ok=True)
        path.write_bytes(data)
        return Checkpoint.load(path)

    return load


@pytest.mark.parametrize("kv", ["f16", "q8"])
def test_a_saved_checkpoint_continues_with_the_same_bits_at_another_capacity(tiny_checkpoint, device, kv, tmp_path):
    tokens = some_tokens(90)
    with closing(Network(tiny_checkpoint, device, kv)) as first:
        first.logits(place_of(0), tokens[:85])
        Checkpoint.capture(first.store, place_of(85), tokens[:85], FINGERPRINT).save(tmp_path / "file")
        expected = first.logits(place_of(85), tokens[85:])
    checkpoint = Checkpoint.load(tmp_path / "file")
    with closing(Network(tiny_checkpoint, device, kv, context=128)) as second:
        checkpoint.check(second.store, FINGERPRINT)
        for fork in place_of(85, 1), place_of(85, 0):
            checkpoint.restore(second.store, fork)
            assert np.array_equal(second.logits(fork, tokens[85:]), expected)


def test_a_checkpoint_is_an_immutable_copy_of_the_valid_data():
    toy, tokens = Toy(), some_tokens(70)
    checkpoint = captured(tokens, toy)
    toy.compute(some_tokens(70, seed=1))
    assert (checkpoint.token_ids, checkpoint.length, checkpoint.nbytes) == (tuple(tokens), 70, 24 + 70 * 20)
    assert checkpoint.data == toy.bytes_after(tokens)
    with pytest.raises(FrozenInstanceError):
        checkpoint.token_ids = ()
    with pytest.raises(CheckpointError, match="bytes of state"):
        replace(checkpoint, token_ids=(1, 2))


def test_a_file_of_format_version_1_opens_whole():
    toy, checkpoint = Toy(split=True), Checkpoint.load(SAMPLE)
    assert checkpoint.token_ids == SAMPLE_TOKENS
    checkpoint.check(toy.store, FINGERPRINT)
    expected = toy.with_state(SAMPLE_TOKENS, place_of(70))
    checkpoint.restore(toy.store, place_of(70))
    assert toy.holds(expected)


def test_check_names_the_cause():
    checkpoint = captured(some_tokens(70))
    with pytest.raises(CheckpointError, match="other weights"):
        checkpoint.check(Toy().store, "e" * 64)
    with pytest.raises(CheckpointError, match="another state layout"):
        checkpoint.check(Toy(width=8).store, FINGERPRINT)
    with pytest.raises(CheckpointError, match="70 tokens is longer than the context of 64"):
        checkpoint.check(Toy(capacity=replace(TOY_CAPACITY, context=64)).store, FINGERPRINT)


@pytest.mark.parametrize(
    ("width", "place", "error"),
    [
        (2, place_of(70), CheckpointError),
        (4, place_of(69), PlanError),
        (4, replace(place_of(70), pages=(3, 64)), PlanError),
    ],
)
def test_a_failed_restore_changes_nothing(width, place, error):
    toy = Toy(width)
    before = toy.arrays
    with pytest.raises(error):
        captured(some_tokens(70)).restore(toy.store, place)
    assert toy.holds(before)


def test_a_file_is_for_its_owner_alone(tmp_path):
    (path := tmp_path / "file").touch(0o666)
    captured([1]).save(path)
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    captured([1]).save(tmp_path / "file")
    monkeypatch.setattr(os, "fsync", refusing(errno.ENOSPC))
    with pytest.raises(CheckpointError, match="No space left"):
        captured([2]).save(tmp_path / "file")
    assert [Checkpoint.load(path).token_ids for path in files_in(tmp_path)] == [(1,)]


def test_a_path_that_is_no_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in tmp_path, tmp_path / "pipe", tmp_path / "absent" / "file":
        for action in Checkpoint.load, captured([1]).save:
            with pytest.raises(CheckpointError, match=r"not a regular file|No such file"):
                action(path)


def test_a_cut_or_an_altered_byte_is_refused_wherever_it_is(load):
    data, dice = SAMPLE.read_bytes(), random.Random(0)
    for index in (*range(20), *dice.sample(range(len(data)), 500), *range(len(data) - 40, len(data))):
        with pytest.raises(CheckpointError, match="cut short"):
            load(data[:index])
        with pytest.raises(CheckpointError):
            load(data[:index] + bytes([data[index] ^ dice.randrange(1, 256)]) + data[index + 1 :])
    with pytest.raises(CheckpointError, match="too long"):
        load(data + b"\0")


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (b'"start":0', b'"start":0,"extra":1', "unknown field 'extra'"),
        (b'"start":0', b'"start":0,"start":0', "a field twice"),
        (b'"start":0', b'"start":71', "length"),
        (b'"length":70', b'"length":2000000000', "cut short"),
        (b'"length":70', b'"length":' + b"9" * 5000, "not JSON"),
        (b'"before":"e3', b'"before":"00', "part of a cache folder"),
        (b'"shape":[4]', b'"shape":[2000000000,2000000000,2000000000]', "cut short"),
        (b'"layout":"prefix"', b'"layout":"ring"', "unknown layout"),
        (b'"ports":', b'"ports":' + b"[" * 100_000, "not JSON"),
        (b'"ports":', b'"ports":' + b" " * 2**20, "header claims"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_absurd_header_is_refused_though_its_checksum_holds(load, old, new, reason):
    header, body = split_sample()
    with pytest.raises(CheckpointError, match=reason):
        load(sealed(header.replace(old, new), body))


def test_a_later_version_and_another_kind_of_file_are_named(load):
    with pytest.raises(CheckpointError, match="format version is 2"):
        load(sealed(*split_sample(), version=2))
    with pytest.raises(CheckpointError, match="not a deltaloom checkpoint"):
        load(b"GGUF" * 100)


def test_a_header_with_any_other_value_is_refused(load):
    text, body = split_sample()
    store, dice = Toy().store, random.Random(0)
    values = [None, True, -1, 7, 2**31, 1e300, float("nan"), "", "\ud800", "x" * 999, [], [[]], [None], {}, {"a": 1}]
    load(sealed(json.dumps(json.loads(text)).encode(), body)).check(store, FINGERPRINT)
    for _ in range(600):
        header = json.loads(text)
        record = dice.choice([header, *header["ports"]])
        record[dice.choice(list(record))] = dice.choice(values)
        with pytest.raises(CheckpointError):
            load(sealed(json.dumps(header).encode(), body)).check(store, FINGERPRINT)


def test_a_file_that_is_removed_as_it_is_opened_is_called_missing(tmp_path, monkeypatch):
    path, stat = tmp_path / "evicted.ckpt", os.stat
    path.touch()

    def stat_and_remove(file, **how):
        status = stat(file, **how)
        if file == path:
            path.unlink()
        return status

    monkeypatch.setattr(os, "stat", stat_and_remove)
    with pytest.raises(CheckpointError, match="No such file"):
        Checkpoint.load(path)
