"""What serving a model would take with some options, from its headers alone."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from deltaloom.engine.fitter import MOST_SLOTS, full_capacity
from deltaloom.engine.sizing import Fit, fit
from deltaloom.formats.headers import read_headers
from deltaloom.options import EngineOptions, Kv
from deltaloom.plan.cost import Cost
from deltaloom.plan.inputs import PAGE_TOKENS, Extent
from deltaloom.plan.stash_sizes import StashSizes, rollback_bytes
from deltaloom.report.blueprint import Blueprint, Curve, Host, Workload, doublings

PREFILL_TOKENS = 512
DECODE_LENGTH = 32  # Halfway through a short answer.


@dataclass(frozen=True)
class PlanReport(Blueprint[Fit]):
    kv: Kv
    max_context: int

    @property
    def kv_tokens(self) -> int:
        return self.fitted.capacity.pages * PAGE_TOKENS

    @property
    def counts(self) -> dict[str, Cost]:
        """Of one token and of PREFILL_TOKENS, each at an empty context and with one row of logits."""
        sizes = {"decode": 1, "prefill": PREFILL_TOKENS}
        return {name: self.fitted.plan.cost(_chunk(0, rows, rows)) for name, rows in sizes.items()}

    @property
    def workloads(self) -> dict[str, Workload]:
        rows = self.fitted.capacity.rows
        prompt = [_chunk(start, rows, PREFILL_TOKENS) for start in range(0, PREFILL_TOKENS, rows)]
        return {
            "prefill": Workload(PREFILL_TOKENS, prompt),
            "decode": Workload(1, [_chunk(DECODE_LENGTH - 1, 1, DECODE_LENGTH)]),
        }

    def curves(self) -> dict[str, Curve]:
        """Here every slot can fill its context at once. On a GPU, they are of the GPU's memory."""
        fitted = self.fitted

        def nbytes(context: int, slots: int) -> int:
            memory = fitted.memory_at(replace(full_capacity(context, slots), snapshots=fitted.capacity.snapshots))
            return memory.gpu_bytes or memory.total_bytes

        contexts = doublings(min(PREFILL_TOKENS, fitted.capacity.context, self.max_context // 2), self.max_context)
        return {
            f"{slots} slot{'s' * (slots > 1)}": {context: nbytes(context, slots) for context in contexts}
            for slots in sorted({1, 2, 4, MOST_SLOTS, fitted.capacity.slots})
        }

    def choices(self) -> list[tuple[str, int, str]]:
        capacity = self.fitted.capacity
        return [
            ("context", capacity.context, "tokens in one sequence"),
            ("slots", capacity.slots, "sequences in one step"),
            ("snapshots", capacity.snapshots, "states in the prefix cache"),
            ("KV tokens", self.kv_tokens, f"in {self.kv}, shared by slots and snapshots"),
            ("drafts", capacity.depth, "of one sequence in one step, at most"),
            ("shortlist", capacity.shortlist, "tokens that the MTP head chooses from"),
        ]

    def as_dict(self) -> dict[str, Any]:
        fitted, capacity = self.fitted, self.fitted.capacity
        return super().as_dict() | {
            "gpu": fitted.card and asdict(fitted.card),
            "slots": capacity.slots,
            "snapshots": capacity.snapshots,
            "kv": self.kv,
            "kv_tokens": self.kv_tokens,
            "drafting": {
                "depth": capacity.depth,
                "shortlist": capacity.shortlist,
                "stash_bytes": asdict(StashSizes.of(fitted.plan)),
                "rollback_bytes": rollback_bytes(fitted.plan),
            },
            **{name: asdict(cost) for name, cost in self.counts.items()},
        }


def report_plan(model: str, options: EngineOptions) -> PlanReport:
    """`model` may also be a bare config. The checked `options` may have a `memory` that only another machine has."""
    name, spec, tensors = read_headers(model, options.get("quant"), options.get("mtp"))
    host = Host.of(options)
    fitted = fit(spec, tensors, options, host.available)
    return PlanReport(name, fitted, fitted.base, host, options.get("kv") or "f16", spec.max_context)


def _chunk(start: int, rows: int, length: int) -> Extent:
    """Up to that many rows of a sequence, of which only the last token gets logits."""
    end = min(start + rows, length)
    return Extent(end - start, 1, int(end == length), end, (end - start) * (start + 1 + end) // 2)
