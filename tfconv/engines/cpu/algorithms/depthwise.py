"""The direct algorithm with vectors across the groups, for channels-last depthwise layers.

These are bound by memory, so there is no patch: a tile reads x in place, through a table of
pointers in which padding points to zeros.

A vector also holds several narrow groups with as many outputs as inputs. Lane by lane, one pass
then pairs each input with one output of its group; the outputs rotate within their groups, and
after as many passes as a group has channels, every pair has met and each output is home again.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple

import attrs
import numpy as np

from tfconv.engines.cpu.algorithms import partials
from tfconv.engines.cpu.algorithms.base import Algorithm, FilterGradient, Forward, Stages
from tfconv.engines.cpu.blocking import Cost
from tfconv.engines.cpu.codegen import Function, Int, N, Pointer, Routine, Vec
from tfconv.engines.cpu.codegen.function import Carry, dot
from tfconv.engines.cpu.correlation import DOUBLE, Correlation, Span
from tfconv.engines.cpu.job import Arena, Operand, Stage, Table
from tfconv.engines.cpu.machine import CACHE_LINE, Machine
from tfconv.engines.cpu.packing import Filter, Packing, Repeat, moves
from tfconv.engines.cpu.patch import Box, grid
from tfconv.engines.cpu.routines import sliding
from tfconv.engines.cpu.routines.copy import clear
from tfconv.engines.cpu.routines.sliding import Pieces, Tile


def applies(correlation: Correlation, machine: Machine) -> bool:
    c = correlation
    narrow = c.groups > 1 and c.inputs == c.outputs < machine.lanes(c.compute)
    return narrow and c.x_channel_step == c.y_channel_step == 1


@attrs.frozen(cache_hash=True)
class _Vectors(Packing):
    """[vector][pass][piece][tap][lane]. The last vector is moved back to end with the channels."""

    pieces: Pieces
    lanes: int

    @property
    def vectors(self) -> int:
        return -(-self.filter.groups * self.filter.inputs // self.lanes)

    @property
    def vector_size(self) -> int:
        return self.filter.inputs * math.prod(self.filter.taps) * self.lanes

    @property
    def size(self) -> int:
        return self.vectors * self.vector_size

    @property
    def has_padding(self) -> bool:
        return False

    def moves(self) -> np.ndarray:
        w, width = self.filter, self.filter.inputs
        taps = w.tap_offsets()[np.concatenate([m.ravel() for m in self.pieces.members()])]
        groups = self.lanes // width
        last, turn, lane, tap = np.ix_(range(2), range(width), range(width), range(len(taps)))
        in_group = lane * w.input_step + (lane + turn) % width * w.output_step
        return moves(
            last * (w.groups - groups) * w.group_step + in_group + taps[tap],
            last * (self.size - self.vector_size) + (turn * len(taps) + tap) * self.lanes + lane,
            Repeat(1, 0, 0),
            Repeat(np.where(last, 1, self.vectors - 1), groups * w.group_step, self.vector_size),
            Repeat(groups, w.group_step, width),
        )


class _Parameters(NamedTuple, Generic[N]):
    channels: N
    vector_size: N
    counts: N  # of the pieces of each length
    pieces: N  # for each, its length and its first tap's displacement along each axis
    piece_count: N
    taps: N
    zeros_at: N
    pointers_at: N
    totals_at: N


class _Depthwise(Algorithm):
    name = "depthwise"

    def __init__(self, correlation: Correlation, machine: Machine) -> None:
        super().__init__(correlation, machine)
        c = correlation
        self.channels = c.groups * c.inputs
        self.pieces = Pieces.along(c.axes, self.rank - 1, 1, machine.registers // 2 - 1)
        longest, widest = max(self.pieces.counts), machine.lanes(c.compute)
        # Rows of 7, 14 and 28 are common enough to have a tile of their own.
        height = 7 if c.positions[-1] % 7 == 0 and c.positions[-1] % 8 else 8
        if longest <= 3 and machine.vector_bytes < CACHE_LINE and self.channels >= 4 * widest:
            widest, height = 2 * widest, 4  # short pieces leave the registers to use whole lines
        elif longest == 1:
            height = 4  # no cell is reused, and fewer streams collide less in the cache
        lanes = max(min(widest, 1 << self.channels.bit_length() - 1) // c.inputs, 1) * c.inputs
        self.registers = -(-lanes // machine.lanes(c.compute))  # in each vector
        totals = sliding.totals_for_terms(c.terms, c.compute)
        tile = Tile(c.compute, lanes, height, 1, tuple(self.pieces.counts), totals)
        self.tiles = [tile._replace(height=h) for h in sliding.heights(height)]
        self.extents = (*c.positions, -(-self.channels // lanes))
        self.granules = (*[1] * (self.rank - 1), height, max(64 // lanes, 1))

    def _pointers(self, height: int) -> int:
        return sum((height + length - 1) * count for length, count in self.pieces.counts.items())

    def cost(self, box: Sequence[int]) -> Cost:
        c, (*counts, width, vectors), lanes = self.correlation, box, self.tiles[0].lanes
        load = 0.9 if lanes & lanes - 1 == 0 else 1.8
        heights = [tile.height for tile in self.tiles]
        row = sum(
            count
            * (
                vectors
                * (
                    c.inputs * (tile.cycles(self.pieces, load, self.registers) + 4)
                    + 2 * tile.height
                )
            )
            + count * (60 + 2 * self._pointers(tile.height))
            for tile, count in zip(self.tiles, sliding.cover(width, heights), strict=True)
        )
        # What the rows of a window cover should stay in cache until the next row needs it.
        cells = [
            n * a.stride + (a.taps - 1) * a.dilation for n, a in zip(box, c.axes, strict=False)
        ]
        pixel_bytes = vectors * lanes * c.dtype.itemsize
        fetch = math.prod(cells) * (pixel_bytes + 64 * (vectors < self.extents[-1])) / 40
        window = c.taps // c.axes[-1].taps * cells[-1] * pixel_bytes
        return Cost.of(
            self.machine, math.prod(counts) * row + fetch, window + c.terms * pixel_bytes
        )

    def lay_out(self) -> None:
        c, tile = self.correlation, self.tiles[0]
        packing = _Vectors(Filter.of(c), self.pieces, tile.lanes)
        self.packing: Packing = packing
        self.vector_size = packing.vector_size
        dilations = [axis.dilation for axis in c.axes]
        pieces = [
            np.column_stack(
                [
                    np.full(len(m), m.shape[1]),
                    np.transpose(np.unravel_index(m[:, 0], self.pieces.taps)) * dilations,
                ]
            )
            for m in self.pieces.members()
        ]
        self.scratch = scratch = Arena()
        self.parameters = Table.of(
            _Parameters(
                channels=self.channels,
                vector_size=packing.vector_size,
                counts=Table.of(self.pieces.counts.values()),
                pieces=Table.of_array(np.concatenate(pieces)),
                piece_count=sum(self.pieces.counts.values()),
                taps=c.taps,
                zeros_at=scratch.take(self.channels, c.compute.itemsize),
                pointers_at=scratch.take(self._pointers(tile.height)),
                totals_at=scratch.size,
            )
        )


class Depthwise(_Depthwise, Forward):
    def stage(self, exact: Correlation, x: Operand, packed: Operand, y: Operand) -> Stage:
        c = self.correlation
        boxes, tasks = grid(self.extents_for(exact), self.box)
        tables = Table.of([self.parameters, boxes, Table.of(*exact.axes)])
        tiles = tuple(_Tiles(tile, c.dtype, c.inputs) for tile in self.tiles)
        routine = _DepthwiseTask(_Locate(self.rank, c.dtype), tiles)
        return Stage(routine, tables, (x, packed, y), tasks, self.work, self.scratch.size)


class DepthwiseGradient(_Depthwise, FilterGradient):
    def lay_out(self) -> None:
        super().lay_out()
        self.scratch.take(self.box[-1] * self.vector_size, self.correlation.compute.itemsize)

    def stages(
        self, exact: Correlation, x: Operand, dy: Operand, dw: Operand, workspace: Operand
    ) -> Stages:
        c = self.correlation
        split = partials.Split.of(self, exact, self.packing.size, DOUBLE)
        tables = Table.of([self.parameters, split.table, Table.of(*exact.axes)])
        tiles = tuple(
            _GradientTiles(t._replace(totals=None), c.dtype, c.inputs) for t in self.tiles
        )
        routine = _GradientTask(_Locate(self.rank, c.dtype), tiles)
        stage = Stage(
            routine, tables, (x, dy, workspace), split.tasks, self.work, self.scratch.size
        )
        return split.unpacked(stage, self.packing, workspace, dw)


@attrs.frozen(cache_hash=True)
class _Locate(Routine):
    """Lists the pixels that each piece reads for the tile at `position`."""

    rank: int
    dtype: np.dtype

    def emit(
        self,
        k: Function,
        tables: Pointer,
        scratch: Pointer,
        x: Pointer,
        position: Pointer,
        height: Int,
    ) -> None:
        p = k.read(_Parameters, tables[0].pointer())
        axes = [k.read(Span, tables[2].pointer(), axis) for axis in range(self.rank)]
        corner = [position[i] * axis.stride - axis.before for i, axis in enumerate(axes)]
        zeros, last = scratch.at_byte(p.zeros_at, self.dtype), axes[-1]
        cursor = [scratch.at_byte(p.pointers_at)]
        with k.loop(p.piece_count, carry=cursor) as number:
            piece = p.pieces.pointer() + number * (1 + self.rank)
            *outer, column = first = [at + piece[1 + i] for i, at in enumerate(corner)]
            extent = last.extent
            for at, axis in zip(outer, axes, strict=False):
                extent = at.within(axis.extent).select(extent, k.int(0))
            pixel = x.of(self.dtype) + dot(first, [axis.x_step for axis in axes])
            cells = height + piece[0] - 1
            with k.loop(cells) as cell:
                moved = cell * last.stride
                inside = (column + moved).within(extent)
                cursor[0][cell] = inside.select(pixel + moved * last.x_step, zeros).address()
            cursor[0] += cells


@attrs.frozen(cache_hash=True)
class _AcrossChannels(Routine):
    """One tile of pixels, for a range of the vectors of channels."""

    tile: Tile
    storage: np.dtype
    group_width: int

    @contextlib.contextmanager
    def _vectors(
        self, k: Function, p: _Parameters[Int], pointers: Pointer, first: Int, count: Int,
        y: Pointer, x_step: Int, y_step: Int,
    ) -> Iterator[tuple[Int, Int, list[Pointer]]]:  # fmt: skip
        """Loop over the range, with each vector's first channel and its slots in y."""
        with k.loop(count) as vector:
            channel = ((first + vector) * self.tile.lanes).min(p.channels - self.tile.lanes)
            slots = [y.of(self.storage) + channel]
            for _ in range(self.tile.height - 1):
                slots.append(slots[-1] + y_step)
            # Memory is the limit, so fetch what the next tile will touch first while this one computes.
            pixels = pointers + (
                p.piece_count * (self.tile.height - 1) + (p.taps - self.tile.height)
            )
            for position, slot in enumerate(slots):
                (slot + y_step * self.tile.height).prefetch()
                (
                    pixels[position].pointer(self.storage) + (channel + x_step * self.tile.height)
                ).prefetch()
            yield vector, channel, slots

    def _cells(self, pointers: Pointer, channel: Int) -> Callable[[int], Vec]:
        return lambda cell: (pointers[cell].pointer(self.storage) + channel).load(self.tile.lanes)

    def _rotated(self, vectors: Sequence[Vec]) -> list[Vec]:
        width = self.group_width
        picks = [lane - lane % width + (lane + 1) % width for lane in range(self.tile.lanes)]
        return [vector.shuffle(picks) for vector in vectors]


@attrs.frozen(cache_hash=True)
class _Tiles(_AcrossChannels):
    def emit(
        self, k: Function, parameters: Pointer, pointers: Pointer, first: Int, count: Int,
        weights: Pointer, y: Pointer, x_step: Int, y_step: Int,
    ) -> None:  # fmt: skip
        p, tile = k.read(_Parameters, parameters), self.tile
        with self._vectors(k, p, pointers, first, count, y, x_step, y_step) as (
            vector,
            channel,
            slots,
        ):

            def read_piece(
                length: int, cursors: Carry
            ) -> tuple[Callable[[int], Vec], Callable[[int], Vec]]:
                pixels, taps = cursors
                cursors[:] = pixels + (tile.height + length - 1), taps + length * tile.lanes
                return self._cells(pixels, channel), lambda j: (taps + j * tile.lanes).load(
                    tile.lanes
                )

            state = [*tile.zeros(k, tile.totals), weights.of(tile.dtype) + vector * p.vector_size]
            with k.loop(self.group_width, carry=state):
                sums, cursors = state[:-1], [pointers, state[-1]]
                tile.accumulate(k, sums, p.counts.pointer(), cursors, read_piece)
                state[:] = *self._rotated(sums), cursors[1]
            for slot, total in zip(slots, state, strict=False):
                slot.store(total)


@attrs.frozen(cache_hash=True)
class _GradientTiles(_AcrossChannels):
    def emit(
        self, k: Function, parameters: Pointer, pointers: Pointer, first: Int, count: Int,
        totals: Pointer, dy: Pointer, x_step: Int, y_step: Int,
    ) -> None:  # fmt: skip
        p, tile = k.read(_Parameters, parameters), self.tile
        with self._vectors(k, p, pointers, first, count, dy, x_step, y_step) as (
            vector,
            channel,
            slots,
        ):
            gradients = [slot.load(tile.lanes) for slot in slots]
            state: Carry = [*gradients, totals.of(tile.dtype) + vector * p.vector_size]
            with k.loop(self.group_width, carry=state):
                gradients, cursors = state[:-1], [pointers, state[-1]]
                for kind, length in enumerate(tile.lengths):
                    with k.loop(p.counts.pointer()[kind], carry=cursors):
                        pixels, total = cursors
                        for share in tile.differentiate(
                            length, self._cells(pixels, channel), gradients
                        ):
                            total.store(total.load(tile.lanes) + share)
                            total += tile.lanes
                        cursors[:] = pixels + (tile.height + length - 1), total
                state[:] = *self._rotated(gradients), cursors[1]


@attrs.frozen(cache_hash=True)
class _Task(Routine):
    locate: _Locate
    tiles: tuple[_AcrossChannels, ...]

    def _visit(
        self, k: Function, tables: Pointer, scratch: Pointer, box: Box, vectors: Box,
        x: Pointer, weights: Pointer, y: Pointer, after_tile: Callable[[], None] = lambda: None,
    ) -> None:  # fmt: skip
        """Run the tiles that cover a box."""
        p = k.read(_Parameters, tables[0].pointer())
        axes = [k.read(Span, tables[2].pointer(), axis) for axis in range(self.locate.rank)]
        steps, x_step = [axis.y_step for axis in axes], k.int(axes[-1].x_step * axes[-1].stride)
        pointers = scratch.at_byte(p.pointers_at)
        (first,), (count,) = vectors
        with k.loops(box.counts[:-1]) as index:
            row = [origin + i for origin, i in zip(box.origins, index, strict=False)]
            start, stop = box.origins[-1], box.origins[-1] + box.counts[-1]
            for routine in self.tiles:
                height = routine.tile.height
                end = stop - (stop - start) % height
                with k.loop(end, start=start, step=height) as column:
                    k.call(self.locate, tables, scratch, x, k.table([*row, column]), height)
                    pixel = y.of(routine.storage) + dot([*row, column], steps)
                    k.call(
                        routine,
                        tables[0],
                        pointers,
                        first,
                        count,
                        weights,
                        pixel,
                        x_step,
                        steps[-1],
                    )
                    after_tile()
                start = end

    def _start(
        self, k: Function, tables: Pointer, scratch: Pointer
    ) -> tuple[_Parameters[Int], np.dtype]:
        p, dtype = k.read(_Parameters, tables[0].pointer()), self.tiles[0].tile.dtype
        clear(k, scratch.at_byte(p.zeros_at, dtype), p.channels)
        return p, dtype


@attrs.frozen(cache_hash=True)
class _DepthwiseTask(_Task):
    def emit(
        self, k: Function, tables: Pointer, task: Int, scratch: Pointer,
        x: Pointer, packed: Pointer, y: Pointer,
    ) -> None:  # fmt: skip
        (p, dtype), rank = self._start(k, tables, scratch), self.locate.rank
        box, vectors = Box.locate(tables[1], rank + 1, task).split(rank)
        weights = packed.of(dtype) + vectors.origins[0] * p.vector_size
        self._visit(k, tables, scratch, box, vectors, x, weights, y)


@attrs.frozen(cache_hash=True)
class _GradientTask(_Task):
    def emit(
        self, k: Function, tables: Pointer, task: Int, scratch: Pointer,
        x: Pointer, dy: Pointer, parts: Pointer,
    ) -> None:  # fmt: skip
        (p, dtype), lanes = self._start(k, tables, scratch), self.tiles[0].tile.lanes
        share = partials.Share(k, tables[1], task, channel_axes=1)
        (first,), (vectors,) = share.channels
        size = vectors * p.vector_size
        part = share.part_of(parts.of(DOUBLE)) + first * p.vector_size
        totals, pending = scratch.at_byte(p.totals_at, dtype), k.table([0])
        clear(k, part, size)
        clear(k, totals, size)

        def drain() -> None:
            with k.loop(size, step=lanes) as at:
                (part + at).store(
                    (part + at).load(lanes) + (totals + at).load(lanes).astype(DOUBLE)
                )
                (totals + at).store(k.zeros(lanes, dtype))
            pending[0] = 0

        def count_tile() -> None:
            pending[0] += 1
            with k.when(pending[0] >= sliding.TILES_PER_DRAIN):
                drain()

        with share.boxes(self.locate.rank) as (box, _):
            self._visit(k, tables, scratch, box, share.channels, x, totals, dy, count_tile)
        drain()
