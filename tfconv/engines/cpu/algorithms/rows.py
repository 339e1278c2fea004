"""The direct algorithm with vectors along the rows, for few channels in a group."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple

import attrs
import numpy as np

from tfconv.engines.cpu.algorithms import partials
from tfconv.engines.cpu.algorithms.base import Algorithm, Boxes, FilterGradient, Forward, Stages
from tfconv.engines.cpu.blocking import Cost
from tfconv.engines.cpu.codegen import Function, Int, N, Pointer, Routine, Vec
from tfconv.engines.cpu.codegen.function import Carry, dot
from tfconv.engines.cpu.codegen.values import bits_dtype
from tfconv.engines.cpu.correlation import DOUBLE, Correlation
from tfconv.engines.cpu.job import Arena, Stage, Table
from tfconv.engines.cpu.machine import CACHE_LINE, Machine
from tfconv.engines.cpu.packing import Filter, Packing, Repeat, Runs, moves
from tfconv.engines.cpu.patch import (
    Box,
    Layout,
    Patch,
    Spread,
    Transfer,
    grid,
    outer_sum,
    round_up,
    volume,
)
from tfconv.engines.cpu.pool import Operand
from tfconv.engines.cpu.routines import sliding
from tfconv.engines.cpu.routines.copy import Clear, reduce_each
from tfconv.engines.cpu.routines.sliding import Pieces, Tile


@attrs.frozen(cache_hash=True)
class _Blocks(Packing):
    """[group][block of outputs][length of piece][input][piece][tap][output in the block]."""

    pieces: Pieces
    width: int

    @property
    def blocks(self) -> int:
        return -(-self.filter.outputs // self.width)

    @property
    def block_size(self) -> int:
        return round_up(math.prod(self.filter.taps) * self.filter.inputs * self.width, 16)

    @property
    def size(self) -> int:
        return self.filter.groups * self.blocks * self.block_size

    @property
    def padding(self) -> Runs | None:
        w = self.filter
        return Runs.last(self.blocks, self.block_size, w.groups) if w.outputs % self.width else None

    def moves(self) -> np.ndarray:
        w, taps, start, parts = self.filter, self.filter.tap_offsets(), 0, []
        block = np.arange(self.blocks)[:, None]
        for members in self.pieces.members():
            first = block * self.width
            groups = Repeat(w.groups, w.group_step, self.blocks * self.block_size)
            inputs = Repeat(w.inputs, w.input_step, members.size * self.width)
            parts.append(
                moves(
                    first * w.output_step + taps[members.ravel()],
                    block * self.block_size + start + np.arange(members.size) * self.width,
                    *((inputs, groups) if w.groups > w.inputs else (groups, inputs)),
                    Repeat(np.minimum(w.outputs - first, self.width), w.output_step, 1),
                )
            )
            start += members.size * w.inputs * self.width
        return np.concatenate(parts)


class _Parameters(NamedTuple, Generic[N]):
    inputs: N
    outputs: N
    blocks: N
    block_size: N
    program: N  # the number of pieces of each length, then the offset of each piece
    x_at: N
    y_at: N
    tiles_at: N
    totals_at: N


class _Rows(Algorithm):
    """What the forward pass and the filter gradient share: all but the innermost loop."""

    name = "direct along rows"
    spill = 0.3

    def __init__(self, correlation: Correlation, machine: Machine) -> None:
        super().__init__(correlation, machine)
        c = correlation
        self.lanes = machine.lanes(c.compute, c.positions[-1])
        # Chosen for a nominal box, as the pieces, and so the order of the sum, follow from them.
        self.spreads = [Spread.compact(axis, 16) for axis in c.axes[:-1]]
        self.spreads.append(Spread.compact(c.axes[-1], 512, phased=True))
        self.extents = (*c.positions, c.groups)
        self.pieces, self.tiles = min(
            self._designs(),
            key=lambda design: self._compute_cycles(design[0], design[1], c.positions),
        )
        granules = [*[1] * (self.rank - 1), self.lanes, 1]
        granules[self.pieces.axis] *= self.tiles[0].height
        self.granules = tuple(granules)

    def _designs(self) -> Iterator[tuple[Pieces, list[Tile]]]:
        c, registers = self.correlation, self.machine.registers
        totals = sliding.totals_for_terms(c.terms, c.compute)
        for axis in range(max(self.rank - 2, 0), self.rank):
            spacing = self.lanes if axis == self.rank - 1 else 1
            spacing *= self.spreads[axis].bands < c.axes[axis].taps
            line = -(-c.positions[axis] // (self.lanes if axis == self.rank - 1 else 1))
            for outputs in range(1, min(c.outputs, registers // 5) + 1):
                pieces = Pieces.along(
                    c.axes, axis, spacing, (registers // 2 - 1) // outputs**2 or 1
                )
                height = min(sliding.tallest(registers, max(pieces.counts), outputs), 16)
                if line < 4 * height:
                    height = -(-line // -(-line // height))
                tile = Tile(c.compute, self.lanes, height, outputs, tuple(pieces.counts), totals)
                yield pieces, [tile._replace(height=h) for h in sliding.heights(height)]

    def _compute_cycles(self, pieces: Pieces, tiles: list[Tile], counts: Sequence[int]) -> float:
        c, units = self.correlation, [*counts[:-1], -(-counts[-1] // self.lanes)]
        line = units.pop(pieces.axis)
        # Many planes no longer fit the level-1 cache.
        unaligned_load = (0.55 if c.inputs < 64 else 1.1) + self.lanes * self.itemsize / 128
        cycles = sum(
            count
            * (c.inputs * tile.cycles(pieces, unaligned_load) + 2 * tile.height * tile.outputs + 8)
            for tile, count in zip(
                tiles, sliding.cover(line, [t.height for t in tiles]), strict=True
            )
        )
        return (math.prod(units) * cycles + 60) * -(-c.outputs // tiles[0].outputs)

    def cost(self, box: Sequence[int]) -> Cost:
        c, (*counts, groups) = self.correlation, box
        gather, x_bytes = self.x_cycles(self.spreads, counts, groups * c.inputs, planar=True)
        scatter, y_bytes = self.y_cycles(counts, groups * c.outputs, planar=True)
        compute = groups * self._compute_cycles(self.pieces, self.tiles, counts)
        return Cost.of(self.machine, gather + compute + scatter, x_bytes + y_bytes)

    def streamed_lines(self, tile: Tile) -> int:
        """A short filter on one plane is bound by memory, so its tiles prefetch for the copies."""
        c = self.correlation
        one_plane = c.groups * c.inputs * c.outputs == 1 and self.box[-2] >= min(
            c.positions[-1], 4096
        )
        return (
            tile.height * self.lanes * c.dtype.itemsize // CACHE_LINE * (one_plane and c.taps < 100)
        )

    def lay_out(self) -> None:
        c, (*counts, groups), tile = self.correlation, self.box, self.tiles[0]
        packing = _Blocks(Filter.of(c), self.pieces, tile.outputs)
        self.packing: Packing = packing
        self.block_size = packing.block_size
        granules = [*[1] * (self.rank - 1), self.lanes]
        self.x = Patch(
            self.spreads, counts, groups * c.inputs, c.compute, planar=True, granules=granules
        )
        # A last, short block of outputs runs into the next group's planes, or into spare ones.
        spare = -c.outputs % tile.outputs
        self.y = Patch(
            [Spread()] * self.rank, counts, groups * c.outputs + spare, c.compute,
            planar=True, granules=granules,
        )  # fmt: skip
        taps, inputs = self.x.tap_offsets(), np.arange(c.inputs) * self.x.channel_pitch
        offsets = [outer_sum([inputs, taps[members[:, 0]]]) for members in self.pieces.members()]
        self.scratch = scratch = Arena()
        self.parameters = Table.of(
            _Parameters(
                inputs=c.inputs,
                outputs=c.outputs,
                blocks=packing.blocks,
                block_size=packing.block_size,
                program=Table.of_array(np.concatenate([[len(o) for o in offsets], *offsets])),
                x_at=scratch.take(self.x.size, self.itemsize),
                y_at=scratch.take(self.y.size, self.itemsize),
                tiles_at=scratch.take(_TILE_FIELDS * self.y.channel_pitch // self.lanes),
                totals_at=scratch.size,
            )
        )


class Rows(_Rows, Forward):
    def boxes_of_y(self, exact: Correlation) -> Boxes:
        return self._channel_runs(exact, self.box[:-1], self.box[-1] * exact.outputs)

    def stage(self, exact: Correlation, x: Operand, packed: Operand, y: Operand) -> Stage:
        c = self.correlation
        boxes, tasks = grid(self.extents_for(exact), self.box)
        tables = Table.of([self.parameters, boxes, self.x.of_x(exact), self.y.of_y(exact)])
        tiles = tuple(_Sweep(tile, self.streamed_lines(tile)) for tile in self.tiles)
        routine = _RowsTask(
            Transfer.gather(c), self.pieces.axis, tiles, Transfer.scatter(c, c.compute)
        )
        return Stage(routine, tables, (x, packed, y), tasks, self.work, self.scratch.size)


class RowsGradient(_Rows, FilterGradient):
    def cost(self, box: Sequence[int]) -> Cost:
        c, (cycles, footprint) = self.correlation, super().cost(box)
        # Each piece also loads and stores its totals, which short ones do not make up for.
        cycles *= 1.05 + 2 / (self.tiles[0].height * max(self.pieces.counts) ** 0.5)
        return Cost(cycles + box[-1] * (3 * c.terms * c.outputs + 40), footprint)

    def lay_out(self) -> None:
        super().lay_out()
        self.scratch.take(self.block_size * self.lanes, self.itemsize)

    def stages(
        self, exact: Correlation, x: Operand, dy: Operand, dw: Operand, workspace: Operand
    ) -> Stages:
        split = partials.Split.of(self, exact, self.packing.size, DOUBLE)
        tables = Table.of([self.parameters, split.table, self.x.of_x(exact), self.y.of_y(exact)])
        tiles = tuple(
            _GradientSweep(tile._replace(totals=None), self.streamed_lines(tile))
            for tile in self.tiles
        )
        routine = _GradientTask(
            Transfer.gather(self.correlation),
            self.pieces.axis,
            tiles,
            Clear(self.correlation.compute),
            Clear(DOUBLE),
        )
        stage = Stage(
            routine, tables, (x, dy, workspace), split.tasks, self.work, self.scratch.size
        )
        return split.unpacked(stage, self.packing, DOUBLE, workspace, dw)


_TILE_FIELDS = 3  # its offset in the patch of x, in the patch of y, and how many lanes are outputs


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
        self.p = p = k.read(_Parameters, tables[0].pointer())
        self.x_layout, self.y_layout = Layout(k, tables[2], rank), Layout(k, tables[3], rank)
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
                cursor[0] += _TILE_FIELDS
            lists.append((first, (cursor[0].address() - first.address()) // (8 * _TILE_FIELDS)))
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
class _RowsTask(Routine):
    gather: Transfer
    axis: int
    sweeps: tuple[_Sweep, ...]
    scatter: Transfer

    def emit(
        self, k: Function, tables: Pointer, task: Int, scratch: Pointer,
        x: Pointer, packed: Pointer, y: Pointer,
    ) -> None:  # fmt: skip
        rank, tiles = self.gather.rank, [sweep.tile for sweep in self.sweeps]
        s = _Sweeping(k, tables, scratch, rank, self.axis, tiles)
        p = s.p
        box, ((first,), (groups,)) = Box.locate(tables[1], rank + 1, task).split(rank)
        self.gather.call(k, s.x_layout, box, x, s.x, first * p.inputs, groups * p.inputs)
        lists, storage = s.list_tiles(box), self.gather.copy.source
        s.aim_streams(box, x.of(storage), y.of(storage), y_boxes_ahead=0)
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
class _Sweep(Routine):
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
        with k.loop(count * _TILE_FIELDS, step=_TILE_FIELDS) as entry:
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
class _GradientSweep(Routine):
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
        with k.loop(count * _TILE_FIELDS, step=_TILE_FIELDS) as entry:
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
class _GradientTask(Routine):
    gather: Transfer
    axis: int
    sweeps: tuple[_GradientSweep, ...]
    clear: Clear
    clear_part: Clear

    def emit(
        self, k: Function, tables: Pointer, task: Int, scratch: Pointer,
        x: Pointer, dy: Pointer, parts: Pointer,
    ) -> None:  # fmt: skip
        rank, tiles = self.gather.rank, [sweep.tile for sweep in self.sweeps]
        s = _Sweeping(k, tables, scratch, rank, self.axis, tiles)
        p, lanes = s.p, tiles[0].lanes
        share = partials.Share(k, tables[1], task, channel_axes=1)
        (first,), (groups,) = share.channels
        part = share.part_of(parts.of(DOUBLE)) + first * p.blocks * p.block_size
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
                            sweep, table + start * _TILE_FIELDS, stop - start, group, block, totals
                        )
                sums = part + (group * p.blocks + block) * p.block_size
                with k.loop(p.block_size, step=lanes) as weight:
                    vectors = [totals + (weight + i) * lanes for i in range(lanes)]
                    total = reduce_each([vector.load(lanes) for vector in vectors], Vec.__add__)
                    (sums + weight).store((sums + weight).load(lanes) + total.astype(DOUBLE))
                    for vector in vectors:
                        vector.store(k.zeros(lanes, totals.dtype))
