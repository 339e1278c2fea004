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
    groups: N
    inputs: N
    outputs: N
    dilations: N
    chunk: N  # the inputs in a block
    plane_size: N
    block_size: N
    chunks: N
    panels: N
    point_rows: N
    tap_rows: N
    tile_terms: N
    x_pixels: N
    dy_pixels: N
    slot_step: N
    x_at: N
    dy_at: N
    x_magnitudes_at: N
    dy_magnitudes_at: N
    x_slots_at: N
    dy_slots_at: N
    x_loads_at: N
    dy_loads_at: N
    refused_at: N
    totals_at: N


class WinogradGradient(Tiled, FilterGradient):
    """Sums are kept in blocks, one for each group, chunk of inputs and panel of outputs.

    A block is [plane][input][column], with a plane for each point and then one for each tap, which
    takes the tiles that the guard refuses.
    """

    spill = 0.006

    def __init__(self, correlation: Correlation, machine: Machine, tiling: Tiling) -> None:
        super().__init__(correlation, machine, tiling)
        c = correlation
        self.extents = (*c.positions, c.groups, c.inputs, c.outputs)
        self.granules = (*self.tile_spans, 1, 16, self.product.width)
        self.planes = tiling.points + c.taps

    @property
    def cycles(self) -> float:
        c = self.correlation
        vectors = c.groups * c.inputs * -(-c.outputs // self.y_lanes)
        inverse = transform_cycles(self.tiling, "G", transposed=True) + 3 * self.planes
        return super().cycles + vectors * inverse

    def cost(self, box: Sequence[int]) -> Cost:
        c, (*counts, groups, inputs, outputs) = self.correlation, box
        tiles, points, itemsize = self.count_tiles(counts), self.tiling.points, c.compute.itemsize
        x_cycles, x_bytes = self.x_cost(counts, inputs)
        gather, dy_bytes = self.y_cycles(counts, outputs, planar=False)
        vectors = -(-outputs // self.y_lanes)
        dy_cycles = gather + math.prod(counts) * (0.7 * vectors + 5)
        dy_cycles += tiles * (vectors * transform_cycles(self.tiling, "A", transposed=True) + 100)
        products = points * self.product.cycles(inputs, tiles, outputs, _TILE_BLOCK)
        slot_bytes, total_bytes = (
            points * itemsize * n for n in (tiles * (inputs + outputs), inputs * outputs)
        )
        cycles = groups * (x_cycles + dy_cycles + products + total_bytes / 16)
        return Cost.of(self.machine, cycles, x_bytes + dy_bytes + slot_bytes + total_bytes)

    def lay_out(self) -> None:
        c, (*counts, _, inputs, outputs), width = self.correlation, self.box, self.product.width
        itemsize, tiles, points = c.compute.itemsize, self.count_tiles(counts), self.tiling.points
        self.x, self.dy = x, dy = self.patches(counts, inputs, outputs)
        # A point's slots of x and of dy lie together, to be prefetched as one stream.
        x_slot = round_up(tiles * x.pixel_pitch, 16)
        slot_step = skewed(x_slot + round_up(tiles * dy.pixel_pitch, 16), c.compute)
        plane_size = skewed(round_up(inputs * width, 16), c.compute)
        self.block_size = self.planes * plane_size
        chunks, panels = -(-c.inputs // inputs), -(-c.outputs // width)
        self.blocks = c.groups * chunks * panels
        channel, tap_planes = np.arange(inputs), (points + np.arange(c.taps)) * plane_size
        tap_rows = outer_sum([channel, x.tap_offsets()]), outer_sum([channel * width, tap_planes])
        self.scratch = scratch = Arena()
        slots_at = scratch.take(points * slot_step, itemsize)
        self.parameters = Table.of(
            _Parameters(
                groups=c.groups,
                inputs=c.inputs,
                outputs=c.outputs,
                dilations=Table.of(axis.dilation for axis in c.axes),
                chunk=inputs,
                plane_size=plane_size,
                block_size=self.block_size,
                chunks=chunks,
                panels=panels,
                point_rows=Table.of_array(np.outer(channel, [1, width])),
                tap_rows=Table.of_array(np.stack(tap_rows, axis=1)),
                tile_terms=Table.of_array(np.arange(tiles) * x.pixel_pitch),
                x_pixels=x.pixels,
                dy_pixels=dy.pixels,
                slot_step=slot_step,
                x_at=scratch.take(x.size, itemsize),
                dy_at=scratch.take(dy.size, itemsize),
                x_magnitudes_at=scratch.take(x.pixels + guard.SLACK, itemsize),
                dy_magnitudes_at=scratch.take(dy.pixels + guard.SLACK, itemsize),
                x_slots_at=slots_at,
                dy_slots_at=slots_at + x_slot * itemsize,
                x_loads_at=scratch.take(2 * tiles),
                dy_loads_at=scratch.take(2 * tiles),
                refused_at=scratch.take(2 * dy.pixels),
                totals_at=scratch.take(-(-outputs // width) * self.block_size, itemsize),
            )
        )

    def stages(
        self, exact: Correlation, x: Operand, dy: Operand, dw: Operand, workspace: Operand
    ) -> Stages:
        c, tiling, compute = self.correlation, self.tiling, self.correlation.compute
        part_size = self.blocks * self.block_size
        split = partials.Split.of(self, exact, part_size, compute)
        additions = split.boxes_per_part * -(-self.count_tiles(self.box) // _TILE_BLOCK)
        totals = totals_for(additions, compute)
        inverse = tiling.transform("G", compute, self.y_lanes, transposed=True)
        finish = _Finish(inverse, Copy(compute, c.dtype), self.product.width)
        alone = split.parts == 1 and totals == compute
        task = _GradientTask(
            tiling,
            Transfer.gather(c),
            PixelMagnitudes(compute, self.x_lanes, with_norms=False),
            PixelMagnitudes(compute, self.y_lanes, with_norms=False),
            tiling.transform("B", compute, self.x_lanes),
            tiling.transform("A", compute, self.y_lanes, transposed=True),
            product_for(self.machine, compute, totals, c.outputs),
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
            Stage(_FinishTask(finish), self.parameters, (total, dw), self.blocks, part_size / 2),
        ]
        return Stages(stages, max(size, total.byte + part_size * compute.itemsize))


@attrs.frozen(cache_hash=True)
class _GradientTask(Routine):
    tiling: Tiling
    gather: Transfer
    x_magnitudes: PixelMagnitudes
    dy_magnitudes: PixelMagnitudes
    x_transform: Transform
    dy_transform: Transform
    product: Product
    # A task that has all the boxes keeps its blocks in its scratch, and finishes them while warm.
    finish: _Finish | None

    def emit(
        self, k: Function, tables: Pointer, task: Int, scratch: Pointer,
        x: Pointer, dy: Pointer, result: Pointer,
    ) -> None:  # fmt: skip
        share = partials.Share(k, tables[1], task, channel_axes=3)
        (first_group, first_input, first_output), (groups, inputs, outputs) = share.channels
        work, dtype = _Work(k, self, tables, scratch, inputs, outputs), self.product.whole.totals
        p, width = work.p, self.product.width
        with k.loop(first_group + groups, start=first_group) as group:
            first_block = (
                group * p.chunks + first_input // p.chunk
            ) * p.panels + first_output // width
            totals = share.part_of(result.of(dtype)) + first_block * p.block_size
            if self.finish:
                totals = scratch.at_byte(p.totals_at, dtype)
            work.clear_planes(totals, self.tiling.points, work.taps)
            x_channel, dy_channel = group * p.inputs + first_input, group * p.outputs + first_output
            with share.boxes(self.gather.rank) as (box, earlier):
                self.gather.call(k, work.x_layout, box, x, work.x, x_channel, inputs)
                self.gather.call(k, work.dy_layout, box, dy, work.dy, dy_channel, outputs)
                work.add_box(box, totals, earlier)
            if self.finish:
                with k.loop(outputs.ceil_div(width)) as panel:
                    k.call(
                        self.finish,
                        tables[0],
                        first_block + panel,
                        totals + panel * p.block_size,
                        result,
                    )


class _Work:
    """In a kernel: one group's share of a task."""

    def __init__(
        self, k: Function, task: _GradientTask, tables: Pointer, scratch: Pointer,
        inputs: Int, outputs: Int,
    ) -> None:  # fmt: skip
        self.k, self.task, self.scratch = k, task, scratch
        self.inputs, self.outputs = inputs, outputs
        self.dtype, rank = task.x_transform.dtype, task.gather.rank
        self.p = p = k.read(_Parameters, tables[0].pointer())
        self.x_layout, self.dy_layout = Layout(k, tables[2], rank), Layout(k, tables[3], rank)
        self.dilations = [p.dilations.pointer()[axis] for axis in range(rank)]
        self.x, self.dy = scratch.at_byte(p.x_at, self.dtype), scratch.at_byte(p.dy_at, self.dtype)
        self.taps = math.prod(scheme.taps for scheme in task.tiling.schemes)

    def _dilated(self, steps: Sequence[Int]) -> list[Int]:
        return [dilation * step for dilation, step in zip(self.dilations, steps, strict=True)]

    def clear_planes(self, totals: Pointer, first: int, count: int) -> None:
        k, p = self.k, self.p
        with k.loop(self.outputs.ceil_div(self.task.product.width)) as panel:
            clear(k, totals + (panel * p.block_size + first * p.plane_size), count * p.plane_size)

    def add_box(self, box: Box, totals: Pointer, earlier: Int) -> None:
        k, task, p = self.k, self.task, self.p
        x_loads, dy_loads, refused = self._sort_tiles(box)
        x_slots = self.scratch.at_byte(p.x_slots_at, self.dtype)
        dy_slots = self.scratch.at_byte(p.dy_slots_at, self.dtype)
        steps = dense_steps(task.x_transform.target_shape, p.slot_step)
        x = Place(self.x, self._dilated(self.x_layout.pitches))
        dy = Place(self.dy, self._dilated(self.dy_layout.pitches))
        tiles = x_loads.count
        task.x_transform.call(k, x, Place(x_slots, steps), x_loads.table, tiles, self.inputs)
        task.dy_transform.call(k, dy, Place(dy_slots, steps), dy_loads.table, tiles, self.outputs)

        dy_pitch, width = self.dy_layout.pitches[-1], task.product.width
        with k.when(earlier.equals(0) & tiles.equals(0)):
            self.clear_planes(totals, 0, task.tiling.points)
        with k.loop(task.tiling.points) as point:
            slot = point * p.slot_step
            factors = Factors(
                x_slots + slot, p.point_rows.pointer(), self.inputs, p.tile_terms.pointer(), tiles,
                dy_slots + slot, dy_pitch, totals + point * p.plane_size, accumulate=earlier,
                block=_TILE_BLOCK, ahead=(x_slots + slot + p.slot_step).address(),
            )  # fmt: skip
            task.product.call(k, factors, self.outputs, width, p.block_size)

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
            task.product.call(k, factors, self.outputs, width, p.block_size)

    def _sort_tiles(self, box: Box) -> tuple[Pairs, Pairs, Pairs]:
        """Where each safe tile of x and of dy is loaded from, and the pixels of the others."""
        k, task, p, bits = self.k, self.task, self.p, bits_dtype(self.dtype)
        x_pitch, dy_pitch = self.x_layout.pitches[-1], self.dy_layout.pitches[-1]
        x_map, dy_map = (
            self.scratch.at_byte(at, bits) for at in (p.x_magnitudes_at, p.dy_magnitudes_at)
        )
        k.call(task.x_magnitudes, self.x, p.x_pixels, x_pitch, self.inputs, x_map, x_map)
        k.call(task.dy_magnitudes, self.dy, p.dy_pixels, dy_pitch, self.outputs, dy_map, dy_map)
        x_steps = [pitch // x_pitch for pitch in self.x_layout.pitches]
        dy_steps = [pitch // dy_pitch for pitch in self.dy_layout.pitches]

        x_loads, dy_loads, refused = (
            Pairs(k, self.scratch.at_byte(at)) for at in (p.x_loads_at, p.dy_loads_at, p.refused_at)
        )
        x_paces, dy_paces = self.x_layout.paces, self.dy_layout.pitches
        with each_tile(k, box, [s.tile for s in task.tiling.schemes], self.dilations) as tile:
            first, counts = self._real_pixels(box, tile)
            xs, dys = x_map + dot(first, x_steps), dy_map + dot(tile.corner, dy_steps)
            of_x = Extremes.over(k, xs, xs, counts, self._dilated(x_steps))
            of_dy = Extremes.over(
                k, dys, dys, tile.counts, self._dilated(dy_steps), skip_zeros=True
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
        return extremes.are_safe(self.dtype, guard.ratio_bits(ratio, self.dtype), _RANGE)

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


@attrs.frozen(cache_hash=True)
class _Finish(Routine):
    """Writes one block into dw: its points transformed to taps, plus what was summed directly."""

    transform: Transform
    copy: Copy
    width: int

    def emit(
        self, k: Function, parameters: Pointer, index: Int, block: Pointer, dw: Pointer
    ) -> None:
        p, width, dtype = k.read(_Parameters, parameters), self.width, self.copy.source
        points, taps = self.transform.source_shape, self.transform.target_shape
        rest, panel = divmod(index, p.panels)
        group, chunk = divmod(rest, p.chunks)
        inputs = (p.inputs - chunk * p.chunk).min(p.chunk)
        columns, row = (p.outputs - panel * width).min(width), p.groups * p.outputs
        dw = dw.of(self.copy.target) + (chunk * p.chunk * row + group * p.outputs + panel * width)
        sums = k.local(math.prod(taps) * width, dtype)
        with k.loop(inputs) as channel:
            planes = block.of(dtype) + channel * width
            places = (
                Place(planes, dense_steps(points, p.plane_size)),
                Place(sums, dense_steps(taps, width)),
            )
            self.transform.call(k, *places, k.table([0, 0]), 1, columns)
            with k.loop(math.prod(taps)) as tap:
                direct, cells = (
                    planes + (math.prod(points) + tap) * p.plane_size,
                    sums + tap * width,
                )
                cells.store(cells.load(width) + direct.load(width))
            steps = math.prod(taps), width, p.inputs * row, columns, 1, 1
            k.call(self.copy, sums, dw + channel * row, *steps)


@attrs.frozen(cache_hash=True)
class _FinishTask(Routine):
    finish: _Finish

    def emit(
        self, k: Function, parameters: Pointer, index: Int, _: Pointer, blocks: Pointer, dw: Pointer
    ) -> None:
        block = (
            blocks.of(self.finish.copy.source) + index * k.read(_Parameters, parameters).block_size
        )
        k.call(self.finish, parameters, index, block, dw)
