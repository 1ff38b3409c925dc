"""Adapters in a plan: what they compute, and that they leave each other and the base model alone."""

from contextlib import closing
from functools import cache

import numpy as np
import pytest

from deltaloom.backends.cpu import fusion as cpu
from deltaloom.backends.cpu.isa import host_isa
from deltaloom.backends.step import Chunk, Draw, run_step
from deltaloom.backends.vulkan import fusion as vulkan
from deltaloom.errors import PlanError
from deltaloom.formats.adapter import Lora, projections
from deltaloom.formats.tensor import Tensor
from deltaloom.models.decoder import build_plan
from deltaloom.plan.adapters import LORA_DOWN, adapter_tensors, with_adapters
from deltaloom.plan.arena import stages
from deltaloom.plan.inputs import Capacity
from tests.backends.harness import assert_same_bits, reference
from tests.backends.test_invariance import HYBRID, LLAMA, MOE, seeded_tensors

CAPACITY = Capacity(context=64, slots=3, pages=3, rows=100, outputs=100)
TOKENS = np.random.default_rng(0).integers(HYBRID.vocab, size=33).tolist()  # Thrice, they fill two blocks of rows.
tensors_of = cache(seeded_tensors)


def seeded_adapter(spec, tensors, rank, seed, every=1, strength=0.2):
    """On every so many projections. Its factors lie far outside F16's range, one on each side."""
    random, adapter = np.random.default_rng(seed), {}
    for name in projections(spec, tensors)[::every]:
        width, depth = tensors[name].shape
        down, up = (random.standard_normal(shape, np.float32) for shape in ((rank, depth), (width, rank)))
        adapter[name] = Lora(down * 1e6, up * 1e-9, 1e3 * strength / (rank * depth) ** 0.5)
    return adapter


def two_adapters(spec):
    return [seeded_adapter(spec, tensors_of(spec), 3, 1, every=2), seeded_adapter(spec, tensors_of(spec), 10, 2)]


def ranks_of(adapters):
    return [{name: len(lora.down) for name, lora in adapter.items()} for adapter in adapters]


def load(backend, spec, adapters, tensors=None, threads=2):
    tensors = tensors or tensors_of(spec)
    base, ranks = build_plan(spec, tensors, CAPACITY), ranks_of(adapters)
    return closing(backend(with_adapters(base, ranks), tensors | adapter_tensors(base, ranks, adapters), threads))


def logits(program, numbers, start=0, stop=None):
    """[sequences, rows, vocab] of one step, with a sequence for each adapter's number."""
    tokens = TOKENS[start:stop]
    batch = [Chunk(at, start, tokens, [at], [Draw()] * len(tokens), adapter=n) for at, n in enumerate(numbers)]
    return run_step(program, batch).logits.reshape(len(numbers), len(tokens), -1).copy()


@cache
def merged_logits(spec, number):
    tensors = dict(tensors_of(spec))
    for name, lora in [{}, *two_adapters(spec)][number].items():
        tensors[name] = Tensor.of(name, tensors[name].array() + lora.scale * lora.up @ lora.down)
    with load(reference, spec, [], tensors) as program:
        return logits(program, [0])[0]


def distance(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("spec", [LLAMA, MOE], ids=["llama", "experts"])
def test_an_adapter_gives_the_logits_of_its_merged_weights(spec):
    with load(reference, spec, two_adapters(spec)) as program:
        for number, actual in zip((1, 2), logits(program, [1, 2]), strict=True):
            assert distance(actual, merged_logits(spec, number)) < 2e-3 < 0.1 < distance(actual, merged_logits(spec, 0))


def test_a_row_has_the_same_bits_whatever_adapters_are_beside_it_or_loaded(any_backend):
    adapters = two_adapters(HYBRID)
    with load(any_backend, HYBRID, adapters, threads=5) as program:
        mixed = logits(program, [0, 1, 2])
        cuts = (0, 7), (7, 8), (8, 9), (9, 11)
        chunked = np.concatenate([logits(program, [2, 0, 1], *cut) for cut in cuts], axis=1)
    assert_same_bits(chunked, mixed[[2, 0, 1], :11])
    for number, actual in enumerate(mixed):
        errors = [distance(actual, merged_logits(HYBRID, each)) for each in range(3)]
        assert errors.pop(number) < 0.05 < 0.1 < min(errors)  # The products' inputs are int8.
    for loaded, expected in ([], mixed[0]), (adapters[1:], mixed[2]):
        with load(any_backend, HYBRID, loaded) as program:
            assert_same_bits(logits(program, [len(loaded)])[0], expected)


def test_a_batch_with_an_unknown_adapter_is_refused():
    with load(reference, LLAMA, two_adapters(LLAMA)) as program, pytest.raises(PlanError, match="an adapter out of"):
        logits(program, [3])


def test_adapters_add_no_stage_on_the_cpu_and_one_step_for_each_input_on_a_gpu():
    base = build_plan(HYBRID, tensors_of(HYBRID), CAPACITY)
    adapted = with_adapters(base, ranks_of(two_adapters(HYBRID)))
    assert len(stages(cpu.fuse(adapted, host_isa()))) == len(stages(cpu.fuse(base, host_isa())))
    inputs = sum(step.kernel is LORA_DOWN for step in adapted.steps)
    assert len(vulkan.fuse(adapted).steps) - len(vulkan.fuse(base).steps) == inputs == 4 * len(HYBRID.layers)
