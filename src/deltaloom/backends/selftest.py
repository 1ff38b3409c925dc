"""Tries a GPU on a small model, once for each device and driver: a shader compiler is free to reorder arithmetic."""

import hashlib
from contextlib import closing, suppress
from dataclasses import replace
from itertools import accumulate, cycle, pairwise

import numpy as np
import platformdirs
from numpy.typing import NDArray

from deltaloom.backends.program import Program
from deltaloom.backends.reference.program import ReferenceProgram
from deltaloom.backends.reference.sampling import sample
from deltaloom.backends.step import Carry, Chunk, Draw, run_step
from deltaloom.backends.vulkan.device import Gpu
from deltaloom.backends.vulkan.program import VulkanProgram, numerics
from deltaloom.errors import DeviceError
from deltaloom.formats.blocks import ENCODERS
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.formats.locate import DEMO
from deltaloom.formats.quantize import quantize
from deltaloom.formats.tensor import Tensor
from deltaloom.models.decoder import build_plan
from deltaloom.plan import kernels as op
from deltaloom.plan.inputs import Capacity

LENGTH = 70  # More than a page.
CAPACITY = Capacity(context=LENGTH, slots=1, pages=2, rows=LENGTH, outputs=LENGTH, depth=2)
DRAW = Draw(temperature=1.5, top_k=20, top_p=0.9, seed=1)
LARGEST_ERROR = 0.03  # Relative to the logits. Int8 activations alone give a third of that.


def require_sound(gpu: Gpu) -> None:
    """Raises `DeviceError` if the GPU fails. A pass is remembered in the user's cache folder."""
    passed = (
        platformdirs.user_cache_path("deltaloom") / f"gpu-{hashlib.sha256(numerics(gpu).encode()).hexdigest()[:32]}"
    )
    if passed.exists():
        return
    if fault := _fault(gpu):
        raise DeviceError(f"the GPU {gpu.name} failed its self-test: {fault}; a newer driver may help")
    with suppress(OSError):  # Then it is tested again next time.
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()


def _fault(gpu: Gpu) -> str | None:
    demo = open_checkpoint(DEMO)
    tensors = _in_every_type(dict(demo.tensors))
    plan = build_plan(demo.spec, tensors, CAPACITY)
    with closing(ReferenceProgram(plan, tensors)) as reference:
        expected = _logits(reference, [_chunk(0, LENGTH)])
    with closing(VulkanProgram(plan, tensors, gpu)) as program:
        outputs = run_step(program, [_chunk(0, LENGTH)])
        whole = outputs.logits
        if not np.linalg.norm(whole - expected) <= LARGEST_ERROR * np.linalg.norm(expected):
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
