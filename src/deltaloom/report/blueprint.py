"""What the plans for serving and for training have in common, as a report sees them."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Generic, NamedTuple, Self, TypeVar

from deltaloom.backends.backend import backend
from deltaloom.backends.footprint import Footprint
from deltaloom.engine.sizing import Fit
from deltaloom.machine import free_memory
from deltaloom.options import EngineOptions
from deltaloom.plan.cost import Cost
from deltaloom.plan.inputs import Extent
from deltaloom.plan.plan import Plan
from deltaloom.report.work import Work
from deltaloom.train.sizing import TrainingFit

Fitted = TypeVar("Fitted", Fit, TrainingFit)
Curve = Mapping[int, int]  # Bytes of memory, by tokens.


class Workload(NamedTuple):
    """The runs that compute some tokens."""

    tokens: int
    runs: Sequence[Extent]


class Host(NamedTuple):
    """This machine's free memory. A budget of more than that is `for_another_machine`."""

    free_bytes: int
    for_another_machine: bool

    @classmethod
    def of(cls, options: EngineOptions) -> Self:
        free = free_memory()
        return cls(free, int(options.get("memory") or 0) > free)

    @property
    def available(self) -> int | None:
        """What to fit within: this machine's memory, or else the budget alone."""
        return sys.maxsize if self.for_another_machine else None


@dataclass(frozen=True)
class Blueprint(ABC, Generic[Fitted]):
    """`network` is the model's own plan, before adapters or a backward pass."""

    model: str
    fitted: Fitted
    network: Plan
    host: Host

    @property
    @abstractmethod
    def workloads(self) -> dict[str, Workload]: ...

    @property
    @abstractmethod
    def counts(self) -> dict[str, Cost]:
        """Those of the unfused plan, for each workload."""

    @abstractmethod
    def curves(self) -> dict[str, Curve]:
        """Memory with other options, each curve under what it keeps fixed."""

    @abstractmethod
    def choices(self) -> list[tuple[str, int, str]]:
        """The sizes that were given or fitted, each with its name and meaning."""

    @cached_property
    def footprint(self) -> Footprint:
        return backend(self.fitted.device).footprint(self.fitted.plan, self.fitted.threads)

    @cached_property
    def fused(self) -> Plan:
        return self.footprint.fused.resized(self.fitted.plan.sizes)

    @cached_property
    def work(self) -> Work:
        return Work(self.footprint, self.fused)

    def as_dict(self) -> dict[str, Any]:
        fitted = self.fitted
        return {
            "model": self.model,
            "device": fitted.device,
            "threads": fitted.threads,
            "context": fitted.plan.sizes["context"],
            "conditions": dict(fitted.plan.conditions),
            "memory": {
                "total_bytes": fitted.memory.total_bytes,
                "gpu_bytes": fitted.memory.gpu_bytes,
                "limit_bytes": fitted.limit_bytes,
                **self.host._asdict(),
                **asdict(fitted.memory),
            },
        }


def doublings(low: int, high: int) -> list[int]:
    """From `low` or 1, two to each doubling, and then `high`."""
    powers = (max(low, 1) << shift for shift in range(high.bit_length()))
    return [*(size for power in powers for size in (power, power * 3 // 2) if size < high), high]
