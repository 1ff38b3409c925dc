"""LoRA adapters as a rewrite of an unfused plan: two kernels, and the weights that they read.

Each row of a batch names its adapter by number, and 0 is none. All adapters' factors for one matrix are stacked, so
they may differ in rank and in targets. Row n of a step's `places` says where adapter n lies in the stack.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from deltaloom.formats.adapter import Adapter, Lora
from deltaloom.formats.dtypes import F16, F32, I32, DType
from deltaloom.formats.tensor import NUMPY_TYPES, Tensor
from deltaloom.plan import kernels as op
from deltaloom.plan.buffers import Buffer, Dim, Role
from deltaloom.plan.contract import Access, KernelSpec, Port, reads, writes
from deltaloom.plan.cost import Cost
from deltaloom.plan.inputs import ONE, RANK_STEP, ROWS
from deltaloom.plan.plan import Plan, Step
from deltaloom.plan.rewrite import Graph, rewrite

Ranks = Mapping[str, int]  # One adapter's, by matrix.

_CHOICE = reads("adapters", "rows", I32), reads("places", "choices 3", I32)

# y[:, :LORA_RANK] = x @ down[span].T * gains[span], where the span is LORA_RANK rows from LORA_START, by the row's
# adapter. The rest of y is undefined. Its cost, like that of LORA_UP, is for rows that all have the largest adapter.
LORA_DOWN = KernelSpec(
    "lora_down",
    (
        reads("x", "rows depth"),
        *_CHOICE,
        Port("down", Access.READ, "stacked depth", (F16,), touched=lambda n: (n["low_width"] * n["depth"], 0)),
        Port("gains", Access.READ, "stacked", touched=lambda n: (n["low_width"], 0)),
        writes("y", "rows low_width"),
    ),
    lambda n: Cost(matmul_ops=2 * n["rows"] * n["low_width"] * n["depth"]),
)

# y = x + low[:, LORA_COLUMN:][:, :LORA_RANK] @ up[span]. Where the span is empty, y has the very bits of x.
LORA_UP = KernelSpec(
    "lora_up",
    (
        reads("x", "rows width"),
        reads("low", "rows low_width"),
        *_CHOICE,
        Port("up", Access.READ, "stacked width", (F16,), touched=lambda n: (n["rank"] * n["width"], 0)),
        writes("y", "rows width"),
    ),
    lambda n: Cost(matmul_ops=2 * n["rows"] * n["rank"] * n["width"]),
    ("rank",),
)


@dataclass(frozen=True)
class _Stack:
    """Adapted matrices that share an input, and so one LORA_DOWN. `ranks` is [1 + adapters, matrices]."""

    matrices: Sequence[Buffer]
    ranks: NDArray[np.int32]

    def down_places(self) -> NDArray[np.int32]:
        return _places(self.ranks.sum(axis=1), 0)

    def up_places(self, part: int) -> NDArray[np.int32]:
        return _places(self.ranks[:, part], self.ranks[:, :part].sum(axis=1))

    def down_weights(self) -> dict[str, Buffer]:
        """By port."""
        first, stacked = self.matrices[0], ONE * int(self.ranks.sum())
        return {
            "places": _weight(first, "down_places", I32, ONE * len(self.ranks), ONE * 3),
            "down": _weight(first, "down", F16, stacked, first.shape[1]),
            "gains": _weight(first, "gains", F32, stacked),
        }

    def up_weights(self, part: int) -> dict[str, Buffer]:
        matrix = self.matrices[part]
        return {
            "places": _weight(matrix, "up_places", I32, ONE * len(self.ranks), ONE * 3),
            "up": _weight(matrix, "up", F16, ONE * int(self.ranks[:, part].sum()), matrix.shape[0]),
        }


def with_adapters(plan: Plan, ranks: Sequence[Ranks]) -> Plan:
    """The plan in which adapter n has `ranks[n - 1]`. With no adapters it is the same plan."""
    if not ranks:
        return plan
    stacks = _stacks(plan, ranks)

    def adapt(graph: Graph, step: Step) -> Sequence[Step] | None:
        if step.kernel is not op.MATMUL or not (stack := stacks.get(step.bindings["x"])):
            return None
        x, y = (graph.buffers[step.bindings[port]] for port in "xy")
        low = replace(x, name=f"{x.name}.low", shape=(x.shape[0], ONE * int(stack.ranks.sum(axis=1).max())))

        def lora(kernel: KernelSpec, ports: Mapping[str, Buffer], **params: int) -> Step:
            bindings = {port: graph.declare(buffer) for port, buffer in ports.items()}
            bindings["adapters"] = "row_adapters" if x.shape[0] == ROWS else "output_adapters"
            return replace(step, kernel=kernel, bindings=bindings, params=params, condition="adapters")

        # Before every product of x, adapted or not, so that those still share a stage.
        is_first = step is next(other for other in graph.readers[x.name] if other.kernel is op.MATMUL)
        steps = [lora(LORA_DOWN, {"x": x, **stack.down_weights(), "y": low})] if is_first else []
        if (matrix := graph.buffers[step.bindings["weight"]]) not in stack.matrices:
            return [*steps, step]
        part, base = stack.matrices.index(matrix), replace(y, name=f"{y.name}.base", role=Role.ACTIVATION)
        ports = {"x": base, "low": low, **stack.up_weights(part), "y": y}
        up = lora(LORA_UP, ports, rank=int(stack.ranks[:, part].max()))
        return [*steps, replace(step, bindings={**step.bindings, "y": base.name}), up]

    return rewrite(plan.resized({"adapters": len(ranks)}), adapt)


def adapter_bytes(plan: Plan) -> int:
    """The size of the weights that `with_adapters` has added."""
    names = (name for step in plan.steps if step.kernel in (LORA_DOWN, LORA_UP) for _, name in step.reads)
    return sum(buffer.nbytes(plan.sizes) for buffer in map(plan.owner, names) if buffer.role is Role.WEIGHT)


def adapter_tensors(plan: Plan, ranks: Sequence[Ranks], adapters: Iterable[Adapter]) -> dict[str, Tensor]:
    """The values of the weights that `with_adapters(plan, ranks)` adds. It holds one of `adapters` at a time."""
    arrays: dict[Buffer, NDArray[np.generic]] = {}

    def allocate(weights: Mapping[str, Buffer], places: NDArray[np.int32]) -> list[NDArray[np.generic]]:
        arrays.update({each: np.zeros(each.extents(plan.sizes), NUMPY_TYPES[each.dtype]) for each in weights.values()})
        arrays[weights["places"]][:] = places
        return [arrays[each] for each in weights.values()]

    targets = {}
    for stack in _stacks(plan, ranks).values():
        shared = allocate(stack.down_weights(), stack.down_places())
        for part, matrix in enumerate(stack.matrices):
            targets[matrix.name] = *shared, *allocate(stack.up_weights(part), stack.up_places(part))
    for number, adapter in enumerate(adapters, 1):
        for name, lora in adapter.items():
            down_places, down, gains, up_places, up = targets[name]
            (first, _, _), (start, _, column) = down_places[number], up_places[number]
            span = slice(first + column, first + column + len(lora.down))
            down[span], up[start : start + len(lora.down)], gains[span] = _balanced(lora)
    return {buffer.name: Tensor.holding(buffer.name, buffer.dtype, values) for buffer, values in arrays.items()}


def _stacks(plan: Plan, ranks: Sequence[Ranks]) -> dict[str, _Stack]:
    """By the name of their input. A rank is padded with zeros to a multiple of RANK_STEP."""
    adapted, matrices = {name for each in ranks for name in each}, defaultdict(list)
    for step in plan.steps:
        if step.kernel is op.MATMUL and step.bindings["weight"] in adapted:
            matrices[step.bindings["x"]].append(plan.buffers[step.bindings["weight"]])

    def stack(siblings: list[Buffer]) -> _Stack:
        table = np.array([[each.get(matrix.name, 0) for matrix in siblings] for each in ({}, *ranks)], np.int32)
        return _Stack(siblings, table + -table % RANK_STEP)

    return {x: stack(siblings) for x, siblings in matrices.items()}


def _places(ranks: NDArray[np.int32], columns: NDArray[np.int32] | int) -> NDArray[np.int32]:
    return np.stack(np.broadcast_arrays(ranks.cumsum() - ranks, ranks, columns), axis=1)


def _weight(matrix: Buffer, kind: str, dtype: DType, *shape: Dim) -> Buffer:
    return Buffer(f"{matrix.name}.lora_{kind}", Role.WEIGHT, dtype, shape, matrix.layer)


def _balanced(lora: Lora) -> tuple[NDArray[np.float32], ...]:
    """down, up.T and their gains. Powers of two bring each row's peak near 1, so F16's range loses nothing."""
    factors = lora.down, lora.up.T
    powers = [np.frexp(np.abs(factor).max(axis=1, keepdims=True))[1] for factor in factors]
    down, up = (np.ldexp(factor, -power) for factor, power in zip(factors, powers, strict=True))
    return down, up, np.ldexp(np.float32(lora.scale), powers[0] + powers[1]).ravel()
