"""Deciding which tiles may take the Winograd path without changing the result's meaning.

A transform mixes all of a tile's inputs, so each output carries rounding in proportion to the whole
tile, where the promise speaks of the largest value in the output's own window. At point p, by the
Cauchy-Schwarz inequality, the sum over channels is at most

    (the 1-norm of B's row p) * (the largest 2-norm of a pixel) * (the 2-norm of the weights at p)

and A carries its rounding to the outputs. The filter's share of that is measured when it is
packed, which leaves one comparison per tile: its largest pixel norm against its faintest window.

Magnitudes are compared as the integers that their bits spell: differences of those are logarithms
of ratios, and NaN is the largest of all.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import attrs
import numpy as np

from tfconv.engines.correlation import Span
from tfconv.engines.cpu.algorithms.toom_cook import Scheme
from tfconv.engines.cpu.codegen import Bool, Function, Index, Int, Pointer, Routine, Vec
from tfconv.engines.cpu.codegen.function import dot
from tfconv.engines.cpu.codegen.values import bits_dtype
from tfconv.engines.cpu.routines.copy import reduce_each

CHANNEL_BLOCK = 64  # rounding in the sum over channels is magnified too, so its blocks are short
CAREFUL_BLOCK = 16  # slower, for the tiles that narrowly fail with the usual block
# Passes over a map of magnitudes work in whole vectors, and so run up to this far past its end.
SLACK = 16
_TOLERANCES = {4: 1e-4, 8: 1e-12}
LARGEST = np.iinfo(np.int64).max


def tolerated_gain(
    dtype: np.dtype, channels: int, axes: Sequence[Span | Scheme], block: int = CHANNEL_BLOCK
) -> float:
    """By how much rounding may be magnified within the promised bound.

    The count of roundings is a quarter above the most seen on adversarial data: random signs,
    equal in every channel so that the sum's errors all point one way, under a one-tap filter.
    Along a single axis or a stride phase a tap has few points, whose errors line up more often.
    """
    roundings = 2.3 + 0.23 * (min(channels, block) + channels / block)
    if sum(axis.taps > 1 for axis in axes) == 1 or any(axis.stride > 1 for axis in axes):
        roundings *= 1.6
    return _TOLERANCES[dtype.itemsize] / (float(np.finfo(dtype).eps) / 2 * roundings)


def ratio_bits(ratio: float, dtype: np.dtype) -> int:
    """The difference of magnitudes for a ratio. It errs low, but for powers of two."""
    return int(dtype.type(ratio).view(bits_dtype(dtype))) - power_of_two(0, dtype)


def careful_bonus(dtype: np.dtype, channels: int) -> int:
    """How much further apart magnitudes may be in a tile that is summed in careful blocks."""
    gain = tolerated_gain(dtype, channels, (), CAREFUL_BLOCK) / tolerated_gain(dtype, channels, ())
    return ratio_bits(max(gain, 1), dtype)


def power_of_two(share: float, dtype: np.dtype) -> int:
    """The magnitude whose exponent is a signed share of the largest."""
    info = np.finfo(dtype)
    return (info.maxexp - 1 + int(share * info.maxexp)) << int(info.nmant)


def is_moderate(magnitude: Int, dtype: np.dtype, share: float) -> Bool:
    """Whether it is zero, or its exponent is in the middle `share` of the range.

    Factors whose shares add up to under 0.8 neither overflow nor lose bits in a transform.
    """
    least = power_of_two(-share, dtype)
    most = power_of_two(share, dtype)
    return magnitude.equals(0) | ((magnitude > least) & (magnitude < most))


class Extremes(NamedTuple):
    lowest: Int
    highest: Int

    @classmethod
    def over(
        cls, k: Function, lows: Pointer, highs: Pointer, counts: Sequence[Index],
        steps: Sequence[Index],
    ) -> Extremes:  # fmt: skip
        """The lowest in one map of magnitudes and the highest in another, over the same box."""
        found = [k.int(LARGEST), k.int(0)]
        with k.loops(counts, carry=found) as index:
            offset = dot(steps, index)
            found[:] = found[0].min(lows[offset]), found[1].max(highs[offset])
        return cls(*found)

    def are_safe(self, dtype: np.dtype, ratio_bits: Index, share: float) -> Bool:
        return (self.highest - self.lowest <= ratio_bits) & is_moderate(self.highest, dtype, share)


@attrs.frozen(cache_hash=True)
class PixelMagnitudes(Routine):
    """For each pixel of a patch, the largest magnitude among its channels, and their 2-norm."""

    dtype: np.dtype
    lanes: int
    with_norms: bool

    def emit(
        self, k: Function, patch: Pointer, pixels: Int, pitch: Int, channels: Int,
        maxima: Pointer, norms: Pointer,
    ) -> None:  # fmt: skip
        bits, lanes = bits_dtype(self.dtype), self.lanes
        with k.loop(pixels, step=lanes) as first:
            largest: list[Vec] = []
            squares: list[Vec] = []
            for few in range(0, lanes, 4):  # four pixels at a time fit the registers
                last = min(few + 4, lanes)
                rows = [
                    patch.of(self.dtype) + (first + i).min(pixels - 1) * pitch
                    for i in range(few, last)
                ]
                found = [k.zeros(lanes, bits), k.zeros(lanes, self.dtype)] * len(rows)
                with k.loop(channels, step=lanes, carry=found) as channel:
                    for i, row in enumerate(rows):
                        cells = (row + channel).load(lanes)
                        found[2 * i] = found[2 * i].max(cells.magnitude())
                        if self.with_norms:
                            found[2 * i + 1] = cells.fma(cells, found[2 * i + 1])
                largest += found[::2]
                squares += found[1::2]
            maximum = reduce_each(largest, Vec.max)
            (maxima.of(bits) + first).store(maximum)
            if self.with_norms:
                # The squares of tiny values vanish, but their norm must not pass for zero.
                norm = reduce_each(squares, Vec.__add__).sqrt().magnitude().max(maximum)
                (norms.of(bits) + first).store(norm)


def widen_to_windows(
    k: Function, maps: Sequence[Pointer], pixels: Int, taps: Sequence[Int], steps: Sequence[Int]
) -> None:
    """Replace each pixel's magnitude by the largest of the window that starts there."""
    lanes, axes = k.machine.lanes(maps[0].dtype), k.table([*taps, *steps])
    left = [pixels]
    with k.loop(len(taps), carry=left) as axis:
        count, step = axes[axis], axes[len(taps) + axis]
        left[0] -= step * (count - 1)
        with k.when(count > 1), k.loop(left[0], step=lanes) as first:
            largest = [(magnitudes + first).load(lanes) for magnitudes in maps]
            with k.loop(first + count * step, start=first + step, step=step, carry=largest) as tap:
                largest[:] = [
                    v.max((m + tap).load(lanes)) for v, m in zip(largest, maps, strict=True)
                ]
            for vector, magnitudes in zip(largest, maps, strict=True):
                (magnitudes + first).store(vector)
