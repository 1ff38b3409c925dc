"""The memory that a process will hold at its fullest: what its program allocates, and allowances for the rest.

The allowances are measured with CPython on Linux, as docs/memory.md describes.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from deltaloom.backends.footprint import Footprint
from deltaloom.plan.buffers import Sizes
from deltaloom.plan.inputs import PAGE_TOKENS

INTERPRETER_BYTES = 60 << 20  # Python, NumPy and the other libraries that every start imports.
VOCAB_TOKEN_BYTES = 200  # The tokenizer's tables, for each token of the vocabulary.
REQUEST_BYTES = 256 << 10  # A running request's threads and objects.
HELD_TOKEN_BYTES = 64  # A token id, in a request's lists and in the prefix cache.


@dataclass(frozen=True)
class MemoryPlan:
    """Bytes by part. `allocations` are exact, and `allowances` are bounds."""

    allocations: Mapping[str, int]
    allowances: Mapping[str, int]

    @property
    def parts(self) -> dict[str, int]:
        return {**self.allocations, **self.allowances}

    @property
    def total_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def idle_bytes(self) -> int:
        """What is held before any weight is loaded."""
        return self.allowances["interpreter"] + self.allowances["tokenizer"]


def plan_memory(footprint: Footprint, sizes: Sizes) -> MemoryPlan:
    allowances = Counter(
        interpreter=INTERPRETER_BYTES,
        tokenizer=VOCAB_TOKEN_BYTES * sizes["vocab"],
        requests=REQUEST_BYTES * sizes["sequences"] + HELD_TOKEN_BYTES * PAGE_TOKENS * sizes["pages"],
    )
    allowances.update(footprint.allowances(sizes))
    return MemoryPlan(dict(footprint.allocations(sizes)), dict(allowances))
