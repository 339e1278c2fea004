"""The direct algorithm with vectors across the groups, for channels-last depthwise layers.

These are bound by memory, so there is no patch: a tile reads x in place, through a table of
pointers in which padding points to zeros.

A vector also holds several narrow groups with as many outputs as inputs. Lane by lane, one pass
then pairs each input with one output of its group; the outputs rotate within their groups, and
after as many passes as a group has channels, every pair has met and each output is home again.
"""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable, Sequence
from typing import ClassVar, Generic, NamedTuple

import attrs
import numpy as np

from tfconv.engines.cpu.algorithms import partials
from tfconv.engines.cpu.algorithms.base import Algorithm, Boxes, FilterGradient, Forward, Stages
from tfconv.engines.cpu.blocking import Cost
from tfconv.engines.cpu.codegen import INDEX, Bool, Function, Index, Int, N, Pointer, Routine, Vec
from tfconv.engines.cpu.codegen.function import Carry, dot
from tfconv.engines.cpu.correlation import DOUBLE, Correlation, Span
from tfconv.engines.cpu.job import Arena, Stage, Table
from tfconv.engines.cpu.machine import CACHE_LINE, Machine
from tfconv.engines.cpu.packing import Filter, Packing, Repeat, moves
from tfconv.engines.cpu.patch import Box, grid
from tfconv.engines.cpu.pool import Operand
from tfconv.engines.cpu.routines import sliding
from tfconv.engines.cpu.routines.copy import Clear
from tfconv.engines.cpu.routines.sliding import Pieces, Tile

# A tile's list begins with the number of its pieces of each kind, and the place of the last piece.
# Each piece then has the offset of its weights, and a pointer for each of its cells.
_LAST_PIECE = 4
_LIST_HEAD = 5
_PREFETCH_PIXELS = 8


def applies(correlation: Correlation, machine: Machine) -> bool:
    c = correlation
    narrow = c.groups > 1 and c.inputs == c.outputs <= machine.lanes(c.compute)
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
    pass_size: N
    pieces: N  # a _Piece for each, followed by its first tap's displacement along each axis
    piece_count: N
    zeros_at: N
    pointers_at: N
    totals_at: N


class _Piece(NamedTuple, Generic[N]):
    kind: N
    length: N
    weights_at: N


class _Depthwise(Algorithm):
    name = "depthwise"
    odd_load_cycles = 2.5  # a vector that fills no register is moved in pieces

    def __init__(self, correlation: Correlation, machine: Machine) -> None:
        super().__init__(correlation, machine)
        c = correlation
        self.channels = c.groups * c.inputs
        self.pieces = Pieces.along(c.axes, self.rank - 1, 1, machine.registers // 2 - 1)
        longest, widest = max(self.pieces.counts), machine.lanes(c.compute)
        # Whichever covers a row in fewer steps, so that widths of 7, 14 and 28 leave nothing over.
        height = min((8, 7), key=lambda h: sum(sliding.cover(c.positions[-1], sliding.heights(h))))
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
        return sum((height + length) * count for length, count in self.pieces.counts.items())

    def cost(self, box: Sequence[int]) -> Cost:
        c, (*counts, width, vectors), lanes = self.correlation, box, self.tiles[0].lanes
        load = 0.9 if lanes & lanes - 1 == 0 else self.odd_load_cycles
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
            + count * (60 + 0.8 * self._pointers(tile.height))
            for tile, count in zip(self.tiles, sliding.cover(width, heights), strict=True)
        )
        # What the rows of a window cover should stay in cache until the next row needs it.
        cells = [
            n * a.stride + (a.taps - 1) * a.dilation for n, a in zip(box, c.axes, strict=False)
        ]
        pixel_bytes = vectors * lanes * c.dtype.itemsize
        fetch = math.prod(cells) * (pixel_bytes + 64 * (vectors < self.extents[-1])) / 40
        if width < c.positions[-1]:  # the first tiles of a row were not prefetched
            fetch += math.prod(counts) * _PREFETCH_PIXELS * pixel_bytes / 8
        window = c.taps // c.axes[-1].taps * cells[-1] * pixel_bytes
        return Cost.of(
            self.machine, math.prod(counts) * row + fetch, window + c.terms * pixel_bytes
        )

    def lay_out(self) -> None:
        c, tile = self.correlation, self.tiles[0]
        packing = _Vectors(Filter.of(c), self.pieces, tile.lanes)
        self.packing: Packing = packing
        self.vector_size = packing.vector_size
        displacements = np.argwhere(np.ones(self.pieces.taps)) * [axis.dilation for axis in c.axes]
        pieces, weights_at = [], 0
        for kind, members in enumerate(self.pieces.members()):
            for taps in members:
                pieces.append([*_Piece(kind, len(taps), weights_at), *displacements[taps[0]]])
                weights_at += len(taps) * tile.lanes
        self.scratch = scratch = Arena()
        self.parameters = Table.of(
            _Parameters(
                channels=self.channels,
                vector_size=packing.vector_size,
                pass_size=c.taps * tile.lanes,
                pieces=Table.of(*pieces),
                piece_count=sum(self.pieces.counts.values()),
                zeros_at=scratch.take(self.channels, c.compute.itemsize),
                pointers_at=scratch.take(_LIST_HEAD + self._pointers(tile.height) + 4),
                totals_at=scratch.size,
            )
        )


class Depthwise(_Depthwise, Forward):
    def boxes_of_y(self, exact: Correlation) -> Boxes | None:
        channels = self.box[-1] * self.tiles[0].lanes
        if channels < self.channels and self.channels % self.tiles[0].lanes:
            return None
        return self._channel_runs(exact, self.box[:-1], channels)

    def stage(self, exact: Correlation, x: Operand, packed: Operand, y: Operand) -> Stage:
        c = self.correlation
        boxes, tasks = grid(self.extents_for(exact), self.box)
        tables = Table.of([self.parameters, boxes, Table.of(*exact.axes)])
        tiles = tuple(_Tiles(tile, c.dtype, c.inputs) for tile in self.tiles)
        routine = _DepthwiseTask(_Locate(self.rank, c.dtype), tiles, Clear(c.compute))
        return Stage(routine, tables, (x, packed, y), tasks, self.work, self.scratch.size)


class DepthwiseGradient(_Depthwise, FilterGradient):
    odd_load_cycles = 8.0  # and a load cannot be served from the pieces of a recent store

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
        routine = _GradientTask(_Locate(self.rank, c.dtype), tiles, Clear(c.compute), Clear(DOUBLE))
        stage = Stage(
            routine, tables, (x, dy, workspace), split.tasks, self.work, self.scratch.size
        )
        return split.unpacked(stage, self.packing, DOUBLE, workspace, dw)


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
        head = scratch.at_byte(p.pointers_at)
        for field in range(_LIST_HEAD):
            head[field] = 0

        def four(value: Index) -> Vec:
            return k.int(value).splat(4, INDEX)

        byte_step = last.stride * last.x_step * self.dtype.itemsize
        column_lanes, byte_lanes = (
            k.vector(range(4), INDEX) * four(s) for s in (last.stride, byte_step)
        )
        end = [k.int(_LIST_HEAD)]
        with k.loop(p.piece_count, carry=end) as number:
            fields = p.pieces.pointer() + number * (len(_Piece._fields) + self.rank)
            piece = k.read(_Piece, fields)
            *outer, column = first = [at + fields[len(piece) + i] for i, at in enumerate(corner)]
            # A row of padding adds nothing, and on small images there are many.
            inside = (at.within(axis.extent) for at, axis in zip(outer, axes, strict=False))
            with k.when(functools.reduce(Bool.__and__, inside, height > 0), carry=end):
                pixel = x.of(self.dtype) + dot(first, [axis.x_step for axis in axes])
                head[piece.kind] += 1
                head[_LAST_PIECE], head[end[0]] = end[0], piece.weights_at
                # Four at a time. What runs over is overwritten by the next piece.
                state = [four(column) + column_lanes, four(pixel.address()) + byte_lanes]
                with k.loop(height + piece.length - 1, step=4, carry=state) as cell:
                    real = ~(state[0] < 0) & (state[0] < four(last.extent))
                    (head + end[0] + 1 + cell).store(real.select(state[1], four(zeros.address())))
                    state[0] += four(4 * last.stride)
                    state[1] += four(4 * byte_step)
                end[0] += height + piece.length


@attrs.frozen(cache_hash=True)
class _AcrossChannels(Routine, abc.ABC):
    """One tile of pixels, for a range of the vectors of channels."""

    tile: Tile
    storage: np.dtype
    group_width: int

    def emit(
        self, k: Function, parameters: Pointer, pieces: Pointer, first: Int, count: Int,
        weights: Pointer, y: Pointer, x_step: Int, y_step: Int,
    ) -> None:  # fmt: skip
        p, height, lanes = k.read(_Parameters, parameters), self.tile.height, self.tile.lanes
        newest = pieces + pieces[_LAST_PIECE]
        with k.loop(count) as vector:
            channel = ((first + vector) * lanes).min(p.channels - lanes)
            slots = [y.of(self.storage) + channel]
            for _ in range(height - 1):
                slots.append(slots[-1] + y_step)
            # Memory is the limit, so fetch what later tiles touch first while this one computes.
            for cell, slot in enumerate(slots):
                (slot + y_step * _PREFETCH_PIXELS).prefetch()
                self._cell(newest, cell, channel + x_step * _PREFETCH_PIXELS).prefetch()
            passes = weights.of(self.tile.dtype) + vector * p.vector_size
            self._vector(k, pieces, channel, passes, p.pass_size, slots)

    @abc.abstractmethod
    def _vector(
        self, k: Function, pieces: Pointer, channel: Int, weights: Pointer, pass_size: Int,
        slots: list[Pointer],
    ) -> None: ...  # fmt: skip

    def _cell(self, piece: Pointer, cell: int, channel: Int) -> Pointer:
        return piece[1 + cell].pointer(self.storage) + channel

    def _read_piece(
        self, channel: Int, weights: Pointer, length: int, cursor: Carry
    ) -> tuple[Callable[[int], Vec], Pointer]:
        """The loader of the next piece's cells, and its weights."""
        piece, cursor[0] = cursor[0], cursor[0] + (self.tile.height + length)
        return lambda i: self._cell(piece, i, channel).load(self.tile.lanes), weights + piece[0]

    def _rotated(self, vectors: Sequence[Vec]) -> list[Vec]:
        width = self.group_width
        picks = [lane - lane % width + (lane + 1) % width for lane in range(self.tile.lanes)]
        return [vector.shuffle(picks) for vector in vectors]


@attrs.frozen(cache_hash=True)
class _Tiles(_AcrossChannels):
    def _vector(
        self, k: Function, pieces: Pointer, channel: Int, weights: Pointer, pass_size: Int,
        slots: list[Pointer],
    ) -> None:  # fmt: skip
        tile, sums = self.tile, self.tile.zeros(k, self.tile.totals)
        with k.loop(self.group_width, carry=sums) as turn:

            def read_piece(
                length: int, cursor: Carry
            ) -> tuple[Callable[[int], Vec], Callable[[int], Vec]]:
                cells, taps = self._read_piece(channel, weights + turn * pass_size, length, cursor)
                return cells, lambda tap: (taps + tap * tile.lanes).load(tile.lanes)

            tile.accumulate(k, sums, pieces, [pieces + _LIST_HEAD], read_piece)
            sums[:] = self._rotated(sums)
        for slot, total in zip(slots, sums, strict=True):
            slot.store(total.canonical())


@attrs.frozen(cache_hash=True)
class _GradientTiles(_AcrossChannels):
    """Here `weights` are the totals of their gradients, and y is dy."""

    def _vector(
        self, k: Function, pieces: Pointer, channel: Int, weights: Pointer, pass_size: Int,
        slots: list[Pointer],
    ) -> None:  # fmt: skip
        tile, gradients = self.tile, [slot.load(self.tile.lanes) for slot in slots]
        with k.loop(self.group_width, carry=gradients) as turn:
            cursor = [pieces + _LIST_HEAD]
            for kind, length in enumerate(tile.lengths):
                with k.loop(pieces[kind], carry=cursor):
                    cells, total = self._read_piece(
                        channel, weights + turn * pass_size, length, cursor
                    )
                    for share in tile.differentiate(length, cells, gradients):
                        total.store(total.load(tile.lanes) + share)
                        total += tile.lanes
            gradients[:] = self._rotated(gradients)


@attrs.frozen(cache_hash=True)
class _Task(Routine):
    locate: _Locate
    tiles: tuple[_AcrossChannels, ...]
    clear: Clear

    may_overlap: ClassVar[bool] = False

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
                if self.may_overlap and routine is self.tiles[0]:
                    # Computing a few pixels twice beats two or more short tiles.
                    end = ((end > start) & (stop - end > height // 4)).select(stop, end)
                with k.loop(end, start=start, step=height) as next_column:
                    column = next_column.min(stop - height)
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
        self.clear.call(k, scratch.at_byte(p.zeros_at, dtype), p.channels)
        return p, dtype


@attrs.frozen(cache_hash=True)
class _DepthwiseTask(_Task):
    may_overlap = True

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
    clear_part: Clear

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
        self.clear_part.call(k, part, size)
        self.clear.call(k, totals, size)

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
