"""What training a model would take, for one pass over one sample with loss on every token."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from deltaloom.engine.sizing import check_context
from deltaloom.errors import OptionError
from deltaloom.formats.adapter import projections
from deltaloom.formats.headers import read_headers
from deltaloom.formats.spec import ModelSpec
from deltaloom.formats.tensor import Tensor
from deltaloom.models.decoder import build_plan
from deltaloom.options import EngineOptions
from deltaloom.plan.cost import Cost
from deltaloom.plan.inputs import Capacity
from deltaloom.plan.training import LoraShape
from deltaloom.report.blueprint import Blueprint, Curve, Host, Workload, doublings
from deltaloom.train.settings import LORA_SCALE
from deltaloom.train.sizing import PASS_ROWS, TrainingFit, fit_training

_USED_OPTIONS = "device", "threads", "memory", "quant", "context"


@dataclass(frozen=True)
class TrainingReport(Blueprint[TrainingFit]):
    rank: int | None  # None trains every weight.

    @property
    def tokens(self) -> int:
        return self.fitted.plan.sizes["rows"]

    @property
    def trained_values(self) -> int:
        plan = self.fitted.plan
        return sum(plan.buffers[name].nbytes(plan.sizes) for name in plan.trained) // 4

    @property
    def counts(self) -> dict[str, Cost]:
        return {"train": self.fitted.cost()}

    @property
    def workloads(self) -> dict[str, Workload]:
        return {"train": Workload(self.tokens, self.fitted.full_pass())}

    def curves(self) -> dict[str, Curve]:
        def allocated(tokens: int) -> int:
            return self.footprint.allocations({**self.fitted.plan.sizes, "rows": tokens, "context": tokens}).total()

        rest = self.fitted.memory.total_bytes - allocated(self.tokens)
        lengths = doublings(self.tokens // 4, 8 * self.tokens)
        return {f"{self.fitted.recomputed} recomputed": {tokens: rest + allocated(tokens) for tokens in lengths}}

    def choices(self) -> list[tuple[str, int, str]]:
        return [
            ("context", self.tokens, "tokens in one pass"),
            ("trained", self.trained_values, f"values, in LoRAs of rank {self.rank}" if self.rank else "weights"),
            ("recomputed", self.fitted.recomputed, "layers, whose activations are not kept"),
        ]

    def as_dict(self) -> dict[str, Any]:
        return super().as_dict() | {
            "rank": self.rank,
            "trained_values": self.trained_values,
            "recomputed_layers": self.fitted.recomputed,
            "train": asdict(self.fitted.cost()),
        }


def report_training(model: str, options: EngineOptions, rank: int | None) -> TrainingReport:
    """As `report_plan`. The `context` is the tokens of a pass."""
    return fitted_report(*read_headers(model, options.get("quant"), None), options, rank)


def fitted_report(
    name: str, spec: ModelSpec, tensors: Mapping[str, Tensor], options: EngineOptions, rank: int | None
) -> TrainingReport:
    if unused := [option for option in options if option not in _USED_OPTIONS]:
        raise OptionError(f"--{unused[0].replace('_', '-')} has no part in training, so it cannot go with --train")
    tokens, host = options.get("context") or min(PASS_ROWS, spec.max_context), Host.of(options)
    check_context(tokens, spec)
    loras = dict.fromkeys(projections(spec, tensors), LoraShape(rank, LORA_SCALE)) if rank else None
    fitted = fit_training(spec, tensors, options, rows=tokens, loras=loras, available=host.available)
    network = build_plan(spec, tensors, Capacity(context=tokens, slots=1, pages=1, rows=tokens))
    return TrainingReport(name, fitted, network, host, rank)
