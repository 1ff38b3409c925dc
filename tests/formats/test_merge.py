import numpy as np
import pytest

import deltaloom
from deltaloom.errors import ModelError, OptionError
from deltaloom.formats.checkpoint import open_checkpoint
from tests.formats import adapters
from tests.formats.files import TINY, copy_tiny


@pytest.mark.parametrize("model", adapters.SETTINGS)
def test_a_merged_model_gives_the_logits_of_peft(tmp_path, model):
    folder, record = adapters.write_model(tmp_path, model)[0], adapters.recorded(model)
    merged = deltaloom.merge(folder, adapters.write_peft(tmp_path / "lora", model), tmp_path / "out", float32=True)
    logits = adapters.logits(merged.out)[adapters.KEPT]
    np.testing.assert_allclose(logits, record["logits"], rtol=0, atol=1e-3 * record["largest"])
    assert open_checkpoint(merged.out).spec == open_checkpoint(folder).spec


def test_only_another_model_is_overwritten_and_only_if_asked(tmp_path):
    source, lora = copy_tiny(tmp_path / "models"), adapters.write_peft(tmp_path / "lora", "tiny-hybrid")
    (linked := tmp_path / "linked").mkdir()
    for path in source.iterdir():
        (linked / path.name).symlink_to(path)
    (notes := tmp_path / "notes").mkdir()
    (notes / "thesis.txt").touch()
    before = sorted(tmp_path.rglob("*"))
    for model, out, message in [
        (source, source, "holds the model"),
        (source, source.parent, "holds the model"),
        (linked, linked, "holds the model"),
        (linked, source, "holds the model"),
        (source, lora, "holds the adapter"),
        (source, notes, "not a model's folder"),
    ]:
        with pytest.raises(OptionError, match=message):
            deltaloom.merge(model, lora, out, overwrite=True)
    with pytest.raises(OptionError, match="already exists"):
        deltaloom.merge(TINY, lora, source)
    assert sorted(tmp_path.rglob("*")) == before
    deltaloom.merge(TINY, lora, source, overwrite=True)
    assert (source / "model.safetensors").read_bytes() != (TINY / "model.safetensors").read_bytes()


def test_a_merge_that_overflows_leaves_nothing(tmp_path):
    huge = {name: values * 1e30 for name, values in adapters.peft_tensors("tiny-hybrid").items()}
    lora = adapters.write_peft(tmp_path / "lora", "tiny-hybrid", tensors=huge)
    with pytest.raises(ModelError, match="infinity"):
        deltaloom.merge(TINY, lora, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [lora]
