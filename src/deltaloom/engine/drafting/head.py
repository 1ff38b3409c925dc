"""The drafter that runs the model's multi-token prediction (MTP) head."""

from collections.abc import Callable, Mapping

from deltaloom.backends.program import Program
from deltaloom.backends.step import Chunk, run_step, write_shortlist
from deltaloom.engine.drafting.shortlist import Shortlist
from deltaloom.engine.job import Job
from deltaloom.engine.stashes import Stashes


class HeadDrafter:
    """All that it knows of a sequence is in the sequence's state, so it can draft at once after a cache hit."""

    def __init__(self, program: Program, stashes: Stashes) -> None:
        self.shortlist = Shortlist(program.plan.sizes["vocab"], program.plan.sizes["shortlist"])
        self._program, self._stashes = program, stashes

    def draft(self, depths: Mapping[Job, int], propose: Callable[[Job, int], bool]) -> int:
        """Guesses a token for all jobs at once, until each has its depth or refuses one. Returns the number of runs."""
        if self.shortlist.changed:
            write_shortlist(self._program, self.shortlist.tokens)
            self.shortlist.changed = False
        guesses, runs = dict.fromkeys(depths, -1), 0
        while guesses:
            batch = [self._chunk(job, guess) for job, guess in guesses.items()]
            tokens, runs = run_step(self._program, batch, "draft").tokens, runs + 1
            guesses = {job: row for row, job in enumerate(guesses) if propose(job, tokens[row]) and runs < depths[job]}
        return runs

    def _chunk(self, job: Job, guess: int) -> Chunk:
        """The head draws with the very noise, penalties and mask that the model will, and so agrees more often."""
        lane, drafts = job.lane, job.sampler.drafts
        position, newest = lane.computed + len(drafts), (drafts or lane.tokens)[-1:]
        return Chunk(lane.slot, position, newest, lane.pages, job.sampler.draws[-1:], self._stashes[lane.slot], guess)
