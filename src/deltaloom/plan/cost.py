"""Operation counts. A multiply-add is two operations."""

from dataclasses import dataclass, fields
from typing import Self


@dataclass(frozen=True)
class Cost:
    matmul_ops: int = 0
    attention_ops: int = 0
    recurrence_ops: int = 0
    activation_ops: int = 0
    normalization_ops: int = 0
    memory_read_bytes: int = 0
    memory_write_bytes: int = 0

    def __add__(self, other: Self) -> Self:
        return type(self)(*(getattr(self, field.name) + getattr(other, field.name) for field in fields(self)))
