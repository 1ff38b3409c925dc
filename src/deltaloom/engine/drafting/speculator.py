"""Chooses each sequence's drafter and depth, for the most tokens a second."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from time import perf_counter
from weakref import WeakKeyDictionary

from deltaloom.backends.step import Outputs
from deltaloom.engine.drafting.costs import Costs
from deltaloom.engine.drafting.head import HeadDrafter
from deltaloom.engine.drafting.lookup import Copy, look_up
from deltaloom.engine.drafting.odds import COPY_CHANCES, HEAD_CHANCES, Odds
from deltaloom.engine.job import Job
from deltaloom.engine.scheduler import Share

WORTHWHILE = 1.03  # A smaller gain is within the noise of the costs.
RAGGEDNESS = 0.015  # More, for each further sequence: a few that run ahead leave the last steps of a batch half empty.
COMPARED_DRAFTS = 3


@dataclass(frozen=True)
class Drafting:
    """The depth, and whether there is an MTP head, are part of a program's capacity."""

    adaptive: bool = True  # Otherwise every sequence drafts to the full depth.
    lookup: bool = True


@dataclass
class _History:
    """A sequence's record with each drafter, and what each guessed for the current step."""

    head: Odds
    lookup: Odds = field(default_factory=lambda: Odds(COPY_CHANCES))
    copy: Copy = field(default_factory=lambda: Copy(0, []))
    guessed: list[int] = field(default_factory=list)

    def copy_kinds(self) -> Iterator[int]:
        """Each right token of a copy makes its match longer."""
        return ((self.copy.matched + index).bit_length() - 1 for index in range(len(self.copy.tokens)))


@dataclass(frozen=True)
class Offer:
    """For each draft that a sequence could have, the chance that it is accepted."""

    prospects: Sequence[float]
    from_head: bool


class Speculator:
    def __init__(self, drafting: Drafting, head: HeadDrafter | None) -> None:
        self._drafting, self._head = drafting, head
        self._histories: WeakKeyDictionary[Job, _History] = WeakKeyDictionary()
        self._latest = Odds(HEAD_CHANCES)
        self._costs = cache(Costs)
        self._pass_seconds: float | None = None

    def has_time(self, shares: Iterable[Share]) -> bool:
        """Whether a step should draft at all. A prompt has a better use for whatever time is spare."""
        return not self._drafting.adaptive or all(share.rows == 1 for share in shares)

    def draft(self, rooms: Mapping[Job, int], spare_rows: int, propose: Callable[[Job, int], bool]) -> None:
        """`rooms` has each decoding job's most drafts, and `spare_rows` that of all. `propose` may refuse a draft."""
        offers = [self._offer(job, room) for job, room in rooms.items()]
        depths = choose_depths(offers, spare_rows, self._costs(len(rooms)) if self._drafting.adaptive else None)
        guessing = {}
        for job, offer, depth in zip(rooms, offers, depths, strict=True):
            if offer.from_head and depth:
                guessing[job] = depth
                continue
            for token in self._histories[job].copy.tokens[:depth]:
                if not propose(job, token):
                    break
        self._pass_seconds = None
        if self._head and guessing:
            began = perf_counter()
            guesses = self._head.draft(guessing, propose)
            self._pass_seconds = (perf_counter() - began) / max(map(len, guesses.values()))
            for job, guessed in guesses.items():
                self._histories[job].guessed = guessed

    def learn(self, results: Mapping[Job, Outputs]) -> None:
        """Takes in the outputs that the jobs of the last `draft` have kept."""
        for index, (job, outputs) in enumerate(results.items()):
            history = self._histories[job]
            history.head.record(count(), history.guessed, outputs.tokens)
            history.lookup.record(history.copy_kinds(), history.copy.tokens, outputs.tokens)
            if self._head:  # One job's logits are as many as a step has time for.
                self._head.shortlist.learn(outputs.tokens, self._head.tally, range(0) if index else outputs.rows)

    def time(self, sequences: int, drafts: int, seconds: float) -> None:
        """Notes how long a step took in which every sequence decoded."""
        self._costs(sequences).record(drafts, seconds, self._pass_seconds)

    def _offer(self, job: Job, room: int) -> Offer:
        if job not in self._histories:
            self._histories[job] = _History(self._latest.passed_on())
            self._latest = self._histories[job].head
            if self._head:
                self._head.shortlist.notice(job.lane.tokens)
        history = self._histories[job]
        # Also in a batch that has not drafted for long: this is how it learns that copies have begun to pay.
        history.copy = (self._drafting.lookup and look_up(job.lane.tokens, room)) or Copy(0, [])
        history.guessed = []
        copied = Offer(history.lookup.prospects(history.copy_kinds()), from_head=False)
        guessed = Offer(history.head.prospects(range(room if self._head else 0)), from_head=True)
        return max(copied, guessed, key=lambda offer: sum(offer.prospects[:COMPARED_DRAFTS]))


def choose_depths(offers: Sequence[Offer], spare_rows: int, costs: Costs | None) -> list[int]:
    """Gives rows to the likeliest drafts first: all that fit or, with `costs`, as many as pay best."""
    drafts = [(chance, at, index) for index, offer in enumerate(offers) for at, chance in enumerate(offer.prospects, 1)]
    drafts = sorted(drafts, key=lambda draft: (-draft[0], draft[1]))[:spare_rows]

    def best_count(row: float, head_pass: float) -> int:
        tokens, runs, rates = float(len(offers)), 0, [(WORTHWHILE + RAGGEDNESS * (len(offers) - 1)) * len(offers)]
        for chance, depth, index in drafts:
            tokens, runs = tokens + chance, max(runs, depth * offers[index].from_head)
            rates.append(tokens / (1 + row * len(rates) + head_pass * runs))
        return rates.index(max(rates))

    taken = best_count(costs.row, costs.head_pass) if costs else len(drafts)
    if costs and costs.wants_trial:
        taken = 0 if taken else best_count(costs.row / 2, costs.head_pass)
    depths = Counter(index for _, _, index in drafts[:taken])
    return [depths[index] for index in range(len(offers))]
