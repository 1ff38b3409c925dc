"""Encoders for ggml's block formats. Each takes finite float32 [blocks, block] and gives uint8 [blocks, block_bytes].

A group is the run of weights that shares a scale. The searches hold groups as columns, [weights, groups], so that
every NumPy loop is long and contiguous.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from deltaloom.formats.dtypes import Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0, DType

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

# By how many steps each trial rounding overshoots the codes' range: at the peak, or below and above. Tuned on
# SmolLM2's weights, as the fewest trials that leave no more error than llama-quantize.
_SYMMETRIC_TRIALS = (0.0, -0.5, -1.0, -1.5)
_AFFINE_TRIALS = ((0.2, 0.2), (0.4, -0.3), (0.0, 0.4), (-0.6, 0.2))
_NEGLIGIBLE = 1e-15  # Far below the smallest float16 scale, and far enough from zero to divide by.


def _q8_0(values: Floats) -> Bytes:
    groups = _columns(values, 32)
    scale = _half(np.abs(groups).max(axis=0) / np.float32(127))
    codes = _rounded(groups * _inverse(scale), -127, 127)
    return np.hstack([_half_bytes(scale), codes.astype(np.int8).T.view(np.uint8)])


def _q4_0(values: Floats) -> Bytes:
    scale, codes = _symmetric_block(values, 8)
    return np.hstack([scale, packed(codes.reshape(2, 16, -1), 4).T])


def _q5_0(values: Floats) -> Bytes:
    scale, codes = _symmetric_block(values, 16)
    high = packed((codes >> 4).reshape(4, 8, -1).swapaxes(0, 1), 1)
    return np.hstack([scale, high.T, packed((codes & 15).reshape(2, 16, -1), 4).T])


def _q4_k(values: Floats) -> Bytes:
    scales, codes = _affine_block(values, 15)
    return np.hstack([scales, _nibble_pairs(codes)])


def _q5_k(values: Floats) -> Bytes:
    scales, codes = _affine_block(values, 31)
    return np.hstack([scales, packed((codes >> 4).swapaxes(0, 1), 1), _nibble_pairs(codes & 15)])


def _q6_k(values: Floats) -> Bytes:
    groups = _columns(values, 16)
    scales = _columns(_symmetric_scales(groups, 32), 16)
    unit = _half(_peaks(scales) / np.float32(-128))
    steps = _rounded(scales * _inverse(unit), -128, 127)
    codes = _rounded(groups * _inverse((steps * unit).T.ravel()), -32, 31) + 32
    halves = codes.astype(np.uint8).T.reshape(-1, 128)
    low = packed((halves & 15).reshape(-1, 2, 64).swapaxes(0, 1), 4).reshape(-1, 128)
    high = packed((halves >> 4).reshape(-1, 4, 32).swapaxes(0, 1), 2).reshape(-1, 64)
    return np.hstack([low, high, steps.astype(np.int8).T.view(np.uint8), _half_bytes(unit)])


ENCODERS: dict[DType, Callable[[Floats], Bytes]] = {
    Q8_0: _q8_0,
    Q4_0: _q4_0,
    Q5_0: _q5_0,
    Q4_K: _q4_k,
    Q5_K: _q5_k,
    Q6_K: _q6_k,
}


def _symmetric_block(values: Floats, zero: int) -> tuple[Bytes, Bytes]:
    """Blocks of one group, as scale * (code - zero): the scales' bytes, and codes [32, blocks]."""
    groups = _columns(values, 32)
    scale = _half(_peaks(groups) / np.float32(-zero))
    codes = _rounded(groups * _inverse(scale), -zero, zero - 1) + zero
    return _half_bytes(scale), codes.astype(np.uint8)


def _affine_block(values: Floats, top: int) -> tuple[Bytes, Bytes]:
    """Blocks of eight groups, as scale * code - offset: the 16 bytes that hold those, and codes [blocks, 8, 32]."""
    groups = _columns(values, 32)
    scales, offsets = _affine_fit(groups, top)
    scale_unit, scale_steps, rounded = _six_bits(scales)
    # Moving the offset with the scale's rounding keeps the middle code, where most weights are, in its place.
    offset_unit, offset_steps, offsets = _six_bits(np.maximum(offsets + (rounded - scales) * np.float32(top / 2), 0))
    codes = _rounded((groups + offsets) * _inverse(rounded), 0, top)
    steps = np.vstack(
        [
            scale_steps[:4] | scale_steps[4:] >> 4 << 6,
            offset_steps[:4] | offset_steps[4:] >> 4 << 6,
            scale_steps[4:] & 15 | offset_steps[4:] << 4,
        ]
    )
    header = np.hstack([_half_bytes(scale_unit), _half_bytes(offset_unit), steps.T])
    return header, codes.astype(np.uint8).T.reshape(-1, 8, 32)


def _six_bits(values: Floats) -> tuple[Floats, Bytes, Floats]:
    """Each block's eight values as multiples of one unit: the units, the multiples [8, blocks], and their products."""
    blocks = _columns(values, 8)
    unit = _half(blocks.max(axis=0) / np.float32(63))
    steps = _rounded(blocks * _inverse(unit), 0, 63)
    return unit, steps.astype(np.uint8), (steps * unit).T.ravel()


def _symmetric_scales(groups: Floats, zero: int) -> Floats:
    """For each group, the least-squares scale of the trial rounding that leaves the least error."""
    scaled = groups * _inverse(-_peaks(groups))
    best_scale, best_gain = np.zeros((2, groups.shape[1]), np.float32)
    for stretch in _SYMMETRIC_TRIALS:
        codes = _rounded(scaled * np.float32(zero + stretch), -zero, zero - 1)
        overlap = _dots(codes, groups)
        scale = overlap * _inverse(_dots(codes, codes))
        gain = scale * overlap
        best_scale = np.where(gain > best_gain, scale, best_scale)
        best_gain = np.maximum(gain, best_gain)
    return best_scale


def _affine_fit(groups: Floats, top: int) -> tuple[Floats, Floats]:
    """Likewise a scale and an offset, neither of them negative."""
    count = np.float32(len(groups))
    total = groups.sum(axis=0)
    low = np.minimum(groups.min(axis=0), 0)
    span = groups.max(axis=0) - low
    spread = (groups - low) * _inverse(span)
    best_scale, best_offset, best_gain = span / np.float32(top), -low, np.zeros_like(low)
    for below, above in _AFFINE_TRIALS:
        codes = spread * np.float32(top + below + above)
        codes -= np.float32(below)
        codes = _rounded(codes, 0, top)
        code_sum, code_squares, overlap = codes.sum(axis=0), _dots(codes, codes), _dots(codes, groups)
        slope = (count * overlap - code_sum * total) * _inverse(count * code_squares - code_sum * code_sum)
        offset = np.maximum((slope * code_sum - total) / count, 0)
        scale = (overlap + offset * code_sum) * _inverse(code_squares)
        gain = scale * overlap - offset * total  # The sum of squares that the fit explains.
        better = gain > best_gain
        best_scale, best_offset = np.where(better, scale, best_scale), np.where(better, offset, best_offset)
        best_gain = np.maximum(gain, best_gain)
    return best_scale, best_offset


def _columns(values: Floats, group: int) -> Floats:
    return np.ascontiguousarray(values.reshape(-1, group).T)


def _peaks(groups: Floats) -> Floats:
    """Each group's value of largest magnitude, with its sign."""
    low, high = groups.min(axis=0), groups.max(axis=0)
    peaks: Floats = np.where(high > -low, high, low)
    return peaks


def _dots(left: Floats, right: Floats) -> Floats:
    dots: Floats = np.einsum("wg,wg->g", left, right)
    return dots


def _inverse(values: Floats) -> Floats:
    """1 / values, or 0 where a group is empty."""
    inverse: Floats = np.reciprocal(np.where(np.abs(values) > _NEGLIGIBLE, values, np.float32(np.inf)))
    return inverse


def _rounded(values: Floats, low: int, high: int) -> Floats:
    """Rounds and clips in place."""
    np.rint(values, out=values).clip(np.float32(low), np.float32(high), out=values)
    return values


def _half(values: Floats) -> Floats:
    return values.astype(np.float16).astype(np.float32)


def _half_bytes(values: Floats) -> Bytes:
    return values.astype("<f2").view(np.uint8).reshape(-1, 2)


def packed(fields: NDArray[np.integer], bits: int) -> Bytes:
    """Joins the first axis into bytes, lowest bits first."""
    joined: Bytes = fields[0].astype(np.uint8)
    for index in range(1, len(fields)):
        joined |= fields[index] * np.uint8(1 << index * bits)
    return joined


def _nibble_pairs(codes: NDArray[np.integer]) -> Bytes:
    """Codes [blocks, 8, 32], with each odd group in the high nibbles of the group before it."""
    return packed(codes.reshape(-1, 2, 32).swapaxes(0, 1), 4).reshape(-1, 128)
