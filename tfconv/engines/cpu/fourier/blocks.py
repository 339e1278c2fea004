"""Cutting a correlation into blocks for the FFT, and what that costs."""

from __future__ import annotations

import abc
import bisect
import itertools
import math
from collections.abc import Sequence

import numpy as np

from tfconv.engines.correlation import DOUBLE, Correlation, dense_steps
from tfconv.engines.cpu.algorithms.base import Algorithm
from tfconv.engines.cpu.blocking import PARALLEL_CYCLES, TASK_CYCLES, Cost
from tfconv.engines.cpu.fourier import transform
from tfconv.engines.cpu.fourier.butterflies import LEAF
from tfconv.engines.cpu.job import Table
from tfconv.engines.cpu.machine import CACHE_LINE, Machine
from tfconv.engines.cpu.patch import Patch, Spread, Transfer
from tfconv.engines.cpu.routines.copy import Clear, Copy

FEWEST_TAPS = 64  # no filter below this gains, so none is weighed
_MOST_SPECTRA_BYTES = 256 << 20
_AMPLE_POINTS = 1_500_000  # a larger plane is worth its memory only if the filter needs it
_SMOOTH = sorted(
    (3**threes * 5**fives) << twos
    for twos, threes, fives in itertools.product(range(60), range(4), range(3))
)


class Blocks(Algorithm):
    """A task's box of one channel lies in a plane, which has `lengths` cells along the axes.

    The planes span the last axis, and the others that have taps.
    """

    def __init__(self, correlation: Correlation, machine: Machine) -> None:
        super().__init__(correlation, machine)
        c = correlation
        self.extents = (*c.positions, c.groups)
        self.reaches = [(axis.taps - 1) * axis.dilation + 1 for axis in c.axes]
        spanned = [n for n, axis in enumerate(c.axes) if axis.taps > 1 or n == self.rank - 1]
        self._multiples = dict.fromkeys(spanned, 1) | {self.rank - 1: LEAF}
        self._multiples[spanned[0]] *= 2
        # Groups that share cache lines are gathered together.
        sharing = CACHE_LINE // (c.inputs * c.dtypes.x.itemsize) if c.x_channel_step == 1 else 1
        self._most_groups = max(min(sharing, c.groups), 1)

    def _lengths(self, box: Sequence[int]) -> list[int]:
        lengths = [1] * self.rank
        for n, multiple in self._multiples.items():
            span = (box[n] - 1) * self.correlation.axes[n].stride + self.reaches[n]
            lengths[n] = multiple * _SMOOTH[bisect.bisect_left(_SMOOTH, -(-span // multiple))]
        return lengths

    def _counts(self, n: int) -> list[int]:
        """Along an axis, the outputs in each block that covers it in fewer than any shorter."""
        axis, reach, multiple = self.correlation.axes[n], self.reaches[n], self._multiples[n]
        counts: dict[int, int] = {}
        for factor in _SMOOTH[bisect.bisect_left(_SMOOTH, -(-reach // multiple)) :]:
            count = min((factor * multiple - reach) // axis.stride + 1, axis.positions)
            counts.setdefault(-(-axis.positions // count), count)
            if count == axis.positions or factor * multiple > max(64 * reach, 1024):
                break
        return list(counts.values())

    def _choose_box(self, threads: int) -> tuple[tuple[int, ...], float]:
        """Each axis in turn takes its best size, until none changes."""
        options = {n: self._counts(n) for n in self._multiples}
        box = [1] * (self.rank + 1)
        for n, counts in options.items():
            box[n] = next((count for count in counts if count >= self.reaches[n]), counts[-1])
        options[self.rank] = sorted({max(self._most_groups >> n, 1) for n in range(4)})

        def cycles(box: list[int]) -> float:
            tasks = math.prod([-(-n // size) for n, size in zip(self.extents, box, strict=True)])
            each = self.cost(box).cycles
            rounds = -(-tasks // threads) * threads if each * tasks > PARALLEL_CYCLES else tasks
            return rounds * each + self.filter_cycles(math.prod(self._lengths(box)), threads)

        for _ in range(3):
            before = box
            for n, counts in options.items():
                box = min(([*box[:n], count, *box[n + 1 :]] for count in counts), key=cycles)
            if box == before:
                break
        return tuple(box), cycles(box)

    @abc.abstractmethod
    def filter_cycles(self, points: int, threads: int) -> float:
        """For the transforms that are done once for each pair of channels, not for each box."""

    def pairs(self, groups: int) -> int:
        return groups * self.correlation.inputs * self.correlation.outputs

    def transform_cycles(self, points: int, working_bytes: float) -> float:
        return 300 + points * (0.22 * math.log2(points) + 3 * self.cell_cycles(working_bytes))

    def cell_cycles(self, working_bytes: float) -> float:
        """For one pass over a cell, from the cache that holds this much."""
        machine = self.machine
        spills = 0.15 * math.log2(max(working_bytes / machine.l2_bytes, 1))
        return 0.25 + min(spills, 1.2)

    def cost(self, box: Sequence[int]) -> Cost:
        c, (*counts, groups), lengths = self.correlation, box, self._lengths(box)
        points, channels = math.prod(lengths), c.inputs + c.outputs
        spectra_bytes = 8 * points * self.pairs(c.groups)
        if spectra_bytes > max(_MOST_SPECTRA_BYTES, 128 * c.taps * self.pairs(c.groups)):
            return Cost(math.inf)
        planes_bytes = 8 * points * (groups * channels + 1)
        copies = self.x_cycles([Spread()] * self.rank, lengths, groups * c.inputs, planar=True)[0]
        copies += self.y_cycles(counts, groups * c.outputs, planar=True)[0]
        transforms = channels * self.transform_cycles(points, planes_bytes)
        products = self.pairs(1) * (
            60 + 2 * points * self.cell_cycles(planes_bytes + spectra_bytes)
        )
        checks = points * (1 + 0.5 * c.inputs) + c.outputs * 20 * math.prod(counts[:-1])
        cycles = TASK_CYCLES + copies + groups * (transforms + products + checks)
        return Cost(cycles * max(points / _AMPLE_POINTS, 1))

    def lay_out(self) -> None:
        c, counts = self.correlation, self.box[:-1]
        self.lengths = lengths = self._lengths(counts)
        self.points, self.pitches = math.prod(lengths), dense_steps(lengths, 1)
        self._spanned = spanned = tuple(lengths[n] for n in self._multiples)
        self.name = f"FFT in blocks of {'x'.join(map(str, spanned))}"
        # As if the windows reached the ends of the plane, so that all of it is filled.
        spreads = [
            Spread(length - (count - 1) * axis.stride, pace=axis.stride)
            for length, count, axis in zip(lengths, counts, c.axes, strict=True)
        ]
        patch = Patch(spreads, counts, 1, DOUBLE, planar=True, granules=counts)
        self.x_layout = patch.repitched(self.pitches, self.points).of_x(c)
        self.y_layout = self._spaced_layout(c, [axis.stride for axis in c.axes])

    @property
    def passes(self) -> Table:
        return transform.plan(self._spanned)

    def gather(self, source: np.dtype) -> Transfer:
        return Transfer(self.rank, Copy(source, DOUBLE), Clear(DOUBLE))

    def taps_layout(self, steps: Sequence[int], channel_step: int) -> Table:
        """Of an array with a cell for each tap, and these steps."""
        c = self.correlation
        axes = (a._replace(positions=a.taps, y_step=n) for a, n in zip(c.axes, steps, strict=True))
        taps = c._replace(axes=tuple(axes), y_channel_step=channel_step)
        return self._spaced_layout(taps, [axis.dilation for axis in c.axes])

    def _spaced_layout(self, c: Correlation, spacings: Sequence[int]) -> Table:
        """Of a correlation's y, whose cells lie that far apart in the planes."""
        patch = Patch([Spread()] * self.rank, c.positions, 1, DOUBLE, planar=True)
        pitches = [pitch * spacing for pitch, spacing in zip(self.pitches, spacings, strict=True)]
        return patch.repitched(pitches, self.points).of_y(c)
