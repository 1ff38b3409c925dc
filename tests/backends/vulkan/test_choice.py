"""Which device a model gets, and what is said when the GPU will not do."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from deltaloom import LLM, DeviceError, OptionError, machine
from deltaloom.backends.auto import has_real_gpu
from deltaloom.backends.backend import Card
from deltaloom.backends.vulkan import selftest, shaders
from deltaloom.backends.vulkan.backend import BACKEND
from deltaloom.backends.vulkan.choice import best_adapter, is_software
from deltaloom.backends.vulkan.device import default_gpu
from deltaloom.backends.vulkan.program import VulkanProgram
from deltaloom.engine import sizing
from deltaloom.engine.sizing import CARD_RESERVE_BYTES, SAFE_SHARE, fit
from deltaloom.report.plan import report_plan
from deltaloom.report.text import plan_text
from tests.conftest import TINY

MIB = 1 << 20


@pytest.fixture
def with_card(monkeypatch, tiny_checkpoint):
    """Fits the model to a machine with a real card that has this much to spare."""

    def fitted(spare, discrete=True, **options):
        monkeypatch.setattr(sizing, "has_real_gpu", lambda: True)
        monkeypatch.setattr(BACKEND, "open_card", lambda insist: Card("a card", CARD_RESERVE_BYTES + spare, discrete))
        return fit(tiny_checkpoint.spec, tiny_checkpoint.tensors, options, available=64 << 30)

    return fitted


def refusal(prelude="", **environment):
    script = f"{prelude}\nfrom deltaloom.cli.main import main; main()"
    command = [sys.executable, "-c", script, "run", "demo", "Hi", "--device", "vulkan"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=60)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    return done.stderr


def test_without_wgpu_or_a_driver_the_error_says_what_to_install():
    assert 'pip install ".[gpu]"' in refusal("import sys; sys.modules['wgpu'] = None")
    assert "install its Vulkan driver" in refusal(VK_ICD_FILENAMES=os.devnull, VK_DRIVER_FILES=os.devnull)


@pytest.mark.parametrize(
    "spoil", ["wgpu.version_info = 0, 19", "sys.modules['wgpu.backends.wgpu_native.extras'] = None"]
)
def test_with_an_old_or_broken_wgpu_auto_takes_the_cpu(spoil):
    auto = "from deltaloom.backends import auto; auto.may_have_gpu = lambda: True; assert not auto.has_real_gpu()"
    assert 'pip install ".[gpu]"' in refusal(f"import sys, wgpu; {spoil}; {auto}")


def test_auto_never_takes_a_software_driver(monkeypatch):
    monkeypatch.setattr(machine, "GPU_FILES", ["null"])
    assert has_real_gpu() != is_software(best_adapter())


def test_auto_imports_no_gpu_library_on_a_machine_without_a_gpus_device_file():
    script = "import deltaloom.backends.auto as auto, deltaloom.machine as on; on.GPU_FILES = (); auto.has_real_gpu()"
    imports = subprocess.run([sys.executable, "-X", "importtime", "-c", script], capture_output=True, check=True).stderr
    assert b"deltaloom.backends.auto" in imports and b"wgpu" not in imports


def test_auto_takes_a_card_and_fits_the_defaults_to_it(with_card):
    fitted = with_card(300 * MIB)
    assert fitted.device == "vulkan"
    assert 200 * MIB < fitted.memory.card_bytes == fitted.memory.gpu_bytes <= SAFE_SHARE * 300 * MIB
    assert fitted.memory.total_bytes == sum(fitted.memory.parts.values())


def test_a_model_too_large_for_the_card_is_refused_or_goes_to_the_cpu(with_card, caplog):
    with pytest.raises(OptionError, match=r"needs \d+M of GPU memory, but the card has 5M to spare"):
        with_card(5 * MIB, device="vulkan")
    with pytest.raises(OptionError, match=r"of GPU memory with --context 32768.*would fit with --context \d+"):
        with_card(60 * MIB, device="vulkan", context=32768)
    assert with_card(5 * MIB).device == "cpu"
    assert "using the CPU, since the model needs" in caplog.text


def test_an_integrated_gpu_is_held_to_its_budget_and_to_the_machines_memory(with_card):
    memory = with_card(300 * MIB, discrete=False).memory
    assert 200 * MIB < memory.gpu_bytes <= SAFE_SHARE * 300 * MIB
    assert memory.total_bytes == sum(memory.parts.values()) + memory.gpu_bytes
    assert with_card(5 * MIB, discrete=False).device == "cpu"


def test_a_model_that_fails_to_load_on_the_gpu_is_refused_or_goes_to_the_cpu(monkeypatch, with_card, caplog):
    def refuse(*_):
        raise DeviceError("a shader did not compile")

    assert with_card(300 * MIB).device == "vulkan"
    monkeypatch.setattr(shaders, "bind", refuse)
    with pytest.raises(DeviceError, match="did not compile"):
        LLM("demo", device="vulkan", context=128)
    with LLM("demo", context=128) as llm:
        assert len(llm.generate("Once", max_tokens=2, ignore_eos=True).token_ids) == 2
    assert "using the CPU, since a shader did not compile" in caplog.text


def test_the_preflight_shows_gpu_memory_apart():
    report = report_plan("demo", {"device": "vulkan", "context": 128})
    memory = report.as_dict()["memory"]
    assert memory["gpu_bytes"] == sum(memory["gpu"].values()) > memory["gpu"]["weights"] > 0
    assert "weights" not in memory["allocations"]
    assert default_gpu().name in plan_text(report)


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda logits: logits * 1.1, "inaccurate"),
        (lambda logits: logits if len(logits) > 832 else np.nextafter(logits, np.inf), "how a prompt is split"),
    ],
    ids=["wrong", "one bit off for single rows"],
)
def test_a_gpu_that_fails_its_self_test_is_not_used(monkeypatch, tmp_path, caplog, tiny_checkpoint, spoil, fault):
    read = VulkanProgram.read
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(VulkanProgram, "read", lambda program, span: spoil(read(program, span)))
    monkeypatch.setattr(sizing, "has_real_gpu", lambda: True)
    assert fit(tiny_checkpoint.spec, tiny_checkpoint.tensors, {}).device == "cpu"
    assert "failed its self-test" in caplog.text and fault in caplog.text
    assert not list(tmp_path.rglob("gpu-*"))


def test_after_a_crash_in_the_self_test_auto_takes_the_cpu_until_it_passes(
    monkeypatch, tmp_path, caplog, tiny_checkpoint
):
    def device(**options):
        return fit(tiny_checkpoint.spec, tiny_checkpoint.tensors, {"context": 128, **options}).device

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    crash = "selftest._model_fault = lambda _: os._exit(9); backend.BACKEND.open_card(insist=False)"
    script = f"import os; from deltaloom.backends.vulkan import backend, selftest; {crash}"
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 9
    monkeypatch.setattr(sizing, "has_real_gpu", lambda: True)
    for part in "_model_fault", "_size_fault":
        monkeypatch.setattr(selftest, part, lambda _: None)
    assert [device(), device(device="vulkan"), device()] == ["cpu", "vulkan", "vulkan"]
    assert "did not end; --device vulkan tries it again" in caplog.text


def test_a_pass_is_remembered_until_the_driver_changes(monkeypatch):
    selftest.require_sound(gpu := default_gpu())
    monkeypatch.setattr(selftest, "_model_fault", lambda _: "it was tested again")
    selftest.require_sound(gpu)
    monkeypatch.setattr(gpu, "identity", "a newer driver")
    with pytest.raises(DeviceError, match="tested again"):
        selftest.require_sound(gpu)


def test_a_head_that_the_shaders_cannot_hold_is_refused_before_loading(tmp_path):
    config = json.loads((TINY / "config.json").read_text()) | {"head_dim": 512}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(DeviceError, match="head dimension that is a multiple of 32 up to 256, not 512"):
        report_plan(str(tmp_path / "config.json"), {"device": "vulkan"})
