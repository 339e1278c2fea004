"""The generated code of Winograd's filter gradient."""

from __future__ import annotations

import math
from typing import Generic, NamedTuple

import attrs

from tfconv.engines.correlation import dense_steps
from tfconv.engines.cpu.algorithms import partials
from tfconv.engines.cpu.algorithms.base import BOXES, PARAMETERS, X, Y
from tfconv.engines.cpu.algorithms.signs import Signs
from tfconv.engines.cpu.algorithms.sorting import GradientSorter, Tiles
from tfconv.engines.cpu.algorithms.tiling import Tiling
from tfconv.engines.cpu.codegen import INDEX, Function, Int, N, Pointer, Routine
from tfconv.engines.cpu.machine import CACHE_LINE
from tfconv.engines.cpu.patch import Layout, Transfer
from tfconv.engines.cpu.routines.copy import Clear, Copy
from tfconv.engines.cpu.routines.product import Factors, Product, Repeats, prefetch_streams
from tfconv.engines.cpu.routines.transform import Place, Transform
from tfconv.engines.cpu.summation import BLOCK

TILE_BLOCK = 64


class Parameters(NamedTuple, Generic[N]):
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


@attrs.frozen(cache_hash=True)
class GradientTask(Routine):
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
    finish: Finish | None

    hot = False

    def emit(
        self, k: Function, tables: Pointer, task: Int, scratch: Pointer,
        x: Pointer, dy: Pointer, result: Pointer,
    ) -> None:  # fmt: skip
        rank, width, points = self.gather.rank, self.product.width, self.tiling.points
        p = k.read(Parameters, tables[PARAMETERS].pointer())
        share = partials.Share(k, tables[BOXES], task, channel_axes=3)
        (first_group, first_input, first_output), (groups, inputs, outputs) = share.channels
        x_layout = Layout(k, tables[X], rank)
        dy_layout = Layout(k, tables[Y], rank)
        tiles = Tiles(k, p.room, scratch, rank, self.copy.source)
        panels = outputs.ceil_div(width)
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

            x_channel = group * p.inputs + first_input
            dy_channel = group * p.outputs + first_output
            signed = k.table([0])
            with share.boxes(rank) as (box, earlier):
                self.gather.call(k, x_layout, box, x, tiles.x, x_channel, inputs)
                self.gather.call(k, dy_layout, box, dy, tiles.y, dy_channel, outputs)
                safe, _, refused = self.sorter.call(
                    k, tiles, x_layout, box, dy_layout.pitches, inputs, [outputs]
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
                (block + (p.block_size - 1)).store(signed[0].splat(1, INDEX).astype(totals.dtype))
                if self.finish:
                    k.call(self.finish, tables[PARAMETERS], first_block + panel, block, result)

    def _transform(
        self, k: Function, p: Parameters[Int], tiles: Tiles, count: Int,
        layouts: tuple[Layout, Layout], channels: tuple[Int, Int], signed: Pointer,
    ) -> Factors:  # fmt: skip
        """Fill the slots and note any sign. Returns the first point's factors, with no `c` yet."""
        xs, dys = (tiles.scratch.at_byte(at, tiles.x.dtype) for at in (p.x_slots_at, p.dy_slots_at))
        steps = dense_steps(self.x_transform.target_shape, p.slot_step)
        x_steps, dy_steps = (self.tiling.along(tiles.dilated(layout.pitches)) for layout in layouts)
        x = Place(tiles.x, x_steps)
        dy = Place(tiles.y, dy_steps)
        inputs, outputs = channels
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
            dys, tiles.room.y_slot_pitch, dys, 0, TILE_BLOCK, prefetch_streams(k, (xs, 0)),
            finite=1,
        )  # fmt: skip

    def _line_up(self, k: Function, tiles: Tiles, count: Int, rows: Pointer, outputs: Int) -> None:
        """Copy the refused pixels of dy into the free slots, and keep just their offsets in x."""
        channels = outputs.ceil_div(self.dy_transform.lanes) * self.dy_transform.lanes
        with k.loop(count) as pixel:
            source = tiles.y + tiles.refused[2 * pixel + 1]
            row = rows + pixel * tiles.room.y_slot_pitch
            self.copy.one_run(k, source, row, channels)
            tiles.refused[pixel] = tiles.refused[2 * pixel]


@attrs.frozen(cache_hash=True)
class Finish(Routine):
    """Writes one block into dw: its points transformed to taps, plus what was summed directly."""

    transform: Transform
    copy: Copy
    width: int

    def emit(
        self, k: Function, parameters: Pointer, index: Int, block: Pointer, dw: Pointer
    ) -> None:
        p, width, dtype = k.read(Parameters, parameters), self.width, self.copy.source
        points = self.transform.source_shape
        taps = self.transform.target_shape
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
                direct = planes + (math.prod(points) + tap) * p.plane_size
                cells = sums + tap * width
                cells.store(cells.load(width).max(floor) + direct.load(width))
                # Short rows, far apart, each of which would otherwise be waited for.
                for line in range(0, width, CACHE_LINE // dw.dtype.itemsize):
                    (dw + ((tap * p.inputs + channel + 2) * row + line)).prefetch()
            steps = math.prod(taps), width, p.inputs * row, columns, 1, 1
            k.call(self.copy, sums, dw + channel * row, *steps)


@attrs.frozen(cache_hash=True)
class FinishTask(Routine):
    finish: Finish

    hot = False

    def emit(
        self, k: Function, parameters: Pointer, index: Int, _: Pointer, blocks: Pointer, dw: Pointer
    ) -> None:
        block = (
            blocks.of(self.finish.copy.source) + index * k.read(Parameters, parameters).block_size
        )
        k.call(self.finish, parameters, index, block, dw)
