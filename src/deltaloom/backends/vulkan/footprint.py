"""Everything about a GPU program that is known before it loads: its fused plan, and where each buffer will lie."""

import math
from collections import Counter, defaultdict
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from deltaloom.backends.footprint import Code, Footprint, by_part, ports_of
from deltaloom.backends.vulkan.device import STAGING_BYTES, UNSENT_BYTES, Gpu, padded
from deltaloom.backends.vulkan.fusion import fuse
from deltaloom.backends.vulkan.launches import Batch, launches
from deltaloom.backends.vulkan.panels import Panels
from deltaloom.formats.tensor import NUMPY_TYPES
from deltaloom.plan.arena import ARENA_ROLES, Arena, Placement
from deltaloom.plan.buffers import Role, Sizes
from deltaloom.plan.cost import Cost
from deltaloom.plan.inputs import Extent
from deltaloom.plan.plan import Plan, Step

TABLE_ALIGNMENT = 256  # The most that a device may ask of a binding's offset.
LARGE_TABLES = "edit_tokens", "edit_amounts", "masks", "shortlist"  # Sent only as far as a run uses them.
PIECE_BYTES = 4 << 20  # Of a matrix, as it is loaded.
LEADERS_PIECE_BYTES = 3584  # Of a tally's bits, in one step. With the tokens, that stays under 4 KB.
DRIVER_BYTES = 384 << 20  # wgpu, a driver and its shader compiler, as measured with Mesa's software driver.
ENCODER_BYTES = 5 << 20  # The temporaries of quantising a piece.


class VulkanFootprint(Footprint):
    def __init__(self, plan: Plan, gpu: Gpu) -> None:
        self.gpu, self.fused, self._unfused = gpu, fuse(plan), plan
        self._ports = ports_of(self.fused)
        self.homes = _homes(self.fused)
        self.inputs = [name for name, buffer in self.fused.used.items() if buffer.role is Role.INPUT]
        self._scratch: dict[tuple[int, int], dict[str, int]] = {}

    @staticmethod
    def of(plan: Plan, gpu: Gpu) -> "VulkanFootprint":
        """The preflight and the program get the same one, so a plan is fused once."""
        if gpu not in plan.derived:
            plan.derived[gpu] = VulkanFootprint(plan, gpu)
        footprint: VulkanFootprint = plan.derived[gpu]
        return footprint

    def code(self, plan: Plan, step: Step, extent: Extent) -> Code | None:
        batch = Batch(extent.rows, extent.outputs, extent.sequences, splits=1, tentative=False)
        used = [launch for launch in launches(plan, step, self.gpu.tuning) if all(launch.grid(batch))]
        names = dict.fromkeys(launch.shader for launch in used)
        int8 = any(launch.shader == "product" and launch.settings["quantised"] for launch in used)
        return (
            Code("+".join(names), tuple(f"backends/vulkan/wgsl/{name}.wgsl" for name in names), int8) if used else None
        )

    def cost(self, plan: Plan, step: Step, extent: Extent) -> Cost:
        """That of the unfused steps between this one's inputs and its results."""
        unfused, inputs = self._unfused.resized(plan.sizes), {name for _, name in step.reads}
        wanted = [name for _, name in step.writes]
        parts: set[Step] = set()
        while wanted:
            if (part := self._writers.get((step.phase, wanted.pop()))) and part not in parts:
                parts.add(part)
                wanted += [name for _, name in part.reads if name not in inputs]
        return sum((unfused.step_cost(part, extent) for part in parts), Cost())

    @cached_property
    def _writers(self) -> dict[tuple[str, str], Step]:
        return {(step.phase, name): step for step in self._unfused.steps for _, name in step.writes}

    def arena(self, sizes: Sizes) -> Arena:
        """As if the activations' blocks lay end to end."""
        blocks = {name: size for name, size in self.blocks(sizes).items() if self.fused.used[name].role in ARENA_ROLES}
        offsets = dict(zip(blocks, accumulate(blocks.values(), initial=0), strict=False))
        placements: dict[str, Placement] = {}
        for index, step in enumerate(self.fused.steps):
            for name in step.bindings.values():
                if (home := self.homes.get(name, "")) in blocks:
                    first = placements[name].first if name in placements else index
                    placements[name] = Placement(offsets[home], blocks[home], first, index)
        return Arena(placements, sum(blocks.values()))

    def panels(self, name: str) -> Panels | None:
        """The layout of a buffer that is a matrix."""
        return Panels(self.fused.used[name].dtype) if len(self._ports[name].dtypes) > 1 else None

    def held_type(self, name: str) -> np.dtype[Any]:
        """KV scales are widened, as two workgroups cannot write the halves of one word."""
        widened = self._ports[name].name in ("key_scales", "value_scales")
        return np.dtype(np.float32) if widened else NUMPY_TYPES[self.fused.used[name].dtype]

    def nbytes(self, name: str, sizes: Sizes) -> int:
        extents = self.fused.used[name].extents(sizes)
        if panels := self.panels(name):
            return panels.nbytes(*extents)
        return padded(math.prod(extents) * self.held_type(name).itemsize)

    def blocks(self, sizes: Sizes) -> dict[str, int]:
        """The bytes of each buffer that has a block to its name."""
        return {name: self.nbytes(name, sizes) for name, home in self.homes.items() if name == home}

    def tables(self, sizes: Sizes) -> tuple[dict[str, int], int]:
        """The other inputs follow the counts in one block, which one write sends: their offsets, and its size."""
        offsets, end = {}, TABLE_ALIGNMENT
        for name in (name for name in self.inputs if name not in LARGE_TABLES):
            offsets[name] = end
            end += -(-self.nbytes(name, sizes) // TABLE_ALIGNMENT) * TABLE_ALIGNMENT
        return offsets, end

    def scratch(self, sizes: Sizes) -> dict[str, int]:
        """The blocks that all steps share, by port."""
        if (batch := (sizes["rows"], sizes["outputs"])) not in self._scratch:
            plan, most = self.fused.resized(sizes), Counter(stamp=padded(4))
            for launch in (launch for step in plan.steps for launch in launches(plan, step, self.gpu.tuning)):
                most |= Counter({port: padded(nbytes) for port, nbytes in launch.scratch.items()})
            self._scratch[batch] = most
        tally = {"tallied_rows": 8, "token_scores": 4 * sizes["vocab"], "leader_bits": -(-sizes["vocab"] // 8)}
        return {port: padded(nbytes) for port, nbytes in tally.items() if sizes["shortlist"]} | self._scratch[batch]

    def readback_bytes(self, sizes: Sizes) -> int:
        """The number of the run, a token and its logit for each output, and then any piece for a tally."""
        return padded(4 + 8 * sizes["outputs"]) + LEADERS_PIECE_BYTES * bool(sizes["shortlist"])

    def gpu_allocations(self, sizes: Sizes) -> Counter[str]:
        parts, others = Counter(weights=0, activations=0), {}
        for name, nbytes in self.blocks(sizes).items():
            if (role := self.fused.used[name].role) is Role.WEIGHT or role in ARENA_ROLES:
                parts["weights" if role is Role.WEIGHT else "activations"] += nbytes
            else:
                others[name] = nbytes
        parts.update(by_part(others, self.fused, self._ports, sizes))
        parts.update(tables=self.tables(sizes)[1] + self.readback_bytes(sizes))
        parts.update(scratch=sum(self.scratch(sizes).values()), staging=2 * STAGING_BYTES)
        return parts

    def allocations(self, sizes: Sizes) -> Counter[str]:
        large = sum(self.nbytes(name, sizes) for name in self.inputs if name in LARGE_TABLES)
        return Counter(tables=self.tables(sizes)[1] + large)

    def allowances(self, sizes: Sizes, *, quantising: bool) -> Counter[str]:
        loader = UNSENT_BYTES + 4 * PIECE_BYTES + quantising * ENCODER_BYTES
        return Counter(driver=DRIVER_BYTES, loader=loader, logits=4 * sizes["outputs"] * sizes["vocab"])


def _homes(plan: Plan) -> dict[str, str]:
    """For each buffer but the small inputs, the one whose block it uses.

    An activation takes over the block of a dead one of its shape. They cannot share one arena, since WebGPU lets no
    dispatch bind a buffer both to read only and to write.
    """
    homes = {name: name for name, buffer in plan.used.items() if buffer.role is not Role.INPUT or name in LARGE_TABLES}
    last_use = {name: step for step in plan.steps for _, name in step.bound()}
    free: dict[tuple[object, ...], list[str]] = defaultdict(list)
    for step in plan.steps:
        bound = {name: plan.buffers[name] for _, name in step.bound() if plan.buffers[name].role in ARENA_ROLES}
        for _, name in step.writes:
            if name in bound and (dead := free[bound[name].shape]):
                homes[name] = dead.pop()
        for name, buffer in bound.items():
            if last_use[name] is step:
                free[buffer.shape].append(homes[name])
    return homes
