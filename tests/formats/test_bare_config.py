import json

import pytest

from deltaloom.errors import ModelError
from deltaloom.formats.bare_config import is_config, read_bare_config
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.formats.dtypes import F32
from deltaloom.formats.headers import read_headers
from deltaloom.formats.locate import locate
from tests.models import seeded


@pytest.fixture
def edited(tiny_folder, tmp_path):
    def edited(**changes):
        (path := tmp_path / "any name").write_text(
            json.dumps(json.loads((tiny_folder / "config.json").read_text()) | changes)
        )
        return path

    return edited


@pytest.mark.parametrize("quant", [None, "q4"])
def test_a_config_gives_the_types_and_shapes_of_its_checkpoint(tiny_folder, quant):
    checkpoint, (spec, tensors) = (
        open_checkpoint(tiny_folder, quant=quant),
        read_bare_config(tiny_folder / "config.json", quant),
    )
    bare, real = ({name: (t.dtype, t.shape) for name, t in each.items()} for each in (tensors, checkpoint.tensors))
    assert (spec, bare) == (checkpoint.spec, real)


def test_the_config_decides_the_dtype_and_the_head(edited):
    head = read_bare_config(edited(dtype=None, torch_dtype="float32", tie_word_embeddings=False))[1]["lm_head"]
    assert head.dtype == F32
    with pytest.raises(ModelError, match="dtype 'int3' is not supported"):
        read_bare_config(edited(dtype="int3"))


def test_the_config_decides_whether_there_is_an_mtp_head(edited):
    for count in (0, 1, None):
        spec, tensors = read_bare_config(edited(mtp_num_hidden_layers=count))
        assert spec.mtp == ("layers.4.mtp.fc" in tensors) == bool(count)


def test_a_config_is_planned_with_the_head_that_mtp_names(tmp_path):
    config = str(seeded.write_folder(tmp_path, "qwen3_next-yarn") / "config.json")
    head = seeded.write_converted(tmp_path / "mtp.gguf", "qwen3_next-yarn")
    assert [read_headers(config, None, mtp)[1].mtp for mtp in (None, head)] == [False, True]
    with pytest.raises(ModelError, match=r"cannot read .*absent\.gguf"):
        read_headers(config, None, tmp_path / "absent.gguf")


def test_a_config_goes_by_its_folder_unless_it_has_a_name_of_its_own(edited, tiny_folder, monkeypatch):
    monkeypatch.chdir(tiny_folder)
    assert [read_headers(str(path), None, None)[0] for path in ("config.json", edited())] == ["tiny-hybrid", "any name"]


def test_a_config_is_known_by_its_content(edited, tiny_folder):
    assert is_config(edited())
    assert not any(map(is_config, [locate("demo")[1], tiny_folder, tiny_folder / "absent.json"]))
