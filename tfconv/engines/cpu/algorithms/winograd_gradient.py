"""Winograd's algorithm transposed, for the filter gradient.

    dw = transpose(G) (the sum over tiles of (B x) * (transpose(A) dy))

Each point is a product with tiles as its terms, and G is applied once, at the end.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tfconv.engines.correlation import Correlation, dense_steps
from tfconv.engines.cpu.algorithms import partials
from tfconv.engines.cpu.algorithms.base import FilterGradient, Stages
from tfconv.engines.cpu.algorithms.guard import PixelMagnitudes
from tfconv.engines.cpu.algorithms.sorting import GradientSorter, make_room
from tfconv.engines.cpu.algorithms.tiling import Tiled, Tiling
from tfconv.engines.cpu.algorithms.winograd_gradient_kernels import (
    TILE_BLOCK,
    Finish,
    FinishTask,
    GradientTask,
    Parameters,
)
from tfconv.engines.cpu.blocking import Cost
from tfconv.engines.cpu.boxes import outer_sum, round_up
from tfconv.engines.cpu.job import Arena, Stage, Table
from tfconv.engines.cpu.machine import Machine
from tfconv.engines.cpu.patch import Transfer, skewed
from tfconv.engines.cpu.pool import Operand
from tfconv.engines.cpu.routines.copy import Clear, Copy
from tfconv.engines.cpu.routines.product import product_for
from tfconv.engines.cpu.summation import totals_for


def applies(correlation: Correlation) -> bool:
    """A tap that meets nothing but padding must get exactly 0, which no transform promises.

    Such taps at the ends of an axis have been cropped, and then the rest do not lie densely in dw.
    """
    c, taps = correlation, [axis.taps for axis in correlation.axes]
    dense = dense_steps(taps, c.w_input_step * c.inputs)
    return all(
        a.extent >= a.stride and (a.stride == 1 if a.taps == 1 else a.w_step == step)
        for a, step in zip(c.axes, dense, strict=True)
    )


class WinogradGradient(Tiled, FilterGradient):
    """Sums are kept in blocks, one for each group, chunk of inputs and panel of outputs.

    A block is [plane][input][column], with a plane for each point and then one for each tap, which
    takes the tiles that the guard refuses. Its last cell is not 0 if a point met a negative value.
    """

    spill = 0.016

    def __init__(self, correlation: Correlation, machine: Machine, tiling: Tiling) -> None:
        super().__init__(correlation, machine, tiling)
        c = correlation
        self.extents = (*c.positions, c.groups, c.inputs, c.outputs)
        self.granules = (*self.tile_spans, 1, 16 if c.inputs < 128 else 64, self.product.width)
        self.planes = tiling.points + c.taps

    @property
    def part_bytes(self) -> int:
        return super().part_bytes * self.planes // self.correlation.taps

    @property
    def cycles(self) -> float:
        c = self.correlation
        vectors = c.groups * c.inputs * -(-c.outputs // self.y_lanes)
        inverse = self.tiling.cycles["G.T"] + 2 * self.planes
        return super().cycles + vectors * inverse

    def cost(self, box: Sequence[int]) -> Cost:
        *counts, groups, inputs, outputs = box
        tiles, points, itemsize = self.count_tiles(counts), self.tiling.points, self.itemsize
        x_cycles, x_bytes = self.x_cost(counts, inputs)
        gather, dy_bytes = self.y_cycles(counts, outputs, planar=False)
        vectors = -(-outputs // self.y_lanes)
        dy_cycles = gather + math.prod(counts) * (0.7 * vectors + 5)
        dy_cycles += tiles * (vectors * self.tiling.cycles["A.T"] + 100)
        products = points * self.product.cycles(inputs, tiles, outputs, TILE_BLOCK)
        slot_bytes, total_bytes = (
            points * itemsize * n for n in (tiles * (inputs + outputs), inputs * outputs)
        )
        cycles = groups * (x_cycles + dy_cycles + products + (total_bytes + slot_bytes) / 16)
        return Cost.of(self.machine, cycles, x_bytes + dy_bytes + slot_bytes + 0.7 * total_bytes)

    def lay_out(self) -> None:
        c = self.correlation
        *counts, _, inputs, outputs = self.box
        width = self.product.width
        itemsize, tiles, points = self.itemsize, self.count_tiles(counts), self.tiling.points
        self.x, self.dy = x, dy = self.patches(counts, inputs, outputs)
        # A point's slots of x and of dy lie together, to be prefetched as one stream.
        x_slot = round_up(tiles * x.pixel_pitch, 16)
        slot_step = skewed(x_slot + round_up(tiles * dy.pixel_pitch, 16), c.compute)
        plane_size = skewed(round_up(inputs * width, 16), c.compute)
        self.block_size = self.planes * plane_size + 16
        chunks, panels = -(-c.inputs // inputs), -(-c.outputs // width)
        self.blocks = c.groups * chunks * panels
        channel, tap_planes = np.arange(inputs), (points + np.arange(c.taps)) * plane_size
        tap_rows = outer_sum([channel, x.tap_offsets()]), outer_sum([channel * width, tap_planes])
        self.scratch = scratch = Arena()
        pitches = x.pixel_pitch, dy.pixel_pitch
        slots_at = scratch.take(points * slot_step, itemsize)
        self.parameters = Table.of(
            Parameters(
                groups=c.groups,
                inputs=c.inputs,
                outputs=c.outputs,
                room=make_room(scratch, itemsize, self.tiling.schemes, x, dy, tiles, pitches),
                chunk=inputs,
                plane_size=plane_size,
                block_size=self.block_size,
                chunks=chunks,
                panels=panels,
                point_rows=Table.of_array(np.outer(channel, [1, width])),
                tap_rows=Table.of_array(np.stack(tap_rows, axis=1)),
                tile_terms=Table.of_array(np.arange(tiles) * x.pixel_pitch),
                slot_step=slot_step,
                x_slots_at=slots_at,
                dy_slots_at=slots_at + x_slot * itemsize,
                totals_at=scratch.take(-(-outputs // width) * self.block_size, itemsize),
            )
        )

    def stages(
        self, exact: Correlation, x: Operand, dy: Operand, dw: Operand, workspace: Operand
    ) -> Stages:
        c, tiling, compute = self.correlation, self.tiling, self.correlation.compute
        part_size = self.blocks * self.block_size
        split = partials.Split.of(self, exact, part_size, compute)
        additions = split.boxes_per_part * -(-self.count_tiles(self.box) // TILE_BLOCK)
        totals = totals_for(additions, compute)
        inverse = tiling.transform("G.T", compute, self.y_lanes)
        finish = Finish(inverse, Copy(compute, c.dtypes.w), self.product.width)
        alone = split.parts == 1 and totals == compute
        magnitudes = (PixelMagnitudes(compute, n, False) for n in (self.x_lanes, self.y_lanes))
        task = GradientTask(
            tiling,
            Transfer.gather(c),
            GradientSorter(self.rank, *magnitudes),
            tiling.transform("B", compute, self.x_lanes),
            tiling.transform("A.T", compute, self.y_lanes),
            product_for(self.machine, compute, totals, c.outputs),
            *self.signs,
            Copy(compute, compute),
            Clear(totals),
            finish if alone else None,
        )
        tables = Table.of([self.parameters, split.table, self.x.of_x(exact), self.dy.of_y(exact)])
        stage = Stage(task, tables, (x, dy, dw), split.tasks, self.work, self.scratch.size)
        if alone:
            return Stages([stage], 0)

        size = split.parts * part_size * totals.itemsize
        total = workspace._replace(byte=0 if totals == compute else size)
        stages = [
            stage._replace(operands=(x, dy, workspace)),
            partials.add_parts(split.parts, part_size, workspace, totals, total, compute),
            Stage(FinishTask(finish), self.parameters, (total, dw), self.blocks, part_size / 2),
        ]
        return Stages(stages, max(size, total.byte + part_size * compute.itemsize))
