"""A program with no network in it, for testing what drives programs."""

import time
from collections.abc import Callable

import numpy as np

from deltaloom.backends.host import HostProgram
from deltaloom.formats.tensor import NUMPY_TYPES
from deltaloom.plan.buffers import Role
from deltaloom.plan.inputs import Extent
from deltaloom.plan.plan import Plan


def next_token(tokens: list[int], vocab: int) -> int:
    """What `SummingProgram` samples after these tokens."""
    return (sum(tokens) + len(tokens)) % vocab


class SummingProgram(HostProgram):
    """Its state is the sum of a slot's tokens, so a row that is lost, repeated or misplaced changes the output."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.numerics = plan, "sums"
        self.extents: list[Extent] = []
        self.before_step: Callable[[], object] = lambda: time.sleep(1e-4)  # A real step releases the GIL too.
        self.closed = False
        self._arrays = {
            name: np.zeros(buffer.extents(plan.sizes), NUMPY_TYPES[buffer.dtype])
            for name, buffer in plan.used.items()
            if buffer.role in (Role.INPUT, Role.OUTPUT, Role.STATE)
        }
        self._sums = self._arrays["layers.0.conv_window"][:, 0, 0]

    def view(self, name: str) -> np.ndarray:
        return self._arrays[name]

    def run(self, extent: Extent) -> None:
        self.before_step()
        self.extents.append(extent)
        results = []
        for row in range(extent.rows):
            slot = self.view("sequence_slots")[self.view("row_sequences")[row]]
            token, position = int(self.view("tokens")[row]), int(self.view("positions")[row])
            self._sums[slot] = token + (self._sums[slot] if position else 0)
            results.append((int(self._sums[slot]) + position + 1) % self.plan.sizes["vocab"])
        for output, row in enumerate(self.view("output_rows")[: extent.outputs]):
            self.view("sampled")[output] = self.view("logits")[output] = results[row]

    def close(self) -> None:
        self.closed = True
