"""Elementary functions on vectors, good to a few units in the last place (erfc to 1e-13 at worst).

Each reduces its argument to a short range and sums a series there, as far as the dtype needs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction

import numpy as np

from tfconv.engines.cpu.codegen import Vec
from tfconv.engines.cpu.codegen.values import bits_dtype

_LN2 = Fraction(Decimal(2).ln())
_LN2_HIGH = Fraction(round(_LN2 * 2**12), 2**12)  # short, so that its multiples are exact
_ERFC_CENTRE, _ERFC_END = 3.0, 26.5


def maximum(a: Vec, b: Vec) -> Vec:
    return a.max(b).nan_where(b.is_nan())


def minimum(a: Vec, b: Vec) -> Vec:
    return a.min(b).nan_where(b.is_nan())


def sign(x: Vec) -> Vec:
    return (x < 0).select(x.filled(-1), (x.filled(0) < x).select(x.filled(1), abs(x)))


def _horner(x: Vec, coefficients: Sequence[float]) -> Vec:
    total = x.filled(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.fma(x, x.filled(coefficient))
    return total


def _terms(x: Vec, single: int, double: int) -> int:
    return single if x.dtype.itemsize == 4 else double


def _clamp(x: Vec, limit: float) -> Vec:
    return x.max(x.filled(-limit)).min(x.filled(limit))


def _with_sign_of(magnitude: Vec, x: Vec) -> Vec:
    bits = bits_dtype(x.dtype)
    return (magnitude.view(bits) | (x.view(bits) & int(np.iinfo(bits).min))).view(x.dtype)


def _rounder(x: Vec) -> float:
    """Adding this rounds a small number to a whole one, which then stands in the low bits."""
    return 1.5 * 2.0 ** int(np.finfo(x.dtype).nmant)


def _power_of_two(n: Vec) -> Vec:
    """For a whole n within the normal exponents."""
    info = np.finfo(n.dtype)
    biased = n + (_rounder(n) + info.maxexp - 1)
    return (biased.view(bits_dtype(n.dtype)) << int(info.nmant)).view(n.dtype)


def _split_exp(x: Vec) -> tuple[Vec, Vec]:
    """The whole n and the small p for which exp(x) = 2**n * (1 + p)."""
    n = x.fma(float(1 / _LN2), x.filled(_rounder(x))) - _rounder(x)
    r = n.fma(float(_LN2_HIGH - _LN2), n.fma(-float(_LN2_HIGH), x))
    series = _horner(r, [1 / math.factorial(power) for power in range(2, _terms(x, 8, 14))])
    return n, (r * r).fma(series, r)


def exp(x: Vec) -> Vec:
    n, p = _split_exp(_clamp(x, 0.9 * np.finfo(x.dtype).maxexp))
    # In two steps, so that overflow and gradual underflow come about by themselves.
    half = n * 0.5 + _rounder(x) - _rounder(x)
    return (p + 1) * _power_of_two(half) * _power_of_two(n - half)


def _doubling(x: Vec, factor: float) -> tuple[Vec, Vec]:
    """The power of two s and the small p for which exp(factor * x) = s * (1 + p).

    It is quicker than `_split_exp`, and errs as much as rounding x once more would.
    """
    info, slope = np.finfo(x.dtype), factor / float(_LN2)
    offset = _rounder(x) + info.maxexp - 1
    biased = x.fma(slope, x.filled(offset))
    r = x.fma(slope, x.filled(offset) - biased)
    scale = (biased.view(bits_dtype(x.dtype)) << int(info.nmant)).view(x.dtype)
    return scale, r * _horner(r, _doubling_series(_terms(x, 5, 11)))


@functools.cache
def _doubling_series(terms: int) -> list[float]:
    """Of (2**r - 1) / r up to |r| = 1/2: Taylor's, without its highest Chebyshev terms."""
    taylor = np.polynomial.Polynomial([float(_LN2**n / math.factorial(n)) for n in range(1, 20)])
    kept = taylor.convert(domain=(-0.5, 0.5), kind=np.polynomial.Chebyshev).truncate(terms)
    return list(kept.convert(kind=np.polynomial.Polynomial).coef)


def tanh(x: Vec) -> Vec:
    scale, p = _doubling(abs(x).min(x.filled(20)), 2)
    exp_minus_one = scale.fma(p, scale - 1)
    return _with_sign_of(exp_minus_one / (exp_minus_one + 2), x)


def sigmoid(x: Vec) -> Vec:
    small = exp(-abs(x))
    return (x < 0).select(small, x.filled(1)) / (small + 1)


def gate(x: Vec) -> Vec:
    """The sigmoid in half the time. Its far tail errs by a dozen ulps, and has no subnormals."""
    lowest, one = -np.finfo(x.dtype).maxexp * float(_LN2), x.filled(1)
    scale, p = _doubling(x.max(x.filled(lowest)).min(x.filled(40)), -1)
    return one / scale.fma(p + 1, one)


def log(x: Vec) -> Vec:
    info, bits = np.finfo(x.dtype), bits_dtype(x.dtype)
    nmant, bias = int(info.nmant), info.maxexp - 1
    subnormal = x < float(info.smallest_normal)
    root_half = int(x.dtype.type(math.sqrt(0.5)).view(bits))
    # x = 2**n * m, with m between the square roots of a half and of two.
    shifted = subnormal.select(x * 2.0**nmant, x).view(bits) + ((bias << nmant) - root_half)
    m = ((shifted & (1 << nmant) - 1) + root_half).view(x.dtype)
    n = (shifted >> nmant).astype(np.dtype(np.int32)).astype(x.dtype)
    n -= subnormal.select(x.filled(bias + nmant), x.filled(bias))
    s = (m - 1) / (m + 1)
    series = _horner(s * s, [2 / (2 * power + 1) for power in range(_terms(x, 5, 11))])
    result = n.fma(float(_LN2_HIGH), n.fma(float(_LN2 - _LN2_HIGH), s * series))
    result = (x < math.inf).select(result, x)
    return (x < 0).select(x.filled(math.nan), x.equals(0).select(x.filled(-math.inf), result))


def log1p(x: Vec) -> Vec:
    """Dividing by what was really added to 1 undoes the rounding of that sum."""
    added = x + 1 - 1
    return (added.equals(0) | x.equals(math.inf)).select(x, log(x + 1) * (x / added))


def erfc(x: Vec) -> Vec:
    z = abs(_clamp(x, 28))
    inverse = z.filled(1) / (z + _ERFC_CENTRE)
    scaled = _horner((z - _ERFC_CENTRE) * inverse, _erfc_series(_terms(x, 11, 24))) * inverse
    # The square of z's upper half is exact, and the exponential magnifies any error in it.
    high = (z.view(bits_dtype(z.dtype)) & -(1 << int(np.finfo(z.dtype).nmant) // 2 + 2)).view(
        z.dtype
    )
    rest = (high - z) * (high + z)
    tail = (
        scaled
        * _horner(rest, [1 / math.factorial(power) for power in range(6)])
        * exp(-high * high)
    )
    return (x < 0).select(tail.filled(2) - tail, tail)


def erf(x: Vec) -> Vec:
    powers = range(_terms(x, 7, 13))
    series = [
        2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in powers
    ]
    far = _with_sign_of(x.filled(1) - erfc(abs(x)), x)
    return (abs(x) < 0.5).select(x * _horner(x * x, series), far)


@functools.cache
def _erfc_series(terms: int) -> list[float]:
    """Of (z + c) * exp(z**2) * erfc(z) in t = (z - c) / (z + c), which is smooth on all z >= 0."""
    end = (_ERFC_END - _ERFC_CENTRE) / (_ERFC_END + _ERFC_CENTRE)
    nodes = (np.polynomial.chebyshev.chebpts1(8 * terms) + 1) * (end + 1) / 2 - 1
    z = np.float64(np.float32(_ERFC_CENTRE * (1 + nodes) / (1 - nodes)))  # so that z**2 is exact
    values = (z + _ERFC_CENTRE) * np.exp(z**2) * np.vectorize(math.erfc)(z)
    fit = np.polynomial.Chebyshev.fit((z - _ERFC_CENTRE) / (z + _ERFC_CENTRE), values, terms - 1)
    return list(fit.convert(kind=np.polynomial.Polynomial).coef)
