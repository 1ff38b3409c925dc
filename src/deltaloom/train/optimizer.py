"""AdamW, as torch defines it, in place on a program's own weights."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from deltaloom.backends.host import write_flat
from deltaloom.errors import ModelError
from deltaloom.formats.tensor import Tensor
from deltaloom.plan import kernels as op
from deltaloom.plan.buffers import gradient_of
from deltaloom.train.learner import Learner

BETAS, EPS = (0.9, 0.999), 1e-8
PIECE = 1 << 15  # Elements of each of five arrays, which together stay in L2.

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class _Parameter:
    """Four arrays that lie alike in memory. A `logarithmic` one learns by its logarithm, so it never changes sign."""

    values: Floats
    gradient: Floats
    mean: Floats
    square: Floats
    decays: bool
    logarithmic: bool

    def pieces(self) -> Iterator[list[Floats]]:
        flat = [array.ravel("K") for array in (self.values, self.gradient, self.mean, self.square)]
        return ([array[start : start + PIECE] for array in flat] for start in range(0, self.values.size, PIECE))

    def slope(self, values: Floats, gradient: Floats) -> Floats:
        return gradient * values if self.logarithmic else gradient


class AdamW:
    """Only matrices decay. The delta rule's rates learn as transformers' `A_log` does."""

    def __init__(self, learner: Learner, weight_decay: float) -> None:
        self.steps = 0
        self._learner, self._weight_decay = learner, weight_decay
        plan, view = learner.plan, learner.program.view
        rates = {step.bindings["rate"] for step in plan.steps if step.kernel is op.LOG_DECAY}
        self._parameters = {
            name: _Parameter(
                view(name),
                view(gradient_of(name)),
                np.zeros_like(view(name)),
                np.zeros_like(view(name)),
                decays=len(plan.buffers[name].shape) > 1,
                logarithmic=name in rates,
            )
            for name in plan.trained
        }

    @np.errstate(over="ignore", invalid="ignore")
    def step(self, rate: float, clip: float) -> float:
        """Uses up the gradient, cut to a norm of `clip` unless that is 0, and returns its norm.

        No weight changes if the norm is not finite.
        """
        parameters = self._parameters.values()
        slopes = (each.slope(values, gradient) for each in parameters for values, gradient, *_ in each.pieces())
        norm = math.sqrt(sum(float(np.einsum("i,i", slope, slope)) for slope in slopes))
        self.steps += math.isfinite(norm)
        for each in parameters:
            if math.isfinite(norm):
                self._update(each, rate, min(1, clip / (norm + 1e-6)) if clip else 1)
            each.gradient[...] = 0
        return norm

    def state(self) -> dict[str, Tensor]:
        """Every trained value, and its two moments."""
        return {key: self._learner.as_tensor(name, array) for key, name, array in self._arrays()}

    def restore(self, state: Mapping[str, Tensor], steps: int) -> None:
        given, own = ({key: tensor.shape for key, tensor in each.items()} for each in (state, self.state()))
        if given != own:
            raise ModelError("the training state has other tensors than this run trains")
        for key, _, array in self._arrays():
            tensor, width = state[key], state[key].shape[-1]
            rows = -(-PIECE // width)
            for start in range(0, tensor.rows, rows):
                write_flat(array, start * width, tensor.floats(start, min(start + rows, tensor.rows)).ravel())
        self.steps = steps

    def _arrays(self) -> Iterator[tuple[str, str, Floats]]:
        """Each array of the state, after its own name and its weight's."""
        for name, each in self._parameters.items():
            yield name, name, each.values
            yield f"{name}.mean", name, each.mean
            yield f"{name}.square", name, each.square

    def _update(self, parameter: _Parameter, rate: float, factor: float) -> None:
        first, second = BETAS
        size, spread = rate / (1 - first**self.steps), math.sqrt(1 - second**self.steps)
        for values, gradient, mean, square in parameter.pieces():
            slope = parameter.slope(values, gradient) * factor
            mean += (slope - mean) * (1 - first)
            square += (slope * slope - square) * (1 - second)
            change = mean / (np.sqrt(square) + EPS * spread) * (size * spread)
            if parameter.logarithmic:
                values *= np.exp(-change)
            else:
                values -= change + values * (rate * self._weight_decay * parameter.decays)
