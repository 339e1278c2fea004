"""Deciding which tiles may take the Winograd path without changing the result's meaning.

A transform mixes all of a tile's inputs, so each output carries rounding in proportion to the
tile's largest value, where the promise speaks of the largest in the output's own window. A tile is
safe if the two are close enough. Magnitudes are compared as the integers that their bits spell:
differences of those are logarithms of ratios, and NaN is the largest of all.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import attrs
import numpy as np

from tfconv.engines.cpu.codegen import Bool, Function, Index, Int, Pointer, Routine, Vec
from tfconv.engines.cpu.codegen.function import dot
from tfconv.engines.cpu.codegen.values import bits_dtype
from tfconv.engines.cpu.routines.copy import reduce_each

# Passes over a map of magnitudes work in whole vectors, and so run up to this far past its end.
SLACK = 16
_LARGEST = np.iinfo(np.int64).max


def ratio_bits(ratio: float, dtype: np.dtype) -> int:
    """A difference of magnitudes that implies a ratio of at most `ratio`."""
    whole = math.floor(math.log2(ratio))
    # Between powers of two the bits grow linearly, and fastest in ratio just above one.
    return int((whole + ratio / 2**whole - 1) * 2 ** np.finfo(dtype).nmant)


class Extremes(NamedTuple):
    lowest: Int
    highest: Int

    @classmethod
    def over(
        cls, k: Function, magnitudes: Pointer, counts: Sequence[Int], steps: Sequence[Index],
        *, skip_zeros: bool = False,
    ) -> Extremes:  # fmt: skip
        found = [k.int(_LARGEST), k.int(0)]
        with k.loops(counts, carry=found) as index:
            magnitude = magnitudes[dot(steps, index)]
            low = magnitude.equals(0).select(found[0], magnitude) if skip_zeros else magnitude
            found[:] = found[0].min(low), found[1].max(magnitude)
        return cls(*found)

    def are_moderate(self, dtype: np.dtype, share: float) -> Bool:
        """Whether all is zero, or the highest exponent is in the middle `share` of the range.

        Factors whose shares add up to under 0.8 neither overflow nor lose bits in a transform.
        """
        info = np.finfo(dtype)
        one, room = (info.maxexp - 1) << info.nmant, int(share * info.maxexp) << info.nmant
        return self.highest.equals(0) | ((self.highest > one - room) & (self.highest < one + room))

    def are_close(self, ratio_bits: Index) -> Bool:
        return self.highest - self.lowest <= ratio_bits


@attrs.frozen(cache_hash=True)
class PixelMagnitudes(Routine):
    """For each pixel of a patch, the largest magnitude among its channels."""

    dtype: np.dtype
    lanes: int

    def emit(
        self,
        k: Function,
        patch: Pointer,
        pixels: Int,
        pitch: Int,
        channels: Int,
        magnitudes: Pointer,
    ) -> None:
        bits, lanes = bits_dtype(self.dtype), self.lanes
        with k.loop(pixels, step=lanes) as first:
            rows = [
                patch.of(self.dtype) + (first + i).min(pixels - 1) * pitch for i in range(lanes)
            ]
            largest = [k.zeros(lanes, bits)] * lanes
            with k.loop(channels, step=lanes, carry=largest) as channel:
                for i, row in enumerate(rows):
                    largest[i] = largest[i].max((row + channel).load(lanes).magnitude())
            (magnitudes.of(bits) + first).store(reduce_each(largest, Vec.max))


def widen_to_windows(
    k: Function, magnitudes: Pointer, pixels: Int, taps: Sequence[int], steps: Sequence[Int]
) -> None:
    """Replace each pixel's magnitude by the largest of the window that starts there."""
    lanes = k.machine.lanes(magnitudes.dtype)
    for count, step in zip(taps, steps, strict=True):
        if count > 1:
            pixels -= step * (count - 1)
            with k.loop(pixels, step=lanes) as first:
                largest = (magnitudes + first).load(lanes)
                for tap in range(1, count):
                    largest = largest.max((magnitudes + first + step * tap).load(lanes))
                (magnitudes + first).store(largest)
