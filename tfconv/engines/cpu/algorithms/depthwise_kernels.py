"""The generated code of the depthwise algorithm."""

from __future__ import annotations

import abc
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import ClassVar, Generic, NamedTuple

import attrs
import numpy as np

from tfconv.engines.correlation import Dtypes, Span
from tfconv.engines.cpu.algorithms import partials
from tfconv.engines.cpu.algorithms.base import BOXES, PARAMETERS, X
from tfconv.engines.cpu.boxes import Box
from tfconv.engines.cpu.codegen import INDEX, Bool, Function, Index, Int, N, Pointer, Routine, Vec
from tfconv.engines.cpu.codegen.function import Carry, dot
from tfconv.engines.cpu.routines import sliding
from tfconv.engines.cpu.routines.copy import Clear
from tfconv.engines.cpu.routines.expression import Afterwards
from tfconv.engines.cpu.routines.sliding import Tile

# A tile's list begins with the number of its pieces of each kind, and the place of the last piece.
# Each piece then has the offset of its weights, and a pointer for each of its cells.
_LAST_PIECE = 4
LIST_HEAD = 5
PREFETCH_PIXELS = 8


class Parameters(NamedTuple, Generic[N]):
    channels: N
    vector_size: N
    pass_size: N
    pieces: N  # a Piece for each, followed by its first tap's displacement along each axis
    piece_count: N
    zeros_at: N
    pointers_at: N
    totals_at: N


class Piece(NamedTuple, Generic[N]):
    kind: N
    length: N
    weights_at: N


@attrs.frozen(cache_hash=True)
class Locate(Routine):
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
        p = k.read(Parameters, tables[PARAMETERS].pointer())
        axes = [k.read(Span, tables[X].pointer(), axis) for axis in range(self.rank)]
        corner = [position[i] * axis.stride - axis.before for i, axis in enumerate(axes)]
        zeros, last = scratch.at_byte(p.zeros_at, self.dtype), axes[-1]
        head = scratch.at_byte(p.pointers_at)
        for field in range(LIST_HEAD):
            head[field] = 0

        def four(value: Index) -> Vec:
            return k.int(value).splat(4, INDEX)

        byte_step = last.stride * last.x_step * self.dtype.itemsize
        column_lanes, byte_lanes = (
            k.vector(range(4), INDEX) * four(s) for s in (last.stride, byte_step)
        )
        end = [k.int(LIST_HEAD)]
        with k.loop(p.piece_count, carry=end) as number:
            fields = p.pieces.pointer() + number * (len(Piece._fields) + self.rank)
            piece = k.read(Piece, fields)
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
    """One tile of pixels, for a range of the vectors of channels.

    It reads x at `shift` cells past the listed pointers. The tile's outputs are rows.
    """

    tile: Tile
    dtypes: Dtypes
    group_width: int

    def emit(
        self, k: Function, parameters: Pointer, pieces: Pointer, shift: Int, first: Int, count: Int,
        weights: Pointer, y: Pointer, x_step: Int, y_step: Int, x_row_step: Int, y_row_step: Int,
        arrays: Pointer,
    ) -> None:  # fmt: skip
        p, height, lanes = k.read(Parameters, parameters), self.tile.height, self.tile.lanes
        newest, ahead = pieces + pieces[_LAST_PIECE], max(height, PREFETCH_PIXELS)
        rows = range(self.tile.outputs)
        with k.loop(count) as vector:
            channel = ((first + vector) * lanes).min(p.channels - lanes)
            in_x, top = channel + shift, [y.of(self.dtypes.y) + channel]
            for _ in range(height - 1):
                top.append(top[-1] + y_step)
            slots = [slot + y_row_step * row for slot in top for row in rows]
            # Memory is the limit, so fetch what later tiles touch first while this one computes.
            for cell, row in itertools.product(range(height), rows):
                later = in_x + (x_step * ahead - x_row_step * row)
                self._cell(newest, cell, later).prefetch(level=1)
            for slot in slots if len(rows) == 1 else ():  # two rows leave no room for so many
                (slot + y_step * ahead).prefetch(level=1)
            passes = weights.of(self.tile.dtype) + vector * p.vector_size
            self._vector(k, pieces, in_x, passes, p.pass_size, slots, arrays, channel)

    @abc.abstractmethod
    def _vector(
        self, k: Function, pieces: Pointer, in_x: Int, weights: Pointer, pass_size: Int,
        slots: list[Pointer], arrays: Pointer, channel: Int,
    ) -> None: ...  # fmt: skip

    def _cell(self, piece: Pointer, cell: int, in_x: Int) -> Pointer:
        return piece[1 + cell].pointer(self.dtypes.x) + in_x

    def _load(self, cells: Pointer) -> Vec:
        return cells.load(self.tile.lanes).astype(self.tile.dtype)

    def _read_piece(
        self, in_x: Int, weights: Pointer, length: int, cursor: Carry
    ) -> tuple[Callable[[int], Vec], Pointer]:
        """The loader of the next piece's cells, and its weights."""
        piece, cursor[0] = cursor[0], cursor[0] + (self.tile.height + length)
        return lambda i: self._load(self._cell(piece, i, in_x)), weights + piece[0]

    def _rotated(self, vectors: Sequence[Vec]) -> list[Vec]:
        width = self.group_width
        picks = [lane - lane % width + (lane + 1) % width for lane in range(self.tile.lanes)]
        return [vector.shuffle(picks) for vector in vectors]


@attrs.frozen(cache_hash=True)
class Tiles(_AcrossChannels):
    afterwards: Afterwards | None

    def _vector(
        self, k: Function, pieces: Pointer, in_x: Int, weights: Pointer, pass_size: Int,
        slots: list[Pointer], arrays: Pointer, channel: Int,
    ) -> None:  # fmt: skip
        tile, sums = self.tile, self.tile.zeros(k, self.tile.totals)
        with k.loop(self.group_width, carry=sums) as turn:

            def read_piece(
                length: int, cursor: Carry
            ) -> tuple[Callable[[int], Vec], Callable[[int], Vec]]:
                cells, taps = self._read_piece(in_x, weights + turn * pass_size, length, cursor)

                def weight(slot: int) -> Vec:
                    # A lower row meets these cells with the filter's row before.
                    tap, row = divmod(slot, tile.outputs)
                    return (taps + (tap - row * length) * tile.lanes).load(tile.lanes)

                return cells, weight

            tile.accumulate(k, sums, pieces, [pieces + LIST_HEAD], read_piece)
            sums[:] = self._rotated(sums)
        if self.afterwards:
            sums = [
                self.afterwards.apply(arrays, *pair, channel)
                for pair in zip(sums, slots, strict=True)
            ]
        # Upper rows go last, as a lower row that does not exist is aimed at theirs.
        for slot, total in zip(slots[::-1], sums[::-1], strict=True):
            slot.store(total.canonical())


@attrs.frozen(cache_hash=True)
class GradientTiles(_AcrossChannels):
    """Here `weights` are the totals of their gradients, and y is dy."""

    def _vector(
        self, k: Function, pieces: Pointer, in_x: Int, weights: Pointer, pass_size: Int,
        slots: list[Pointer], arrays: Pointer, channel: Int,
    ) -> None:  # fmt: skip
        tile, gradients = self.tile, list(map(self._load, slots))
        with k.loop(self.group_width, carry=gradients) as turn:
            cursor = [pieces + LIST_HEAD]
            for kind, length in enumerate(tile.lengths):
                with k.loop(pieces[kind], carry=cursor):
                    cells, total = self._read_piece(
                        in_x, weights + turn * pass_size, length, cursor
                    )
                    for share in tile.differentiate(length, cells, gradients):
                        total.store(total.load(tile.lanes) + share)
                        total += tile.lanes
            gradients[:] = self._rotated(gradients)


def _are_inside(axis: Span, start: Int, stop: Int) -> Bool:
    """Whether the windows of a range of positions meet no padding."""
    last_cell = (stop - 1) * axis.stride + (axis.taps - 1) * axis.dilation - axis.before
    return (start * axis.stride >= axis.before) & (last_cell < axis.extent)


@attrs.frozen(cache_hash=True)
class _Task(Routine):
    locate: Locate
    tiles: tuple[_AcrossChannels, ...]
    clear: Clear

    may_overlap: ClassVar[bool] = False

    def _visit(
        self, k: Function, tables: Pointer, scratch: Pointer, box: Box, vectors: Box,
        x: Pointer, weights: Pointer, y: Pointer, arrays: Index = 0,
        after_tile: Callable[[], None] = lambda: None,
    ) -> None:  # fmt: skip
        """Run the tiles that cover a box."""
        p = k.read(Parameters, tables[PARAMETERS].pointer())
        axes = [k.read(Span, tables[X].pointer(), axis) for axis in range(self.locate.rank)]
        steps = [axis.y_step for axis in axes]
        last = axes[-1]
        x_step = k.int(last.x_step * last.stride)
        pointers = scratch.at_byte(p.pointers_at)
        (first,), (count,) = vectors
        is_paired, counts = self.tiles[0].tile.outputs == 2, list(box.counts[:-1])
        if is_paired:
            counts[-1] = counts[-1].ceil_div(2)
        with k.loops(counts) as index:
            row_steps: tuple[Index, Index] = 0, 0
            if is_paired:
                index[-1] *= 2
                row_steps = axes[-2].x_step, (index[-1] + 1 < box.counts[-2]).to_int() * steps[-2]
            row = [origin + i for origin, i in zip(box.origins, index, strict=False)]
            start, stop = box.origins[-1], box.origins[-1] + box.counts[-1]
            for routine in self.tiles:
                height = routine.tile.height
                end = stop - (stop - start) % height
                if self.may_overlap and routine is self.tiles[0]:
                    # Computing a few pixels twice beats two or more short tiles.
                    end = ((end > start) & (stop - end > height // 4)).select(stop, end)
                listed = [start]
                with k.loop(end, start=start, step=height, carry=listed) as next_column:
                    column = next_column.min(stop - height)
                    # Tiles that meet no padding read the same pixels, shifted, and share a list.
                    is_shifted = (column > start) & _are_inside(last, listed[0], column + height)
                    with k.when(~is_shifted, carry=listed):
                        k.call(self.locate, tables, scratch, x, k.table([*row, column]), height)
                        listed[0] = column
                    pixel = y.of(routine.dtypes.y) + dot([*row, column], steps)
                    shift = (column - listed[0]) * x_step
                    across = tables[PARAMETERS], pointers, shift, first, count, weights
                    k.call(routine, *across, pixel, x_step, steps[-1], *row_steps, arrays)
                    after_tile()
                start = end

    def _start(
        self, k: Function, tables: Pointer, scratch: Pointer
    ) -> tuple[Parameters[Int], np.dtype]:
        p = k.read(Parameters, tables[PARAMETERS].pointer())
        dtype = self.tiles[0].tile.dtype
        self.clear.call(k, scratch.at_byte(p.zeros_at, dtype), p.channels)
        return p, dtype


@attrs.frozen(cache_hash=True)
class DepthwiseTask(_Task):
    may_overlap = True

    def emit(
        self, k: Function, tables: Pointer, task: Int, scratch: Pointer,
        x: Pointer, packed: Pointer, y: Pointer, arrays: Int,
    ) -> None:  # fmt: skip
        (p, dtype), rank = self._start(k, tables, scratch), self.locate.rank
        box, vectors = Box.locate(tables[BOXES], rank + 1, task).split(rank)
        weights = packed.of(dtype) + vectors.origins[0] * p.vector_size
        self._visit(k, tables, scratch, box, vectors, x, weights, y, arrays)


@attrs.frozen(cache_hash=True)
class GradientTask(_Task):
    clear_part: Clear

    def emit(
        self, k: Function, tables: Pointer, task: Int, scratch: Pointer,
        x: Pointer, dy: Pointer, parts: Pointer,
    ) -> None:  # fmt: skip
        p, dtype = self._start(k, tables, scratch)
        lanes = self.tiles[0].tile.lanes
        share = partials.Share(k, tables[BOXES], task, channel_axes=1)
        (first,), (vectors,) = share.channels
        size = vectors * p.vector_size
        part = share.part_of(parts.of(self.clear_part.dtype)) + first * p.vector_size
        totals, pending = scratch.at_byte(p.totals_at, dtype), k.table([0])
        self.clear_part.call(k, part, size)
        self.clear.call(k, totals, size)

        def drain() -> None:
            with k.loop(size, step=lanes) as at:
                (part + at).store(
                    (part + at).load(lanes) + (totals + at).load(lanes).astype(part.dtype)
                )
                (totals + at).store(k.zeros(lanes, dtype))
            pending[0] = 0

        def count_tile() -> None:
            pending[0] += 1
            with k.when(pending[0] >= sliding.TILES_PER_DRAIN):
                drain()

        with share.boxes(self.locate.rank) as (box, _):
            self._visit(
                k, tables, scratch, box, share.channels, x, totals, dy, after_tile=count_tile
            )
        drain()
