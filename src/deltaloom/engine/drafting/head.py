"""The drafter that runs the model's multi-token prediction (MTP) head."""

from collections.abc import Callable, Mapping

from deltaloom.backends.program import Program
from deltaloom.backends.step import Chunk, run_step, write_shortlist
from deltaloom.engine.drafting.shortlist import Shortlist
from deltaloom.engine.job import Job
from deltaloom.engine.meter import Meter
from deltaloom.engine.stashes import Stashes


class HeadDrafter:
    """All that it knows of a sequence is in the sequence's state, so it can draft at once after a cache hit."""

    def __init__(self, program: Program, stashes: Stashes, meter: Meter) -> None:
        self.shortlist = Shortlist(program.plan.sizes["vocab"], program.plan.sizes["shortlist"])
        self.tally = program.tally(self.shortlist.learnt_count)
        self._program, self._stashes, self._meter = program, stashes, meter
        meter.tariff("draft")  # Now, or deriving it would be timed as a part of the first draft.

    def draft(self, depths: Mapping[Job, int], propose: Callable[[Job, int], bool]) -> dict[Job, list[int]]:
        """Guesses a token for all jobs at once, until each has its depth or refuses one. Returns all the guesses."""
        if self.shortlist.changed:
            write_shortlist(self._program, self.shortlist.tokens)
            self.shortlist.changed = False
        guesses: dict[Job, list[int]] = {job: [] for job in depths}
        last_rows = dict.fromkeys(depths, -1)
        while last_rows:
            batch = {job.bill: self._chunk(job, row) for job, row in last_rows.items()}
            outputs = run_step(self._program, list(batch.values()), "draft")
            self._meter.charge(batch, "draft")
            for row, job in enumerate(list(last_rows)):
                guesses[job].append(outputs.tokens[row])
                last_rows[job] = row
                if not propose(job, outputs.tokens[row]) or len(guesses[job]) == depths[job]:
                    del last_rows[job]
        return guesses

    def _chunk(self, job: Job, guess: int) -> Chunk:
        """The head draws with the very noise, penalties and mask that the model will, and so agrees more often."""
        lane, drafts = job.lane, job.sampler.drafts
        position, newest = lane.computed + len(drafts), (drafts or lane.tokens)[-1:]
        return Chunk(lane.slot, position, newest, lane.pages, job.sampler.draws[-1:], self._stashes[lane.slot], guess)
