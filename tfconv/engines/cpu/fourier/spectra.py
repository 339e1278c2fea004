"""Transforming a filter. Each pair of channels gets a plane, after a header for the guard."""

from __future__ import annotations

from typing import Generic, NamedTuple

import attrs

from tfconv.engines.correlation import DOUBLE, Phase
from tfconv.engines.cpu.codegen import INDEX, Function, Int, N, Pointer, Routine
from tfconv.engines.cpu.fourier.blocks import Blocks
from tfconv.engines.cpu.fourier.levels import Measure
from tfconv.engines.cpu.fourier.transform import Transform
from tfconv.engines.cpu.job import Stage, Table
from tfconv.engines.cpu.patch import Layout, Transfer
from tfconv.engines.cpu.pool import array
from tfconv.engines.cpu.routines.copy import Clear

# A header fills a cache line. It has the norm, and as an integer whether a weight is negative.
HEADER, HAS_NEGATIVES = 8, 1


class _Parameters(NamedTuple, Generic[N]):
    inputs: N
    outputs: N
    group_step: N
    input_step: N
    output_step: N
    points: N
    passes: N
    layout: N


def size(blocks: Blocks) -> int:
    """The cells of all the planes, which lie as [group, output, input]."""
    return blocks.pairs(blocks.correlation.groups) * (HEADER + blocks.points)


def stage(phase: Phase, blocks: Blocks, first_cell: int) -> Stage:
    """From a job's first array into its second."""
    c, pairs = phase.correlation, blocks.pairs(phase.correlation.groups)
    parameters = _Parameters(
        c.inputs, c.outputs, c.w_group_step, c.w_input_step, c.w_output_step, blocks.points,
        blocks.passes, blocks.taps_layout([axis.w_step for axis in c.axes], 0),
    )  # fmt: skip
    operands = array(0, phase.w_offset * c.dtypes.w.itemsize), array(1, 8 * first_cell)
    cycles = pairs * blocks.transform_cycles(blocks.points, 0)
    return Stage(_Task(blocks.gather(c.dtypes.w)), Table.of(parameters), operands, pairs, cycles)


@attrs.frozen(cache_hash=True)
class _Task(Routine):
    gather: Transfer
    clear: Clear = attrs.Factory(lambda: Clear(DOUBLE))
    measure: Measure = attrs.Factory(Measure)
    transform: Transform = attrs.Factory(lambda: Transform(is_inverse=False))

    hot = False

    def emit(
        self, k: Function, table: Pointer, task: Int, _: Pointer, w: Pointer, spectra: Pointer
    ) -> None:
        p = k.read(_Parameters, table)
        number, channel = divmod(task, p.inputs)
        group, output = divmod(number, p.outputs)
        first = group * p.group_step + channel * p.input_step + output * p.output_step
        header = spectra.of(DOUBLE) + task * (HEADER + p.points)
        plane, layout = header + HEADER, Layout(k, p.layout, self.gather.rank)
        self.clear.call(k, plane, p.points)
        weights = w.of(self.gather.copy.source) + first
        self.gather.call(k, layout, layout.whole(k), weights, plane, k.int(0), 1)
        header.of(INDEX)[HAS_NEGATIVES] = k.call(self.measure, plane, p.points, 0, header)
        k.call(self.transform, p.passes, plane)
