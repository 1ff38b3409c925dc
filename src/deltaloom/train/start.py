"""What a run starts from, and how it knows that again."""

import json
import math
from dataclasses import asdict
from pathlib import Path

import numpy as np

from deltaloom.engine.fingerprint import hash_tensors
from deltaloom.errors import OptionError
from deltaloom.formats.adapter import Adapter, Lora, projections, read_adapter
from deltaloom.formats.checkpoint import ModelFiles
from deltaloom.formats.spec import ModelSpec
from deltaloom.formats.tensor import Tensor
from deltaloom.train.corpus import Corpus
from deltaloom.train.schedule import Draw, random
from deltaloom.train.settings import Settings
from deltaloom.train.state import Run

_DIFFERENCES = {
    "model": "the model's weights or rope settings are not",
    "data": "the data, through this tokenizer and chat template, is not",
    "adapter": "the adapter to start from is not",
}


def initial_adapter(source: ModelFiles, settings: Settings) -> Adapter | None:
    """None for full training. A new one changes nothing yet: as in PEFT, `down` is uniform and `up` is zero."""
    if settings.adapter:
        return read_adapter(Path(settings.adapter), source.spec, source.tensors)
    if not (settings.rank and settings.alpha):
        return None
    draws, adapter = random(settings.seed, Draw.ADAPTER), {}
    for name in projections(source.spec, source.tensors):
        width, depth = source.tensors[name].shape
        down = draws.uniform(-1, 1, (settings.rank, depth)) / math.sqrt(depth)
        up = np.zeros((width, settings.rank), np.float32)
        adapter[name] = Lora(down.astype(np.float32), up, settings.alpha / settings.rank)
    return adapter


def digests(source: ModelFiles, corpus: Corpus, adapter: Adapter | None) -> dict[str, str]:
    loras, names = sorted((adapter or {}).items()), sorted(source.tensors)
    factors = [Tensor.of(name, factor) for name, lora in loras for factor in (lora.down, lora.up)]
    return {
        "model": hash_tensors(names, [source.tensors[name] for name in names]),
        "data": corpus.digest(),
        "adapter": hash_tensors([(name, lora.scale) for name, lora in loras], factors),
    }


def config_of(spec: ModelSpec) -> dict[str, object]:
    """The spec as flat JSON, such as {"attention.heads": 8}. Some of it, like `norm_eps`, shows in no tensor."""
    config: dict[str, object] = {}
    for name, value in json.loads(json.dumps(asdict(spec))).items():
        config |= {f"{name}.{key}": each for key, each in value.items()} if isinstance(value, dict) else {name: value}
    return config


def check_same_start(now: Run, saved: Run) -> None:
    """A config's field that only one side has is passed over, so that a later release may add one."""
    for name, difference in _DIFFERENCES.items():
        if now.digests[name] != saved.digests[name]:
            raise OptionError(f"cannot resume: {difference} what the run began with")
    for name, value in now.config.items():
        if value != (before := saved.config.get(name, value)):
            raise OptionError(f"cannot resume: the model's config has changed: {name} is {value}, and was {before}")
