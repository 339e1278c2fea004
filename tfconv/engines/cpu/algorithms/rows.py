"""The direct algorithm with vectors along the rows, for few channels in a group."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from tfconv.engines.correlation import Correlation
from tfconv.engines.cpu.algorithms import partials
from tfconv.engines.cpu.algorithms.base import Algorithm, Boxes, FilterGradient, Forward, Stages
from tfconv.engines.cpu.algorithms.rows_kernels import (
    TILE_FIELDS,
    GradientSweep,
    GradientTask,
    Parameters,
    RowsTask,
    Sweep,
)
from tfconv.engines.cpu.blocking import Cost
from tfconv.engines.cpu.boxes import grid, outer_sum, round_up
from tfconv.engines.cpu.job import Arena, Stage, Table
from tfconv.engines.cpu.machine import CACHE_LINE, Machine
from tfconv.engines.cpu.packing import Filter, Packing, Repeat, Runs, moves
from tfconv.engines.cpu.patch import Patch, Spread, Transfer
from tfconv.engines.cpu.pool import Operand
from tfconv.engines.cpu.routines import sliding
from tfconv.engines.cpu.routines.copy import Clear
from tfconv.engines.cpu.routines.sliding import Pieces, Tile
from tfconv.engines.cpu.summation import widest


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
                is_short = line < 4 * height
                if is_short:
                    height = -(-line // -(-line // height))
                tile = Tile(c.compute, self.lanes, height, outputs, tuple(pieces.counts), totals)
                yield (
                    pieces,
                    [
                        tile._replace(height=h)
                        for h in sliding.heights(height, is_short * line % height)
                    ],
                )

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
        has_whole_rows = self.box[-2] >= min(c.positions[-1], 4096)
        if c.groups * c.inputs * c.outputs > 1 or c.taps >= 100 or not has_whole_rows:
            return 0
        return tile.height * self.lanes * c.dtypes.x.itemsize // CACHE_LINE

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
            Parameters(
                inputs=c.inputs,
                outputs=c.outputs,
                blocks=packing.blocks,
                block_size=packing.block_size,
                program=Table.of_array(np.concatenate([[len(o) for o in offsets], *offsets])),
                x_at=scratch.take(self.x.size, self.itemsize),
                y_at=scratch.take(self.y.size, self.itemsize),
                tiles_at=scratch.take(TILE_FIELDS * self.y.channel_pitch // self.lanes),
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
        tiles = tuple(Sweep(tile, self.streamed_lines(tile)) for tile in self.tiles)
        routine = RowsTask(
            Transfer.gather(c), self.pieces.axis, tiles, Transfer.scatter(c, c.compute)
        )
        return Stage(routine, tables, (x, packed, y), tasks, self.work, self.scratch.size)


class RowsGradient(_Rows, FilterGradient):
    @property
    def cycles(self) -> float:
        """Groups of several channels take longer than their boxes' cost, by this measured fit."""
        c = self.correlation
        has_wide_groups = c.groups > 1 and c.inputs > 1
        return super().cycles * (1 + has_wide_groups * (c.inputs / 30 + 6 / c.positions[-1]))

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
        wide = widest(self.correlation.compute)
        split = partials.Split.of(self, exact, self.packing.size, wide)
        tables = Table.of([self.parameters, split.table, self.x.of_x(exact), self.y.of_y(exact)])
        tiles = tuple(
            GradientSweep(tile._replace(totals=None), self.streamed_lines(tile))
            for tile in self.tiles
        )
        routine = GradientTask(
            Transfer.gather(self.correlation),
            self.pieces.axis,
            tiles,
            Clear(self.correlation.compute),
            Clear(wide),
        )
        stage = Stage(
            routine, tables, (x, dy, workspace), split.tasks, self.work, self.scratch.size
        )
        return split.unpacked(stage, self.packing, wide, workspace, dw)
