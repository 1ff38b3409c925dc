"""What a model would take with some options, from its headers alone."""

import sys
from dataclasses import asdict, dataclass
from typing import Any

from deltaloom.engine.machine import free_memory
from deltaloom.engine.sizing import Fit, fit
from deltaloom.formats.headers import read_headers
from deltaloom.options import EngineOptions, Kv
from deltaloom.plan.cost import Cost
from deltaloom.plan.inputs import PAGE_TOKENS, Extent
from deltaloom.plan.stash_sizes import StashSizes, rollback_bytes

PREFILL_TOKENS = 512


@dataclass(frozen=True)
class PlanReport:
    """`decode` counts one token and `prefill` PREFILL_TOKENS, each at an empty context and with one row of logits."""

    model: str
    kv: Kv
    fitted: Fit
    free_bytes: int  # On this machine.
    for_another_machine: bool  # The budget is more than that.
    decode: Cost
    prefill: Cost

    @property
    def kv_tokens(self) -> int:
        return self.fitted.capacity.pages * PAGE_TOKENS

    def as_dict(self) -> dict[str, Any]:
        fitted, capacity = self.fitted, self.fitted.capacity
        return {
            "model": self.model,
            "device": fitted.device,
            "gpu": fitted.card and asdict(fitted.card),
            "threads": fitted.threads,
            "context": capacity.context,
            "slots": capacity.slots,
            "snapshots": capacity.snapshots,
            "kv": self.kv,
            "kv_tokens": self.kv_tokens,
            "memory": {
                "total_bytes": fitted.memory.total_bytes,
                "gpu_bytes": fitted.memory.gpu_bytes,
                "limit_bytes": fitted.limit_bytes,
                "free_bytes": self.free_bytes,
                "for_another_machine": self.for_another_machine,
                **asdict(fitted.memory),
            },
            "drafting": {
                "depth": capacity.depth,
                "shortlist": capacity.shortlist,
                "stash_bytes": asdict(StashSizes.of(fitted.plan)),
                "rollback_bytes": rollback_bytes(fitted.plan),
            },
            "decode": asdict(self.decode),
            "prefill": asdict(self.prefill),
        }


def report_plan(model: str, options: EngineOptions) -> PlanReport:
    """`model` may also be a bare config. The checked `options` may have a `memory` that only another machine has."""
    name, spec, tensors = read_headers(model, options.get("quant"), options.get("mtp"))
    free, budget = free_memory(), int(options.get("memory") or 0)
    fitted = fit(spec, tensors, options, sys.maxsize if budget > free else None)
    decode, prefill = (fitted.plan.cost(Extent(n, 1, 1, n, n * (n + 1) // 2)) for n in (1, PREFILL_TOKENS))
    return PlanReport(name, options.get("kv") or "f16", fitted, free, budget > free, decode, prefill)
