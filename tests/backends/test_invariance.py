"""Same answer, always: a sequence's logits have the same bits however its steps are arranged."""

from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, pairwise

import numpy as np
import pytest

from deltaloom.backends.step import Chunk, Draw, run_step
from deltaloom.formats import dtypes
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.formats.spec import AttentionSpec, GdnSpec, ModelSpec, MoeSpec
from deltaloom.formats.tensor import Tensor
from deltaloom.models.decoder import build_plan
from deltaloom.plan.buffers import Role
from deltaloom.plan.inputs import PAGE_TOKENS, Capacity, Extent
from tests.backends.cases import encoded
from tests.backends.harness import BACKENDS, assert_same_bits, fetch, fill, on_vulkan, reference
from tests.conftest import TINY

LENGTH = 270  # Past the edge of attention's first segment.
GPU_LENGTH = 78  # There a segment is one page.
CAPACITY = Capacity(context=320, slots=3, pages=15, rows=320, outputs=320)
PAGES = range(5)

HYBRID = ModelSpec(
    architecture="qwen35",
    vocab=301,
    hidden=256,
    intermediate=1280,
    layers=("gdn", "attention"),
    attention=AttentionSpec(heads=8, kv_heads=1, head_dim=32, rotary_dim=8, normed=True, gated=True),
    gdn=GdnSpec(key_heads=2, value_heads=8, key_dim=48, value_dim=32, conv_taps=4, head_order="tiled"),
    norm_eps=1e-6,
    tied_head=True,
    max_context=320,
)
LLAMA = replace(
    HYBRID,
    architecture="llama",
    intermediate=256,
    layers=("attention", "attention"),
    attention=AttentionSpec(heads=9, kv_heads=3, head_dim=64, rotary_dim=64, normed=False, gated=False),
    gdn=None,
    tied_head=False,
)
MOE = replace(HYBRID, intermediate=96, moe=MoeSpec(experts=7, active=3, intermediate=64))


def seeded_tensors(spec):
    """Matrices take the K-quants in turn, and Q5_0 where their rows are too short, as in real files."""
    random, hidden, heads = np.random.default_rng(0), spec.hidden, spec.attention
    queries, kv = heads.heads * heads.head_dim, heads.kv_heads * heads.head_dim
    layer = {
        **dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (hidden,)),
        **dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (spec.intermediate, hidden)),
        "mlp.down_proj": (hidden, spec.intermediate),
        **dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], (heads.head_dim,)),
        **dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (kv, hidden)),
        "self_attn.q_proj": (queries * (1 + heads.gated), hidden),
        "self_attn.o_proj": (hidden, queries),
    }
    if gdn := spec.gdn:
        values = gdn.value_heads * gdn.value_dim
        channels = 2 * gdn.key_heads * gdn.key_dim + values
        layer |= {
            **dict.fromkeys(["linear_attn.in_proj_a", "linear_attn.in_proj_b"], (gdn.value_heads, hidden)),
            **dict.fromkeys(["linear_attn.decay_rate", "linear_attn.dt_bias"], (gdn.value_heads,)),
            "linear_attn.in_proj_qkv": (channels, hidden),
            "linear_attn.in_proj_z": (values, hidden),
            "linear_attn.conv1d": (channels, gdn.conv_taps),
            "linear_attn.norm": (gdn.value_dim,),
            "linear_attn.out_proj": (hidden, values),
        }
    if moe := spec.moe:
        layer |= {
            **dict.fromkeys(["mlp.experts.gate_proj", "mlp.experts.up_proj"], (moe.experts * moe.intermediate, hidden)),
            "mlp.experts.down_proj": (moe.experts * hidden, moe.intermediate),
            "mlp.router": (moe.experts, hidden),
            "mlp.shared_gate": (1, hidden),
        }
    layers = len(spec.layers) + spec.mtp
    shapes = {f"layers.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    if spec.mtp:
        shapes |= {f"layers.{layers - 1}.mtp.{name}norm": (hidden,) for name in ("embedding_", "hidden_", "")}
        shapes[f"layers.{layers - 1}.mtp.fc"] = hidden, 2 * hidden
    shapes |= dict.fromkeys(["embed_tokens", "lm_head"], (spec.vocab, hidden)) | {"norm": (hidden,)}
    tensors = {"rope_frequencies": Tensor.of("rope", np.geomspace(1, 1e-4, heads.rotary_dim // 2))}
    for index, (name, shape) in enumerate(shapes.items()):
        values = random.standard_normal(shape, np.float32) * np.float32(shape[-1] ** -0.5)
        if name.endswith(("router", "shared_gate")):
            tensors[name] = Tensor.of(name, values)
        elif len(shape) == 2 and not name.endswith("conv1d"):
            dtype = dtypes.Q5_0 if shape[1] % 256 else (dtypes.Q4_K, dtypes.Q5_K, dtypes.Q6_K)[index % 3]
            tensors[name] = encoded(values, dtype)
        else:
            tensors[name] = Tensor.of(name, -0.1 * np.abs(values) if name.endswith("rate") else 1 + values)
    return tensors


@dataclass(frozen=True, eq=False)
class Model:
    spec: ModelSpec
    tensors: dict[str, Tensor]
    kv: str
    length: int = LENGTH

    def load(self, backend, threads=2):
        """Its states start as NaN or as the extreme code, as after the worst earlier use."""
        program = backend(build_plan(self.spec, self.tensors, CAPACITY, self.kv), self.tensors, threads)
        for name, buffer in program.plan.used.items():
            if buffer.role is Role.STATE:
                fill(program, name, -128 if buffer.dtype == dtypes.I8 else np.nan)
        return closing(program)

    def prompt(self, seed=0):
        return np.random.default_rng(seed).integers(self.spec.vocab, size=self.length).tolist()


MODELS = [
    *((name, "f16") for name in ("tiny-hybrid", "demo", "k-quant-hybrid", "k-quant-llama", "k-quant-moe")),
    *((name, "q8") for name in ("tiny-hybrid", "k-quant-llama")),
]


def length_for(backend):
    return GPU_LENGTH if backend is on_vulkan else LENGTH


@pytest.fixture(scope="module", params=MODELS, ids="-".join)
def model(request, backend):
    name, kv = request.param
    if spec := {"k-quant-hybrid": HYBRID, "k-quant-llama": LLAMA, "k-quant-moe": MOE}.get(name):
        return Model(spec, seeded_tensors(spec), kv, length_for(backend))
    checkpoint = open_checkpoint(TINY if name == "tiny-hybrid" else "demo")
    return Model(checkpoint.spec, checkpoint.tensors, kv, length_for(backend))


def chunks(prompt, sizes, slot=0, pages=PAGES):
    """Chunks of the given sizes, as far as they fit, and then the rest, with an output for every row."""
    edges = sorted({min(edge, len(prompt)) for edge in (0, *accumulate(sizes), len(prompt))})
    return [Chunk(slot, start, prompt[start:end], pages, [Draw()] * (end - start)) for start, end in pairwise(edges)]


def logits(program, sequence):
    return np.concatenate([run_step(program, [chunk]).logits.copy() for chunk in sequence])


@cache
def in_one_chunk(model, backend):
    with model.load(backend, 1) as program:
        result = logits(program, chunks(model.prompt(), []))
    assert np.isfinite(result).all()
    return result


def test_a_whole_model_is_close_to_the_reference(model, backend):
    expected = in_one_chunk(model, reference)
    errors = np.linalg.norm(in_one_chunk(model, backend) - expected, axis=1)
    if model.spec.moe:  # Where two scores all but tie, rounding may send a row to the other expert.
        errors = errors.clip(max=np.quantile(errors, 0.9))
    error = np.linalg.norm(errors) / np.linalg.norm(expected)
    assert error < (1e-3 if model.tensors["embed_tokens"].dtype in dtypes.FLOAT_TYPES else 0.04)


def test_q8_kv_changes_the_logits_but_little(backend, tiny_checkpoint):
    model = Model(tiny_checkpoint.spec, tiny_checkpoint.tensors, "f16", length_for(backend))
    f16, q8 = in_one_chunk(model, backend), in_one_chunk(replace(model, kv="q8"), backend)
    assert 0 < np.linalg.norm(q8 - f16) / np.linalg.norm(f16) < 0.005


@pytest.mark.parametrize(("kv", "head_bytes"), [("f16", 2 * 64), ("q8", 64 + 2 * 2)])
def test_a_token_costs_the_same_bytes_of_kv_to_keep_and_to_attend_to(any_backend, kv, head_bytes):
    with Model(LLAMA, seeded_tensors(LLAMA), kv).load(any_backend) as program:
        plan = program.plan
        kept = sum(fetch(program, name)[0].nbytes for name, buffer in plan.used.items() if buffer.role is Role.STATE)
    short, long = (plan.cost(Extent(1, 1, 1, length, length)).memory_read_bytes for length in (1, 2))
    assert kept / PAGE_TOKENS == long - short == 2 * 2 * 3 * head_bytes


@pytest.mark.parametrize(
    "sizes",
    [[1] * LENGTH, [63, 1, 1, 190, 1, 1], [64, 64, 128], range(1, 15), [58, 13, 179, 13]],
    ids=["token by token", "around edges", "on edges", "every tile", "across edges"],
)
def test_any_split_of_a_prompt_gives_the_same_bits(model, backend, sizes):
    with model.load(backend) as program:
        assert_same_bits(logits(program, chunks(model.prompt(), sizes)), in_one_chunk(model, backend))


@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.parametrize("backend", [name for name in BACKENDS if name.startswith("cpu")], indirect=True)
def test_any_number_of_threads_gives_the_same_bits(model, backend, threads):
    with model.load(backend, threads) as program:
        assert_same_bits(logits(program, chunks(model.prompt(), [])), in_one_chunk(model, backend))


def test_rows_without_an_output_change_no_bit_of_the_last(model, backend):
    first, second = chunks(model.prompt(), [model.length * 3 // 4])
    with model.load(backend) as program:
        last = logits(program, [replace(first, draws=[]), replace(second, draws=[Draw()])])
    assert_same_bits(last, in_one_chunk(model, backend)[-1:])


def test_other_sequences_and_any_slot_and_pages_change_no_bit(model, backend):
    random = np.random.default_rng(0)
    pages = random.permutation(CAPACITY.pages).reshape(3, -1).tolist()
    ours = chunks(model.prompt(), [1, 5, 70, 1, 1, 175, 1], 2, pages[0])
    decoding = chunks(model.prompt(1), [30, *[1] * 7], 0, pages[1])
    prefilling = chunks(model.prompt(2), [3, 1, 17, 2, 9, 40, 1, 64], 1, pages[2])
    results = []
    with model.load(backend) as program:
        logits(program, chunks(model.prompt(3)[:70], [], 2, pages[0][::-1]))  # The slot's last owner.
        for step, chunk in enumerate(ours):
            batch = [decoding[step], prefilling[step]]
            batch.insert(step % 3, chunk)
            first = sum(len(other.draws) for other in batch[: step % 3])
            results.append(run_step(program, batch).logits[first : first + len(chunk.draws)].copy())
    assert_same_bits(np.concatenate(results), in_one_chunk(model, backend))
