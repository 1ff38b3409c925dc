"""Transcendental functions in F32, good to a few units in the last place, and the same in any number of lanes."""

import math

from deltaloom.backends.cpu.vector.bridge import inline
from deltaloom.backends.cpu.vector.tiles import fma, lanewise, magnitude, maximum, minimum, where
from deltaloom.backends.cpu.vector.values import F32, F64, I32, Operand, Tile

ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in the low bits of a float.
_LN2_HIGH = 355 / 512  # Few bits, so that its product with an exponent is exact.
_EXPONENT_BIAS = 127
_EXP_RANGE = -87.0, 89.0  # Below, the result would be denormal. At the top it is already infinite.


def _polynomial(x: Tile, coefficients: list[float]) -> Tile:
    value: Operand = coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        value = fma(value, x, coefficient)
    return fma(value, x, coefficients[0])


@inline
def exp(x: Tile) -> Tile:
    """Exactly 1 at 0, exactly 0 far below it, and NaN for NaN."""
    low, high = _EXP_RANGE
    capped = minimum(x, high)
    shifted = fma(capped, 1 / math.log(2), ROUNDER + _EXPONENT_BIAS)
    exponent = shifted - (ROUNDER + _EXPONENT_BIAS)
    rest = fma(exponent, _LN2_HIGH - math.log(2), fma(exponent, -_LN2_HIGH, capped))
    series = _polynomial(rest, [1 / math.factorial(power) for power in range(8)])
    return where(x < low, 0, series * (shifted.bits(I32) << 23).bits(F32))


@inline
def sigmoid(x: Tile) -> Tile:
    return 1 / (1 + exp(-x))


@inline
def silu(x: Tile) -> Tile:
    return x / (1 + exp(-x))


@inline
def softplus(x: Tile) -> Tile:
    small = exp(-magnitude(x))
    ratio = small / (2 + small)  # log(1 + small) = 2 atanh(ratio), and ratio is at most 1/3.
    return fma(ratio, _polynomial(ratio * ratio, [2 / odd for odd in range(1, 17, 2)]), maximum(x, 0))


@inline
def cos_sin(angle: Tile) -> tuple[Tile, Tile]:
    """From the C library, in double precision: angles reach hundreds of thousands."""
    return lanewise("cos", angle.to(F64)).to(F32), lanewise("sin", angle.to(F64)).to(F32)


@inline
def minus_log1m(bits: Tile) -> Tile:
    """-log(1 - u) in double precision, where u = (bits + 1/2) / 2^32: an exponential variate from a uniform word."""
    return -lanewise("log", (2**32 - 0.5 - bits.to(F64)) * 2**-32)
