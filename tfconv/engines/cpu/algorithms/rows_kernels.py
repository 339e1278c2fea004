"""The generated code of the direct algorithm along rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, NamedTuple

import attrs

from tfconv.engines.cpu.algorithms import partials
from tfconv.engines.cpu.algorithms.base import BOXES, PARAMETERS, X, Y
from tfconv.engines.cpu.boxes import Box, volume
from tfconv.engines.cpu.codegen import Function, Int, N, Pointer, Routine, Vec
from tfconv.engines.cpu.codegen.function import Carry, dot
from tfconv.engines.cpu.codegen.values import bits_dtype
from tfconv.engines.cpu.machine import CACHE_LINE
from tfconv.engines.cpu.patch import Layout, Transfer
from tfconv.engines.cpu.routines import sliding
from tfconv.engines.cpu.routines.copy import Clear, reduce_each
from tfconv.engines.cpu.routines.sliding import Tile


class Parameters(NamedTuple, Generic[N]):
    inputs: N
    outputs: N
    blocks: N
    block_size: N
    program: N  # the number of pieces of each length, then the offset of each piece
    x_at: N
    y_at: N
    tiles_at: N
    totals_at: N


TILE_FIELDS = 3  # its offset in the patch of x, in the patch of y, and how many lanes are outputs


class _Sweeping:
    """In a kernel, the patches of a box and its tiles, listed by height."""

    def __init__(
        self,
        k: Function,
        tables: Pointer,
        scratch: Pointer,
        rank: int,
        axis: int,
        tiles: list[Tile],
    ) -> None:
        self.k, self.axis, self.tiles = k, axis, tiles
        self.p = p = k.read(Parameters, tables[PARAMETERS].pointer())
        self.x_layout = Layout(k, tables[X], rank)
        self.y_layout = Layout(k, tables[Y], rank)
        self.x, self.y = (scratch.at_byte(at, tiles[0].dtype) for at in (p.x_at, p.y_at))
        self.table, self.streams = scratch.at_byte(p.tiles_at), k.local(2)
        lanes = tiles[0].lanes
        self.x_steps = [*self.x_layout.paces[:-1], k.int(lanes)]
        self.y_steps = [*self.y_layout.pitches[:-1], k.int(lanes)]

    def aim_streams(self, box: Box, x: Pointer, y: Pointer, y_boxes_ahead: int) -> None:
        """Where the tiles prefetch from: the memory that follows a box of whole rows."""
        size = volume(box.counts)
        self.streams[0] = (x + dot(box.origins, self.x_layout.array_steps) + size).address()
        self.streams[1] = (
            y + dot(box.origins, self.y_layout.array_steps) + size * y_boxes_ahead
        ).address()

    def list_tiles(self, box: Box) -> list[tuple[Pointer, Int]]:
        k, lanes, width = self.k, self.tiles[0].lanes, box.counts[-1]
        units = [*box.counts[:-1], width.ceil_div(lanes)]
        # All of a tile's vectors have the same lanes in use, so a partial vector stands alone.
        alike = width // lanes if self.axis == len(units) - 1 else units[self.axis]
        lists, cursor, done = [], [self.table], k.int(0)
        for tile in self.tiles:
            line = units[self.axis] if tile.height == 1 else alike
            counts = list(units)
            counts[self.axis] = (line - done) // tile.height
            first = cursor[0]
            with k.loops(counts, carry=cursor) as index:
                index[self.axis] = done + index[self.axis] * tile.height
                cursor[0][0], cursor[0][1] = dot(index, self.x_steps), dot(index, self.y_steps)
                cursor[0][2] = width - index[-1] * lanes
                cursor[0] += TILE_FIELDS
            lists.append((first, (cursor[0].address() - first.address()) // (8 * TILE_FIELDS)))
            done += counts[self.axis] * tile.height
        return lists

    def sweep(
        self, routine: Routine, tiles: Pointer, count: Int, group: Int, block: Int, weights: Pointer
    ) -> None:
        p, y_channel = self.p, self.y_layout.channels.pitch
        x = self.x + group * p.inputs * self.x_layout.channels.pitch
        y = self.y + (group * p.outputs + block * self.tiles[0].outputs) * y_channel
        steps = self.x_steps[self.axis], self.y_steps[self.axis], y_channel
        self.k.call(routine, tiles, count, p.program, x, weights, y, *steps, self.streams)


@attrs.frozen(cache_hash=True)
class RowsTask(Routine):
    gather: Transfer
    axis: int
    sweeps: tuple[Sweep, ...]
    scatter: Transfer

    def emit(
        self, k: Function, tables: Pointer, task: Int, scratch: Pointer,
        x: Pointer, packed: Pointer, y: Pointer,
    ) -> None:  # fmt: skip
        rank, tiles = self.gather.rank, [sweep.tile for sweep in self.sweeps]
        s = _Sweeping(k, tables, scratch, rank, self.axis, tiles)
        p = s.p
        box, ((first,), (groups,)) = Box.locate(tables[BOXES], rank + 1, task).split(rank)
        self.gather.call(k, s.x_layout, box, x, s.x, first * p.inputs, groups * p.inputs)
        lists, storage = s.list_tiles(box), self.gather.copy.source
        s.aim_streams(box, x.of(storage), y.of(self.scatter.copy.target), y_boxes_ahead=0)
        with k.loops([groups, p.blocks]) as (group, block):
            weights = packed.of(s.x.dtype) + ((first + group) * p.blocks + block) * p.block_size
            for sweep, (table, count) in zip(self.sweeps, lists, strict=True):
                with k.when(count > 0):
                    s.sweep(sweep, table, count, group, block, weights)
        self.scatter.call(k, s.y_layout, box, y, s.y, first * p.outputs, groups * p.outputs)


def _cells(first: Pointer, step: Int, lanes: int) -> Callable[[int], Vec]:
    """Loads a piece's cells, which must be asked for in order, through one running pointer."""
    cursor = [first]

    def load(_: int) -> Vec:
        cell, cursor[0] = cursor[0].load(lanes), cursor[0] + step
        return cell

    return load


def _prefetch(streams: Pointer, lines: int) -> None:
    for stream in range(2 if lines else 0):
        start = streams[stream]
        for line in range(lines):
            (start + line * CACHE_LINE).pointer().prefetch()
        streams[stream] = start + lines * CACHE_LINE


def _slots(tile: Tile, y: Pointer, step: Int, channel_step: Int) -> list[Pointer]:
    lines = [y + step * position for position in range(tile.height)]
    return [line + channel_step * output for line in lines for output in range(tile.outputs)]


@attrs.frozen(cache_hash=True)
class Sweep(Routine):
    """Computes a list of tiles, for one block of outputs."""

    tile: Tile
    streamed_lines: int

    def emit(
        self, k: Function, tiles: Pointer, count: Int, program: Pointer, x: Pointer,
        weights: Pointer, y: Pointer, x_step: Int, y_step: Int, y_channel_step: Int,
        streams: Pointer,
    ) -> None:  # fmt: skip
        tile = self.tile
        x, weights, y = x.of(tile.dtype), weights.of(tile.dtype), y.of(tile.dtype)
        with k.loop(count * TILE_FIELDS, step=TILE_FIELDS) as entry:
            window = x + tiles[entry]
            _prefetch(streams, self.streamed_lines)

            def read_piece(
                length: int, cursors: Carry
            ) -> tuple[Callable[[int], Vec], Callable[[int], Vec]]:
                offsets, taps = cursors
                cursors[:] = offsets + 1, taps + length * tile.outputs
                cells = _cells(window + offsets[0], x_step, tile.lanes)
                return cells, lambda tap: (taps + tap).broadcast(tile.lanes)

            sums = tile.zeros(k, tile.totals)
            tile.accumulate(k, sums, program, [program + len(tile.lengths), weights], read_piece)
            slots = _slots(tile, y + tiles[entry + 1], y_step, y_channel_step)
            for slot, total in zip(slots, sums, strict=True):
                slot.store(total.canonical())


@attrs.frozen(cache_hash=True)
class GradientSweep(Routine):
    """Adds a list of tiles to `totals`, which holds a vector for each of a block's weights."""

    tile: Tile
    streamed_lines: int

    def emit(
        self, k: Function, tiles: Pointer, count: Int, program: Pointer, x: Pointer,
        totals: Pointer, dy: Pointer, x_step: Int, y_step: Int, y_channel_step: Int,
        streams: Pointer,
    ) -> None:  # fmt: skip
        tile, lanes = self.tile, self.tile.lanes
        x, dy = x.of(tile.dtype), dy.of(tile.dtype)
        lane = k.vector(range(lanes), bits_dtype(tile.dtype))
        with k.loop(count * TILE_FIELDS, step=TILE_FIELDS) as entry:
            window, in_use = x + tiles[entry], tiles[entry + 2]
            _prefetch(streams, self.streamed_lines)
            slots = _slots(tile, dy + tiles[entry + 1], y_step, y_channel_step)
            gradients = [slot.load(lanes) for slot in slots]
            # Lanes past the end of a row may hold a NaN that none of a tap's windows do.
            for partial in (False, True):
                cursors = [program + len(tile.lengths), totals.of(tile.dtype)]
                with k.when(in_use < lanes if partial else in_use >= lanes):
                    for kind, length in enumerate(tile.lengths):
                        with k.loop(program[kind], carry=cursors):
                            offsets, total = cursors
                            cells = _cells(window + offsets[0], x_step, lanes)
                            for share in tile.differentiate(length, cells, gradients):
                                before = total.load(lanes)
                                after = before + share
                                if partial:
                                    after = (lane < in_use.splat(lanes, lane.dtype)).select(
                                        after, before
                                    )
                                total.store(after)
                                total += lanes
                            cursors[:] = offsets + 1, total


@attrs.frozen(cache_hash=True)
class GradientTask(Routine):
    gather: Transfer
    axis: int
    sweeps: tuple[GradientSweep, ...]
    clear: Clear
    clear_part: Clear

    def emit(
        self, k: Function, tables: Pointer, task: Int, scratch: Pointer,
        x: Pointer, dy: Pointer, parts: Pointer,
    ) -> None:  # fmt: skip
        rank, tiles = self.gather.rank, [sweep.tile for sweep in self.sweeps]
        s = _Sweeping(k, tables, scratch, rank, self.axis, tiles)
        p, lanes = s.p, tiles[0].lanes
        share = partials.Share(k, tables[BOXES], task, channel_axes=1)
        (first,), (groups,) = share.channels
        part = share.part_of(parts.of(self.clear_part.dtype)) + first * p.blocks * p.block_size
        totals = scratch.at_byte(p.totals_at, s.x.dtype)
        self.clear_part.call(k, part, groups * p.blocks * p.block_size)
        self.clear.call(k, totals, p.block_size * lanes)
        plane = s.y_layout.channels.pitch
        self.clear.call(
            k, s.y + groups * p.outputs * plane, (p.blocks * tiles[0].outputs - p.outputs) * plane
        )

        with share.boxes(rank) as (box, _):
            self.gather.call(k, s.x_layout, box, x, s.x, first * p.inputs, groups * p.inputs)
            self.gather.call(k, s.y_layout, box, dy, s.y, first * p.outputs, groups * p.outputs)
            lists, storage = s.list_tiles(box), self.gather.copy.source
            s.aim_streams(box, x.of(storage), dy.of(storage), y_boxes_ahead=1)
            # Each round takes its share of every list, which is TILES_PER_DRAIN tiles at most.
            rounds = k.int(sum(count for _, count in lists)).ceil_div(sliding.TILES_PER_DRAIN)
            with k.loops([groups, p.blocks, rounds]) as (group, block, turn):
                for sweep, (table, count) in zip(self.sweeps, lists, strict=True):
                    start, stop = (count * (turn + edge) // rounds for edge in (0, 1))
                    with k.when(stop > start):
                        s.sweep(
                            sweep, table + start * TILE_FIELDS, stop - start, group, block, totals
                        )
                sums = part + (group * p.blocks + block) * p.block_size
                with k.loop(p.block_size, step=lanes) as weight:
                    vectors = [totals + (weight + i) * lanes for i in range(lanes)]
                    total = reduce_each([vector.load(lanes) for vector in vectors], Vec.__add__)
                    (sums + weight).store((sums + weight).load(lanes) + total.astype(sums.dtype))
                    for vector in vectors:
                        vector.store(k.zeros(lanes, totals.dtype))
