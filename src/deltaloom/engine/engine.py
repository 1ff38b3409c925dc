"""The loop that serves requests: schedule, run, commit."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from queue import SimpleQueue

from deltaloom.backends.program import Program
from deltaloom.backends.timeline import Timeline
from deltaloom.engine.checkpoint import Checkpoint
from deltaloom.engine.disk import THREAD_NAME as DISK_THREAD
from deltaloom.engine.disk import DiskTier
from deltaloom.engine.drafting.speculator import Drafting
from deltaloom.engine.fingerprint import adapted_fingerprint
from deltaloom.engine.job import Job
from deltaloom.engine.lanes import Lane, Lanes
from deltaloom.engine.meter import Meter
from deltaloom.engine.request import Outcome, Request, Status, check_prompt, check_tokens
from deltaloom.engine.scheduler import Scheduler
from deltaloom.engine.stepper import Stepper
from deltaloom.engine.store import StateStore
from deltaloom.errors import DeviceError, RequestError
from deltaloom.plan.adapters import Ranks
from deltaloom.plan.cost import Cost
from deltaloom.plan.inputs import Capacity
from deltaloom.plan.plan import Plan

FLOAT_COST = 3  # Of an operation in attention, beside one in an int8 matmul.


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
        drafting: Drafting = Drafting(),  # noqa: B008 - It is frozen.
        most_effort: float = math.inf,
        adapters: Sequence[Ranks] = (),
    ) -> None:
        """`plan` is unfused, and without the `adapters`. `disk` is a folder for checkpoints, and its cap in bytes.

        `fingerprint` reads all the weights, so it is called only when a checkpoint crosses the engine's border.
        `most_effort` is the scheduler's.
        """
        self.capacity = capacity
        self.vocab = program.plan.sizes["vocab"]
        self._program = program
        self._fingerprint = cache(fingerprint)
        self._store = StateStore(program, plan)
        self._disk = DiskTier(*disk, self._store, self._fingerprint()) if disk else None
        meter, self._cost = Meter(plan, adapters), Cost()
        self._scheduler = Scheduler(capacity, Lanes(capacity, self._store, self._disk), _horizon(meter), most_effort)
        self._stepper = Stepper(program, capacity, self._scheduler.lanes, self._store.stashes, drafting, meter)
        self._jobs: dict[Lane, Job] = {}
        self._inbox: SimpleQueue[Job | None] = SimpleQueue()
        self._closed = False
        self._loss: str | None = None  # Why the device stopped the engine, if it did.
        self._pid = os.getpid()
        self._publish()
        self._thread = threading.Thread(target=self._serve, name="deltaloom-engine", daemon=True)
        self._thread.start()

    def check(self, request: Request) -> None:
        """Refuses what a step would refuse, so that a bad request never shares a batch with good ones."""
        self._require_open()
        check_prompt(request.prompt, self.capacity.context, self.vocab, room=int(request.max_tokens != 0))
        check_tokens(request.sampling.get("logit_bias") or (), self.vocab)
        if request.capture:
            self._fingerprint()  # Here, so that it holds up no step.
        if checkpoint := request.checkpoint:
            checkpoint.check(self._store, self._fingerprint_of(request))
            if tuple(request.prompt[:-1][: checkpoint.length]) != checkpoint.token_ids:
                raise RequestError("the prompt must be the checkpoint's tokens and at least one more")

    def submit(self, request: Request) -> None:
        """Queues a request and returns at once."""
        self.check(request)
        self._inbox.put(Job(request, self.capacity.context))
        # Looking after the put closes the race with `close`: a job that the loop missed is always refused here.
        self._require_open()
        if os.getpid() != self._pid:  # Not `is_alive`, which an interrupt can turn False for good in Python 3.11.
            raise RequestError("the model was loaded in another process; load it after the fork")

    def status(self) -> Status:
        return replace(self._status, waiting=self._status.waiting + self._inbox.qsize(), alive=not self._closed)

    def cost(self) -> Cost:
        return replace(self._cost)

    def time(self, work: Callable[[], object]) -> Timeline:
        self._require_open()
        return self._program.time(work)

    def close(self) -> None:
        """Lets the current step end, fails the requests that are left, and frees the program."""
        self._closed = True
        self._inbox.put(None)
        # The garbage collector may call this on any thread, even one that the engine's thread waits for.
        if not threading.current_thread().name.startswith((self._thread.name, DISK_THREAD)):
            self._thread.join()

    def _require_open(self) -> None:
        if self._closed:
            raise DeviceError(self._loss) if self._loss else RequestError("the model is closed")

    def _fingerprint_of(self, request: Request) -> str:
        return adapted_fingerprint(self._fingerprint(), request.adapter.digest)

    def _serve(self) -> None:
        ending: Exception = RequestError("the model was closed before the request finished")
        try:
            is_open = True
            while is_open:
                is_open = self._receive()
                self._end_cancelled()
                if is_open and self._jobs:
                    self._step()
        except DeviceError as error:  # No state on it can be trusted any more.
            ending, self._loss = error, str(error)
        finally:
            self._closed = True
            while not self._inbox.empty():
                self._admit(self._inbox.get())
            for job in list(self._jobs.values()):
                self._finish(job, ending)
            if self._disk:
                self._disk.close()
            del self._store, self._scheduler, self._stepper, self._disk  # They hold views of the program's memory.
            self._program.close()

    def _receive(self) -> bool:
        """Takes in new requests, and sleeps while there is nothing to do. Returns False once closed."""
        while not self._closed and not (self._jobs and self._inbox.empty()):
            self._admit(self._inbox.get())
        return not self._closed

    def _admit(self, job: Job | None) -> None:
        if job:
            self._jobs[job.lane] = job
            self._scheduler.add(job.lane)

    def _end_cancelled(self) -> None:
        for job in [job for job in self._jobs.values() if job.request.cancelled]:
            self._finish(job, job.outcome())

    def _step(self) -> None:
        shares = {self._jobs[share.lane]: share for share in self._scheduler.schedule()}
        self._publish()
        self._stepper.step(shares)
        if loss := next((job.error for job in shares if isinstance(job.error, DeviceError)), None):
            raise loss
        for job in shares:
            if job.error or job.reason:
                self._finish(job, job.error or self._ending(job))

    def _ending(self, job: Job) -> Outcome | Exception:
        if not job.request.capture:
            return job.outcome()
        try:
            tokens = job.lane.tokens[: job.lane.computed]
            checkpoint = Checkpoint.capture(self._store, job.lane.place, tokens, self._fingerprint_of(job.request))
        except MemoryError as error:
            return error
        return replace(job.outcome(), checkpoint=checkpoint)

    def _finish(self, job: Job, ending: Outcome | Exception) -> None:
        self._scheduler.release(job.lane, intact=isinstance(ending, Outcome))
        del self._jobs[job.lane]
        self._cost += job.bill.cost()  # A new one, since other threads read it.
        self._publish()
        with suppress(Exception):  # Its caller is gone, and there is nobody left to tell.
            job.request.on_finish(ending)

    def _publish(self) -> None:
        lanes, capacity = self._scheduler.lanes, self.capacity
        running, pages_used = len(lanes.running), capacity.pages - lanes.pages.free
        waiting = len(self._jobs) - running
        self._status = Status(running, waiting, pages_used, capacity.pages, len(lanes.cache), capacity.snapshots, True)


def _horizon(meter: Meter) -> float:
    """The position at which a row's attention takes as long as its matmuls."""
    row = meter.tariff("model").own((1, 1, 0, 1))
    return row.matmul_ops / (FLOAT_COST * row.attention_ops) if row.attention_ops else math.inf
