"""Small models, each with a seeded adapter as PEFT saves it.

`scripts/peft_parity.py` records PEFT's config, tensor shapes and logits for them, and checks that `write_peft` gives
the tensors that PEFT saved.
"""

import json
import zlib
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
from safetensors.numpy import save_file

from deltaloom import LLM
from deltaloom.formats.adapter import Lora, projections
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.formats.locate import locate
from deltaloom.formats.tensor import Tensor
from tests.formats import files
from tests.models import seeded

RECORD = Path(__file__).parents[1] / "data" / "peft.json"
TOKENS = [token % files.VOCAB for token in seeded.TOKENS[:16]]
KEPT = np.s_[3::4, :256:32]  # The logits that are recorded.

_ATTENTION, _MLP = ["q_proj", "k_proj", "v_proj", "o_proj"], ["gate_proj", "up_proj", "down_proj"]
# In Qwen3-Next, PEFT takes a bare `gate_proj`, or a regular expression that finds one, to mean the routed experts too.
_NEXT = [*_ATTENTION, "in_proj_qkvz", "in_proj_ba", "out_proj", *(f"shared_expert.{name}" for name in _MLP)]
_ALL_BUT_EXPERTS = r".*\.(self_attn|linear_attn|shared_expert)\.\w*proj\w*"
SETTINGS = {  # For LoraConfig.
    "tiny-hybrid": {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"},
    "qwen3_5_moe": {
        "r": 3,
        "lora_alpha": 5,
        "target_modules": _ALL_BUT_EXPERTS,
        "rank_pattern": {"in_proj_z": 5, r"layers\.1\..*_proj": 2},
        "alpha_pattern": {"^model.layers.0.linear_attn.out_proj": 1.5, "[qv]_proj": 3, "[kq]_proj": 1},
    },
    "qwen3_next-yarn": {"r": 4, "lora_alpha": 3, "target_modules": _NEXT, "use_rslora": True},
    "llama": {"r": 2, "lora_alpha": 4, "target_modules": _ATTENTION + _MLP},
}


def write_model(parent, model):
    """Its safetensors folder and its GGUF file. Only tiny-hybrid's, which is the demo, is quantised."""
    folder, file = parent / model, parent / f"{model}.gguf"
    if model == "tiny-hybrid":
        return files.TINY, locate("demo")[1]
    if model == "llama":
        calm = {name: values / 8 if values.ndim > 1 else values for name, values in files.llama_weights().items()}
        return files.write_llama_folder(folder, tensors=calm), files.write_llama_gguf(file, source=calm)
    return seeded.write_folder(folder, model), seeded.write_converted(file, model)


def recorded(model):
    return json.loads(RECORD.read_text())[model]


def factor(name, shape):
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    return (0.3 * values / shape[-1] ** 0.5).astype(np.float32)


def peft_tensors(model):
    tensors = {}
    for module, (width, rank, depth) in recorded(model)["modules"].items():
        for letter, shape in ("A", (rank, depth)), ("B", (width, rank)):
            name = f"base_model.model.model.layers.{module}.lora_{letter}.weight"
            tensors[name] = factor(name, shape)
    return tensors


def write_peft(folder, model, config=None, tensors=None, metadata=None):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(files.changed(recorded(model)["config"], config)))
    save_file(files.changed(peft_tensors(model), tensors), folder / "adapter_model.safetensors", metadata)
    return folder


def random_adapter(source):
    """With ranks and scales that differ, also between the parts of a fused module."""
    adapter = {}
    for index, name in enumerate(projections(source.spec, source.tensors)):
        (width, depth), rank = source.tensors[name].shape, 2 + index % 3
        adapter[name] = Lora(factor(f"{name}.down", (rank, depth)), factor(name, (width, rank)), 1.1 + index % 2)
    return adapter


def logits(model, **options):
    with LLM(model, device="reference", slots=1, context=32, **options) as llm:
        return llm.logits(TOKENS)


def logits_with(model, changed):
    """With these tensors in place of the model's own, and no file between."""
    source = open_checkpoint(model)
    source = replace(source, tensors={**source.tensors, **changed})
    with mock.patch("deltaloom.llm.open_checkpoint", return_value=source):
        return logits(model)


def shaken(source):
    """Every weight, a little changed, as by a full fine-tune."""
    return {
        name: Tensor.of(name, tensor.array() * (1 + factor(name, (*tensor.shape, 1))[..., 0] / 3))
        for name, tensor in source.tensors.items()
        if name != "rope_frequencies"
    }
