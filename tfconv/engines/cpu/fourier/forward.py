"""A correlation by overlap-save."""

from __future__ import annotations

from typing import Generic, NamedTuple

import attrs

from tfconv.engines.correlation import DOUBLE, Correlation
from tfconv.engines.cpu.boxes import Box, grid
from tfconv.engines.cpu.codegen import INDEX, Function, Int, N, Pointer, Routine
from tfconv.engines.cpu.fourier import levels
from tfconv.engines.cpu.fourier.blocks import Blocks
from tfconv.engines.cpu.fourier.spectra import HAS_NEGATIVES, HEADER
from tfconv.engines.cpu.fourier.transform import Multiply, Transform
from tfconv.engines.cpu.job import Arena, Stage, Table
from tfconv.engines.cpu.machine import Machine
from tfconv.engines.cpu.patch import Layout, Transfer
from tfconv.engines.cpu.pool import array
from tfconv.engines.cpu.work import Work

_CALL_CYCLES = 30_000  # in Python, to transform a filter


class _Parameters(NamedTuple, Generic[N]):
    outputs: N
    passes: N
    settings: N
    boxes: N
    x_layout: N
    y_layout: N
    sums_at: N
    keys_at: N
    results_at: N


class ForwardBlocks(Blocks):
    def __init__(
        self, correlation: Correlation, machine: Machine, *, constant_filter: bool
    ) -> None:
        super().__init__(correlation, machine)
        self._constant_filter = constant_filter

    def filter_cycles(self, points: int, threads: int) -> float:
        if self._constant_filter:
            return 0
        pairs = self.pairs(self.correlation.groups)
        each = self.transform_cycles(points, 8 * points * pairs)
        return max(pairs, threads) * (each + 2 * points) + _CALL_CYCLES * threads

    def correlation_work(self, most_levels: int) -> Work:
        """It takes x and the filter's spectra, and writes y and each task's refusal."""
        c, points, groups = self.correlation, self.points, self.box[-1]
        shifts = list(levels.shifts(c, self.pitches))
        settings = levels.Settings(
            points, c.inputs, Table.of(shifts), len(shifts), levels.key_span(c.compute),
            min(most_levels, levels.MOST_LEVELS),
        )  # fmt: skip
        scratch, (boxes, tasks) = Arena(), grid(self.extents, self.box, slowest=-1)
        scratch.take(groups * c.inputs * points)
        parameters = _Parameters(
            c.outputs, self.passes, Table.of(settings), boxes, self.x_layout, self.y_layout,
            sums_at=scratch.take(points * (self.pairs(1) > 1)),
            keys_at=scratch.take(points + levels.LANES, levels.KEY.itemsize),
            results_at=scratch.take(groups * c.outputs * points, self.itemsize),
        )  # fmt: skip
        routine = _Task(
            self.gather(c.dtypes.x), levels.FindLevels(self.rank),
            levels.Merge(self.rank, c.compute), Transfer.scatter(c, c.compute),
        )  # fmt: skip
        operands = (array(0), array(1), array(2))
        stage = Stage(routine, Table.of(parameters), operands, tasks, self.work, scratch.size)
        return Work(self.name, [stage], operands=2)


@attrs.frozen(cache_hash=True)
class _Task(Routine):
    gather: Transfer
    find_levels: levels.FindLevels
    merge: levels.Merge
    scatter: Transfer
    leave_out: levels.LeaveOut = attrs.Factory(levels.LeaveOut)
    transform: Transform = attrs.Factory(lambda: Transform(is_inverse=False))
    multiply: Multiply = attrs.Factory(Multiply)
    inverse: Transform = attrs.Factory(lambda: Transform(is_inverse=True))

    hot = False

    def emit(
        self, k: Function, table: Pointer, task: Int, scratch: Pointer,
        x: Pointer, spectra: Pointer, y: Pointer, arrays: Pointer,
    ) -> None:  # fmt: skip
        p, rank = k.read(_Parameters, table), self.gather.rank
        s = k.read(levels.Settings, p.settings.pointer())
        refusals, pitch = arrays[3].pointer(), HEADER + s.points
        box, ((first,), (groups,)) = Box.locate(p.boxes, rank + 1, task).split(rank)
        x_layout = Layout(k, p.x_layout, rank)
        y_layout = Layout(k, p.y_layout, rank)
        keys = scratch.at_byte(p.keys_at)
        results = scratch.at_byte(p.results_at, self.merge.dtype)
        windows = k.table([*box.counts, *y_layout.pitches])
        found = k.local(len(levels.Survey._fields) + levels.MOST_LEVELS + 1)
        self.gather.call(k, x_layout, box, x, scratch, first * s.inputs, groups * s.inputs)
        with k.loop(groups) as group:
            planes = scratch.of(DOUBLE) + group * s.inputs * s.points
            # With one channel, the sums take the place of the input.
            sums = (
                (s.inputs * p.outputs).equals(1).select(planes, scratch.at_byte(p.sums_at, DOUBLE))
            )
            count = k.call(self.find_levels, p.settings, planes, keys, windows, found)
            headers = spectra.of(DOUBLE) + (first + group) * p.outputs * s.inputs * pitch
            is_refused = [count.equals(0)]
            with k.loop(p.outputs * s.inputs, carry=is_refused) as pair:
                is_refused[0] |= (headers + pair * pitch).load(1).is_nan().any()
            refusals[task] = is_refused[0].to_int()
            with k.when(is_refused[0]):
                k.leave()
            survey = k.read(levels.Survey, found)
            with k.loop(count) as level:
                top = found[len(survey) + level]
                with k.when(level > 0):
                    channel = (first + group) * s.inputs
                    self.gather.call(k, x_layout, box, x, planes, channel, s.inputs)
                with k.when(top < survey.largest):
                    k.call(self.leave_out, planes, s.inputs * s.points, top)
                with k.when(top > 0), k.loop(s.inputs) as channel:
                    k.call(self.transform, p.passes, planes + channel * s.points)
                with k.loop(p.outputs) as output:
                    has_negatives = [survey.has_negatives]
                    with k.when(top > 0, carry=has_negatives):
                        with k.loop(s.inputs, carry=has_negatives) as channel:
                            header = headers + (output * s.inputs + channel) * pitch
                            factors = planes + channel * s.points, header + HEADER
                            self.multiply.call(k, (*factors, sums), s.points, accumulate=channel)
                            has_negatives[0] |= header.of(INDEX)[HAS_NEGATIVES]
                        k.call(self.inverse, p.passes, sums)
                    target = results + (group * p.outputs + output) * s.points
                    k.call(self.merge, sums, keys, target, windows, top, level, *has_negatives)
        self.scatter.call(k, y_layout, box, y, results, first * p.outputs, groups * p.outputs)
