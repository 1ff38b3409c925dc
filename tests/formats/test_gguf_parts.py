import os
import shutil

import pytest

from deltaloom.errors import ModelError
from deltaloom.formats.checkpoint import open_checkpoint
from tests.formats.files import read_whole_gguf, write_gguf, write_llama_gguf, write_parts


@pytest.fixture
def content(tmp_path):
    return read_whole_gguf(write_llama_gguf(tmp_path / "m.gguf"))


def test_any_part_opens_the_whole_model_under_its_own_name(tmp_path, content):
    whole = open_checkpoint(tmp_path / "m.gguf")
    for part in map(open_checkpoint, write_parts(tmp_path / "m.gguf", *content, 3)):
        assert (part.name, part.spec, part.tensors.keys()) == ("m", whole.spec, whole.tensors.keys())


def test_the_first_part_may_hold_only_metadata(tmp_path, content):
    write_gguf(tmp_path / "m.gguf", *content, split_max_tensors=12, small_first_shard=True)
    assert len(open_checkpoint(tmp_path / "m-00001-of-00002.gguf").tensors) == 13


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda parts: parts[2].unlink(), r"m-00003-of-00003\.gguf is missing"),
        (lambda parts: os.truncate(parts[1], 2000), r"m-00002-of-00003\.gguf is cut short"),
        (lambda parts: shutil.copy(parts[1], parts[2]), "not part 3 of 3"),
    ],
)
def test_a_part_that_is_missing_short_or_misnamed_is_named(tmp_path, content, damage, message):
    damage(parts := write_parts(tmp_path / "m.gguf", *content, 3))
    with pytest.raises(ModelError, match=message):
        open_checkpoint(parts[0])


def test_parts_of_two_different_splits_are_refused(tmp_path, content):
    metadata, tensors = content
    parts = write_parts(tmp_path / "m.gguf", metadata, tensors, 3)
    shutil.copy(write_parts(tmp_path / "other.gguf", metadata, dict(reversed(tensors.items())), 3)[2], parts[2])
    with pytest.raises(ModelError, match="do not hold 12 different tensors"):
        open_checkpoint(parts[0])
