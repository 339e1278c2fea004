"""Winograd's algorithm transposed, for the filter gradient.

    dw = transpose(G) (the sum over tiles of (B x) * (transpose(A) dy))

Each point is a product with tiles as its terms, and G is applied once, at the end.

Its guard is stricter than the forward one. A pixel at the border, or one that meets only zeros of
dy, belongs to some taps' sums and not to others, so all of a tile's pixels must be of like size.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple

import attrs
import numpy as np

from tfconv.engines.cpu.algorithms import guard, partials
from tfconv.engines.cpu.algorithms.base import FilterGradient, Stages
from tfconv.engines.cpu.algorithms.guard import Extremes, PixelMagnitudes
from tfconv.engines.cpu.algorithms.tiling import (
    Pairs,
    Tile,
    Tiled,
    Tiling,
    each_tile,
    transform_cycles,
)
from tfconv.engines.cpu.blocking import Cost
from tfconv.engines.cpu.codegen import Bool, Function, Int, N, Pointer, Routine
from tfconv.engines.cpu.codegen.function import dot
from tfconv.engines.cpu.codegen.values import bits_dtype
from tfconv.engines.cpu.correlation import Correlation, dense_steps
from tfconv.engines.cpu.job import Arena, Operand, Stage, Table
from tfconv.engines.cpu.machine import Machine
from tfconv.engines.cpu.patch import Box, Layout, Transfer, outer_sum, round_up, skewed
from tfconv.engines.cpu.routines.copy import Copy, clear
from tfconv.engines.cpu.routines.product import Factors, Product, product_for
from tfconv.engines.cpu.routines.transform import Place, Transform
from tfconv.engines.cpu.summation import BLOCK, totals_for

_TILE_BLOCK = 64
_RANGE = 0.37  # of the exponents, for x and for dy: 2**±47 in float32
_X_RATIO = 16
# Real gradients vary widely from pixel to pixel. This only keeps a no-data value to its own taps.
_DY_RATIO = 1024


def applies(correlation: Correlation) -> bool:
    """A tap that meets nothing but padding must get exactly 0, which no transform promises."""
    return all(
        a.before < (a.positions - 1) * a.stride + 1
        and (a.taps - 1) * a.dilation - a.before < a.extent
        and a.extent >= a.stride
        for a in correlation.axes
    )


class _Parameters(NamedTuple, Generic[N]):
    inputs: N
    outputs: N
    dilations: N
    # A part is [plane][group][input][column]: a plane for each point, then one for each tap.
    columns: N
    plane_size: N
    point_rows: N
    tap_rows: N
    tile_terms: N
    x_pixels: N
    dy_pixels: N
    x_slot_step: N
    dy_slot_step: N
    x_at: N
    dy_at: N
    x_magnitudes_at: N
    dy_magnitudes_at: N
    x_slots_at: N
    dy_slots_at: N
    x_loads_at: N
    dy_loads_at: N
    refused_at: N


class WinogradGradient(Tiled, FilterGradient):
    spill = 0.02

    def __init__(self, correlation: Correlation, machine: Machine, tiling: Tiling) -> None:
        super().__init__(correlation, machine, tiling)
        c = correlation
        self.extents = (*c.positions, c.groups, c.inputs, c.outputs)
        self.granules = (*self.tile_spans, 1, 16, self.product.width)
        self.columns = round_up(c.outputs, self.y_lanes)
        self.plane_size = skewed(c.groups * c.inputs * self.columns, c.compute)
        self.part_size = (tiling.points + c.taps) * self.plane_size

    @property
    def cycles(self) -> float:
        inverse = (
            self.plane_size / self.y_lanes * transform_cycles(self.tiling, "G", transposed=True)
        )
        return super().cycles + inverse + self.part_size * self.correlation.compute.itemsize / 4

    def cost(self, box: Sequence[int]) -> Cost:
        c, (*counts, groups, inputs, outputs) = self.correlation, box
        tiles, points, itemsize = self.count_tiles(counts), self.tiling.points, c.compute.itemsize
        x_cycles, x_bytes = self.x_cost(counts, inputs)
        gather, dy_bytes = self.y_cycles(counts, outputs, planar=False)
        vectors = -(-outputs // self.y_lanes)
        dy_cycles = gather + math.prod(counts) * (0.7 * vectors + 5)
        dy_cycles += tiles * (vectors * transform_cycles(self.tiling, "A", transposed=True) + 100)
        products = points * self.product.cycles(inputs, tiles, outputs)
        products += points * inputs * outputs * itemsize / 24
        slot_bytes = points * tiles * (inputs + outputs) * itemsize
        cycles = groups * (x_cycles + dy_cycles + products)
        return Cost.of(self.machine, cycles, x_bytes + dy_bytes + slot_bytes)

    def lay_out(self) -> None:
        c, (*counts, _, inputs, outputs) = self.correlation, self.box
        itemsize, tiles, points = c.compute.itemsize, self.count_tiles(counts), self.tiling.points
        self.x, self.dy = x, dy = self.patches(counts, inputs, outputs)
        x_slot_step, dy_slot_step = (
            skewed(round_up(tiles * patch.pixel_pitch, 16), c.compute) for patch in (x, dy)
        )
        channel = np.arange(inputs)
        tap_planes = (points + np.arange(c.taps)) * self.plane_size
        tap_rows = [
            outer_sum([channel, x.tap_offsets()]),
            outer_sum([channel * self.columns, tap_planes]),
        ]
        self.scratch = scratch = Arena()
        self.parameters = Table.of(
            _Parameters(
                inputs=c.inputs,
                outputs=c.outputs,
                dilations=Table.of(axis.dilation for axis in c.axes),
                columns=self.columns,
                plane_size=self.plane_size,
                point_rows=Table.of_array(np.outer(channel, [1, self.columns])),
                tap_rows=Table.of_array(np.stack(tap_rows, axis=1)),
                tile_terms=Table.of_array(np.arange(tiles) * x.pixel_pitch),
                x_pixels=x.pixels,
                dy_pixels=dy.pixels,
                x_slot_step=x_slot_step,
                dy_slot_step=dy_slot_step,
                x_at=scratch.take(x.size, itemsize),
                dy_at=scratch.take(dy.size, itemsize),
                x_magnitudes_at=scratch.take(x.pixels + guard.SLACK, itemsize),
                dy_magnitudes_at=scratch.take(dy.pixels + guard.SLACK, itemsize),
                x_slots_at=scratch.take(points * x_slot_step, itemsize),
                dy_slots_at=scratch.take(points * dy_slot_step, itemsize),
                x_loads_at=scratch.take(2 * tiles),
                dy_loads_at=scratch.take(2 * tiles),
                refused_at=scratch.take(2 * dy.pixels),
            )
        )

    def stages(
        self, exact: Correlation, x: Operand, dy: Operand, dw: Operand, workspace: Operand
    ) -> Stages:
        c, tiling, compute = self.correlation, self.tiling, self.correlation.compute
        split = partials.Split.of(self, exact, self.part_size, compute)
        # The tolerance is ten times the direct one, which allows for more blocks.
        totals = totals_for(split.boxes_per_part // 4, compute)
        task = _GradientTask(
            tiling,
            Transfer.gather(c),
            PixelMagnitudes(compute, self.x_lanes),
            PixelMagnitudes(compute, self.y_lanes),
            tiling.transform("B", compute, self.x_lanes),
            tiling.transform("A", compute, self.y_lanes, transposed=True),
            product_for(self.machine, compute, totals, c.outputs),
        )
        tables = Table.of([self.parameters, split.table, self.x.of_x(exact), self.dy.of_y(exact)])
        stages = [
            Stage(task, tables, (x, dy, workspace), split.tasks, self.work, self.scratch.size)
        ]

        arena = Arena()
        arena.take(split.parts * self.part_size, totals.itemsize)
        total = workspace._replace(
            byte=0 if totals == compute else arena.take(self.part_size, compute.itemsize)
        )
        if split.parts > 1 or totals != compute:
            stages.append(
                partials.add_parts(split.parts, self.part_size, workspace, totals, total, compute)
            )
        finish = _Finish(
            tiling.transform("G", compute, self.y_lanes, transposed=True), Copy(compute, c.dtype)
        )
        rows = c.groups * c.inputs
        sizes = Table.of(_Sizes(c.groups, c.inputs, c.outputs, self.columns, self.plane_size))
        scratch_bytes = round_up(c.taps * self.columns * compute.itemsize, 64)
        stages.append(Stage(finish, sizes, (total, dw), rows, self.part_size / 2, scratch_bytes))
        return Stages(stages, arena.size)


@attrs.frozen(cache_hash=True)
class _GradientTask(Routine):
    tiling: Tiling
    gather: Transfer
    x_magnitudes: PixelMagnitudes
    dy_magnitudes: PixelMagnitudes
    x_transform: Transform
    dy_transform: Transform
    product: Product

    def emit(
        self, k: Function, tables: Pointer, task: Int, scratch: Pointer,
        x: Pointer, dy: Pointer, parts: Pointer,
    ) -> None:  # fmt: skip
        share = partials.Share(k, tables[1], task, channel_axes=3)
        (first_group, first_input, first_output), (groups, inputs, outputs) = share.channels
        with k.loop(first_group + groups, start=first_group) as group:
            work = _Work(k, self, tables, scratch, inputs, outputs)
            p = work.p
            x_channel, dy_channel = group * p.inputs + first_input, group * p.outputs + first_output
            totals = share.part_of(parts.of(self.product.whole.totals))
            totals += x_channel * p.columns + first_output
            work.clear_taps(totals)
            with share.boxes(self.gather.rank) as (box, earlier):
                self.gather.call(k, work.x_layout, box, x, work.x, x_channel, inputs)
                self.gather.call(k, work.dy_layout, box, dy, work.dy, dy_channel, outputs)
                work.add_box(box, totals, earlier)


class _Work:
    """In a kernel: one group's share of a task."""

    def __init__(
        self,
        k: Function,
        task: _GradientTask,
        tables: Pointer,
        scratch: Pointer,
        inputs: Int,
        outputs: Int,
    ) -> None:
        self.k, self.task, self.scratch, self.inputs, self.outputs = (
            k,
            task,
            scratch,
            inputs,
            outputs,
        )
        self.dtype, rank = task.x_transform.dtype, task.gather.rank
        self.p = p = k.read(_Parameters, tables[0].pointer())
        self.x_layout, self.dy_layout = Layout(k, tables[2], rank), Layout(k, tables[3], rank)
        self.dilations = [p.dilations.pointer()[axis] for axis in range(rank)]
        self.x, self.dy = scratch.at_byte(p.x_at, self.dtype), scratch.at_byte(p.dy_at, self.dtype)
        self.taps = math.prod(scheme.taps for scheme in task.tiling.schemes)

    def _dilated(self, steps: Sequence[Int]) -> list[Int]:
        return [dilation * step for dilation, step in zip(self.dilations, steps, strict=True)]

    def _clear_planes(self, totals: Pointer, first: int, count: int) -> None:
        k, p, lanes = self.k, self.p, self.task.dy_transform.lanes
        with k.loops([count, self.inputs]) as (plane, row):
            cells = totals + ((first + plane) * p.plane_size + row * p.columns)
            clear(k, cells, self.outputs.ceil_div(lanes) * lanes)

    def clear_taps(self, totals: Pointer) -> None:
        self._clear_planes(totals, self.task.tiling.points, self.taps)

    def add_box(self, box: Box, totals: Pointer, earlier: Int) -> None:
        k, task, p = self.k, self.task, self.p
        x_loads, dy_loads, refused = self._sort_tiles(box)
        x_slots, dy_slots = (
            self.scratch.at_byte(at, self.dtype) for at in (p.x_slots_at, p.dy_slots_at)
        )
        for transform, patch, layout, slots, step, loads, channels in (
            (task.x_transform, self.x, self.x_layout, x_slots, p.x_slot_step, x_loads, self.inputs),
            (
                task.dy_transform,
                self.dy,
                self.dy_layout,
                dy_slots,
                p.dy_slot_step,
                dy_loads,
                self.outputs,
            ),
        ):
            source = Place(patch, self._dilated(layout.pitches))
            target = Place(slots, dense_steps(transform.target_shape, step))
            transform.call(k, source, target, loads.table, loads.count, channels)

        dy_pitch, width = self.dy_layout.pitches[-1], task.product.width
        with k.when(earlier.equals(0) & x_loads.count.equals(0)):
            self._clear_planes(totals, 0, task.tiling.points)
        with k.loop(task.tiling.points) as point:
            factors = Factors(
                x_slots + point * p.x_slot_step, p.point_rows.pointer(), self.inputs,
                p.tile_terms.pointer(), x_loads.count, dy_slots + point * p.dy_slot_step, dy_pitch,
                totals + point * p.plane_size, accumulate=earlier, block=_TILE_BLOCK,
            )  # fmt: skip
            task.product.call(k, factors, self.outputs, width)

        # The refused pixels of dy are lined up in the slots, which are free again.
        with k.when(refused.count > 0):
            count, lanes = refused.count, task.dy_transform.lanes
            with k.loop(count) as pixel:
                source_pixel = self.dy + refused.table[2 * pixel + 1]
                refused.table[pixel] = refused.table[2 * pixel]
                with k.loop(self.outputs, step=lanes) as channel:
                    (dy_slots + pixel * dy_pitch + channel).store(
                        (source_pixel + channel).load(lanes)
                    )
            factors = Factors(
                self.x, p.tap_rows.pointer(), self.inputs * self.taps, refused.table, count,
                dy_slots, dy_pitch, totals, accumulate=1, block=BLOCK,
            )  # fmt: skip
            task.product.call(k, factors, self.outputs, width)

    def _sort_tiles(self, box: Box) -> tuple[Pairs, Pairs, Pairs]:
        """Where each safe tile of x and of dy is loaded from, and the pixels of the others."""
        k, task, p, bits = self.k, self.task, self.p, bits_dtype(self.dtype)
        x_pitch, dy_pitch = self.x_layout.pitches[-1], self.dy_layout.pitches[-1]
        x_map, dy_map = (
            self.scratch.at_byte(at, bits) for at in (p.x_magnitudes_at, p.dy_magnitudes_at)
        )
        k.call(task.x_magnitudes, self.x, p.x_pixels, x_pitch, self.inputs, x_map)
        k.call(task.dy_magnitudes, self.dy, p.dy_pixels, dy_pitch, self.outputs, dy_map)
        x_steps = [pitch // x_pitch for pitch in self.x_layout.pitches]
        dy_steps = [pitch // dy_pitch for pitch in self.dy_layout.pitches]

        x_loads, dy_loads, refused = (
            Pairs(k, self.scratch.at_byte(at)) for at in (p.x_loads_at, p.dy_loads_at, p.refused_at)
        )
        x_paces, dy_paces = self.x_layout.paces, self.dy_layout.pitches
        with each_tile(k, box, [s.tile for s in task.tiling.schemes], self.dilations) as tile:
            first, counts = self._real_pixels(box, tile)
            of_x = Extremes.over(k, x_map + dot(first, x_steps), counts, self._dilated(x_steps))
            first_dy = dy_map + dot(tile.corner, dy_steps)
            of_dy = Extremes.over(
                k, first_dy, tile.counts, self._dilated(dy_steps), skip_zeros=True
            )
            safe = self._is_safe(of_x, _X_RATIO) & self._is_safe(of_dy, _DY_RATIO)
            x_at, dy_at = dot(tile.corner, x_paces), dot(tile.corner, dy_paces)
            with k.when(safe):
                x_loads.append(x_at, x_loads.count * x_pitch)
                dy_loads.append(dy_at, dy_loads.count * dy_pitch)
            with k.when(~safe), k.loops(tile.counts) as index:
                refused.append(
                    x_at + dot(index, self._dilated(x_paces)),
                    dy_at + dot(index, self._dilated(dy_paces)),
                )
        return x_loads, dy_loads, refused

    def _is_safe(self, extremes: Extremes, ratio: float) -> Bool:
        close = extremes.are_close(guard.ratio_bits(ratio, self.dtype))
        return close & extremes.are_moderate(self.dtype, _RANGE)

    def _real_pixels(self, box: Box, tile: Tile) -> tuple[list[Int], list[Int]]:
        """The first cell and the counts of the part of a tile of x that is not padding."""
        first, counts = [], []
        for origin, corner, walk, dilation, scheme in zip(
            box.origins,
            tile.corner,
            self.x_layout.walks,
            self.dilations,
            self.task.tiling.schemes,
            strict=True,
        ):
            start = (origin + corner) * walk.stride - walk.before
            inside = [(0 - start).max(0), (walk.extent - start).max(0)]
            with self.k.when(dilation > 1, carry=inside):
                inside[:] = [edge.ceil_div(dilation) for edge in inside]
            first.append(corner * walk.stride + inside[0] * dilation)
            counts.append(inside[1].min(scheme.cells) - inside[0])
        return first, counts


class _Sizes(NamedTuple, Generic[N]):
    groups: N
    inputs: N
    outputs: N
    columns: N
    plane_size: N


@attrs.frozen(cache_hash=True)
class _Finish(Routine):
    """For one input of one group: the points transformed to taps, plus what was summed directly."""

    transform: Transform
    copy: Copy

    def emit(
        self, k: Function, sizes: Pointer, row: Int, scratch: Pointer, total: Pointer, dw: Pointer
    ) -> None:
        s, lanes = k.read(_Sizes, sizes), self.transform.lanes
        points, taps = self.transform.source_shape, self.transform.target_shape
        planes, sums = total.of(self.copy.source) + row * s.columns, scratch.of(self.copy.source)
        source = Place(planes, dense_steps(points, s.plane_size))
        target = Place(sums, dense_steps(taps, s.columns))
        self.transform.call(k, source, target, k.table([0, 0]), 1, s.columns)
        with k.loop(math.prod(taps)) as tap, k.loop(s.columns, step=lanes) as column:
            direct = planes + ((math.prod(points) + tap) * s.plane_size + column)
            cells = sums + (tap * s.columns + column)
            cells.store(cells.load(lanes) + direct.load(lanes))

        group, channel = divmod(row, s.inputs)
        width = s.groups * s.outputs
        cells = dw.of(self.copy.target) + (channel * width + group * s.outputs)
        k.call(
            self.copy, sums, cells, math.prod(taps), s.columns, s.inputs * width, s.outputs, 1, 1
        )
