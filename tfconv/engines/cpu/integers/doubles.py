"""Sums in float64, rounded. Values too large for that to be exact are split into digits."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import attrs
import numpy as np

from tfconv.engines.correlation import DOUBLE
from tfconv.engines.cpu.job import Arena, Team
from tfconv.engines.cpu.memory import allocator, borrow, give_back
from tfconv.engines.cpu.operations.conversions import convert
from tfconv.engines.cpu.work import Writer
from tfconv.engines.protocol import Kernel
from tfconv.lowering.bound import Convolve
from tfconv.ops.geometry import Convolution, Primitive

# Bounds on the sum of the products' magnitudes. Below the first, the promised error of any
# algorithm is under a quarter. Below the second, the plain sum is exact and converts quickly.
_ROUNDS_EXACTLY, _SUMS_EXACTLY = 0.25e12, 2**51


@attrs.frozen
class ThroughDoubles(Convolve):
    """Its operands may be integers of any size."""


def kernel(
    convolution: Convolution, team: Team, fastest: Kernel | None, plain: Callable[[], Kernel] | None
) -> Kernel:
    """It takes at least one of two kernels for the same convolution in float64."""
    terms, plain = _terms(convolution), plain and functools.cache(plain)
    limit = _SUMS_EXACTLY if plain else _ROUNDS_EXACTLY

    allocate = allocator(convolution.result_shape, convolution.dtype)

    @functools.cache
    def converter(cells: int, source: np.dtype, target: np.dtype) -> Writer:
        return convert(cells, source, target).writer(team)

    def rounded(chosen: Kernel, *operands: np.ndarray) -> np.ndarray:
        arena, result = Arena(), allocate()
        places = [(each.shape, arena.take(each.size)) for each in (*operands, result)]
        scratch = borrow(arena.size)
        *wide, sums = (np.ndarray(shape, DOUBLE, scratch, at) for shape, at in places)
        for source, target in zip(operands, wide, strict=True):
            converter(source.size, source.dtype, DOUBLE)(source, target)
        for position, prepare in chosen.preparations.items():
            wide[position] = prepare(wide[position])
        assert chosen.write
        chosen.write(*wide, sums)
        converter(sums.size, DOUBLE, result.dtype)(sums, result)
        give_back(scratch)
        return result

    def exact(*operands: np.ndarray) -> np.ndarray:
        largest = [max(int(each.max()), -int(each.min())) for each in operands]
        bound = math.prod(largest) * terms
        if bound >= limit and max(largest) > 1:
            split = largest.index(max(largest))
            bits = min(max(largest).bit_length() // 2, 32)
            high, low = (
                exact(*operands[:split], digit, *operands[split + 1 :])
                for digit in (operands[split] >> bits, operands[split] & (1 << bits) - 1)
            )
            low += np.left_shift(high, bits, out=high)
            return low
        chosen = plain() if plain and not (fastest and bound < _ROUNDS_EXACTLY) else fastest
        assert chosen
        return rounded(chosen, *operands)

    name = f"{fastest.algorithm if fastest else 'direct'}, in float64"
    return Kernel(lambda *operands: (exact(*operands),), name)


def _terms(convolution: Convolution) -> int:
    """The most products in one sum."""
    geometry = convolution.geometry
    if convolution.primitive is Primitive.FILTER_GRADIENT:
        return geometry.batch * math.prod(axis.positions for axis in geometry.axes)
    is_forward = convolution.primitive is Primitive.FORWARD
    channels = geometry.in_channels if is_forward else geometry.out_channels
    return channels * math.prod(axis.taps for axis in geometry.axes)
