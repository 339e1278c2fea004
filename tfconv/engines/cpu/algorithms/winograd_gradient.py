"""Winograd's algorithm transposed, for the filter gradient.

    dw = transpose(G) (the sum over tiles of (B x) * (transpose(A) dy))

Each point is a product with tiles as its terms, and G is applied once, at the end.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple

import attrs
import numpy as np

from tfconv.engines.cpu.algorithms import partials
from tfconv.engines.cpu.algorithms.base import FilterGradient, Stages
from tfconv.engines.cpu.algorithms.guard import PixelMagnitudes
from tfconv.engines.cpu.algorithms.signs import Signs
from tfconv.engines.cpu.algorithms.sorting import GradientSorter, Tiles, make_room
from tfconv.engines.cpu.algorithms.tiling import Tiled, Tiling
from tfconv.engines.cpu.blocking import Cost
from tfconv.engines.cpu.codegen import INDEX, Function, Int, N, Pointer, Routine
from tfconv.engines.cpu.correlation import Correlation, dense_steps
from tfconv.engines.cpu.job import Arena, Stage, Table
from tfconv.engines.cpu.machine import Machine
from tfconv.engines.cpu.patch import Layout, Transfer, outer_sum, round_up, skewed
from tfconv.engines.cpu.pool import Operand
from tfconv.engines.cpu.routines.copy import Clear, Copy
from tfconv.engines.cpu.routines.product import (
    Factors,
    Product,
    Repeats,
    prefetch_streams,
    product_for,
)
from tfconv.engines.cpu.routines.transform import Place, Transform
from tfconv.engines.cpu.summation import BLOCK, totals_for

_TILE_BLOCK = 64


def applies(correlation: Correlation) -> bool:
    """A tap that meets nothing but padding must get exactly 0, which no transform promises.

    Such taps at the ends of an axis have been cropped, and then the rest do not lie densely in dw.
    """
    c, taps = correlation, [axis.taps for axis in correlation.axes]
    dense = dense_steps(taps, c.w_input_step * c.inputs)
    return all(
        a.extent >= a.stride and (a.taps == 1 or a.w_step == step)
        for a, step in zip(c.axes, dense, strict=True)
    )


class _Parameters(NamedTuple, Generic[N]):
    groups: N
    inputs: N
    outputs: N
    room: N
    chunk: N  # the inputs in a block
    plane_size: N
    block_size: N
    chunks: N
    panels: N
    point_rows: N
    tap_rows: N
    tile_terms: N
    slot_step: N
    x_slots_at: N
    dy_slots_at: N
    totals_at: N


class WinogradGradient(Tiled, FilterGradient):
    """Sums are kept in blocks, one for each group, chunk of inputs and panel of outputs.

    A block is [plane][input][column], with a plane for each point and then one for each tap, which
    takes the tiles that the guard refuses. Its last cell is not 0 if a point met a negative value.
    """

    spill = 0.006

    def __init__(self, correlation: Correlation, machine: Machine, tiling: Tiling) -> None:
        super().__init__(correlation, machine, tiling)
        c = correlation
        self.extents = (*c.positions, c.groups, c.inputs, c.outputs)
        self.granules = (*self.tile_spans, 1, 16, self.product.width)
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
        products = points * self.product.cycles(inputs, tiles, outputs, _TILE_BLOCK)
        slot_bytes, total_bytes = (
            points * itemsize * n for n in (tiles * (inputs + outputs), inputs * outputs)
        )
        cycles = groups * (x_cycles + dy_cycles + products + (total_bytes + slot_bytes) / 16)
        return Cost.of(self.machine, cycles, x_bytes + dy_bytes + slot_bytes + 3 * total_bytes)

    def lay_out(self) -> None:
        c, (*counts, _, inputs, outputs), width = self.correlation, self.box, self.product.width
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
            _Parameters(
                groups=c.groups,
                inputs=c.inputs,
                outputs=c.outputs,
                room=make_room(scratch, c, self.tiling.schemes, x, dy, tiles, pitches),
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
        additions = split.boxes_per_part * -(-self.count_tiles(self.box) // _TILE_BLOCK)
        totals = totals_for(additions, compute)
        inverse = tiling.transform("G.T", compute, self.y_lanes)
        finish = _Finish(inverse, Copy(compute, c.dtype), self.product.width)
        alone = split.parts == 1 and totals == compute
        magnitudes = (PixelMagnitudes(compute, n, False) for n in (self.x_lanes, self.y_lanes))
        task = _GradientTask(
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
            Stage(_FinishTask(finish), self.parameters, (total, dw), self.blocks, part_size / 2),
        ]
        return Stages(stages, max(size, total.byte + part_size * compute.itemsize))


@attrs.frozen(cache_hash=True)
class _GradientTask(Routine):
    tiling: Tiling
    gather: Transfer
    sorter: GradientSorter
    x_transform: Transform
    dy_transform: Transform
    product: Product
    x_signs: Signs
    dy_signs: Signs
    copy: Copy
    clear: Clear
    # A task that has all the boxes keeps its blocks in its scratch, and finishes them while warm.
    finish: _Finish | None

    hot = False

    def emit(
        self, k: Function, tables: Pointer, task: Int, scratch: Pointer,
        x: Pointer, dy: Pointer, result: Pointer,
    ) -> None:  # fmt: skip
        rank, width, points = self.gather.rank, self.product.width, self.tiling.points
        p = k.read(_Parameters, tables[0].pointer())
        share = partials.Share(k, tables[1], task, channel_axes=3)
        (first_group, first_input, first_output), (groups, inputs, outputs) = share.channels
        x_layout, dy_layout = Layout(k, tables[2], rank), Layout(k, tables[3], rank)
        tiles, panels = Tiles(k, p.room, scratch, rank, self.copy.source), outputs.ceil_div(width)
        taps = math.prod(scheme.taps for scheme in self.tiling.schemes)

        with k.loop(first_group + groups, start=first_group) as group:
            first_block = (
                group * p.chunks + first_input // p.chunk
            ) * p.panels + first_output // width
            totals = share.part_of(result.of(self.clear.dtype)) + first_block * p.block_size
            if self.finish:
                totals = scratch.at_byte(p.totals_at, self.clear.dtype)
            with k.loop(panels) as panel:
                direct = totals + (panel * p.block_size + points * p.plane_size)
                self.clear.call(k, direct, p.block_size - points * p.plane_size)

            x_channel, dy_channel = group * p.inputs + first_input, group * p.outputs + first_output
            signed = k.table([0])
            with share.boxes(rank) as (box, earlier):
                self.gather.call(k, x_layout, box, x, tiles.x, x_channel, inputs)
                self.gather.call(k, dy_layout, box, dy, tiles.y, dy_channel, outputs)
                safe, refused = self.sorter.call(
                    k, tiles, x_layout, box, dy_layout.pitches, inputs, outputs
                )
                with k.when(earlier.equals(0) & safe.equals(0)), k.loop(panels) as panel:
                    self.clear.call(k, totals + panel * p.block_size, points * p.plane_size)
                factors = self._transform(
                    k, p, tiles, safe, (x_layout, dy_layout), (inputs, outputs), signed
                )
                by_points = factors._replace(c=totals, accumulate=earlier)
                repeats = Repeats(points, p.slot_step, p.slot_step, p.plane_size)
                self.product.call(k, by_points, outputs, width, p.block_size, repeats)
                with k.when(refused > 0):
                    self._line_up(k, tiles, refused, factors.b, outputs)
                    by_taps = Factors(
                        tiles.x, p.tap_rows.pointer(), inputs * taps, tiles.refused, refused,
                        factors.b, factors.b_step, totals, accumulate=1, block=BLOCK,
                    )  # fmt: skip
                    self.product.call(k, by_taps, outputs, width, p.block_size)

            with k.loop(panels) as panel:
                block = totals + panel * p.block_size
                (block + (p.block_size - 1)).store(signed[0].splat(1, INDEX).to_float(totals.dtype))
                if self.finish:
                    k.call(self.finish, tables[0], first_block + panel, block, result)

    def _transform(
        self, k: Function, p: _Parameters[Int], tiles: Tiles, count: Int,
        layouts: tuple[Layout, Layout], channels: tuple[Int, Int], signed: Pointer,
    ) -> Factors:  # fmt: skip
        """Fill the slots and note any sign. Returns the first point's factors, with no `c` yet."""
        xs, dys = (tiles.scratch.at_byte(at, tiles.x.dtype) for at in (p.x_slots_at, p.dy_slots_at))
        steps = dense_steps(self.x_transform.target_shape, p.slot_step)
        x_steps, dy_steps = (self.tiling.along(tiles.dilated(layout.pitches)) for layout in layouts)
        x, dy, (inputs, outputs) = Place(tiles.x, x_steps), Place(tiles.y, dy_steps), channels
        for transform, signs, patch, slots, listed, size in (
            (self.dy_transform, self.dy_signs, dy, dys, tiles.y_tiles, outputs),
            (self.x_transform, self.x_signs, x, xs, tiles.x_tiles, inputs),
        ):
            transform.call(k, patch, Place(slots, steps), listed, count, size)
            with k.when(signed[0].equals(0)):
                signed[0] = signs.any_negative(
                    k, patch, transform.source_shape, listed, count, size
                ).to_int()
        return Factors(
            xs, p.point_rows.pointer(), inputs, p.tile_terms.pointer(), count,
            dys, tiles.room.y_slot_pitch, dys, 0, _TILE_BLOCK, prefetch_streams(k, (xs, 0)),
            finite=1,
        )  # fmt: skip

    def _line_up(self, k: Function, tiles: Tiles, count: Int, rows: Pointer, outputs: Int) -> None:
        """Copy the refused pixels of dy into the free slots, and keep just their offsets in x."""
        channels = outputs.ceil_div(self.dy_transform.lanes) * self.dy_transform.lanes
        with k.loop(count) as pixel:
            source, row = (
                tiles.y + tiles.refused[2 * pixel + 1],
                rows + pixel * tiles.room.y_slot_pitch,
            )
            k.call(self.copy, source, row, 1, 0, 0, channels, 1, 1)
            tiles.refused[pixel] = tiles.refused[2 * pixel]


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
        signed = ~(block.of(dtype) + (p.block_size - 1)).broadcast(width).equals(0)
        floor = signed.select(k.vector([-math.inf] * width, dtype), k.zeros(width, dtype))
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
                cells.store(cells.load(width).max(floor) + direct.load(width))
            steps = math.prod(taps), width, p.inputs * row, columns, 1, 1
            k.call(self.copy, sums, dw + channel * row, *steps)


@attrs.frozen(cache_hash=True)
class _FinishTask(Routine):
    finish: _Finish

    hot = False

    def emit(
        self, k: Function, parameters: Pointer, index: Int, _: Pointer, blocks: Pointer, dw: Pointer
    ) -> None:
        block = (
            blocks.of(self.finish.copy.source) + index * k.read(_Parameters, parameters).block_size
        )
        k.call(self.finish, parameters, index, block, dw)
