"""The filter gradient by block FFT: the blocks' products are summed, and transformed back once."""

from __future__ import annotations

from typing import Generic, NamedTuple

import attrs

from tfconv.engines.correlation import DOUBLE, dense_steps
from tfconv.engines.cpu.algorithms import partials
from tfconv.engines.cpu.codegen import Function, Int, N, Pointer, Routine
from tfconv.engines.cpu.fourier.blocks import Blocks
from tfconv.engines.cpu.fourier.levels import Measure
from tfconv.engines.cpu.fourier.transform import Multiply, Transform
from tfconv.engines.cpu.job import Arena, Stage, Table
from tfconv.engines.cpu.patch import Layout, Transfer
from tfconv.engines.cpu.pool import array
from tfconv.engines.cpu.routines.copy import Clear, Copy
from tfconv.engines.cpu.work import Work

_CHECK_CYCLES = 150_000  # in Python


class _Parameters(NamedTuple, Generic[N]):
    inputs: N
    outputs: N
    points: N
    passes: N
    split: N
    x_layout: N
    dy_layout: N
    taps_layout: N
    taps: N
    is_absolute: N
    totals_at: N
    norms_at: N


class GradientBlocks(Blocks):
    def filter_cycles(self, points: int, threads: int) -> float:
        groups = self.correlation.groups
        inverses = self.pairs(max(groups, threads))
        return _CHECK_CYCLES * threads + inverses * self.transform_cycles(
            points, 8 * points * self.pairs(1)
        )

    @property
    def cycles(self) -> float:
        """In float64, the check usually takes a second run."""
        return self.work * (2 if self.correlation.dtypes.w == DOUBLE else 1)

    def gradient_work(self, *, is_absolute: bool) -> tuple[Work, int]:
        """With the count of parts. It takes x and dy, or else just their magnitudes.

        It adds to an array of zeros [part, group, input, output, cell]. The cells are the taps'
        sums, and then the sum of the products of the blocks' norms.
        """
        c, points, groups = self.correlation, self.points, self.box[-1]
        taps = [axis.taps for axis in c.axes]
        each_part = self.pairs(c.groups) * self.transform_cycles(points, 0)
        split = partials.Split.of(self, c, self.pairs(c.groups) * (c.taps + 1), DOUBLE, each_part)
        scratch = Arena()
        scratch.take(groups * (c.inputs + c.outputs) * points)
        parameters = _Parameters(
            c.inputs, c.outputs, points, self.passes, split.table, self.x_layout, self.y_layout,
            self.taps_layout(dense_steps(taps, 1), c.taps + 1), c.taps, is_absolute,
            totals_at=scratch.take(self.pairs(groups) * points),
            norms_at=scratch.take(groups * (c.inputs + c.outputs)),
        )  # fmt: skip
        routine = _Task(self.gather(c.dtypes.x), Transfer(self.rank, Copy(DOUBLE, DOUBLE), None))
        operands = (array(0), array(1), array(2))
        stage = Stage(routine, Table.of(parameters), operands, split.tasks, self.work, scratch.size)
        return Work(self.name, [stage], operands=2), split.parts


@attrs.frozen(cache_hash=True)
class _Task(Routine):
    gather: Transfer
    scatter: Transfer
    clear: Clear = attrs.Factory(lambda: Clear(DOUBLE))
    measure: Measure = attrs.Factory(Measure)
    transform: Transform = attrs.Factory(lambda: Transform(is_inverse=False))
    multiply: Multiply = attrs.Factory(Multiply)
    inverse: Transform = attrs.Factory(lambda: Transform(is_inverse=True))

    hot = False

    def emit(
        self, k: Function, table: Pointer, task: Int, scratch: Pointer,
        x: Pointer, dy: Pointer, parts: Pointer,
    ) -> None:  # fmt: skip
        p, rank = k.read(_Parameters, table), self.gather.rank
        share = partials.Share(k, p.split, task, channel_axes=1)
        (first,), (groups,) = share.channels
        x_layout, dy_layout, taps_layout = (
            Layout(k, layout, rank) for layout in (p.x_layout, p.dy_layout, p.taps_layout)
        )
        inputs, outputs, pairs = groups * p.inputs, groups * p.outputs, p.inputs * p.outputs
        planes = scratch.of(DOUBLE)
        totals, norms = (scratch.at_byte(at, DOUBLE) for at in (p.totals_at, p.norms_at))
        found = share.part_of(parts.of(DOUBLE)) + first * pairs * (p.taps + 1)
        with share.boxes(rank) as (box, earlier):
            self.gather.call(k, x_layout, box, x, planes, first * p.inputs, inputs)
            self.clear.call(k, dy_planes := planes + inputs * p.points, outputs * p.points)
            self.gather.call(k, dy_layout, box, dy, dy_planes, first * p.outputs, outputs)
            with k.loop(inputs + outputs) as number:
                plane = planes + number * p.points
                k.call(self.measure, plane, p.points, p.is_absolute, norms + number)
                k.call(self.transform, p.passes, plane)
            with k.loops([inputs, p.outputs]) as (of_x, output):
                of_dy = inputs + of_x // p.inputs * p.outputs + output
                pair = of_x * p.outputs + output
                factors = planes + of_x * p.points, planes + of_dy * p.points
                self.multiply.call(k, (*factors, totals + pair * p.points), p.points, earlier)
                bound = found + (pair * (p.taps + 1) + p.taps)
                bound.store((norms + of_x).load(1).fma((norms + of_dy).load(1), bound.load(1)))
        with k.loop(groups * pairs) as pair:
            k.call(self.inverse, p.passes, totals + pair * p.points)
        taps = taps_layout.whole(k)
        self.scatter.call(k, taps_layout, taps, found, totals, k.int(0), groups * pairs)
