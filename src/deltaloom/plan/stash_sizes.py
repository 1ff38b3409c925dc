"""The memory that carried state takes, beside what it spares."""

from collections import Counter
from dataclasses import astuple, dataclass, fields
from typing import Self

from deltaloom.plan.buffers import Role
from deltaloom.plan.inputs import SLOTS
from deltaloom.plan.plan import Plan


@dataclass(frozen=True)
class StashSizes:
    """Bytes of each kind of buffer, over all layers. A stash is slots x (depth + 1 + LAZY_ROWS) x its width x 4.

    They come from the plan's own buffers, which are what a program allocates and what the preflight counts.
    """

    decay_stash: int  # Of width value_heads, in each GDN layer.
    key_stash: int  # key_heads x key_dim
    update_stash: int  # value_heads x value_dim
    conv_stash: int  # conv_channels
    hidden_stash: int  # hidden, once, for the MTP head.
    carries: int  # The table of a verify or a flush: each sequence's stash, pending count and flags.

    @classmethod
    def of(cls, plan: Plan) -> Self:
        nbytes: Counter[str] = Counter()
        for name, buffer in plan.used.items():
            nbytes[name.rpartition(".")[2]] += buffer.nbytes(plan.sizes)
        return cls(*(nbytes[field.name] for field in fields(cls)))

    @property
    def total_bytes(self) -> int:
        return sum(astuple(self))


def rollback_bytes(plan: Plan) -> int:
    """What it would take instead to keep a state for each draft of each sequence."""
    states = (buffer for buffer in plan.used.values() if buffer.role is Role.STATE and buffer.shape[0] == SLOTS)
    kept = {**plan.sizes, "slots": plan.sizes["sequences"] * plan.sizes["depth"]}
    return sum(buffer.nbytes(kept) for buffer in states)
