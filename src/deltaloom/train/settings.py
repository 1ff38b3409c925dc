"""The options that decide a run's result, with their defaults. A run saves them, and keeps them when it is resumed."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from deltaloom.engine.sizing import check_context
from deltaloom.errors import OptionError
from deltaloom.formats.locate import expanded
from deltaloom.formats.spec import ModelSpec
from deltaloom.options import Decay, Quant

RANK, LORA_SCALE = 16, 2.0  # The scale is alpha over the rank.
# Over the model's width, these give the customary 2e-4 and 2e-5 at 2,560. A narrow model needs more to learn at all.
LORA_RATE, FULL_RATE = 0.512, 0.0512

_PATHS = "adapter", "chat_template"  # These may move. What they hold is compared in their place.
_CONFLICTS = {
    "full": ("rank", "alpha", "adapter", "quant"),
    "adapter": ("rank", "alpha"),
    "resume": ("overwrite",),
}


@dataclass(frozen=True)
class Settings:
    """`options.TrainingOptions` describes them. None leaves the value to the data, or says that it does not apply."""

    lr: float
    context: int
    steps: int | None = None
    epochs: float | None = None
    batch: int = 8
    warmup: int | None = None
    decay: Decay = "cosine"
    clip: float = 1.0
    weight_decay: float = 0.0
    rank: int | None = None
    alpha: float | None = None
    adapter: str | None = None
    full: bool = False
    seed: int = 0
    holdout: float | None = None
    cut: bool = False
    skip_bad: bool = False
    raw: bool = False
    quant: Quant | None = None
    chat_template: str | None = None


def check_conflicts(given: Mapping[str, Any]) -> None:
    for name, others in _CONFLICTS.items():
        for other in others:
            if given.get(name) and given.get(other):
                raise OptionError(f"{_flag(name)} cannot go with {_flag(other)}")


def new_settings(given: Mapping[str, Any], spec: ModelSpec) -> Settings:
    check_context(given.get("context", 0), spec)
    rate = (FULL_RATE if given.get("full") else LORA_RATE) / spec.hidden
    defaults: dict[str, Any] = {"lr": float(f"{rate:.2g}"), "context": spec.max_context}
    if not (given.get("full") or given.get("adapter")):
        defaults |= {"rank": RANK, "alpha": LORA_SCALE * given.get("rank", RANK)}
    return Settings(**defaults | _chosen(given))


def resumed_settings(given: Mapping[str, Any], saved: Settings) -> Settings:
    """Refuses a setting that is given and is not the saved one."""
    differences = [
        f"{_flag(name)} is {value}, and was {'not set' if before is None else before}"
        for name, value in _chosen(given).items()
        if value != (before := getattr(saved, name)) and name not in _PATHS
    ]
    if differences:
        raise OptionError(
            f"cannot resume with other settings: {'; '.join(differences)}. "
            "To train its result further, start a new run from it."
        )
    return replace(saved, **_chosen(given))


def _chosen(given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the checked options that are settings, as JSON holds them."""
    values = {field.name: given[field.name] for field in fields(Settings) if field.name in given}
    return values | {name: str(expanded(values[name]).absolute()) for name in _PATHS if name in values}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
