"""deltaloom runs hybrid Gated DeltaNet language models."""

from typing import TYPE_CHECKING

from deltaloom.errors import DeltaloomError, ModelError, OptionError, RequestError

if TYPE_CHECKING:
    from deltaloom.llm import LLM

__all__ = ["LLM", "DeltaloomError", "ModelError", "OptionError", "RequestError"]


def __getattr__(name: str) -> "type[LLM]":
    """Imports `LLM` on first use, so that `deltaloom --help` does not wait for NumPy."""
    if name != "LLM":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from deltaloom.llm import LLM

    return LLM
