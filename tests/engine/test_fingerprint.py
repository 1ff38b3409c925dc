from dataclasses import replace

import numpy as np
import pytest

from deltaloom.engine import fingerprint as module
from deltaloom.engine.fingerprint import fingerprint
from deltaloom.formats.tensor import Tensor
from deltaloom.models.decoder import build_plan
from deltaloom.plan.inputs import Capacity

SMALL = Capacity(64, 1, 1)


def of(model, capacity=SMALL, kv="f16", numerics="cpu 1"):
    return fingerprint(model.spec, model.tensors, build_plan(model.spec, model.tensors, capacity, kv), numerics)


def test_it_ignores_the_capacity_the_threads_and_the_order_of_tensors(tiny_checkpoint, monkeypatch):
    expected = of(tiny_checkpoint)
    monkeypatch.setattr(module, "MOST_THREADS", 1)
    monkeypatch.setattr(module, "READ_BYTES", 5000)
    reordered = replace(tiny_checkpoint, tensors=dict(reversed(list(tiny_checkpoint.tensors.items()))))
    assert of(reordered, Capacity(4096, 4, 99, snapshots=3)) == expected


def test_an_mtp_head_counts_only_where_it_is_used(tiny_checkpoint):
    trunk = {name: tensor for name, tensor in tiny_checkpoint.tensors.items() if not name.startswith("layers.4.")}
    headless = replace(tiny_checkpoint, spec=replace(tiny_checkpoint.spec, mtp=False), tensors=trunk)
    assert of(headless) == of(tiny_checkpoint) != of(tiny_checkpoint, replace(SMALL, depth=1, shortlist=8))


def test_it_covers_the_spec_the_layout_and_the_numerics(tiny_checkpoint):
    other_spec = replace(tiny_checkpoint, spec=replace(tiny_checkpoint.spec, norm_eps=1e-5))
    prints = of(tiny_checkpoint), of(other_spec), of(tiny_checkpoint, kv="q8"), of(tiny_checkpoint, numerics="cpu 2")
    assert len(set(prints)) == 4


def test_it_covers_every_row_of_the_weights(tiny_checkpoint, monkeypatch):
    monkeypatch.setattr(module, "SHARE_BYTES", 5 * 12)
    monkeypatch.setattr(module, "READ_BYTES", 2 * 12)
    plan = build_plan(tiny_checkpoint.spec, tiny_checkpoint.tensors, SMALL)
    variants = [np.zeros((13, 3)), *np.eye(39).reshape(39, 13, 3)]
    small = dict.fromkeys(tiny_checkpoint.tensors, Tensor.of("w", variants[0]))
    prints = {fingerprint(tiny_checkpoint.spec, small | {"norm": Tensor.of("w", x)}, plan, "") for x in variants}
    assert len(prints) == len(variants)


@pytest.mark.parametrize("name", ["embed_tokens", "layers.2.linear_attn.dt_bias", "rope_frequencies"])
def test_it_covers_each_kind_of_tensor(tiny_checkpoint, name):
    tensor = tiny_checkpoint.tensors[name]
    changed = replace(tensor, read=lambda start, stop: tensor.read(start, stop) ^ 1)
    assert of(replace(tiny_checkpoint, tensors={**tiny_checkpoint.tensors, name: changed})) != of(tiny_checkpoint)
