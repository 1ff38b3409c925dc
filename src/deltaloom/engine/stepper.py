"""One step of the engine: draft, run, and keep what was right."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter

from deltaloom.backends.program import Program
from deltaloom.backends.step import Chunk, Outputs, run_step
from deltaloom.engine.drafting.head import HeadDrafter
from deltaloom.engine.drafting.speculator import Drafting, Speculator
from deltaloom.engine.job import Job
from deltaloom.engine.lanes import Lanes
from deltaloom.engine.meter import Meter
from deltaloom.engine.scheduler import Share
from deltaloom.engine.stashes import Stashes
from deltaloom.plan.inputs import Capacity


class Stepper:
    def __init__(
        self, program: Program, capacity: Capacity, lanes: Lanes, stashes: Stashes, drafting: Drafting, meter: Meter
    ) -> None:
        self._program, self._capacity, self._lanes, self._stashes = program, capacity, lanes, stashes
        self._meter = meter
        self._speculator = Speculator(drafting, HeadDrafter(program, stashes, meter) if capacity.shortlist else None)

    def step(self, shares: Mapping[Job, Share]) -> None:
        """Afterwards, the jobs that have ended have a `reason` or an `error`."""
        with _failing(*shares):  # These sequences' states would be unknown. The others can go on.
            spare = self._spare_rows(shares) if self._speculator.has_time(shares.values()) else 0
            rooms = {job: room for job in shares if spare and (room := self._room(job))}
            if rooms:
                self._speculator.draft(rooms, spare, _propose)
            batch = {}
            for job in (job for job in shares if not job.error):
                with _failing(job):
                    batch[job] = self._chunk(job, shares[job])
            began = perf_counter()
            outputs = run_step(self._program, list(batch.values()))
            if rooms.keys() == batch.keys():
                self._speculator.time(len(batch), len(outputs.tokens) - len(batch), perf_counter() - began)
            self._meter.charge({job.bill: chunk for job, chunk in batch.items()})
            kept = {}
            for job, chunk in batch.items():
                own, outputs = outputs[: len(chunk.draws)], outputs[len(chunk.draws) :]
                with _failing(job):
                    kept[job] = self._commit(job, shares[job].rows, chunk, own)
            self._speculator.learn({job: kept[job] for job in rooms if job in kept})
            if self._capacity.snapshots:  # The cache is about to take these, and one flush serves them all.
                self._stashes.flush(job.lane.slot for job in kept if job.reason)

    def _room(self, job: Job) -> int:
        lane, room = job.lane, min(job.room, self._capacity.depth)
        return room and min(room, self._lanes.reserve(lane, room))

    def _spare_rows(self, shares: Mapping[Job, Share]) -> int:
        rows, outputs = (sum(column) for column in zip(*((s.rows, s.outputs) for s in shares.values()), strict=True))
        return min(self._capacity.rows - rows, self._capacity.outputs - outputs)

    def _chunk(self, job: Job, share: Share) -> Chunk:
        job.started = job.started or perf_counter()
        lane, drafts, draws = job.lane, job.sampler.drafts, job.sampler.draws
        tokens = lane.tokens[lane.computed : lane.computed + share.rows]
        tokens.extend(drafts)
        carry = self._stashes.carry(lane.slot, len(tokens) if drafts else 0)
        return Chunk(
            lane.slot, lane.computed, tokens, lane.pages, draws * share.outputs, carry, adapter=lane.adapter.number
        )

    def _commit(self, job: Job, rows: int, chunk: Chunk, outputs: Outputs) -> Outputs:
        """The job sees its tokens before any draft is kept, since a state cannot be cut back to a stop."""
        drafts = job.take(rows, outputs)
        self._stashes.accept(chunk.slot, chunk.carry, rows + drafts)
        self._lanes.advance(job.lane, rows + drafts)
        return outputs[: 1 + drafts]


def _propose(job: Job, token: int) -> bool:
    with _failing(job):
        return job.sampler.propose(token)
    return False


@contextmanager
def _failing(*jobs: Job) -> Iterator[None]:
    """Gives any error to these jobs, and to no others."""
    try:
        yield
    except Exception as error:
        for job in jobs:
            job.error = job.error or error
