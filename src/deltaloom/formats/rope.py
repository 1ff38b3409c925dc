"""The angle that rope turns each pair of dimensions by for each position, in float32 as the models were trained."""

import numpy as np
from numpy.typing import NDArray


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
