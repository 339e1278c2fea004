"""The FFT's guard, which keeps each output as accurate as its own window demands.

A transform spreads rounding in proportion to a block's largest value over all of the block. Where
some windows are far fainter than that, they cannot hold the large values, so they are taken from
a second transform with those values left out, and so on down. Each such transform is a level.

A magnitude is compared by its key: its leading bits, rounded up. Differences of keys are
logarithms of ratios, only zero has the key 0, and NaN's is above infinity's.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple

import attrs
import numpy as np

from tfconv.engines.correlation import DOUBLE, Correlation
from tfconv.engines.cpu.codegen import Bool, Function, Int, N, Pointer, Routine, Vec
from tfconv.engines.cpu.codegen.function import Carry, dot

KEY = np.dtype(np.int16)
LANES = 16
MOST_LEVELS = 32
_EXTREME = 1e100  # a product of two values within this factor of 1 is far from the ends of float64
_DROPPED_BITS = 49


def _key(magnitude: float) -> int:
    return -(-int(np.float64(magnitude).view(np.int64)) >> _DROPPED_BITS)


def _keys(cells: Vec) -> Vec:
    return (cells.magnitude() + ((1 << _DROPPED_BITS) - 1)) >> _DROPPED_BITS


def key_span(dtype: np.dtype) -> int:
    """How much fainter than its level a window may be. Transforms err by 4e-15 of the largest."""
    return _key(128 if dtype == DOUBLE else 1e8) - _key(1) - 1


def shifts(c: Correlation, pitches: Sequence[int]) -> Iterator[int]:
    """Taking the larger of each key and the one this far on, for each, gives a window's largest."""
    for axis, pitch in zip(c.axes, pitches, strict=True):
        covered = 1
        while covered < axis.taps:
            more = min(covered, axis.taps - covered)
            yield more * axis.dilation * pitch
            covered += more


class Settings(NamedTuple, Generic[N]):
    points: N
    inputs: N
    shifts: N
    shift_count: N
    span: N
    most_levels: N


class Survey(NamedTuple, Generic[N]):
    largest: N  # key in the block
    has_negatives: N
    # The levels' largest keys follow this record, the highest first.


@contextlib.contextmanager
def _windows(
    k: Function, box: Pointer, rank: int, lanes: int, carry: Carry
) -> Iterator[tuple[Int, Int]]:
    """`box` has the counts and then the pitches. Yields a vector's offset, and the cells left."""
    counts, pitches = ([box[part * rank + axis] for axis in range(rank)] for part in range(2))
    run = (counts[-1] - 1) * pitches[-1] + 1
    with k.loops(counts[:-1], carry) as index:
        row = k.int(dot(index, pitches[:-1]))
        with k.loop(run, step=lanes, carry=carry) as cell:
            yield row + cell, run - cell


def _highest(k: Function, keys: Vec) -> Int:
    cell = k.local(1, KEY)
    cell.store(keys.fold(Vec.max))
    return cell[0]


def _is_moderate(key: Int) -> Bool:
    return key.equals(0) | ((key > _key(1 / _EXTREME)) & (key < _key(_EXTREME)))


@attrs.frozen(cache_hash=True)
class Measure(Routine):
    """Stores a plane's norm, or NaN if it is extreme. Returns whether it has a negative cell.

    It can also drop the cells' signs.
    """

    def emit(
        self, k: Function, plane: Pointer, points: Int, drops_signs: Int, norm: Pointer
    ) -> Int:
        found = [k.zeros(8, DOUBLE)] * 3
        with k.loop(points, step=8, carry=found) as cell:
            cells = (place := plane.of(DOUBLE) + cell).load(8)
            found[:] = found[0].min(cells), found[1].max(cells), cells.fma(cells, found[2])
            with k.when(drops_signs > 0):
                place.store(abs(cells))
        lowest, highest, squares = found
        is_extreme = ~_is_moderate(_highest(k, _keys(highest.max(-lowest)).astype(KEY)))
        total = squares.fold(Vec.__add__).sqrt()
        norm.of(DOUBLE).store(is_extreme.select(total.filled(math.nan), total))
        return (lowest < 0).any().to_int()


@attrs.frozen(cache_hash=True)
class FindLevels(Routine):
    """Leaves each window's key, and a survey. Returns the count of levels, or 0 to refuse."""

    rank: int

    def emit(
        self, k: Function, settings: Pointer, planes: Pointer, keys: Pointer, box: Pointer,
        survey: Pointer,
    ) -> Int:  # fmt: skip
        s, keys = k.read(Settings, settings), keys.of(KEY)
        found = [k.zeros(LANES, KEY), k.zeros(4, DOUBLE)]
        with k.loop(s.inputs, carry=found) as channel:  # noqa: SIM117
            with k.loop(s.points, step=LANES, carry=found) as cell:
                cells = (planes.of(DOUBLE) + (channel * s.points + cell)).load(LANES)
                largest = [_keys(cells).astype(KEY)]
                with k.when(channel > 0, carry=largest):
                    largest[0] = largest[0].max((keys + cell).load(LANES))
                (keys + cell).store(largest[0])
                # The signs of zeros and NaNs may be anything.
                quarters = [cells.shuffle(range(n, n + 4)) for n in range(0, LANES, 4)]
                for quarter in quarters:
                    found[1] = found[1].min(quarter)
                found[0] = found[0].max(largest[0])
        survey[0], survey[1] = _highest(k, found[0]), (found[1] < 0).any().to_int()

        left = [s.points]
        with k.loop(s.shift_count, carry=left) as number:
            shift = s.shifts.pointer()[number]
            left[0] -= shift
            with k.loop(left[0], step=LANES) as cell:
                near, far = keys + cell, keys + (cell + shift)
                near.store(near.load(LANES).max(far.load(LANES)))

        ceiling, lane = [k.int(_key(math.inf))], k.vector(range(LANES), KEY)
        with k.loop(s.most_levels + 1, carry=ceiling) as level:
            top = [zeros := k.zeros(LANES, KEY)]
            limit = ceiling[0].splat(LANES, KEY)
            with _windows(k, box, self.rank, LANES, top) as (offset, cells_left):
                each = (keys + offset).load(LANES)
                is_pending = (each <= limit) & (
                    lane < k.int(cells_left).min(LANES).splat(LANES, KEY)
                )
                top[0] = top[0].max(is_pending.select(each, zeros))
            survey[len(Survey._fields) + level] = key = _highest(k, top[0])
            with k.when(key.equals(0)):
                k.leave(level.max(1))
            with k.when(~_is_moderate(key)):
                k.leave(0)
            ceiling[0] = key - s.span - 1
        return k.int(0)


@attrs.frozen(cache_hash=True)
class LeaveOut(Routine):
    """Clears the cells whose keys are above a level's."""

    def emit(self, k: Function, planes: Pointer, cells: Int, top: Int) -> None:
        with k.loop(cells, step=4) as cell:
            values = (place := planes.of(DOUBLE) + cell).load(4)
            keys = _keys(values)
            place.store((keys <= top.splat(4, keys.dtype)).select(values, values.filled(0)))


@attrs.frozen(cache_hash=True)
class Merge(Routine):
    """Takes a level's sums for the windows that are whole in it. Later levels overwrite the faint.

    The first level also gives 0 to the windows of zeros, and NaN to those that hold one.
    """

    rank: int
    dtype: np.dtype

    def emit(
        self, k: Function, sums: Pointer, keys: Pointer, results: Pointer, box: Pointer, top: Int,
        level: Int, has_negatives: Int,
    ) -> None:  # fmt: skip
        lanes = 32 // self.dtype.itemsize
        bits = np.dtype(f"i{self.dtype.itemsize}")
        zeros, limit = k.zeros(lanes, self.dtype), top.splat(lanes, bits)
        floor = has_negatives.equals(0).select(zeros, zeros.filled(-math.inf))
        with _windows(k, box, self.rank, lanes, []) as (offset, _):
            each = (keys.of(KEY) + offset).load(lanes).astype(bits)
            target = results.of(self.dtype) + offset
            others = [zeros.nan_where(~(each <= _key(math.inf)))]
            with k.when(level > 0, carry=others):
                others[0] = target.load(lanes)
            values = (sums.of(DOUBLE) + offset).load(lanes).astype(self.dtype).max(floor)
            target.store(((each <= limit) & ~each.equals(0)).select(values, others[0]))
