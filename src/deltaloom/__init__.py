"""deltaloom runs hybrid Gated DeltaNet language models."""

from typing import TYPE_CHECKING

from deltaloom.errors import (
    CheckpointError,
    ContextError,
    DeltaloomError,
    DeviceError,
    ModelError,
    OptionError,
    RequestError,
)

if TYPE_CHECKING:
    from deltaloom.engine.checkpoint import Checkpoint
    from deltaloom.llm import LLM

__all__ = [
    "LLM",
    "Checkpoint",
    "CheckpointError",
    "ContextError",
    "DeltaloomError",
    "DeviceError",
    "ModelError",
    "OptionError",
    "RequestError",
]


def __getattr__(name: str) -> type:
    """Imports these on first use, so that `deltaloom --help` does not wait for NumPy."""
    if name not in ("LLM", "Checkpoint"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from deltaloom.engine.checkpoint import Checkpoint
    from deltaloom.llm import LLM

    return LLM if name == "LLM" else Checkpoint
