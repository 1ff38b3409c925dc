"""Tries a GPU on a small model, once for each device and driver: a shader compiler is free to reorder arithmetic."""

import hashlib
from contextlib import closing, suppress
from dataclasses import replace
from itertools import accumulate, cycle, pairwise
from pathlib import Path

import numpy as np
import platformdirs
from numpy.typing import NDArray

from deltaloom.backends.program import Program, Span
from deltaloom.backends.reference.program import ReferenceProgram
from deltaloom.backends.reference.sampling import sample
from deltaloom.backends.step import Carry, Chunk, Draw, Edits, run_step
from deltaloom.backends.vulkan.device import Gpu
from deltaloom.backends.vulkan.program import VulkanProgram, numerics
from deltaloom.errors import DeviceError
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.formats.dtypes import F32, Q4_K
from deltaloom.formats.encoders import ENCODERS
from deltaloom.formats.locate import DEMO
from deltaloom.formats.quantize import quantize
from deltaloom.formats.tensor import Tensor
from deltaloom.models.decoder import build_plan
from deltaloom.plan import kernels as op
from deltaloom.plan.buffers import Buffer, Dim, Role
from deltaloom.plan.builder import Builder, Weight
from deltaloom.plan.inputs import OUTPUTS, ROWS, Capacity
from deltaloom.plan.plan import Plan

LENGTH = 70  # More than a page.
CAPACITY = Capacity(context=LENGTH, slots=1, pages=2, rows=LENGTH, outputs=LENGTH, depth=2)
DRAW = Draw(temperature=1.5, top_k=20, top_p=0.9, seed=1)
LARGEST_ERROR = 0.03  # Relative to the logits. Int8 activations alone give a third of that.
WIDTH, DEPTH, VOCAB, EDITS = 80, 2560, 70_001, 3000  # Enough for every thread of a workgroup to go round again.


def require_sound(gpu: Gpu, *, insist: bool = True) -> None:
    """Raises `DeviceError` if the GPU fails. A pass is remembered in the user's cache folder.

    So is a test that never ended, as when a driver takes the process down. Only `insist` tries that GPU again.
    """
    passed = (
        platformdirs.user_cache_path("deltaloom") / f"gpu-{hashlib.sha256(numerics(gpu).encode()).hexdigest()[:32]}"
    )
    trying = passed.with_suffix(".trying")
    if passed.exists():
        return
    if trying.exists() and not insist:
        raise DeviceError(f"the last self-test of the GPU {gpu.name} did not end; --device vulkan tries it again")
    _note(trying)
    try:
        if fault := _model_fault(gpu) or _size_fault(gpu):
            raise DeviceError(f"the GPU {gpu.name} failed its self-test: {fault}; a newer driver may help")
        _note(passed)
    finally:
        with suppress(OSError):
            trying.unlink()


def _note(path: Path) -> None:
    with suppress(OSError):  # Then the GPU is tested again next time.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def _model_fault(gpu: Gpu) -> str | None:
    demo = open_checkpoint(DEMO)
    tensors = _in_every_type(dict(demo.tensors))
    plan = build_plan(demo.spec, tensors, CAPACITY)
    with closing(ReferenceProgram(plan, tensors)) as reference:
        expected = _logits(reference, [_chunk(0, LENGTH)])
    with closing(VulkanProgram(plan, tensors, gpu)) as program:
        outputs = run_step(program, [_chunk(0, LENGTH)])
        whole = outputs.logits
        if not _is_near(whole, expected):
            return "its logits are inaccurate"
        if outputs.tokens != sample(whole, *(program.view(port.name) for port in op.SAMPLE.ports[1:-1])).tolist():
            return "it samples other tokens than it should"
        # A chunk for each tile, the last but four tokens, and then two that are tentative and get replayed.
        edges = [0, *accumulate(tile.rows for tile in gpu.tuning.tiles), LENGTH - 4]
        chunks = [_chunk(start, stop) for start, stop in pairwise(edges)]
        chunks.append(replace(_chunk(LENGTH - 4, LENGTH - 2), carry=Carry(tentative=True)))
        chunks.append(replace(_chunk(LENGTH - 2, LENGTH), carry=Carry(pending=2, write_back=True)))
        if _logits(program, chunks).tobytes() != whole.tobytes():
            return "its logits depend on how a prompt is split"
    return None


def _size_fault(gpu: Gpu) -> str | None:
    """What the demo model is too small to show: a deep normed product in every tile, and draws from many tokens."""
    *smaller, last = gpu.tuning.tiles
    random, rows = np.random.default_rng(0), last.rows + 1  # An earlier tile may have as many rows as the last.
    faint = 5e-4 * random.standard_normal((WIDTH, DEPTH), np.float32)  # Their f16 units are subnormal.
    gains = random.uniform(0.5, 2, DEPTH).astype(np.float32)
    tensors = {"weight": quantize(Tensor.of("weight", faint), Q4_K), "norm": Tensor.of("norm", gains)}
    amounts = random.uniform([[0.5], [-9.0]], [[2.0], [9.0]], (2, EDITS)).astype(np.float32)
    edits = Edits(random.permutation(VOCAB)[:EDITS].astype(np.int32), *amounts)
    draws = [replace(draw, edits=edits) for draw in (DRAW, replace(DRAW, top_k=0), Draw())]
    plan = _product_and_draw(tensors, replace(CAPACITY, rows=rows, outputs=len(draws), depth=0))
    inputs = {name: random.standard_normal(plan.buffers[name].extents(plan.sizes)) for name in ("x", "logits")}

    def results(program: Program, count: int) -> tuple[NDArray[np.float32], list[int]]:
        for name, values in inputs.items():
            program.view(name)[:] = values
        tokens = run_step(program, [Chunk(0, 0, [0] * count, (0,), draws[:count])]).tokens
        return program.read(Span("y", 0, count * 2 * WIDTH)).copy(), tokens

    with closing(ReferenceProgram(plan, tensors)) as reference:
        expected, expected_tokens = results(reference, rows)
    with closing(VulkanProgram(plan, tensors, gpu)) as program:
        parts = [results(program, tile.rows) for tile in smaller]
        whole, tokens = results(program, rows)
    if not _is_near(whole, expected):
        return "its deep products are inaccurate"
    if not all(whole.tobytes().startswith(part.tobytes()) for part, _ in parts):
        return "its deep products depend on the size of a batch"
    return None if tokens == expected_tokens else "it samples other tokens than it should from a large vocabulary"


def _product_and_draw(tensors: dict[str, Tensor], capacity: Capacity) -> Plan:
    build, one = Builder(capacity.sizes() | {"vocab": VOCAB}, tensors, {}), Dim("one")
    x, weight = Buffer("x", Role.INPUT, F32, (ROWS, one * DEPTH)), Weight("weight", (one * WIDTH, one * DEPTH))
    normed = build(op.RMS_NORM, x=x, weight=Weight("norm", (one * DEPTH,)), eps=1e-6)
    product = build(op.MATMUL, x=normed, weight=weight)
    build(op.CONCAT, output="y", width=one * 2 * WIDTH, x=product, other=product)  # Or no norm would be fused.
    build(op.SAMPLE, output="sampled", logits=Buffer("logits", Role.INPUT, F32, (OUTPUTS, one * VOCAB)))
    return build.plan()


def _is_near(actual: NDArray[np.float32], expected: NDArray[np.float32]) -> bool:
    return bool(np.linalg.norm(actual - expected) <= LARGEST_ERROR * np.linalg.norm(expected))


def _in_every_type(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each kind of matrix takes the next quantised type, so that layers still share their shaders."""
    matrices = [name for name, tensor in tensors.items() if tensor.dtype in ENCODERS]
    types = dict(zip(sorted({name.rpartition(".")[2] for name in matrices}), cycle(ENCODERS)))
    return tensors | {
        name: quantize(Tensor.of(name, tensors[name].array()), types[name.rpartition(".")[2]]) for name in matrices
    }


def _chunk(start: int, stop: int) -> Chunk:
    return Chunk(0, start, range(300 + start, 300 + stop), (1, 0), [DRAW] * (stop - start))


def _logits(program: Program, chunks: list[Chunk]) -> NDArray[np.float32]:
    return np.concatenate([run_step(program, [chunk]).logits.copy() for chunk in chunks])
