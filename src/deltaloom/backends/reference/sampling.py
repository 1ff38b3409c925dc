"""The sampling kernel in NumPy, and the noise that every back end must reproduce."""

import numpy as np
from numpy.typing import NDArray

from deltaloom.plan.inputs import EDIT_COUNT, MASKED, POSITION, SEED_HIGH, SEED_LOW, TOP_K


def sample(
    logits: NDArray[np.float32],
    draw_counts: NDArray[np.int32],
    draw_levels: NDArray[np.float32],
    edit_tokens: NDArray[np.int32],
    edit_amounts: NDArray[np.float32],
    masks: NDArray[np.int32],
) -> NDArray[np.int32]:
    tokens = np.empty(len(logits), np.int32)
    for row, (scores, counts, levels) in enumerate(zip(logits.copy(), draw_counts, draw_levels, strict=True)):
        edited, (penalty, bias) = edit_tokens[row, : counts[EDIT_COUNT]], edit_amounts[row, : counts[EDIT_COUNT]].T
        scores[edited] = np.where(scores[edited] > 0, scores[edited] / penalty, scores[edited] * penalty) + bias
        if counts[MASKED]:
            allowed = np.unpackbits(masks[row].view(np.uint8), count=len(scores), bitorder="little")
            scores[allowed == 0] = -np.inf
        temperature, top_p, min_p = levels
        if temperature > 0 and np.isfinite(scores.max()):
            weights = np.nan_to_num(np.exp((scores.astype(np.float64) - scores.max()) / temperature))
            weights *= _kept(weights, counts[TOP_K], top_p, min_p)
            scores = weights / noise(counts[SEED_LOW], counts[SEED_HIGH], counts[POSITION], len(scores))
        tokens[row] = scores.argmax()
    return tokens


def noise(seed_low: int, seed_high: int, position: int, vocab: int) -> NDArray[np.float64]:
    """An exponential variate for each token, from 32-bit arithmetic that a GPU has too."""
    low, high, place = np.array([[seed_low], [seed_high], [position]], np.int64).astype(np.uint32)
    first_key = _mix(_mix(low + np.uint32(0x9E3779B9)) ^ place)
    second_key = _mix(_mix(high ^ first_key) + place)
    bits = _mix(_mix(np.arange(vocab, dtype=np.uint32) ^ first_key) + second_key)
    variates: NDArray[np.float64] = -np.log1p(-(bits + 0.5) / 2**32)
    return variates


def _mix(word: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """MurmurHash3's finaliser."""
    word = (word ^ word >> 16) * np.uint32(0x85EBCA6B)
    word = (word ^ word >> 13) * np.uint32(0xC2B2AE35)
    word ^= word >> 16
    return word


def _kept(weights: NDArray[np.float64], top_k: int, top_p: float, min_p: float) -> NDArray[np.bool_]:
    ranked = np.sort(weights)[::-1]
    if top_k:
        ranked = ranked[ranked >= ranked[top_k - 1]]
    if top_p < 1:
        ranked = ranked[: np.searchsorted(ranked.cumsum(), top_p * ranked.sum()) + 1]
    kept: NDArray[np.bool_] = weights >= max(ranked[-1], min_p)
    return kept
