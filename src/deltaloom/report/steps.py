"""The steps that a back end runs, with layers that are alike listed once."""

from bisect import insort
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from deltaloom.options.text import ranges_text
from deltaloom.plan.buffers import Buffer, Dim
from deltaloom.plan.inputs import Extent, Phase
from deltaloom.plan.plan import Plan, Step
from deltaloom.report.blueprint import Blueprint
from deltaloom.report.work import Kernel

_BATCH = "rows", "outputs", "sequences", "slots", "pages"  # Dimensions that options or a batch set, and not the model.
_GUESS = Extent(rows=1, sequences=1, outputs=1, longest=2, attended=2, phase="draft")


@dataclass(frozen=True)
class Block:
    """The steps of the first of `layers`. There are no layers for the steps before, between and after them."""

    phase: Phase
    layers: list[int]
    steps: Sequence[Step]

    @property
    def title(self) -> str:
        if not self.layers:
            return f"{self.phase}: outside the layers"
        return f"{self.phase}: layer{'s' * (len(self.layers) > 1)} {ranges_text(self.layers)}"


def fold(plan: Plan) -> list[Block]:
    blocks: dict[object, Block] = {}
    for index, ((phase, layer), group) in enumerate(groupby(plan.steps, lambda step: (step.phase, step.layer))):
        steps = list(group)
        if layer is None:
            blocks[index] = Block(phase, [], steps)
        else:
            block = blocks.setdefault(_form(plan, steps), Block(phase, [], steps))
            insort(block.layers, layer)  # The backward steps meet the last layer first.
    return list(blocks.values())


def kernels_of(report: Blueprint[Any], step: Step) -> dict[str, Kernel]:
    """What runs the step in each workload. A product of few rows and one of many have different code."""
    runs = {name: workload.runs for name, workload in report.workloads.items()} | {"draft": [_GUESS]}
    done = ((name, report.work(step, run)) for name in runs for run in runs[name] if run.phase == step.phase)
    return {name: work.kernel for name, work in done if work}


def kernel_table(report: Blueprint[Any]) -> list[Sequence[str]]:
    """A heading, and each kernel with its weights' types, its uses, its code and the source of that."""
    uses: dict[tuple[str, str, str, str], dict[str, None]] = {}
    for step in (step for block in fold(report.fused) for step in block.steps):
        for workload, kernel in kernels_of(report, step).items():
            direction = "backward" if "backward" in step.phase else "forward"
            key = kernel.name, kernel.dtype, kernel.code.name, " ".join(kernel.code.sources)
            uses.setdefault(key, {})[direction if workload == "train" else workload] = None
    rows = [(name, dtype, ", ".join(used), code, source) for (name, dtype, code, source), used in sorted(uses.items())]
    return [("kernel", "weights", "in", "code", "source"), *rows]


def buffer_text(plan: Plan, buffer: Buffer) -> str:
    """Its type and shape, such as F32[rows, 1024]."""

    def axis(dim: Dim) -> str:
        if dim.name not in _BATCH:
            return str(dim.size(plan.sizes))
        return dim.name + f"*{dim.times}" * (dim.times > 1) + f"/{dim.over}" * (dim.over > 1)

    return f"{buffer.dtype.name.partition('(')[0]}[{', '.join(map(axis, buffer.shape))}]"


def steps_as_dicts(report: Blueprint[Any]) -> list[dict[str, Any]]:
    plan = report.fused

    def binding(buffer: Buffer) -> dict[str, Any]:
        return {
            "buffer": buffer.name,
            "role": buffer.role,
            "dtype": buffer.dtype.name,
            "shape": buffer.extents(plan.sizes),
        }

    def listed(step: Step) -> dict[str, Any]:
        return {
            "kernel": step.kernel.name,
            "condition": step.condition,
            "params": dict(step.params),
            "bindings": {
                port.name: {"access": str(port.access.name).lower(), **binding(plan.buffers[name])}
                for port, name in step.bound()
            },
            "code": {workload: kernel.code._asdict() for workload, kernel in kernels_of(report, step).items()},
        }

    return [{"phase": each.phase, "layers": each.layers, "steps": list(map(listed, each.steps))} for each in fold(plan)]


def _form(plan: Plan, steps: Sequence[Step]) -> object:
    """All that the steps are, but for their buffers' names. Numbering those in order keeps the wiring."""
    numbers: dict[str, int] = {}
    wiring = [numbers.setdefault(name, len(numbers)) for step in steps for name in step.bindings.values()]
    return *((plan.form(step), step.condition) for step in steps), *wiring
