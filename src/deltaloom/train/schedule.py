"""Which samples each step takes, and at what rate. All of it follows from the seed and the step, so it has no state."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import count

import numpy as np
from numpy.typing import NDArray

from deltaloom.errors import OptionError
from deltaloom.train.corpus import Corpus
from deltaloom.train.learner import Sample
from deltaloom.train.settings import Settings

EPOCHS, FEWEST_STEPS = 3, 60  # By default. A few dozen records need more than three epochs to be learnt.
HELD_SHARE, MOST_HELD, FEWEST_TO_SPLIT = 0.05, 100, 50  # By default, in records.


class Draw(IntEnum):
    ADAPTER, SPLIT, ORDER = range(3)


def random(seed: int, draw: Draw, index: int = 0) -> np.random.RandomState:
    """NumPy's newer generators may change their streams between releases, and a resumed run needs the same."""
    return np.random.RandomState([seed, draw, index])


@dataclass(frozen=True)
class Schedule:
    """`trained` and `held_out` index the corpus's samples."""

    settings: Settings
    corpus: Corpus
    trained: NDArray[np.intp]
    held_out: NDArray[np.intp]

    @property
    def epoch_steps(self) -> int:
        return math.ceil(len(self.trained) / self.settings.batch)

    @property
    def steps(self) -> int:
        """The fewer of those that are given as steps and as epochs."""
        by_epochs = math.ceil(round((self.settings.epochs or 0) * self.epoch_steps, 6))  # 1.1 * 50 is over 55.
        return min(filter(None, (self.settings.steps, by_epochs)), default=max(EPOCHS * self.epoch_steps, FEWEST_STEPS))

    def batches(self, first: int) -> Iterator[list[Sample]]:
        """The samples of each step from `first` on. Each epoch has its own order, and its last step may have fewer."""
        size, (epoch, skipped) = self.settings.batch, divmod(first, self.epoch_steps)
        for index in count(epoch):
            order = random(self.settings.seed, Draw.ORDER, index).permutation(self.trained)
            for start in range(skipped * size if index == epoch else 0, len(order), size):
                yield [self.corpus[sample] for sample in order[start : start + size]]

    def rate(self, step: int) -> float:
        """For the step with this many before it. Neither the first nor the last is wasted on a rate of zero."""
        peak, warmup = self.settings.lr, self.settings.warmup
        warmup = self.steps // 20 if warmup is None else warmup
        if step < warmup:
            return peak * (step + 1) / warmup
        done = (step - warmup) / (self.steps - warmup)
        return peak * {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "none": 1}[self.settings.decay]

    def measures_after(self, steps: int) -> bool:
        """Held-out loss is measured first, last, and up to nine times between, for about a tenth of the time."""
        interval = max(math.ceil(self.steps / 10), math.ceil(3 * len(self.held_out) / self.settings.batch))
        return len(self.held_out) > 0 and (steps % interval == 0 or steps == self.steps)


def make_schedule(corpus: Corpus, settings: Settings) -> Schedule:
    """Whole records are held out, since the samples of one conversation share its turns."""
    records, wanted = len(corpus.lines), settings.holdout
    if wanted is None:
        held = min(int(HELD_SHARE * records), MOST_HELD) if records >= FEWEST_TO_SPLIT else 0
    else:
        held = max(round(wanted * records), 1) if 0 < wanted < 1 else int(wanted)
    if held >= records:
        raise OptionError(f"a holdout of {held} records leaves none of the data's {records} to train on")
    is_held = np.isin(corpus.records, random(settings.seed, Draw.SPLIT).permutation(records)[:held])
    return Schedule(settings, corpus, np.flatnonzero(~is_held), np.flatnonzero(is_held))


def pack(samples: Iterable[Sample], rows: int) -> Sequence[list[Sample]]:
    """Passes of at most `rows` tokens. The longest sample goes first, and each into the fullest pass that has room."""
    passes: list[list[Sample]] = []
    ordered = sorted(samples, key=lambda sample: -len(sample.tokens))
    rooms = np.full(len(ordered), rows)
    for sample in ordered:
        left = rooms[: len(passes) + 1] - len(sample.tokens)
        best = int(np.where(left < 0, rows, left).argmin())
        if best == len(passes):
            passes.append([])
        passes[best].append(sample)
        rooms[best] = left[best]
    return passes
