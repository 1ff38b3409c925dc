"""Whole-model gradients on fixed samples, as the tests and scripts/train_parity.py compare them with torch's."""

from contextlib import closing
from pathlib import Path

import numpy as np

from deltaloom.formats.adapter import Lora, projections
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.plan.training import LoraShape
from deltaloom.train.learner import Learner, Sample
from deltaloom.train.optimizer import AdamW
from deltaloom.train.sizing import fit_training
from tests.conftest import TINY
from tests.models import seeded

RECORD = Path(__file__).parents[1] / "data" / "gradients.json"
RATE = 1e-3
MODELS = "tiny-hybrid", "qwen3_5_moe", "qwen3"


def _sample(random, length):
    return Sample(
        random.randint(seeded.VOCAB, size=length, dtype=np.int32), np.r_[False, random.rand(length - 1) < 0.9]
    )


_random = np.random.RandomState(0)
SAMPLES = [_sample(_random, length) for length in (171, 3, 66)]  # More scored tokens than one piece takes.
ROWS = sum(len(sample.tokens) for sample in SAMPLES)


def folder_of(model, scratch):
    return TINY if model == "tiny-hybrid" else seeded.write_folder(scratch / model, model)


def full_gradients(folder, device, passes=(SAMPLES,), **options):
    """Each sample's loss, and the gradient of their mean for every weight."""
    source, weight = open_checkpoint(folder), 1 / sum(sample.scored.sum() for sample in SAMPLES)
    fitted = fit_training(source.spec, source.tensors, {"device": device, **options}, rows=ROWS, loras=None)
    with closing(Learner(fitted, source.tensors, None)) as learner:
        losses = [loss for samples in passes for loss in learner.learn(samples, weight)]
        return losses, {name: gradient.array().copy() for name, gradient in learner.gradients().items()}


def seeded_adapter(source, rank=4, up_scale=0.0):
    random, adapter = np.random.RandomState(0), {}
    for name in projections(source.spec, source.tensors):
        width, depth = source.tensors[name].shape
        down, up = random.normal(0, depth**-0.5, (rank, depth)), random.normal(0, up_scale, (width, rank))
        adapter[name] = Lora(np.float32(down), np.float32(up), 2.0)
    return adapter


def lora_learner(source, adapter, rows, **options):
    loras = {name: LoraShape(len(lora.down), lora.scale) for name, lora in adapter.items()}
    return Learner(fit_training(source.spec, source.tensors, options, rows=rows, loras=loras), source.tensors, adapter)


def lora_steps():
    """Fifty steps over six samples."""
    random = np.random.RandomState(1)
    samples = [_sample(random, length) for length in (20, 31, 9, 14, 25, 17)]
    return [samples[step % 3 :: 3] for step in range(50)]


def lora_losses(source, device, steps):
    with closing(lora_learner(source, seeded_adapter(source), 64, device=device)) as learner:
        optimizer, losses = AdamW(learner, 0.01), []
        for samples in steps:
            scored = sum(int(sample.scored.sum()) for sample in samples)
            losses.append(sum(learner.learn(samples, 1 / scored)) / scored)
            optimizer.step(RATE, 1)
        return losses


def digest(gradient):
    """Its largest magnitude, and its length along a seeded direction."""
    direction = np.random.RandomState(0).standard_normal(gradient.size)
    return [float(np.abs(gradient).max()), float(gradient.ravel() @ direction / np.linalg.norm(direction))]
