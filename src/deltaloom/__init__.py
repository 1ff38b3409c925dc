"""deltaloom runs hybrid Gated DeltaNet language models."""

from importlib import import_module
from typing import TYPE_CHECKING

from deltaloom.errors import (
    CheckpointError,
    ContextError,
    DataError,
    DeltaloomError,
    DeviceError,
    ModelError,
    OptionError,
    RequestError,
    TrainingError,
)
from deltaloom.train import train  # The function takes the place of its package, which is still found by imports.

if TYPE_CHECKING:
    from deltaloom.engine.checkpoint import Checkpoint
    from deltaloom.formats.merge import merge
    from deltaloom.llm import LLM
    from deltaloom.plan.cost import Cost

__all__ = [
    "LLM",
    "Checkpoint",
    "CheckpointError",
    "ContextError",
    "Cost",
    "DataError",
    "DeltaloomError",
    "DeviceError",
    "ModelError",
    "OptionError",
    "RequestError",
    "TrainingError",
    "merge",
    "train",
]

_HOMES = {"LLM": "llm", "Checkpoint": "engine.checkpoint", "Cost": "plan.cost", "merge": "formats.merge"}


def __getattr__(name: str) -> object:
    """Imports these on first use, so that `deltaloom --help` does not wait for NumPy."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
