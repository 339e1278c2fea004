"""The direct algorithm with vectors across the groups, for channels-last depthwise layers.

These are bound by memory, so there is no patch: a tile reads x in place, through a table of
pointers in which padding points to zeros.

A vector also holds several narrow groups with as many outputs as inputs. Lane by lane, one pass
then pairs each input with one output of its group; the outputs rotate within their groups, and
after as many passes as a group has channels, every pair has met and each output is home again.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from tfconv.engines.correlation import Correlation
from tfconv.engines.cpu.algorithms import partials
from tfconv.engines.cpu.algorithms.base import Algorithm, Boxes, FilterGradient, Forward, Stages
from tfconv.engines.cpu.algorithms.depthwise_kernels import (
    LIST_HEAD,
    PREFETCH_PIXELS,
    DepthwiseTask,
    GradientTask,
    GradientTiles,
    Locate,
    Parameters,
    Piece,
    Tiles,
)
from tfconv.engines.cpu.blocking import Cost
from tfconv.engines.cpu.boxes import grid
from tfconv.engines.cpu.job import Arena, Stage, Table
from tfconv.engines.cpu.machine import CACHE_LINE, Machine
from tfconv.engines.cpu.packing import Filter, Packing, Repeat, moves
from tfconv.engines.cpu.pool import Operand
from tfconv.engines.cpu.routines import sliding
from tfconv.engines.cpu.routines.copy import Clear
from tfconv.engines.cpu.routines.expression import Afterwards
from tfconv.engines.cpu.routines.sliding import Pieces, Tile
from tfconv.engines.cpu.summation import widest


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


class _Depthwise(Algorithm):
    name = "depthwise"
    odd_load_cycles = 2.5  # a vector that fills no register is moved in pieces

    def __init__(self, correlation: Correlation, machine: Machine) -> None:
        super().__init__(correlation, machine)
        c = correlation
        self.channels = c.groups * c.inputs
        self.pieces = Pieces.along(c.axes, self.rank - 1, 1, machine.registers // 2 - 1)
        longest, most_lanes = max(self.pieces.counts), machine.lanes(c.compute)
        self.rows = self._count_rows()
        # A taller tile reloads fewer cells, which matters for long pieces.
        is_roomy = self.rows == 1 and sliding.tallest(machine.registers, longest, 1) >= 14
        height = min((8, 7, 12, 14) if is_roomy and longest > 3 else (8, 7), key=self._loads_in_row)
        if longest <= 3 and machine.vector_bytes < CACHE_LINE and self.channels >= 4 * most_lanes:
            most_lanes, height = 2 * most_lanes, 4  # short pieces leave registers for whole lines
        elif longest == 1:
            height = 4  # no cell is reused, and fewer streams collide less in the cache
        lanes = max(min(most_lanes, 1 << self.channels.bit_length() - 1) // c.inputs, 1) * c.inputs
        self.registers = -(-lanes // machine.lanes(c.compute))  # in each vector
        totals = sliding.totals_for_terms(c.terms, c.compute)
        tile = Tile(c.compute, lanes, height, 1, tuple(self.pieces.counts), totals)
        self.tiles = [tile._replace(height=h) for h in sliding.heights(height)]
        self.extents = (*c.positions, -(-self.channels // lanes))
        outer = [self.rows if axis == self.rank - 2 else 1 for axis in range(self.rank - 1)]
        self.granules = (*outer, height, max(64 // lanes, 1))

    def _count_rows(self) -> int:
        """Of the outputs in a tile."""
        return 1

    def _loads_in_row(self, height: int) -> int:
        heights, longest = sliding.heights(height), max(self.pieces.counts)
        counts = sliding.cover(self.correlation.axes[-1].positions, heights)
        return sum(count * (h + 2 * longest) for count, h in zip(counts, heights, strict=True))

    def _pointers(self, height: int) -> int:
        return sum((height + length) * count for length, count in self.pieces.counts.items())

    def cost(self, box: Sequence[int]) -> Cost:
        c = self.correlation
        *counts, width, vectors = box
        lanes = self.tiles[0].lanes
        load = 0.9 if lanes & lanes - 1 == 0 else self.odd_load_cycles
        heights = [tile.height for tile in self.tiles]
        row = 0.0
        for tile, count in zip(self.tiles, sliding.cover(width, heights), strict=True):
            one_pass = tile.cycles(self.pieces, load, self.registers) + 4
            locating = 60 + 0.8 * self._pointers(tile.height)
            row += count * (vectors * (c.inputs * one_pass + 2 * tile.height) + locating)
        cells = [
            n * a.stride + (a.taps - 1) * a.dilation for n, a in zip(box, c.axes, strict=False)
        ]
        pixel_bytes = vectors * lanes * c.dtypes.x.itemsize
        fetch = math.prod(cells) * (pixel_bytes + 64 * (vectors < self.extents[-1])) / 40
        if width < c.positions[-1]:  # the first tiles of a row were not prefetched
            fetch += math.prod(counts) * PREFETCH_PIXELS * pixel_bytes / 8
        # What a window's rows, or its planes, cover should stay in cache until the next needs it.
        spans = (a.taps * math.prod(cells[n:]) for n, a in enumerate(c.axes[:-1], 1) if a.taps > 1)
        window = next(spans, cells[-1]) * pixel_bytes
        return Cost.of(
            self.machine, math.prod(counts) * row + fetch, window + c.terms * pixel_bytes
        )

    def _pieces(self) -> Iterator[tuple[int, ...]]:
        """Each Piece, followed by its first tap's displacement along each axis."""
        dilations = [axis.dilation for axis in self.correlation.axes]
        displacements, weights_at = np.argwhere(np.ones(self.pieces.taps)) * dilations, 0
        for kind, members in enumerate(self.pieces.members()):
            for taps in members:
                yield *Piece(kind, len(taps), weights_at), *displacements[taps[0]]
                weights_at += len(taps) * self.tiles[0].lanes

    def lay_out(self) -> None:
        c, tile = self.correlation, self.tiles[0]
        packing = _Vectors(Filter.of(c), self.pieces, tile.lanes)
        self.packing: Packing = packing
        self.vector_size = packing.vector_size
        pieces = list(self._pieces())
        self.scratch = scratch = Arena()
        self.parameters = Table.of(
            Parameters(
                channels=self.channels,
                vector_size=packing.vector_size,
                pass_size=c.taps * tile.lanes,
                pieces=Table.of(*pieces),
                piece_count=len(pieces),
                zeros_at=scratch.take(self.channels, c.compute.itemsize),
                pointers_at=scratch.take(LIST_HEAD + self.rows * self._pointers(tile.height) + 4),
                totals_at=scratch.size,
            )
        )


class Depthwise(_Depthwise, Forward):
    def _count_rows(self) -> int:
        """Two rows read nearly the same rows of x, so they share a tile if the registers allow."""
        axes = self.correlation.axes
        is_dense = all(a.taps > 1 and a.stride == a.dilation == 1 for a in axes[-2:])
        fits = sliding.tallest(self.machine.registers, axes[-1].taps, 2) >= 8
        return 2 if self.rank > 1 and is_dense and fits else 1

    def _pieces(self) -> Iterator[tuple[int, ...]]:
        if self.rows == 1:
            yield from super()._pieces()
            return
        # A row of x serves the upper row of a pair, both, or the lower. Those are the kinds.
        *outer, down, across = self.correlation.axes
        for kind, rows in enumerate(([0], range(1, down.taps), [down.taps])):
            for plane, taps in enumerate(np.ndindex(*(axis.taps for axis in outer))):
                corner = [tap * axis.dilation for tap, axis in zip(taps, outer, strict=True)]
                for row in rows:
                    weights_at = (plane * down.taps + row) * across.taps * self.tiles[0].lanes
                    yield *Piece(kind, across.taps, weights_at), *corner, row, 0

    def absorb(self, stage: Stage, afterwards: Afterwards) -> Stage:
        return stage._replace(routine=self._routine(afterwards))

    def _routine(self, afterwards: Afterwards | None) -> DepthwiseTask:
        c = self.correlation
        shapes = self.tiles
        if self.rows == 2:
            served = range(1), range(2), range(1, 2)
            shapes = [t._replace(outputs=2, lengths=t.lengths * 3, served=served) for t in shapes]
        tiles = tuple(Tiles(tile, c.dtypes, c.inputs, afterwards) for tile in shapes)
        return DepthwiseTask(Locate(self.rank, c.dtypes.x), tiles, Clear(c.compute))

    def boxes_of_y(self, exact: Correlation) -> Boxes | None:
        channels = self.box[-1] * self.tiles[0].lanes
        if channels < self.channels and self.channels % self.tiles[0].lanes:
            return None
        return self._channel_runs(exact, self.box[:-1], channels)

    def stage(self, exact: Correlation, x: Operand, packed: Operand, y: Operand) -> Stage:
        boxes, tasks = grid(self.extents_for(exact), self.box)
        tables = Table.of([self.parameters, boxes, Table.of(*exact.axes)])
        routine = self._routine(None)
        return Stage(routine, tables, (x, packed, y), tasks, self.work, self.scratch.size)


class DepthwiseGradient(_Depthwise, FilterGradient):
    odd_load_cycles = 8.0  # and a load cannot be served from the pieces of a recent store

    def lay_out(self) -> None:
        super().lay_out()
        self.scratch.take(self.box[-1] * self.vector_size, self.correlation.compute.itemsize)

    def stages(
        self, exact: Correlation, x: Operand, dy: Operand, dw: Operand, workspace: Operand
    ) -> Stages:
        c, wide = self.correlation, widest(self.correlation.compute)
        split = partials.Split.of(self, exact, self.packing.size, wide)
        tables = Table.of([self.parameters, split.table, Table.of(*exact.axes)])
        tiles = tuple(
            GradientTiles(t._replace(totals=None), c.dtypes, c.inputs) for t in self.tiles
        )
        routine = GradientTask(Locate(self.rank, c.dtypes.x), tiles, Clear(c.compute), Clear(wide))
        stage = Stage(
            routine, tables, (x, dy, workspace), split.tasks, self.work, self.scratch.size
        )
        return split.unpacked(stage, self.packing, wide, workspace, dw)
