"""Typed access to settings that came from a file, so that a wrong one is named before anything relies on it."""

import json
import reprlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

from deltaloom.errors import ModelError

T = TypeVar("T")

LARGEST_SIZE = 1 << 24  # Far above any real width, vocabulary or context.


@dataclass(frozen=True)
class Fields:
    """A JSON object, or a GGUF file's metadata. A null counts as absent, and a key with no default is required."""

    source: Path
    values: Mapping[str, object]

    @classmethod
    def parse(cls, source: Path, document: bytes) -> Self:
        try:
            values = json.loads(document)
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{source} does not hold valid JSON: {error}") from error
        if not isinstance(values, dict):
            raise ModelError(f"{source} should hold a JSON object, not {reprlib.repr(values)}")
        return cls(source, values)

    @classmethod
    def load(cls, source: Path, *, optional: bool = False) -> Self:
        """The JSON object in a file. An optional file that does not exist is empty."""
        if optional and not source.exists():
            return cls(source, {})
        return cls.parse(source, source.read_bytes())

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def error(self, problem: str) -> ModelError:
        return ModelError(f"{self.source}: {problem}")

    def wrong(self, key: str, expected: str) -> ModelError:
        """The error for a key that is absent, or is not what was expected."""
        if key not in self:
            return self.error(f"{key} is missing")
        return self.error(f"{key} should be {expected}, not {self._shown(key)}")

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """A value of exactly this type: true is no integer."""
        value = self.values[key] if key in self else default
        if type(value) is not kind:
            raise self.wrong(key, f"of type {kind.__name__}")
        return value

    def integer(self, key: str, default: int | None = None, *, least: int = 1, most: int = LARGEST_SIZE) -> int:
        value = self.values[key] if key in self else default
        if type(value) is not int or not least <= value <= most:
            raise self.wrong(key, f"an integer from {least} to {most}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.values[key] if key in self else default
        if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) <= sys.float_info.max:
            raise self.wrong(key, "a finite number")
        return float(value)

    def positive(self, key: str, default: float | None = None) -> float:
        """A number above zero that float32 holds with room to spare."""
        value = self.number(key, default)
        if not 1e-15 <= value <= 1e15:
            raise self.wrong(key, "a positive number from 1e-15 to 1e15")
        return value

    def section(self, key: str) -> "Fields":
        """A nested object, which is empty if absent."""
        return Fields(self.source, self.get(key, dict, {}))

    def over(self, defaults: Mapping[str, object]) -> "Fields":
        """These settings, and the defaults for those that are absent."""
        return Fields(self.source, {**defaults, **{key: value for key, value in self.values.items() if key in self}})

    def require(self, key: str, *supported: object) -> None:
        """Refuses a setting, if present, that asks for arithmetic other than ours."""
        if key in self and self.values[key] not in supported:
            raise self.error(f"{key} = {self._shown(key)} is not supported")

    def _shown(self, key: str) -> str:
        value = self.values[key]
        return reprlib.repr(value[:8].tolist() if isinstance(value, memoryview) else value)
