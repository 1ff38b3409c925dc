"""Encoders for ggml's block formats. Each takes finite float32 [blocks, block] and gives uint8 [blocks, block_bytes].

A group is the run of weights that shares a scale. The searches hold groups as columns, [weights, groups], so that
every NumPy loop is long and contiguous.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from deltaloom.formats.block_layout import Numbers
from deltaloom.formats.dtypes import Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0, DType
from deltaloom.formats.packing import Bytes, Floats, pack

# By how many steps each trial rounding overshoots the codes' range: at the peak, or below and above. Tuned on
# SmolLM2's weights, as the fewest trials that leave no more error than llama-quantize.
_SYMMETRIC_TRIALS = (0.0, -0.5, -1.0, -1.5)
_AFFINE_TRIALS = ((0.2, 0.2), (0.4, -0.3), (0.0, 0.4), (-0.6, 0.2))
_NEGLIGIBLE = 1e-15  # Far below the smallest float16 scale, and far enough from zero to divide by.


def _q8_0(values: Floats) -> Bytes:
    groups = _columns(values, 32)
    scale = _half(np.abs(groups).max(axis=0) / np.float32(127))
    codes = _rounded(groups * _inverse(scale), -127, 127)
    return pack(Q8_0, [scale], codes.astype(np.int8).T.view(np.uint8))


def _q6_k(values: Floats) -> Bytes:
    groups = _columns(values, 16)
    scales = _columns(_symmetric_scales(groups, 32), 16)
    unit = _half(_peaks(scales) / np.float32(-128))
    steps = _rounded(scales * _inverse(unit), -128, 127)
    codes = _rounded(groups * _inverse((steps * unit).T.ravel()), -32, 31)
    in_blocks = _biased(codes, 32).T.reshape(len(values), -1)
    return pack(Q6_K, [unit], in_blocks, steps.astype(np.int8).T.view(np.uint8))


def _symmetric(dtype: DType, values: Floats) -> Bytes:
    """Blocks of one group, as scale * (code - zero)."""
    groups, zero = _columns(values, 32), _codes(dtype).zero
    scale = _half(_peaks(groups) / np.float32(-zero))
    codes = _rounded(groups * _inverse(scale), -zero, zero - 1)
    return pack(dtype, [scale], _biased(codes, zero).T)


def _affine(dtype: DType, values: Floats) -> Bytes:
    """Blocks of eight groups, as scale * code - offset."""
    groups, top = _columns(values, 32), _codes(dtype).most
    scales, offsets = _affine_fit(groups, top)
    scale_unit, scale_steps, rounded = _six_bits(scales)
    # Moving the offset with the scale's rounding keeps the middle code, where most weights are, in its place.
    offset_unit, offset_steps, offsets = _six_bits(np.maximum(offsets + (rounded - scales) * np.float32(top / 2), 0))
    codes = groups + offsets
    codes *= _inverse(rounded)
    in_groups = _rounded(codes, 0, top).astype(np.uint8).T.reshape(-1, 8, 32)
    return pack(dtype, [scale_unit, offset_unit], in_groups, scale_steps.T, offset_steps.T)


ENCODERS: dict[DType, Callable[[Floats], Bytes]] = {
    Q8_0: _q8_0,
    **{dtype: partial(_symmetric, dtype) for dtype in (Q4_0, Q5_0)},
    **{dtype: partial(_affine, dtype) for dtype in (Q4_K, Q5_K)},
    Q6_K: _q6_k,
}


def _codes(dtype: DType) -> Numbers:
    assert dtype.layout
    return dtype.layout.codes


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
    spread = groups - low
    spread *= _inverse(span)
    best_scale, best_offset, best_gain = span / np.float32(top), -low, np.zeros_like(low)
    codes = np.empty_like(spread)
    for below, above in _AFFINE_TRIALS:
        np.multiply(spread, np.float32(top + below + above), out=codes)
        codes -= np.float32(below)
        _rounded(codes, 0, top)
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


def _biased(codes: Floats, zero: int) -> Bytes:
    return codes.astype(np.int8).view(np.uint8) + np.uint8(zero)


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
