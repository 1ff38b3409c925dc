"""Operation counters."""

import operator
from dataclasses import dataclass
from typing import Self


@dataclass
class Cost:
    """Operations by kind, and bytes read and written, as Python's integers, which are exact at any size.

    A product of [m, k] and [k, n] is 2mnk. Attention is 2d for each query, key and head, in each of its two products.
    An activation is 1 for each element, and a norm 6. `a + b` is a new Cost, and the methods change one in place.
    """

    matmul_ops: int = 0
    attention_ops: int = 0
    recurrence_ops: int = 0
    activation_ops: int = 0
    normalization_ops: int = 0
    memory_read_bytes: int = 0
    memory_write_bytes: int = 0

    @property
    def total_ops(self) -> int:
        return sum(vars(self).values()) - self.total_bytes

    @property
    def total_bytes(self) -> int:
        return self.memory_read_bytes + self.memory_write_bytes

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(operator.add, vars(self).values(), vars(other).values()))

    def add(self, **counts: int) -> None:
        """Raises some counters, by name. A count that is not a whole number, or an unknown name, changes none."""
        self.merge(type(self)(**{name: operator.index(count) for name, count in counts.items()}))

    def merge(self, other: Self) -> None:
        vars(self).update(vars(self + other))

    def reset(self) -> None:
        vars(self).update(vars(type(self)()))
