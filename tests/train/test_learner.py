import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from deltaloom import LLM
from deltaloom.errors import OptionError, PlanError
from deltaloom.formats.adapter import projections, write_adapter
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.plan.buffers import Role
from deltaloom.plan.training import LoraShape
from deltaloom.train.learner import Learner, Sample
from deltaloom.train.optimizer import AdamW
from deltaloom.train.sizing import fit_training
from tests.backends.harness import assert_same_bits
from tests.conftest import TINY
from tests.formats.adapters import write_model
from tests.train import gradients
from tests.train.gradients import ROWS, SAMPLES, full_gradients, lora_learner, seeded_adapter

TORCH = json.loads(gradients.RECORD.read_text())


def fit(source, rows=ROWS, *, full=False, **options):
    loras = None if full else dict.fromkeys(projections(source.spec, source.tensors), LoraShape(4, 2.0))
    return fit_training(source.spec, source.tensors, options, rows=rows, loras=loras)


@pytest.mark.parametrize("model", gradients.MODELS)
@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_every_weights_gradient_is_torchs(model, device, tmp_path):
    losses, found = full_gradients(gradients.folder_of(model, tmp_path), device)
    expected = dict(TORCH[model])
    assert losses == pytest.approx(expected.pop("losses"), rel=1e-4)
    assert found.keys() == expected.keys()
    for name, digest in expected.items():
        assert gradients.digest(found[name]) == pytest.approx(digest, abs=1e-4 * digest[0]), name


def test_fifty_steps_of_lora_follow_pefts_loss(tiny_checkpoint):
    losses = gradients.lora_losses(tiny_checkpoint, "cpu", gradients.lora_steps())
    assert losses == pytest.approx(TORCH["lora"]["losses"], rel=2e-3)


@pytest.mark.parametrize("model", ["tiny-hybrid", "qwen3_5_moe"])
def test_samples_packed_together_have_the_losses_and_gradients_that_they_have_apart(model, tmp_path):
    folder = gradients.folder_of(model, tmp_path)
    losses, together = full_gradients(folder, "cpu")
    own_losses, apart = full_gradients(folder, "cpu", [[sample] for sample in SAMPLES])
    assert losses == own_losses
    for name, gradient in apart.items():
        np.testing.assert_allclose(together[name], gradient, rtol=0, atol=1e-4 * np.abs(gradient).max(), err_msg=name)


@pytest.mark.parametrize("from_gguf", [False, True])
def test_what_is_learnt_on_one_container_is_served_on_the_other_though_their_heads_lie_differently(tmp_path, from_gguf):
    models = write_model(tmp_path, "qwen3_5_moe")
    source, tokens = open_checkpoint(models[from_gguf]), SAMPLES[0].tokens[:16]
    assert source.spec.gdn.value_heads > source.spec.gdn.key_heads > 1
    assert source.spec.gdn.head_order == ("tiled" if from_gguf else "grouped")
    prefixes = [Sample(tokens[: last + 1], np.arange(last + 1) == last) for last in range(1, len(tokens))]
    adapter = {name: lora for name, lora in seeded_adapter(source).items() if "linear_attn" in name}
    with closing(lora_learner(source, adapter, ROWS)) as learner:
        before = learner.learn(prefixes, 1)
        AdamW(learner, 0).step(0.02, 1)
        after = learner.losses(prefixes)
        (folder := tmp_path / "adapter").mkdir()
        write_adapter(folder, learner.adapter(), source)
    with LLM(models[not from_gguf], adapter=folder, device="reference", slots=1, context=32) as llm:
        logits = llm.logits(tokens.tolist())[:-1]
    assert np.mean(after) < np.mean(before) - 1
    assert np.logaddexp.reduce(logits, 1) - logits[range(len(logits)), tokens[1:]] == pytest.approx(after, abs=5e-3)


@pytest.mark.parametrize(
    ("model", "layers", "rank", "matrices"),
    [
        ("qwen3_5_moe", 2, 1, ""),
        ("qwen3_5_moe", 2, 3, "1.mlp.down"),
        ("qwen3_5_moe", 2, 256, "in_proj_b"),
        ("qwen3", 1, 5, "k_proj"),
    ],
)
def test_awkward_sizes_give_the_references_gradients_whatever_earlier_passes_left(
    tmp_path, model, layers, rank, matrices
):
    source = open_checkpoint(gradients.folder_of(model, tmp_path))
    source = replace(source, spec=replace(source.spec, layers=source.spec.layers[:layers]))
    adapter = {name: lora for name, lora in seeded_adapter(source, rank, 0.02).items() if matrices in name}
    tokens, scored = SAMPLES[0].tokens, np.arange(ROWS) > 0
    one, two, odd, long = (Sample(tokens[:length], scored[:length]) for length in (1, 2, 13, 19))

    def learnt(learner):
        for samples in [one], [two], [replace(two, scored=np.zeros(2, bool)), one, odd]:
            learner.learn(samples, 1)
        return np.concatenate([gradient.array().ravel() for gradient in learner.gradients().values()])

    with (
        closing(lora_learner(source, adapter, 19, device="reference")) as reference,
        closing(lora_learner(source, adapter, 19)) as learner,
    ):
        expected, first = learnt(reference), learnt(learner)
        np.testing.assert_allclose(first, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
        learner.learn([long], np.nan)
        AdamW(learner, 0).step(1, 1)  # It only clears the gradient.
        assert_same_bits(learnt(learner), first)


def test_a_tight_budget_recomputes_layers_and_changes_no_bit():
    source = open_checkpoint("demo")
    adapter, results = seeded_adapter(source, up_scale=0.02), []
    roomy = fit(source, 2048, threads=2)
    for options in {"threads": 1}, {"threads": 2, "memory": roomy.memory.total_bytes - (24 << 20)}:
        with closing(lora_learner(source, adapter, 2048, **options)) as learner:
            learner.learn(SAMPLES, 1)
            results.append({name: gradient.array().copy() for name, gradient in learner.gradients().items()})
    tight = fit(source, 2048, **options)
    assert roomy.recomputed == 0 < tight.recomputed
    assert tight.memory.total_bytes <= options["memory"]
    assert tight.cost().matmul_ops > roomy.cost().matmul_ops
    for name, gradient in results[0].items():
        assert gradient.any()
        assert_same_bits(results[1][name], gradient, name)


def test_memory_holds_neither_every_tokens_logits_nor_every_tokens_state(tiny_checkpoint):
    plan = fit(tiny_checkpoint, 4096).plan
    transient = (each for each in plan.used.values() if each.role in (Role.ACTIVATION, Role.GRADIENT))
    widest = max(each.nbytes(plan.sizes) for each in transient) // (4 * 4096)
    assert widest == plan.sizes["conv_channels"]
    assert plan.buffers["logits"].extents(plan.sizes)[0] < 256
    assert not any(each.role is Role.STATE for each in plan.buffers.values())


def test_too_little_memory_is_refused_with_what_would_do(tiny_checkpoint):
    with pytest.raises(OptionError, match=r"4096 tokens at once needs .* --memory allows 100M; use shorter samples"):
        fit(tiny_checkpoint, 4096, memory=100 << 20)


def test_quantised_weights_cannot_all_be_trained():
    with pytest.raises(OptionError, match=r"--full needs float weights, and .* is Q8_0"):
        fit(open_checkpoint("demo"), full=True)


def test_scoring_leaves_the_gradients_alone(tiny_checkpoint):
    with closing(lora_learner(tiny_checkpoint, seeded_adapter(tiny_checkpoint), ROWS)) as learner:
        losses = learner.losses(SAMPLES)
        assert not any(gradient.array().any() for gradient in learner.gradients().values())
        assert learner.learn(SAMPLES, 1) == losses


@pytest.mark.parametrize(
    ("tokens", "scored"), [([], []), ([1] * 9, [0] * 9), ([1, 832], [0, 1]), ([-1, 1], [0, 1]), ([1, 1], [1, 1])]
)
def test_a_sample_that_a_kernel_would_read_astray_is_refused(tiny_checkpoint, tokens, scored):
    learner = lora_learner(tiny_checkpoint, seeded_adapter(tiny_checkpoint), 8)
    with closing(learner), pytest.raises(PlanError):
        learner.learn([Sample(np.int32(tokens), np.bool_(scored))], 1)


def test_the_optimisers_state_continues_a_run_bit_for_bit_and_no_rate_changes_sign():
    source = open_checkpoint(TINY)
    with (
        closing(Learner(fitted := fit(source, full=True), source.tensors, None)) as first,
        closing(Learner(fitted, source.tensors, None)) as second,
    ):
        optimizers = AdamW(first, 0.1), AdamW(second, 0.1)
        first.learn(SAMPLES[1:], 1)
        optimizers[0].step(1e-3, 1)
        optimizers[1].restore(optimizers[0].state(), optimizers[0].steps)
        for learner, optimizer in zip((first, second), optimizers, strict=True):
            learner.learn(SAMPLES[1:], 1)
            optimizer.step(10, 1)
        for name, tensor in first.tensors().items():
            assert_same_bits(second.tensors()[name].array(), tensor.array(), name)
            assert not np.array_equal(tensor.array(), source.tensors[name].array())
            assert "decay_rate" not in name or (tensor.array() < 0).all()


def test_a_gradient_that_is_not_finite_changes_no_weight(tiny_checkpoint):
    adapter = seeded_adapter(tiny_checkpoint, up_scale=0.02)
    with closing(lora_learner(tiny_checkpoint, adapter, ROWS)) as learner:
        learner.learn(SAMPLES[1:], np.inf)
        assert not np.isfinite((optimizer := AdamW(learner, 0.1)).step(1, 1))
        assert optimizer.steps == 0
        for name, lora in learner.adapter().items():
            assert_same_bits(np.hstack([lora.down, lora.up.T]), np.hstack([adapter[name].down, adapter[name].up.T]))
