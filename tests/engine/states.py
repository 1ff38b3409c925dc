"""State stores for tests: one over a real model, and one with a port of every kind and no network."""

import os
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from deltaloom.backends.backend import load_program
from deltaloom.backends.host import HostProgram
from deltaloom.backends.step import Chunk, Draw, run_step
from deltaloom.engine.disk import DiskTier
from deltaloom.engine.store import Place, StateStore
from deltaloom.errors import CheckpointError
from deltaloom.formats.checkpoint import ModelFiles
from deltaloom.formats.dtypes import F16, F32, I8, I32
from deltaloom.formats.tensor import NUMPY_TYPES
from deltaloom.models.decoder import build_plan
from deltaloom.plan.buffers import Buffer, Dim, Layout, Role, Storage
from deltaloom.plan.contract import Access, KernelSpec, Port
from deltaloom.plan.cost import Cost
from deltaloom.plan.inputs import PAGE, PAGE_TOKENS, PAGES, SLOTS, Capacity
from deltaloom.plan.plan import Plan, Step

FINGERPRINT = "f" * 64
AMPLE = 1 << 30
WIDTH, CONTEXT = Dim("width"), Dim("context")
TOY_CAPACITY = Capacity(context=2048, slots=1, pages=64, snapshots=2)
KINDS = {
    "value": (Layout.BOUNDARY, Storage.CONTIGUOUS, F32, (SLOTS, WIDTH)),
    "rows": (Layout.PREFIX, Storage.CONTIGUOUS, I32, (SLOTS, CONTEXT, WIDTH)),
    "codes": (Layout.PREFIX, Storage.PAGED, I8, (PAGES, PAGE, WIDTH)),
    "last": (Layout.BOUNDARY, Storage.PAGED, F16, (PAGES, PAGE, WIDTH)),
}
KEEP = KernelSpec(
    "keep",
    tuple(
        Port(name, Access.UPDATE, " ".join(dim.name for dim in shape), (dtype,), state=(layout, storage))
        for name, (layout, storage, dtype, shape) in KINDS.items()
    ),
    lambda _: Cost(),
)


def toy_plan(width: int = 4, capacity: Capacity = TOY_CAPACITY) -> Plan:
    buffers = {name: Buffer(name, Role.STATE, dtype, shape, 0) for name, (_, _, dtype, shape) in KINDS.items()}
    return Plan(capacity.sizes() | {"width": width}, buffers, (Step(KEEP, {name: name for name in KINDS}, layer=0),))


def place_of(length: int, slot: int = 0) -> Place:
    """Slots 0 and 1 get pages of their own, out of order, with some in reserve."""
    return Place(slot, tuple(range(63 - slot, -1, -2)), length)


def some_tokens(length: int, seed: int = 0) -> list[int]:
    """For one seed, each list begins with every shorter one."""
    return np.random.default_rng(seed).integers(0, 700, 16384)[:length].tolist()


class Toy(HostProgram):
    """Its memory starts as noise. As in a model, a state is a function of the tokens before it.

    `arrays` has the plan's shapes. With `split`, the store sees each page with its token axis split and transposed.
    """

    def __init__(self, width: int = 4, capacity: Capacity = TOY_CAPACITY, *, split: bool = False) -> None:
        self.plan, self.width, self.views = toy_plan(width, capacity), width, {}
        random = np.random.default_rng(1)
        for name, buffer in self.plan.used.items():
            shape = buffer.extents(self.plan.sizes)
            if split and len(shape) == 3:
                shape = shape[0], shape[1] // 16, width, 16
            noise = random.integers(-100, 0, shape, np.int8).astype(NUMPY_TYPES[buffer.dtype])
            self.views[name] = noise.swapaxes(2, 3) if len(shape) == 4 else noise
        self.store = StateStore(self, self.plan)

    def view(self, name: str) -> np.ndarray:
        return self.views[name]

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """Copies, in the plan's shapes."""
        shapes = {name: buffer.extents(self.plan.sizes) for name, buffer in self.plan.used.items()}
        return {name: view.copy().reshape(shapes[name]) for name, view in self.views.items()}

    def state_after(self, tokens: Sequence[int]) -> dict[str, np.ndarray]:
        rows = (np.cumsum(tokens)[:, None] + np.arange(self.width)) % 101
        values = {"value": rows[-1] + 0.5, "rows": rows * 3, "codes": rows, "last": rows[-1] + 0.25}
        return {name: value.astype(self.views[name].dtype) for name, value in values.items()}

    def with_state(self, tokens: Sequence[int], place: Place) -> dict[str, np.ndarray]:
        """What `arrays` would be with the state after `tokens` at `place`, and nothing else changed."""
        arrays, state, positions = self.arrays, self.state_after(tokens), np.arange(len(tokens))
        pages, offsets = np.array(place.pages)[positions // PAGE_TOKENS], positions % PAGE_TOKENS
        arrays["value"][place.slot] = state["value"]
        arrays["rows"][place.slot, : len(tokens)] = state["rows"]
        arrays["codes"][pages, offsets] = state["codes"]
        arrays["last"][pages[-1], offsets[-1]] = state["last"]
        return arrays

    def compute(self, tokens: Sequence[int], slot: int = 0) -> Place:
        place = place_of(len(tokens), slot)
        for name, array in self.with_state(tokens, place).items():
            self.views[name][...] = array.reshape(self.views[name].shape)
        return place

    def holds(self, arrays: dict[str, np.ndarray]) -> bool:
        return all(np.array_equal(array, arrays[name]) for name, array in self.arrays.items())

    def bytes_after(self, tokens: Sequence[int]) -> bytes:
        return b"".join(value.tobytes() for value in self.state_after(tokens).values())

    def stored(self, place: Place) -> bytes:
        return b"".join(self.store.read(place, self.store.ports))


def stow(
    folder: Path, prompts: Iterable[Sequence[int]], max_bytes: int = AMPLE, fingerprint: str = FINGERPRINT
) -> None:
    """Writes the state after each prompt to a cache folder, in turn."""
    toy = Toy()
    for tokens in prompts:
        tier = DiskTier(folder, max_bytes, toy.store, fingerprint)
        tier.offer(tokens, toy.compute(tokens), lambda: True)
        tier.close()


def reopened(folder, toy, fingerprint=FINGERPRINT):
    return closing(DiskTier(folder, AMPLE, toy.store, fingerprint))


def restored_length(folder, tokens):
    """How many tokens a new tier restores, as the engine would have it try. The state must be right."""
    toy = Toy(split=True)
    with reopened(folder, toy) as tier:
        for _ in range(5):
            if not (stored := tier.find(tokens, 0)):
                return 0
            try:
                stored.restore(toy.store, place_of(stored.length, 1))
            except CheckpointError:
                continue
            assert toy.stored(place_of(stored.length, 1)) == toy.bytes_after(tokens[: stored.length])
            return stored.length
    raise AssertionError("a bad checkpoint is found again and again")


def refusing(code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    return refuse


def files_in(folder: Path) -> set[Path]:
    return {path for path in folder.rglob("*") if path.is_file()}


def size_of(folder):
    return sum(path.stat().st_size for path in files_in(folder))


class Network:
    """A real model, stepped by hand."""

    def __init__(self, model: ModelFiles, device: str, kv: str = "f16", context: int = 512) -> None:
        self.plan = build_plan(model.spec, model.tensors, replace(TOY_CAPACITY, context=context, rows=320), kv)
        self.program = load_program(device, self.plan, model.tensors, 1)
        self.store = StateStore(self.program, self.plan)

    def logits(self, place: Place, tokens: Sequence[int]) -> np.ndarray:
        """Continues from `place`."""
        return run_step(self.program, [Chunk(place.slot, place.length, tokens, place.pages, [Draw()])]).logits.copy()

    def close(self) -> None:
        self.program.close()
