"""The loop that serves requests: schedule, run, commit."""

import math
import os
import threading
from array import array
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from time import perf_counter
from typing import Literal

from deltaloom.backends.program import Program
from deltaloom.backends.step import Chunk, Outputs, run_step
from deltaloom.engine.checkpoint import Checkpoint
from deltaloom.engine.disk import THREAD_NAME as DISK_THREAD
from deltaloom.engine.disk import DiskTier
from deltaloom.engine.lanes import Lane, Lanes
from deltaloom.engine.request import Outcome, Request, Timings, Usage, check_prompt, check_tokens
from deltaloom.engine.sampler import Sampler
from deltaloom.engine.scheduler import Scheduler, Share
from deltaloom.engine.store import StateStore
from deltaloom.errors import ModelError, RequestError
from deltaloom.plan.inputs import Capacity, Extent
from deltaloom.plan.plan import Plan

FLOAT_COST = 3  # Of an operation in attention, beside one in an int8 matmul.


@dataclass(eq=False)
class _Job:
    """A request in progress. It ends when its lane holds `limit` tokens."""

    request: Request
    lane: Lane
    sampler: Sampler
    limit: int
    submitted: float
    started: float | None = None
    first_token: float | None = None


class Engine:
    """Owns a program, and the one thread that uses it.

    Other threads only put to a queue and set flags. They hold no lock, so an interrupt in one leaves nothing half done.
    """

    def __init__(
        self,
        program: Program,
        plan: Plan,
        capacity: Capacity,
        fingerprint: Callable[[], str],
        disk: tuple[Path, int] | None = None,
    ) -> None:
        """`plan` is the unfused one. `disk` is a folder for checkpoints, and its cap in bytes.

        `fingerprint` reads all the weights, so it is called only when a checkpoint crosses the engine's border.
        """
        self.capacity = capacity
        self.vocab = program.plan.sizes["vocab"]
        self._program = program
        self._fingerprint = cache(fingerprint)
        self._store = StateStore(program, plan)
        self._disk = DiskTier(*disk, self._store, self._fingerprint()) if disk else None
        self._scheduler = Scheduler(capacity, Lanes(capacity, self._store, self._disk), _horizon(plan))
        self._jobs: dict[Lane, _Job] = {}
        self._inbox: SimpleQueue[_Job | None] = SimpleQueue()
        self._closed = False
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="deltaloom-engine", daemon=True)
        self._thread.start()

    def check(self, request: Request) -> None:
        """Refuses what a step would refuse, so that a bad request never shares a batch with good ones."""
        if self._closed:
            raise RequestError("the model is closed")
        generates = request.logits is None and not request.capture
        check_prompt(request.prompt, self.capacity.context, self.vocab, room=int(generates))
        check_tokens(request.sampling.get("logit_bias") or (), self.vocab)
        if request.capture:
            self._fingerprint()  # Here, so that it holds up no step.
        if checkpoint := request.checkpoint:
            checkpoint.check(self._store, self._fingerprint())
            if tuple(request.prompt[:-1][: checkpoint.length]) != checkpoint.token_ids:
                raise RequestError("the prompt must be the checkpoint's tokens and at least one more")

    def submit(self, request: Request) -> None:
        """Queues a request and returns at once."""
        self.check(request)
        length = len(request.prompt)
        limit = min(length + (request.max_tokens or self.capacity.context), self.capacity.context)
        lane = Lane(array("i", request.prompt), request.logits is not None, request.outline, request.checkpoint)
        sampler = Sampler(request.sampling, request.prompt, limit - length)
        self._inbox.put(_Job(request, lane, sampler, limit, perf_counter()))
        # Looking after the put closes the race with `close`: a job that the loop missed is always refused here.
        if self._closed:
            raise RequestError("the model is closed")
        if os.getpid() != self._pid:  # Not `is_alive`, which an interrupt can turn False for good in Python 3.11.
            raise RequestError("the model was loaded in another process; load it after the fork")

    def close(self) -> None:
        """Lets the current step end, fails the requests that are left, and frees the program."""
        self._closed = True
        self._inbox.put(None)
        # The garbage collector may call this on any thread, even one that the engine's thread waits for.
        if not threading.current_thread().name.startswith((self._thread.name, DISK_THREAD)):
            self._thread.join()

    def _serve(self) -> None:
        try:
            is_open = True
            while is_open:
                is_open = self._receive()
                for job in [job for job in self._jobs.values() if job.request.cancelled]:
                    self._finish(job, self._outcome(job, "cancelled"))
                if is_open and self._jobs:
                    self._step(self._scheduler.schedule())
        finally:
            self._closed = True
            while not self._inbox.empty():
                self._admit(self._inbox.get())
            for job in list(self._jobs.values()):
                self._finish(job, RequestError("the model was closed before the request finished"))
            if self._disk:
                self._disk.close()
            del self._store, self._scheduler, self._disk  # They hold views of the program's memory.
            self._program.close()

    def _receive(self) -> bool:
        """Takes in new requests, and sleeps while there is nothing to do. Returns False once closed."""
        while not self._closed and not (self._jobs and self._inbox.empty()):
            self._admit(self._inbox.get())
        return not self._closed

    def _admit(self, job: _Job | None) -> None:
        if job:
            self._jobs[job.lane] = job
            self._scheduler.add(job.lane)

    def _step(self, shares: list[Share]) -> None:
        batch = []
        for lane, rows, outputs in shares:
            job = self._jobs[lane]
            job.started = job.started or perf_counter()
            tokens = lane.tokens[lane.computed : lane.computed + rows]
            batch.append(Chunk(lane.slot, lane.computed, tokens, lane.pages, [job.sampler.draw] * outputs))
        try:
            results = run_step(self._program, batch)
        except Exception as error:  # These sequences' states are now unknown. The others can go on.
            for share in shares:
                self._finish(self._jobs[share.lane], error)
            return
        first = 0
        for share in shares:
            job = self._jobs[share.lane]
            ending: Outcome | Exception | None
            try:
                ending = self._commit(job, share, results, first)
            except Exception as error:
                ending = error
            if ending is not None:
                self._finish(job, ending)
            first += share.outputs

    def _commit(self, job: _Job, share: Share, results: Outputs, first: int) -> Outcome | None:
        """Takes in a share's results, which start at output `first`. Returns the outcome if the job has ended."""
        lane, request = job.lane, job.request
        self._scheduler.commit(share)
        if request.logits is not None:
            request.logits[lane.computed - share.rows : lane.computed] = results.logits[first : first + share.rows]
            return self._outcome(job, "length") if lane.computed == len(lane.tokens) else None
        if not share.outputs:
            return None
        if request.capture:
            checkpoint = Checkpoint.capture(self._store, lane.place, lane.tokens, self._fingerprint())
            return replace(self._outcome(job, "length"), checkpoint=checkpoint)
        token = results.tokens[first]
        if not math.isfinite(results.logits[first, token]):
            raise ModelError("the model's logits are not numbers, so its weights are damaged; fetch the file again")
        job.first_token = job.first_token or perf_counter()
        lane.tokens.append(token)
        job.sampler.accept(token)
        if request.on_token(token):
            return self._outcome(job, "stop")
        return self._outcome(job, "length") if len(lane.tokens) == job.limit else None

    def _outcome(self, job: _Job, reason: Literal["stop", "length", "cancelled"]) -> Outcome:
        now, length = perf_counter(), len(job.request.prompt)
        started, first_token, tokens = job.started or now, job.first_token or now, job.lane.tokens[length:].tolist()
        timings = Timings(started - job.submitted, first_token - started, now - first_token)
        return Outcome(tokens, reason, Usage(length, len(tokens), job.lane.cached or 0), timings)

    def _finish(self, job: _Job, ending: Outcome | Exception) -> None:
        self._scheduler.release(job.lane, intact=isinstance(ending, Outcome))
        del self._jobs[job.lane]
        with suppress(Exception):  # Its caller is gone, and there is nobody left to tell.
            job.request.on_finish(ending)


def _horizon(plan: Plan) -> float:
    """The position at which a row's attention takes as long as its matmuls."""
    row = plan.cost(Extent(rows=1, sequences=1, outputs=0, longest=1, attended=1))
    return row.matmul_ops / (FLOAT_COST * row.attention_ops) if row.attention_ops else math.inf
