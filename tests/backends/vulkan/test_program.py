"""What a GPU program asks of wgpu, and that it gives the same on devices unlike this one."""

import ctypes
import json
import platform
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace
from weakref import WeakSet

import numpy as np
import pytest
from wgpu.backends import wgpu_native

from deltaloom import LLM, DeviceError
from deltaloom.backends.program import Span
from deltaloom.backends.step import Carry, Chunk, Draw, run_step, write_batch
from deltaloom.backends.tally import ROUND_ROWS, HostTally
from deltaloom.backends.vulkan import heaps, selftest, shaders
from deltaloom.backends.vulkan.choice import best_adapter
from deltaloom.backends.vulkan.device import STAGING_BYTES, Gpu, _possible, default_gpu
from deltaloom.backends.vulkan.program import VulkanProgram
from deltaloom.backends.vulkan.tuning import HARDWARE
from deltaloom.engine import sizing
from deltaloom.engine.drafting.shortlist import Shortlist
from deltaloom.engine.sizing import fit
from deltaloom.engine.stepper import Stepper
from deltaloom.formats.bare_config import read_bare_config
from deltaloom.models.decoder import build_plan
from deltaloom.plan import kernels as op
from deltaloom.plan.inputs import Capacity
from tests.backends.harness import Net, assert_same_bits, fetch, fill, on_vulkan, single_chunks
from tests.backends.test_invariance import MOE, seeded_tensors
from tests.backends.test_kernels import assert_matches_the_reference
from tests.conftest import TINY

FLUSHED = "\nfn flushed(bits: u32) -> vec2f { return unpack2x16float(select(bits, 0u, (bits & 0x7c00u) == 0u)); }"
WATCHED = {
    "dispatches": (wgpu_native.GPUComputePassEncoder, "dispatch_workgroups", lambda *_: 1),
    "submissions": (wgpu_native.GPUQueue, "submit", lambda *_: 1),
    "created bytes": (wgpu_native.GPUDevice, "_create_buffer", lambda _, label, size, *rest: size),
    "mapped bytes": (wgpu_native.GPUBuffer, "map_async", lambda _, mode, offset, size: size),
}


@pytest.fixture
def calls(monkeypatch):
    """Counts at wgpu's own door, so that nothing can go round it."""
    counts = Counter()
    default_gpu()

    def watch(name, owner, method, amount):
        def counted(*arguments, **named):
            counts[name] += amount(*arguments, **named)
            return original(*arguments, **named)

        original = getattr(owner, method)
        monkeypatch.setattr(owner, method, counted)

    for name, how in WATCHED.items():
        watch(name, *how)
    return counts


@pytest.fixture
def own_gpu(monkeypatch):
    """One that a test may break."""
    selftest.require_sound(default_gpu())
    gpu = Gpu(best_adapter())
    monkeypatch.setattr("deltaloom.backends.vulkan.backend.default_gpu", lambda: gpu)
    return gpu


def on(gpu):
    return lambda plan, tensors, threads=1: VulkanProgram(plan, tensors, gpu)


@pytest.mark.parametrize("sequences", [1, 3])
def test_a_decode_step_is_few_dispatches_one_submission_and_a_few_bytes_back(calls, sequences):
    options = {"temperature": 0.8, "top_k": 20, "presence_penalty": 0.5, "ignore_eos": True}
    steps, run = [], VulkanProgram.run

    def noted(program, extent):
        steps.append((extent, calls.copy()))
        run(program, extent)

    with (
        pytest.MonkeyPatch.context() as patch,
        LLM("demo", device="vulkan", context=128, slots=3, draft="off") as llm,
        ThreadPoolExecutor(sequences) as pool,
    ):
        patch.setattr(VulkanProgram, "run", noted)
        list(pool.map(lambda token: llm.generate([token] * 3, max_tokens=16, **options), range(sequences)))
    # From the start of a step to that of the next, with all that the engine does between them.
    decoding = [
        after - before
        for (last, _), (extent, before), (following, after) in zip(steps, steps[1:], steps[2:], strict=False)
        if last.rows == extent.rows == following.rows == extent.sequences == sequences
    ]
    assert len(decoding) > 4
    for step in decoding[1:]:
        assert 0 < step.pop("dispatches") <= 8 * 4
        assert step == {"submissions": 1, "mapped bytes": 4 + 8 * sequences}


@pytest.mark.parametrize("drafting", [{}, {"draft": 3, "drafter": "mtp"}], ids=str)
def test_with_drafting_the_shortlist_learns_and_no_step_reads_a_row_of_logits(monkeypatch, calls, drafting):
    read_back, rounds, step, end_round = [], [], Stepper.step, Shortlist._end_round

    def noted(*arguments):
        calls.clear()
        step(*arguments)
        read_back.append(calls["mapped bytes"])

    monkeypatch.setattr(sizing, "shortlist_size", lambda vocab: 64)  # So that it misses.
    monkeypatch.setattr(Stepper, "step", noted)
    monkeypatch.setattr(Shortlist, "_end_round", lambda *arguments: rounds.append(end_round(*arguments)))
    with LLM("demo", device="vulkan", context=128, slots=1, **drafting) as llm:
        reply = llm.generate("Once upon a time", max_tokens=48, temperature=0.8, top_k=20, seed=0, ignore_eos=True)
    assert reply.usage.drafted_tokens and rounds
    assert max(read_back) < 400 < 4 * llm.vocab


def test_a_tally_of_a_large_vocabulary_finds_the_hosts_leaders_in_under_4_kb_a_step(calls):
    vocab, count, rows = 70_001, 9000, ROUND_ROWS // 4
    net = Net(single_chunks(rows), vocab)
    net(op.SIGMOID, "logits", x=net.input(vocab))
    logits, found, expected = np.empty((rows + 1, vocab), np.float32), [], []
    host = HostTally(logits.__getitem__, vocab, count)
    with closing(net.load(on_vulkan)) as program:
        tally = program.tally(count)
        for step in range(12):
            logits[:] = 3 + net.normal(*logits.shape)
            fill(program, "logits", logits)
            for each, leaders in (host, expected), (tally, found):
                each.add(range(1, 1 + rows * (step < 8)))
                leaders.append(each.leaders())
            calls.clear()
            program.run(write_batch(program, net.batches[0]))
            assert calls["submissions"] == 1 and calls["mapped bytes"] < 4000 and not calls["created bytes"]
    found, expected = ([each for each in leaders if each is not None] for leaders in (found, expected))
    assert [leaders.sum() for leaders in found] == [count] * 2
    assert np.count_nonzero(np.not_equal(found, expected)) <= 4  # Rounding may swap the last places.


def test_a_tally_fills_the_places_that_tie():
    net = Net(single_chunks(ROUND_ROWS), 100)
    net(op.SIGMOID, "logits", x=net.input(100))
    with closing(net.load(on_vulkan)) as program:
        tally = program.tally(5)
        fill(program, "logits", np.arange(100) >= 98)
        tally.add(range(ROUND_ROWS))
        assert tally.leaders() is None
        program.run(write_batch(program, net.batches[0]))
        assert np.flatnonzero(tally.leaders()).tolist() == [0, 1, 2, 98, 99]


def test_a_verify_with_the_mtp_head_keeps_to_eight_dispatches_a_layer_at_a_real_depth(calls, tmp_path):
    config = json.loads((TINY / "config.json").read_text())
    deeper = {"num_hidden_layers": 24, "layer_types": config["layer_types"] * 6}
    (tmp_path / "config.json").write_text(json.dumps(config | deeper))
    spec, tensors = read_bare_config(tmp_path / "config.json")
    plan = build_plan(spec, tensors, Capacity(context=64, slots=1, pages=1, depth=3, shortlist=64))
    with closing(VulkanProgram(plan, tensors, default_gpu())) as program:
        for _ in range(2):  # The first also encodes the second.
            calls.clear()
            run_step(program, [Chunk(0, 1, [1, 2], [0], [Draw()] * 2, Carry(tentative=True))])
    assert 6 * 24 < calls["dispatches"] <= 8 * 24


def test_experts_add_six_dispatches_to_a_layer_and_nothing_else(calls):
    steps = []
    for spec in replace(MOE, moe=None), MOE:
        tensors = seeded_tensors(spec)
        with closing(VulkanProgram(build_plan(spec, tensors, Capacity(64, 1, 1)), tensors, default_gpu())) as program:
            for _ in range(2):  # The first also encodes the second.
                calls.clear()
                run_step(program, [Chunk(0, 0, [1], [0], [Draw()])])
        steps.append(calls.copy())
    assert steps[1] - steps[0] == {"dispatches": 6 * len(MOE.layers)}


def test_experts_match_the_reference_in_the_tiles_of_real_gpus():
    outermost = replace(HARDWARE, tiles=(HARDWARE.tiles[0], HARDWARE.tiles[-1]))
    assert_matches_the_reference(on(Gpu(best_adapter(), outermost)), "gated_experts-Q4_K-Q6_K")


def test_a_fork_copies_its_state_on_the_device(calls):
    with LLM("demo", device="vulkan", context=128, slots=1, draft="off") as llm:
        llm.generate(range(70), max_tokens=1)
        calls.clear()
        assert llm.generate([*range(70), 5], max_tokens=1).usage.cached_tokens >= 64
    assert calls["mapped bytes"] < 100


@pytest.mark.parametrize("options", [{"slots": 1, "snapshots": 0}, {"slots": 3, "quant": "q4", "kv": "q8"}], ids=str)
def test_the_gpu_allocates_exactly_what_is_planned(calls, options):
    spec, tensors = read_bare_config(TINY / "config.json", options.get("quant"))
    fitted = fit(spec, tensors, {"device": "vulkan", "context": 100, **options})
    calls.clear()
    VulkanProgram(build_plan(spec, tensors, fitted.capacity, options.get("kv", "f16")), tensors, default_gpu()).close()
    assert calls["created bytes"] + 2 * STAGING_BYTES == fitted.memory.gpu_bytes


def test_buffers_split_at_the_binding_limit_give_the_same_bits(tiny_checkpoint):
    tensors, results = tiny_checkpoint.tensors, []
    plan = build_plan(tiny_checkpoint.spec, tensors, Capacity(context=128, slots=3, pages=9, rows=8, outputs=1))
    for gpu in default_gpu(), Gpu(best_adapter(), binding_bytes=280_000):
        with closing(VulkanProgram(plan, tensors, gpu)) as program:
            run_step(program, [Chunk(1, 0, range(5), [8])])
            size = fetch(program, "layers.0.delta_state")[0].size
            program.copy([(Span("layers.0.delta_state", size, 2 * size), 2 * size)])
            logits = run_step(program, [Chunk(2, 5, [7, 8], [8], [Draw()])]).logits
            results.append(np.concatenate([logits.ravel(), fetch(program, "layers.0.delta_state").ravel()]))
    assert len(gpu.allocate(3 * 4 * size).shards) == 2
    assert_same_bits(*results)


def test_the_tuning_for_real_gpus_passes_the_self_test():
    outermost = replace(HARDWARE, tiles=(HARDWARE.tiles[0], HARDWARE.tiles[-1]))  # Each tile is slow to compile.
    assert selftest._model_fault(Gpu(best_adapter(), outermost)) is None
    assert selftest._size_fault(Gpu(best_adapter(), HARDWARE)) is None


@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    [
        ("unpack2x16float(", "flushed(", "deep products are inaccurate"),
        ("edit += THREADS", "edit += VOCAB", "from a large vocabulary"),
        ("span].squares;", "span].squares * select(1.0, 1.000001, TILE_ROWS == 1u);", "depend on the size of a batch"),
    ],
    ids=["subnormal units are flushed", "a thread makes only its first edit", "one tile sums a norm otherwise"],
)
def test_the_self_test_finds_faults_that_need_real_sizes(monkeypatch, right, wrong, fault):
    def miscompile(gpu, label, source, kinds):
        return original(gpu, label, source.replace(right, wrong) + FLUSHED, kinds)

    original = shaders._compile
    monkeypatch.setattr(shaders, "_compile", miscompile)
    assert fault in selftest._size_fault(default_gpu())


def test_on_metal_no_workgroup_has_more_threads_than_every_shader_can_have():
    def tuning(backend):
        limits = dict.fromkeys(best_adapter().limits, 1024)
        return _possible(HARDWARE, SimpleNamespace(info={"backend_type": backend}, limits=limits, features=()))

    assert (tuning("Vulkan").sampler_threads, tuning("Metal").sampler_threads) == (1024, 256)


def test_timed_runs_of_many_shapes_leave_few_passes_unsent(monkeypatch):
    alive, unsent, record, submit = WeakSet(), [], Gpu.record, Gpu.submit

    def recorded(*arguments, **named):
        alive.add(commands := record(*arguments, **named))
        return commands

    monkeypatch.setattr(Gpu, "record", recorded)
    monkeypatch.setattr(Gpu, "submit", lambda *arguments: (unsent.append(len(alive)), submit(*arguments)))
    net = Net(single_chunks(1, 2, 3, 4, 5), 100)
    net(op.SIGMOID, "y", x=net.input(100))
    with closing(net.load(on_vulkan)) as program:
        program.time(lambda: [program.run(write_batch(program, batch)) for batch in net.batches])
    assert unsent == [1, 2, 2, 2, 2]


def test_another_version_of_the_system_is_another_device(monkeypatch):
    before = default_gpu().identity
    assert Gpu(best_adapter()).identity == before
    monkeypatch.setattr(platform, "release", lambda: "the next")
    assert Gpu(best_adapter()).identity != before


@pytest.mark.parametrize("name", ["rms_norm-3-48", "attention-3-2-96", "gated_delta_net-2-6-48-96-1-4-carried"])
def test_a_device_without_subgroups_matches_the_reference(name):
    assert_matches_the_reference(on(Gpu(best_adapter(), replace(default_gpu().tuning, subgroups=False))), name)


@pytest.mark.parametrize("name", ["attention-3-2-96", "attention_q8-1-4-256", "attention_past_row_0"])
def test_the_attention_for_real_gpus_matches_the_reference(name):
    few_splits = replace(HARDWARE, splits=3)  # So that each has several pages.
    assert_matches_the_reference(on(Gpu(best_adapter(), few_splits)), name)


def test_vulkan_tells_the_memory_of_the_card_that_wgpu_chose():
    assert 256 << 20 < default_gpu().free_bytes() < 1 << 40
    assert heaps.free_bytes(vendor_id=1, device_id=1) == 0


def test_free_memory_is_the_budget_less_what_is_in_use():
    def struct_at(address, dtype):
        return np.frombuffer((ctypes.c_char * dtype.itemsize).from_address(int(address)), dtype)

    def describe(card, pointer):
        memory = struct_at(pointer.value, heaps._MEMORY)
        budget = struct_at(memory["next"][0], heaps._BUDGET)
        memory["heaps"][0, :2] = [(1000, 1), (9000, 0)]
        budget["budgets"][0, :2], budget["usages"][0, :2] = (800, 9000), (300, 0)

    assert heaps._largest_heap(SimpleNamespace(vkGetPhysicalDeviceMemoryProperties2=describe), None) == 500


def test_a_lost_device_fails_its_requests(own_gpu):
    with LLM("demo", device="vulkan", context=128, slots=1) as llm:
        llm.generate("Once", max_tokens=2)
        own_gpu.device.destroy()
        for prompt in "Once there", "Twice":
            with pytest.raises(DeviceError, match=r"has failed .*device is lost.*--device cpu"):
                llm.generate(prompt, max_tokens=2)
            assert not llm.status().alive


def test_a_device_that_silently_stops_working_returns_no_old_token(monkeypatch, own_gpu):
    with LLM("demo", device="vulkan", context=128, slots=1) as llm:
        pieces = llm.stream("Once", ignore_eos=True)
        next(pieces)
        monkeypatch.setattr(own_gpu.device.queue, "submit", lambda commands: None)
        with pytest.raises(DeviceError, match="did not finish a step"):
            list(pieces)


def test_a_device_that_copies_but_runs_no_shader_returns_no_token(monkeypatch, own_gpu):
    with LLM("demo", device="vulkan", context=128, slots=1) as llm:
        monkeypatch.setattr(wgpu_native.GPUComputePassEncoder, "dispatch_workgroups", lambda *_: None)
        with pytest.raises(DeviceError, match="did not finish a step"):
            llm.generate("Once", max_tokens=1)


def test_a_device_that_silently_stops_working_returns_no_old_bytes(monkeypatch, own_gpu):
    own_gpu.write(block := own_gpu.allocate(8), 0, np.arange(8, dtype=np.uint8))
    assert own_gpu.read(block, 0, 4).tolist() == [0, 1, 2, 3]
    monkeypatch.setattr(own_gpu.device.queue, "submit", lambda commands: None)
    with pytest.raises(DeviceError, match="did not finish a read"):
        own_gpu.read(block, 4, 8)


def test_a_prompt_takes_shorter_steps_as_its_context_grows(monkeypatch):
    rows = []

    def pretend(program, extent):
        rows.append(extent.rows)
        program._results = np.zeros(1 + 2 * extent.outputs, np.uint32)

    with LLM(TINY, device="vulkan", context=1024, slots=1, snapshots=0, draft="off") as llm:
        monkeypatch.setattr(VulkanProgram, "run", pretend)
        llm.generate([1] * 1000, max_tokens=1)
    assert 256 == rows[0] > rows[1] > rows[2]
