"""The training loop."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter

from deltaloom.errors import TrainingError
from deltaloom.train.history import History
from deltaloom.train.learner import Learner, Sample
from deltaloom.train.optimizer import AdamW
from deltaloom.train.schedule import Schedule, pack

SAVE_SECONDS = 60
SAVE_SHARE = 0.05  # Saves that are slow come less often, and so take no more of the time than this.


class _Interrupted(Exception):
    """Ends a step between two passes. Only the gradient has changed by then, and that is never saved."""


@dataclass
class Loop:
    """`save` stores the learner, the optimiser and the history as they are. `watch` is shown each change."""

    learner: Learner
    optimizer: AdamW
    schedule: Schedule
    rows: int
    history: History
    save: Callable[[], None]
    watch: Callable[[History], object]
    interrupted: Callable[[], bool]

    def run(self, save_every: int | None) -> None:
        """Goes on from the history's last step until the end or an interrupt, and saves."""
        history = self.history
        due = perf_counter() + SAVE_SECONDS
        with suppress(_Interrupted):
            for batch in self.schedule.batches(len(history.losses)):
                self._measure()
                self.watch(history)
                if len(history.losses) == history.steps:
                    history.finished = True
                    break
                self._step(batch)
                done, start = len(history.losses), perf_counter()
                if done < history.steps and (done % save_every == 0 if save_every else start > due):
                    self._save()
                    due = perf_counter() + max(SAVE_SECONDS, (perf_counter() - start) / SAVE_SHARE)
        if history.losses:
            self._save()

    def _step(self, batch: Sequence[Sample]) -> None:
        start, weight = perf_counter(), 1 / _scored(batch)
        loss = weight * sum(sum(self.learner.learn(part, weight)) for part in self._passes(batch))
        self._require_finite(loss, "loss")
        rate, clip = self.schedule.rate(len(self.history.losses)), self.schedule.settings.clip
        self._require_finite(self.optimizer.step(rate, clip), "gradient")
        self.history.losses.append(loss)
        self.history.tokens += sum(len(sample.tokens) for sample in batch)
        self.history.seconds += perf_counter() - start

    def _measure(self) -> None:
        done = len(self.history.losses)
        if self.schedule.measures_after(done) and done not in self.history.held_out_losses:
            samples = [self.schedule.corpus[index] for index in self.schedule.held_out]
            loss = sum(sum(self.learner.losses(part)) for part in self._passes(samples)) / _scored(samples)
            self._require_finite(loss, "held-out loss")
            self.history.held_out_losses[done] = loss

    def _save(self) -> None:
        """Nothing may have tried the last update yet, and a broken one must not replace a good save."""
        corpus = self.schedule.corpus
        self._require_finite(sum(self.learner.losses([corpus[int(corpus.lengths.argmin())]])), "loss")
        self.save()

    def _passes(self, samples: Sequence[Sample]) -> Iterator[list[Sample]]:
        for part in pack(samples, self.rows):
            if self.interrupted():
                raise _Interrupted
            yield part

    def _require_finite(self, value: float, what: str) -> None:
        if not math.isfinite(value):
            if not (done := len(self.history.losses)):
                raise TrainingError(f"the {what} is {value} before any update. Try `deltaloom check` on the model.")
            raise TrainingError(
                f"the {what} is {value} after step {done}, so the run has diverged. Any earlier save is kept. "
                f"Start again with an --lr below {self.schedule.settings.lr:g}."
            )


def _scored(samples: Sequence[Sample]) -> int:
    return sum(int(sample.scored.sum()) for sample in samples)
