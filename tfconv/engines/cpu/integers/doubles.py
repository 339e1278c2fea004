"""Sums in float64, rounded. Values too large for that to be exact are split into digits."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping

import attrs
import numpy as np

from tfconv.engines.protocol import Kernel
from tfconv.lowering.bound import Convolve
from tfconv.ops.geometry import Convolution, Primitive

# Bounds on the sum of the products' magnitudes. Below the first, the promised error of any
# algorithm is under a quarter. Below the second, the plain sum is exact and converts quickly.
ROUNDS_EXACTLY, SUMS_EXACTLY = 25 * 10**10, 2**51


@attrs.frozen
class ThroughDoubles(Convolve):
    """Its kernel looks at the operands' values."""


def kernel(convolution: Convolution, below: Mapping[int, Callable[[], Kernel]]) -> Kernel:
    """`below` has, for some rising bounds, what makes a kernel that is exact under each."""
    assert convolution.mixed
    terms, made = _terms(convolution), functools.cache(lambda limit: below[limit]())
    fastest, ranges = made(min(below)), map(np.iinfo, convolution.mixed[:2])
    if math.prod(max(each.max, -each.min) for each in ranges) * terms < min(below):
        return fastest

    def exact(*operands: np.ndarray) -> np.ndarray:
        largest = [max(int(each.max()), -int(each.min())) for each in operands]
        if limit := next((n for n in below if math.prod(largest) * terms < n), None):
            first, second = operands
            prepare = made(limit).preparations.get(1)
            result: np.ndarray = made(limit).run(first, prepare(second) if prepare else second)[0]
            return result
        split = largest.index(max(largest))
        bits = max(largest).bit_length() // 2
        high = exact(*operands[:split], operands[split] >> bits, *operands[split + 1 :])
        high <<= bits
        high += exact(*operands[:split], operands[split] & (1 << bits) - 1, *operands[split + 1 :])
        return high

    return Kernel(lambda *operands: (exact(*operands),), fastest.algorithm)


def _terms(convolution: Convolution) -> int:
    """The most products in one sum."""
    geometry = convolution.geometry
    if convolution.primitive is Primitive.FILTER_GRADIENT:
        return geometry.batch * math.prod(axis.positions for axis in geometry.axes)
    is_forward = convolution.primitive is Primitive.FORWARD
    channels = geometry.in_channels if is_forward else geometry.out_channels
    return channels * math.prod(axis.taps for axis in geometry.axes)
