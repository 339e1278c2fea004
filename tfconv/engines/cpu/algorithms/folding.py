"""An input gradient with few channels, as a matrix product that is then folded into place.

Each pixel of dy is multiplied by the whole filter at once, which gives a window of dx. So vectors
run along all the taps and channels together, and one pass over dy serves every stride phase.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple

import attrs
import numpy as np

from tfconv.engines.correlation import Correlation
from tfconv.engines.cpu.algorithms.base import BOXES, PARAMETERS, Forward, X, Y
from tfconv.engines.cpu.blocking import Cost
from tfconv.engines.cpu.boxes import Box, cells_inside, grid, list_offsets, outer_sum
from tfconv.engines.cpu.codegen import Function, Int, N, Pointer, Routine
from tfconv.engines.cpu.codegen.function import dot
from tfconv.engines.cpu.job import Arena, Stage, Table
from tfconv.engines.cpu.machine import Machine
from tfconv.engines.cpu.packing import Filter, Panels
from tfconv.engines.cpu.patch import Layout, Patch, Spread, Transfer
from tfconv.engines.cpu.pool import Operand
from tfconv.engines.cpu.routines.copy import Clear
from tfconv.engines.cpu.routines.product import Factors, Product, prefetch_streams, product_for
from tfconv.engines.cpu.summation import BUDGET

_BLOCK = 96
_MOST_CHANNELS = 12
_MOST_SPANNED_CELLS = 1024  # by a window, as the patch has a margin of one on every side


def applies(c: Correlation) -> bool:
    """`c` is from `correlation.transposed`."""
    overlaps = math.prod([-(-a.taps * math.gcd(a.stride, a.dilation) // a.stride) for a in c.axes])
    spanned = math.prod([(a.taps - 1) * a.dilation + 1 for a in c.axes]) * c.outputs
    return (
        c.groups == c.axes[-1].dilation == 1
        and c.dtypes.x == c.compute
        and c.taps > 1
        and c.outputs <= _MOST_CHANNELS
        and spanned <= _MOST_SPANNED_CELLS
        and min(c.inputs, _BLOCK) + c.inputs // _BLOCK + overlaps <= BUDGET
    )


class _Parameters(NamedTuple, Generic[N]):
    inputs: N
    outputs: N
    columns: N
    panel_size: N
    runs: N  # where in the patch each of a window's rows lies
    run_count: N
    patch_at: N
    patch_size: N
    windows_at: N
    rows_at: N


class _Axis(NamedTuple, Generic[N]):
    extent: N
    stride: N
    before: N
    margin: N
    x_step: N


class Folding(Forward):
    name = "product and fold"

    def __init__(self, correlation: Correlation, machine: Machine) -> None:
        super().__init__(correlation, machine)
        c = correlation
        self.columns = c.taps * c.outputs
        self.margins = [(axis.taps - 1) * axis.dilation for axis in c.axes]
        self.product = product_for(machine, c.compute, c.compute, self.columns)
        run = c.axes[-1].taps * c.outputs
        self.fold = _Fold(c.compute, machine.lanes(c.compute, run), run)
        self.extents = (*c.positions, 1, c.outputs)
        self.granules = (*[1] * self.rank, 1, c.outputs)

    def _pixels(self, box: Sequence[int]) -> list[int]:
        """The most of dy that a box meets, along each axis."""
        return [
            min(-(-(count + margin) // axis.stride), axis.extent)
            for count, margin, axis in zip(box, self.margins, self.correlation.axes, strict=False)
        ]

    def _with_margins(self, box: Sequence[int]) -> list[int]:
        return [count + 2 * margin for count, margin in zip(box, self.margins, strict=False)]

    def cost(self, box: Sequence[int]) -> Cost:
        c, (*rows, pixels) = self.correlation, self._pixels(box)
        runs = self.columns // self.fold.run
        product = self.product.cycles(pixels, c.inputs, self.columns, _BLOCK)
        fold = runs * (30 + 2 * pixels * self.fold.vectors)
        per_row = 100 + product + fold + pixels * c.inputs * self.itemsize / 20
        scatter, _ = self.y_cycles(box, c.outputs, planar=c.outputs == 1)
        patch_bytes = math.prod(self._with_margins(box)) * c.outputs * self.itemsize
        cycles = math.prod(rows) * per_row + patch_bytes / 16 + scatter
        return Cost.of(self.machine, cycles, patch_bytes + pixels * self.columns * self.itemsize)

    def lay_out(self) -> None:
        c, slack = self.correlation, self.fold.lanes
        # The filter is dense, so this sees it as a matrix of dy's channels by a window's cells.
        matrix = Filter(
            c.dtypes.w, c.compute, (1,), (0,), 1, c.inputs, self.columns, 0, 1, c.inputs
        )
        self.packing = packing = Panels(matrix, self.product.width, 1)
        self.patch = Patch(
            [Spread()] * self.rank, self._with_margins(self.box), c.outputs, c.compute
        )
        runs = outer_sum(
            np.arange(axis.taps) * axis.dilation * pitch
            for axis, pitch in zip(c.axes[:-1], self.patch.pitches, strict=False)
        )
        pixels = self._pixels(self.box)[-1]
        self.scratch = scratch = Arena()
        self.parameters = Table.of(
            _Parameters(
                inputs=c.inputs,
                outputs=c.outputs,
                columns=self.columns,
                panel_size=packing.panel_size,
                runs=Table.of_array(runs),
                run_count=len(runs),
                patch_at=scratch.take(self.patch.size + slack, self.itemsize),
                patch_size=self.patch.size + slack,
                windows_at=scratch.take(pixels * self.columns + slack, self.itemsize),
                rows_at=scratch.take(2 * pixels),
            )
        )
        self.routine = _FoldingTask(
            Clear(c.compute), self.product, self.fold, Transfer.scatter(c, c.compute)
        )

    def stage(self, exact: Correlation, x: Operand, packed: Operand, y: Operand) -> Stage:
        boxes, tasks = grid(self.extents_for(exact), self.box)
        terms = Table.of_array(np.arange(exact.inputs) * exact.x_channel_step)
        axes = (
            _Axis(axis.extent, axis.stride, axis.before, margin, axis.x_step)
            for axis, margin in zip(exact.axes, self.margins, strict=True)
        )
        of_x = Table.of([terms], *axes)
        tables = Table.of([self.parameters, boxes, of_x, self.patch.of_y(exact)])
        return Stage(self.routine, tables, (x, packed, y), tasks, self.work, self.scratch.size)


@attrs.frozen(cache_hash=True)
class _Fold(Routine):
    """Adds a run of cells from each window of a row into the patch."""

    dtype: np.dtype
    lanes: int
    run: int

    @property
    def vectors(self) -> int:
        return -(-self.run // self.lanes)

    def emit(
        self, k: Function, windows: Pointer, window_step: Int, patch: Pointer, patch_step: Int,
        first: Int, count: Int,
    ) -> None:  # fmt: skip
        lanes, zeros = self.lanes, k.zeros(self.lanes, self.dtype)
        # A load that straddles a recent store stalls, so overlapping windows take turns. The turns
        # follow a pixel's place in dy, which keeps the order of a sum the same in any box.
        turns = k.int(self.vectors * lanes).ceil_div(patch_step)
        with k.loop(turns) as turn:
            start = (turn + turns - first % turns) % turns
            with k.loop(count, start=start, step=turns) as pixel:
                source = windows.of(self.dtype) + pixel * window_step
                target = patch.of(self.dtype) + pixel * patch_step
                for cell in range(0, self.run, lanes):
                    in_run = k.vector(range(cell, cell + lanes), self.dtype) < self.run
                    cells = in_run.select((source + cell).load(lanes), zeros)
                    (target + cell).store((target + cell).load(lanes) + cells)


@attrs.frozen(cache_hash=True)
class _FoldingTask(Routine):
    clear: Clear
    product: Product
    fold: _Fold
    scatter: Transfer

    hot = False

    def emit(
        self, k: Function, tables: Pointer, task: Int, scratch: Pointer,
        x: Pointer, packed: Pointer, y: Pointer,
    ) -> None:  # fmt: skip
        rank, dtype, of_x = self.scatter.rank, self.fold.dtype, tables[X].pointer()
        p = k.read(_Parameters, tables[PARAMETERS].pointer())
        axes = [k.read(_Axis, of_x + 1, axis) for axis in range(rank)]
        box, _ = Box.locate(tables[BOXES], rank + 2, task).split(rank)
        layout = Layout(k, tables[Y], rank)
        rows = scratch.at_byte(p.rows_at)
        patch, windows = (scratch.at_byte(at, dtype) for at in (p.patch_at, p.windows_at))
        self.clear.call(k, patch, p.patch_size)

        # The pixels of dy whose windows reach into the box, and where the first one's starts.
        met, corner = Box([], []), patch
        for origin, count, axis, pitch in zip(*box, axes, layout.pitches, strict=True):
            start = axis.margin - axis.before - origin
            low, high = cells_inside(k, start, axis.stride, count + axis.margin, axis.extent)
            met.origins.append(low)
            met.counts.append(high - low)
            corner += (start + low * axis.stride) * pitch
        x_steps, pixels = [axis.x_step for axis in axes], met.counts[-1]
        paces = [axis.stride * pitch for axis, pitch in zip(axes, layout.pitches, strict=True)]
        list_offsets(k, rows, [pixels], (0, x_steps[-1:]), (0, [p.columns]))

        with k.when(pixels > 0), k.loops(met.counts[:-1]) as index:
            row = x.of(dtype) + (dot(met.origins, x_steps) + dot(index, x_steps[:-1]))
            factors = Factors(
                row, rows, pixels, of_x[0].pointer(), p.inputs,
                packed.of(dtype), self.product.width, windows, accumulate=0, block=_BLOCK,
                streams=prefetch_streams(k, (row + x_steps[-2], pixels * x_steps[-1])),
            )  # fmt: skip
            self.product.call(k, factors, p.columns, p.panel_size)
            with k.loop(p.run_count) as run:
                source = windows + run * self.fold.run
                target = corner + (dot(index, paces[:-1]) + p.runs.pointer()[run])
                k.call(self.fold, source, p.columns, target, paces[-1], met.origins[-1], pixels)
        interior = patch + dot([axis.margin for axis in axes], layout.pitches)
        self.scatter.call(k, layout, box, y, interior, k.int(0), p.outputs)
