"""What a step of a fused plan does in one batch: which code runs it, on which matrix, and at what cost."""

from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import NamedTuple

from deltaloom.backends.footprint import Code, Footprint
from deltaloom.plan.cost import Cost
from deltaloom.plan.inputs import Extent, Phase
from deltaloom.plan.plan import Plan, Step


@dataclass(frozen=True)
class Kernel:
    """What the steps in one row of a report share. `dtype` and `shape` are those of their matrices, if any."""

    phase: Phase
    name: str
    code: Code
    dtype: str
    shape: str

    @property
    def label(self) -> str:
        name = self.code.name if self.name in self.code.name else self.name  # One function may serve several kernels.
        return " ".join(filter(None, (f"{self.phase}:" * (self.phase != "model"), name, self.dtype, self.shape)))

    def as_dict(self) -> dict[str, object]:
        name, sources, int8 = self.code
        return {
            "phase": self.phase,
            "kernel": self.name,
            "dtype": self.dtype or None,
            "shape": self.shape or None,
            "code": name,
            "sources": sources,
            "arithmetic": "int8" if int8 else "float",
        }


class Done(NamedTuple):
    kernel: Kernel
    cost: Cost


def kind_of(cost: Cost) -> str:
    """The kind that most of the operations are."""
    counts = {name: count for name, count in asdict(cost).items() if name.endswith("_ops") and count}
    return max(counts, key=counts.__getitem__, default="copy").removesuffix("_ops")


class Work:
    """Answers once for all the steps that differ only in their layer."""

    def __init__(self, footprint: Footprint, plan: Plan) -> None:
        self._footprint, self._plan = footprint, plan
        self._describe = cache(self._work_out)

    def __call__(self, step: Step, extent: Extent) -> Done | None:
        """None if the step has nothing to do."""
        return self._describe(self._plan.exemplars[step], extent)

    def _work_out(self, step: Step, extent: Extent) -> Done | None:
        plan = self._plan
        if not (code := self._footprint.code(plan, step, extent)):
            return None
        matrices = [plan.buffers[name] for port, name in step.reads if len(port.dtypes) > 1]
        dtype = "+".join(dict.fromkeys(matrix.dtype.name for matrix in matrices))
        heights = "+".join(str(matrix.extents(plan.sizes)[0]) for matrix in matrices)
        shape = f"{heights}x{matrices[0].extents(plan.sizes)[-1]}" if matrices else ""
        # The rows of a sequence share one reading of its keys and values. The rest come from a cache.
        once = self._footprint.cost(plan, step, replace(extent, attended=extent.longest * extent.sequences))
        cost = replace(self._footprint.cost(plan, step, extent), memory_read_bytes=once.memory_read_bytes)
        return Done(Kernel(step.phase, step.kernel.name, code, dtype, shape), cost)
