"""The angle that rope turns each pair of dimensions by for each position, in float32 as the models were trained."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from deltaloom.formats.fields import LARGEST_SIZE, Fields
from deltaloom.formats.spec import ModelSpec


def frequencies(theta: float, rotary_dim: int) -> NDArray[np.float32]:
    exponents = np.arange(0, rotary_dim, 2, dtype=np.float32) / np.float32(rotary_dim)
    # NumPy's float32 power differs between CPUs in its last bit. Rounding the float64 one does not.
    return np.float32(1) / (theta ** exponents.astype(np.float64)).astype(np.float32)


def llama3_scaled(
    plain: NDArray[np.float32], *, factor: float, low_turns: float, high_turns: float, trained_context: int
) -> NDArray[np.float32]:
    """Slows pairs that turn under `low_turns` times in the trained context, and blends those up to `high_turns`."""
    turns = trained_context / (np.float32(2 * np.pi) / plain)
    kept = np.clip((turns - low_turns) / (high_turns - low_turns), 0, 1)
    return ((1 - kept) * plain / factor + kept * plain).astype(np.float32)


@dataclass(frozen=True)
class Yarn:
    """YaRN scaling. As `llama3_scaled`, but the blend is linear in the pair's index, and rope gains in amplitude."""

    factor: float
    gain: float
    trained_context: int
    high_turns: float
    low_turns: float
    theta: float
    whole_pairs: bool = True  # The blend's ends are rounded outwards.

    def scaled(self, plain: NDArray[np.float32]) -> NDArray[np.float32]:
        first, last = (
            len(plain) * math.log(self.trained_context / (2 * math.pi * turns), self.theta)
            for turns in (self.high_turns, self.low_turns)
        )
        if self.whole_pairs:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * len(plain) - 1)
        slowed: NDArray[np.float64] = np.clip((np.arange(len(plain)) - first) / (last - first or 0.001), 0, 1)
        return (slowed * plain / self.factor + (1 - slowed) * plain).astype(np.float32)

    def stretch(self, spec: ModelSpec) -> ModelSpec:
        """Model cards tell users to add YaRN to a config, and to leave the context that it declares as it is."""
        context = min(max(spec.max_context, int(self.factor * self.trained_context)), LARGEST_SIZE)
        return replace(spec, attention=replace(spec.attention, rope_gain=self.gain), max_context=context)


def yarn_gain(factor: float, weight: float = 1) -> float:
    """The attention factor that YaRN's paper advises."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def yarn_theta(settings: Fields, key: str) -> float:
    if (theta := settings.positive(key, 10000.0)) <= 1:
        raise settings.wrong(key, "above 1")
    return theta
