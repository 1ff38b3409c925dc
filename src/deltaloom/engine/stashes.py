"""The host's side of carried state: which slot has which stash, and how many of its rows are pending.

A pending row is accepted, but not yet in the stored state. `plan.kernels` says what a step does with it.
"""

from collections.abc import Iterable

from deltaloom.backends.program import Program
from deltaloom.backends.step import NO_CARRY, Carry, Chunk, run_step


class Stashes:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._held: dict[int, Carry] = {}

    def __getitem__(self, slot: int) -> Carry:
        """Where the slot's pending rows are."""
        return self._held.get(slot, NO_CARRY)

    def carry(self, slot: int, tentative_rows: int) -> Carry:
        """For the slot's next step. A verify stores the pending rows only when its own would not fit after them."""
        if not tentative_rows:
            return self[slot]._replace(write_back=slot in self._held)
        sizes = self._program.plan.sizes
        if slot not in self._held:
            self._held[slot] = Carry(min(set(range(sizes["stashes"])) - {held.stash for held in self._held.values()}))
        full = self[slot].pending + tentative_rows > sizes["stash_rows"]
        return self[slot]._replace(write_back=full, tentative=True)

    def accept(self, slot: int, carry: Carry, rows: int) -> None:
        """Keeps the first `rows` rows of a step that ran with `carry`."""
        if carry.tentative:
            self._held[slot] = Carry(carry.stash, carry.pending * (not carry.write_back) + rows)
        else:
            self.discard(slot)

    def discard(self, slot: int) -> None:
        """For a slot whose state is of no further use."""
        self._held.pop(slot, None)

    def flush(self, slots: Iterable[int]) -> None:
        """Stores the pending rows of all these slots, in one step."""
        if held := [slot for slot in slots if slot in self._held]:
            run_step(self._program, [Chunk(slot, 0, (), (), carry=self.carry(slot, 0)) for slot in held])
            for slot in held:
                self.discard(slot)
