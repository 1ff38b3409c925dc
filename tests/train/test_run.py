import errno
import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from safetensors.numpy import load_file, save_file

import deltaloom
from deltaloom import LLM, DataError, ModelError, OptionError, TrainingError
from deltaloom.formats.adapter import Lora, write_adapter
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.train import folder, run
from deltaloom.train.state import read_state
from tests.models.seeded import write_folder
from tests.train.test_data import PLAIN

RECORDS = [{"prompt": f"Say {n}.", "completion": "No" + ", no" * n + "."} for n in range(7)]
VERSION_1 = Path(__file__).parents[1] / "data" / "training-v1.state"
WEIGHTS, STATE = "adapter_model.safetensors", "training.state"


class Died(Exception):
    pass


def die_after(steps):
    def watch(history):
        if len(history.losses) == steps:
            raise Died

    return watch


def files(out):
    return {path.name: path.read_bytes() for path in out.iterdir() if path.name != ".lock"}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def train(tiny_folder, data_file, out):
    def train(model=tiny_folder, records=RECORDS, out=out, **options):
        defaults = {} if options.get("resume") else {"steps": 4, "batch": 2, "holdout": 1}
        return deltaloom.train(model, data_file(records), out, **{"threads": 1, **defaults, **options})

    return train


@pytest.fixture
def stopped(train, out):
    """A run of four steps that was saved after two."""
    with pytest.raises(Died):
        train(rank=1, save_every=2, watch=die_after(2))
    return files(out)


def test_the_loss_is_the_mean_over_the_answers_tokens_as_serving_scores_them(train, tiny_folder, monkeypatch):
    monkeypatch.setattr(run, "PASS_ROWS", 50)  # The step takes two passes, and one of them is packed.
    (loss,) = train(records=RECORDS[:3], steps=1, batch=3, holdout=0, device="reference").losses
    scores = []
    with LLM(tiny_folder, device="reference", context=128) as llm:
        for record in RECORDS[:3]:
            prompt = llm.chat_tokens([{"role": "user", "content": record["prompt"]}], think=False)
            answer = llm.tokenize(record["completion"] + "<|im_end|>")
            logits = llm.logits(prompt + answer)[len(prompt) - 1 : -1]
            scores += list(np.logaddexp.reduce(logits, 1) - logits[range(len(answer)), answer])
    assert loss == pytest.approx(np.mean(scores), rel=1e-3)


def test_ctrl_c_saves_and_resuming_gives_the_same_bits(train, out, tmp_path):
    whole = train(out=tmp_path / "whole", threads=2)
    with pytest.raises(KeyboardInterrupt):
        train(watch=lambda history: len(history.losses) == 2 and signal.raise_signal(signal.SIGINT))
    assert read_state(out / STATE)[0].history.losses == whole.losses[:2]
    resumed = train(resume=True)
    assert (resumed.losses, resumed.held_out_losses) == (whole.losses, whole.held_out_losses)
    assert files(out)[WEIGHTS] == files(tmp_path / "whole")[WEIGHTS]
    assert train(resume=True, watch=die_after(4)) == resumed  # There is nothing left to do.


def test_full_training_resumes_exactly_and_leaves_a_model(train, out, tmp_path, tiny_checkpoint):
    train(out=tmp_path / "whole", full=True, steps=2, holdout=0)
    with pytest.raises(Died):
        train(full=True, steps=2, holdout=0, save_every=1, watch=die_after(1))
    train(resume=True)
    assert files(out)["model.safetensors"] == files(tmp_path / "whole")["model.safetensors"]
    tuned, name = open_checkpoint(out), "layers.0.mlp.up_proj"
    assert tuned.spec == tiny_checkpoint.spec and tuned.chat_template == tiny_checkpoint.chat_template
    assert 0 < np.abs(tuned.tensors[name].array() - tiny_checkpoint.tensors[name].array()).max() < 1e-3
    train(steps=1, overwrite=True)
    assert files(out).keys() == {WEIGHTS, "adapter_config.json", "loss.svg", STATE}


def test_a_sharded_model_is_saved_as_one_file_so_that_a_kill_cannot_mix_two_saves(train, out, tmp_path):
    model = write_folder(tmp_path / "model", "qwen3_5_moe")
    weights = load_file(model / "model.safetensors")
    (model / "model.safetensors").unlink()
    shards = {name: f"model-{at % 2 + 1}-of-2.safetensors" for at, name in enumerate(weights)}
    for shard in set(shards.values()):
        save_file({name: weights[name] for name in weights if shards[name] == shard}, model / shard)
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    train(model, [{"text": "Once there was"}], full=True, steps=1, holdout=0)
    assert [path.name for path in out.glob("*.safetensors*")] == ["model.safetensors"]
    assert load_file(out / "model.safetensors").keys() == weights.keys()


def test_a_full_checkpoint_has_the_template_that_it_was_trained_with(train, out, data_file):
    train(full=True, steps=1, holdout=0, chat_template=data_file(PLAIN.encode(), "plain.jinja"))
    assert open_checkpoint(out).chat_template == PLAIN


def test_an_interrupt_that_is_ignored_stops_nothing(train):
    usual = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        assert train(steps=1, watch=lambda _: signal.raise_signal(signal.SIGINT)).finished
    finally:
        signal.signal(signal.SIGINT, usual)


def test_resuming_refuses_other_settings_data_or_weights_by_name(train, stopped, out):
    for change, problem in [
        ({"lr": 0.5, "steps": 9}, "--lr is 0.5, and was 0.002; --steps is 9, and was 4"),
        ({"records": RECORDS[::-1]}, "the data"),
        ({"model": "demo"}, "the model's weights"),
        ({"overwrite": True}, "--resume cannot go with --overwrite"),
    ]:
        with pytest.raises(OptionError, match=problem):
            train(resume=True, **change)
    assert files(out) == stopped


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"rms_norm_eps": 0.01}, "config has changed: norm_eps is 0.01, and was 1e-06"),
        ({"rope_parameters": {"rope_theta": 5.0, "partial_rotary_factor": 0.25}}, "rope settings"),
    ],
)
def test_resuming_refuses_the_same_weights_under_another_config(train, stopped, tiny_folder, tmp_path, change, problem):
    model = shutil.copytree(tiny_folder, tmp_path / "model", copy_function=shutil.copyfile)
    config = json.loads((model / "config.json").read_bytes())
    config.get("text_config", config).update(change)
    (model / "config.json").write_text(json.dumps(config))
    with pytest.raises(OptionError, match=problem):
        train(model, resume=True)


def test_a_damaged_or_later_state_is_refused(train, stopped, out):
    state = stopped[STATE]
    for changed, problem in [
        (state[:-1], "damaged"),
        (state[:-1] + bytes([state[-1] ^ 1]), "damaged"),
        (state.replace(b'\\"seed\\": 0', b'\\"seed\\": 1'), "damaged"),
        (state.replace(b'_version":"1"', b'_version":"2"'), "format version 2"),
    ]:
        (out / STATE).write_bytes(changed)
        with pytest.raises(TrainingError, match=problem):
            train(resume=True)


def test_a_full_disk_leaves_the_last_save(train, stopped, out, monkeypatch):
    def fill(path, *_):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(TrainingError, match="No space left"):
        patch.setattr(folder, "write_state", fill)
        train(resume=True)
    assert files(out) == stopped
    assert train(resume=True).finished


def test_a_run_that_diverges_stops_and_saves_nothing_broken(train, out):
    with pytest.raises(TrainingError, match=r"is (nan|inf) after step \d.*--lr below"):
        train(lr=1e30, save_every=1, holdout=0)
    saved, tensors = read_state(out / STATE)
    assert not saved.history.finished and all(np.isfinite(tensor.array()).all() for tensor in tensors.values())


def test_a_folder_is_not_written_in_unasked(train, stopped, out, tmp_path):
    with pytest.raises(OptionError, match="holds a run"):
        train()
    (alias := tmp_path / "alias").symlink_to(out)
    with pytest.raises(OptionError, match="holds the adapter"):
        train(adapter=alias, overwrite=True)
    with FileLock(out / ".lock"), pytest.raises(OptionError, match="another run"):
        train(resume=True)
    with pytest.raises(DataError):
        train(records=[{}], overwrite=True)
    assert files(out) == stopped
    for options, problem in ({}, "is not empty"), ({"resume": True}, "no run to resume"):
        with pytest.raises(OptionError, match=problem):
            train(out=tmp_path, **options)
    mine = "config.json", f"{WEIGHTS}.bak", "model.safetensors.bak", "model-best.safetensors"
    for name in mine:
        (out / name).write_text("mine")
    assert len(train(steps=1, overwrite=True).losses) == 1
    assert {(out / name).read_text() for name in mine} == {"mine"}


def test_a_folder_of_hidden_files_is_empty(train, out):
    out.mkdir()
    (out / ".DS_Store").write_text("mine")
    assert train(steps=1).finished and files(out)[".DS_Store"] == b"mine"


@pytest.mark.parametrize("name", ["model.safetensors", "model.safetensors-00001-of-00001.safetensors"])
def test_an_adapter_never_replaces_a_model_that_no_run_wrote(train, out, name):
    out.mkdir()
    (out / name).write_text("mine")
    with pytest.raises(OptionError, match="holds a model"):
        train(overwrite=True)
    assert files(out) == {name: b"mine"}


@pytest.mark.parametrize(
    ("options", "error", "problem"),
    [
        ({"records": [*RECORDS, {}]}, DataError, "line 8"),
        ({"full": True, "rank": 4}, OptionError, "--full cannot go with --rank"),
        ({"full": True, "model": "demo"}, ModelError, "GGUF"),
        ({"context": 10**6}, OptionError, "more than the model's maximum"),
        ({"memory": "50M"}, OptionError, "longest sample, from line 7"),
        ({"device": "vulkan"}, OptionError, "device must be one of auto, cpu, reference"),
        ({"slots": 2}, OptionError, "no option slots"),
        ({"out": ""}, OptionError, "out must be a path"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_loaded_or_written(train, out, monkeypatch, options, error, problem):
    monkeypatch.setattr(run, "Learner", None)
    with pytest.raises(error, match=problem):
        train(**options)
    assert not out.exists()


def test_a_new_adapter_starts_as_pefts_does_and_another_run_can_start_from_it(train, out, tmp_path):
    train(steps=1, lr=0)
    for name, factor in load_file(out / WEIGHTS).items():
        if "lora_A" in name:
            assert len(factor) == 16 and np.abs(factor).max() == pytest.approx(factor.shape[1] ** -0.5, rel=0.01)
        else:
            assert not factor.any()
    first = train(overwrite=True, rank=2)
    assert train(out=tmp_path / "next", adapter=out, steps=1).held_out_losses[0] == first.held_out_losses[4]


def small_adapter(path, model):
    path.mkdir()
    down, up = np.full((1, 256), 1 / 64, np.float32), np.zeros((256, 1), np.float32)
    write_adapter(path, {"layers.3.mlp.down_proj": Lora(np.hstack([down, -down]), up, 2.0)}, model)
    return path


def test_a_state_in_format_version_1_resumes(train, out, tmp_path, tiny_checkpoint):
    """The file is from the first two steps of `whole`, on another day and perhaps another processor."""
    start = small_adapter(tmp_path / "start", tiny_checkpoint)
    whole = train(out=tmp_path / "whole", adapter=start, device="reference")
    out.mkdir()
    shutil.copy(VERSION_1, out / STATE)
    seen = []
    resumed = train(resume=True, adapter=start, device="reference", watch=lambda it: seen.append(len(it.losses)))
    assert seen == [2, 3, 4] and resumed.losses == pytest.approx(whole.losses, rel=1e-3)
