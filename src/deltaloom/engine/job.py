"""A request in progress: what it makes of each step's results, and when it ends."""

import math
from array import array
from functools import cached_property
from time import perf_counter

from deltaloom.backends.step import Outputs
from deltaloom.engine.lanes import Lane
from deltaloom.engine.meter import Bill
from deltaloom.engine.request import Outcome, Reason, Request, Timings, Usage
from deltaloom.engine.sampler import Sampler
from deltaloom.engine.scores import Score, score
from deltaloom.errors import ModelError


class Job:
    """It has ended when it has a `reason` or an `error`."""

    def __init__(self, request: Request, context: int) -> None:
        self.request = request
        every_output = request.logits is not None or request.score_prompt
        self.lane = Lane(array("i", request.prompt), every_output, request.outline, request.checkpoint, request.adapter)
        self.bill = Bill()
        self.reason: Reason | None = None
        self.error: Exception | None = None
        self.started: float | None = None
        self._length = len(request.prompt)
        self._limit = min(self._length + (context if request.max_tokens is None else request.max_tokens), context)
        self._submitted = perf_counter()
        self._first_token: float | None = None
        self._drafted = self._accepted = 0
        self._prompt_scores: list[Score] = []

    @cached_property
    def sampler(self) -> Sampler:
        """Made when first needed, so that a request holds little while it waits."""
        return Sampler(self.request.sampling, self.request.prompt, self.request.guide)

    @property
    def room(self) -> int:
        """The most drafts that the next step could use. Drafting never delays the first token."""
        lane = self.lane
        decoding = len(lane.tokens) > self._length and lane.computed == len(lane.tokens) - 1
        return self._limit - len(lane.tokens) - 1 if decoding else 0

    def take(self, rows: int, outputs: Outputs) -> int:
        """Takes the outputs of the lane's next `rows` tokens and its drafts. Returns how many drafts to keep."""
        lane, request, end = self.lane, self.request, self.lane.computed + rows
        if lane.every_output:
            self._read_prompt(outputs)
            outputs = outputs[-1:]
        if end <= self._length:
            request.on_progress(end, self._length)
        if end < len(lane.tokens):
            return 0
        if end == self._limit:
            self.reason = "length"
            return 0
        lane.every_output = False
        return self._generate(outputs)

    def outcome(self) -> Outcome:
        now, tokens = perf_counter(), self.lane.tokens[self._length :].tolist()
        started, first_token = self.started or now, self._first_token or now
        usage = Usage(self._length, len(tokens), self.lane.cached or 0, self._drafted, self._accepted)
        timings = Timings(started - self._submitted, first_token - started, now - first_token)
        return Outcome(tokens, self.reason or "cancelled", usage, timings, self.bill.cost(), self._prompt_scores)

    def _read_prompt(self, outputs: Outputs) -> None:
        request, first = self.request, self.lane.computed
        if request.logits is not None:
            request.logits[first : first + len(outputs.tokens)] = outputs.logits
        if request.score_prompt:  # A lane that was set aside starts again, and has scored some rows already.
            for row in range(len(self._prompt_scores), min(first + len(outputs.tokens), self._length - 1)):
                logits = outputs.logits_of(row - first)
                self._prompt_scores.append(score(logits, request.prompt[row + 1], request.logprobs or 0))

    def _generate(self, outputs: Outputs) -> int:
        """A draft is right exactly when it is the token that was sampled in its place."""
        request, drafts = self.request, self.sampler.drafts
        self._first_token = self._first_token or perf_counter()
        self._drafted += len(drafts)
        for row, (token, logit) in enumerate(zip(outputs.tokens, outputs.token_logits, strict=True)):
            if not math.isfinite(logit):
                raise ModelError("the model's logits are not numbers, so its weights are damaged; fetch the file again")
            self.lane.tokens.append(token)
            right = drafts[row : row + 1] == [token]
            self._accepted += right
            scored = None if request.logprobs is None else score(outputs.logits_of(row), token, request.logprobs)
            if request.on_token(token, scored):
                self.reason = "stop"
            elif len(self.lane.tokens) == self._limit:
                self.reason = "length"
            elif right:
                continue
            else:
                self.sampler.accept(row, token)
            break
        return row
