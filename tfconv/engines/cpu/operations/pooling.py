"""Max pooling and its gradient, with vectors across the channels."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from tfconv.engines import correlation
from tfconv.engines.correlation import Correlation, Span
from tfconv.engines.cpu.boxes import Box, cells_inside, grid
from tfconv.engines.cpu.codegen import Function, Int, Pointer, Routine, Vec
from tfconv.engines.cpu.codegen.function import Carry, dot
from tfconv.engines.cpu.job import Stage, Table
from tfconv.engines.cpu.machine import Machine
from tfconv.engines.cpu.operations import moves, strided
from tfconv.engines.cpu.pool import array
from tfconv.engines.cpu.routines import functions
from tfconv.engines.cpu.work import Work
from tfconv.ops.geometry import Geometry


def _channels_last(geometry: Geometry, dtype: np.dtype) -> Correlation:
    """Channels that come first are just more samples."""
    if geometry.channels_first:
        batch = geometry.batch * geometry.groups
        geometry = attrs.evolve(geometry, batch=batch, groups=1, channels_first=False)
    return correlation.unsimplified(geometry, correlation.Dtypes.all(dtype))


def _stage(routine: _Pool, c: Correlation, box: Sequence[int], arrays: int) -> Stage:
    boxes, tasks = grid((*c.positions, c.groups), box)
    cycles = math.prod(c.positions) * c.taps * (c.groups / 4 + 4)
    operands = tuple(map(array, range(arrays)))
    return Stage(routine, Table.of([boxes], *c.axes), operands, tasks, cycles)


def _widths(c: Correlation, machine: Machine) -> tuple[int, ...]:
    """Vectors of several registers spread the cost of walking a window."""
    lanes, widths, left = machine.lanes(c.compute), [], c.groups
    for width in (4 * lanes, lanes, 1):
        widths += [width] * (left >= width)
        left %= width
    return tuple(widths)


def max_pool(geometry: Geometry, dtype: np.dtype, machine: Machine) -> Work:
    c = _channels_last(geometry, dtype)
    extents = (*c.positions, c.groups)
    box = [*strided.contiguous_box(extents, range(len(extents))[::-1])[:-1], c.groups]
    return Work(
        "generated", [_stage(_Maxima(len(c.axes), dtype, _widths(c, machine)), c, box, 2)], 1
    )


def max_pool_gradient(geometry: Geometry, dtype: np.dtype, machine: Machine) -> Work:
    """Windows may overlap, so a task takes whole samples, of some of the channels."""
    c = _channels_last(geometry, dtype)
    widths = _widths(c, machine)
    samples = max((1 << 14) // (math.prod(c.positions[1:]) * c.groups), 1)
    box = (samples, *c.positions[1:], c.groups if c.positions[0] >= 8 else max(widths[0], 16))
    clear = moves.zeros(2, math.prod(geometry.input_shape) * dtype.itemsize)
    return Work("generated", [clear, _stage(_Routes(len(c.axes), dtype, widths), c, box, 3)], 2)


@attrs.frozen(cache_hash=True)
class _Pool(Routine):
    rank: int
    dtype: np.dtype
    widths: tuple[int, ...]

    def _windows(self, k: Function, table: Pointer, task: Int) -> Iterator[_Window]:
        """Loop over a task's outputs, once for each width of vector."""
        axes = [k.read(Span, table + 1, axis) for axis in range(self.rank)]
        box, ((first,), (channels,)) = Box.locate(table[0], self.rank + 1, task).split(self.rank)
        with contextlib.ExitStack() as nest:
            x_at, y_at, counts = first, first, []
            for origin, count, axis in zip(*box, axes, strict=True):
                position = origin + nest.enter_context(k.loop(count))
                start = position * axis.stride - axis.before
                low, high = cells_inside(
                    k, start, *map(k.int, (axis.dilation, axis.extent, axis.taps))
                )
                x_at += (start + low * axis.dilation) * axis.x_step
                y_at += position * axis.y_step
                counts.append(high - low)
            steps = [k.int(axis.dilation * axis.x_step) for axis in axes]
            for lanes, channel in k.vectors(channels, self.widths):
                yield _Window(k, lanes, x_at + channel, y_at + channel, counts, steps)


@attrs.frozen
class _Window:
    k: Function
    lanes: int
    x_at: Int
    y_at: Int
    counts: list[Int]
    steps: list[Int]

    @contextlib.contextmanager
    def cells(self, carry: Carry) -> Iterator[Int]:
        """Loop over the offsets of the cells that are not padding. The first axis has one tap."""
        with self.k.loops(self.counts[1:], carry=carry) as index:
            yield self.x_at + dot(index, self.steps[1:])

    def maximum(self, x: Pointer) -> Vec:
        largest = [self.k.vector([-math.inf] * self.lanes, x.loaded_dtype)]
        with self.cells(largest) as cell:
            largest[0] = functions.maximum(largest[0], (x + cell).load(self.lanes))
        return largest[0]


@attrs.frozen(cache_hash=True)
class _Maxima(_Pool):
    def emit(
        self, k: Function, table: Pointer, task: Int, _: Pointer, x: Pointer, y: Pointer
    ) -> None:
        for window in self._windows(k, table, task):
            (y.of(self.dtype) + window.y_at).store(window.maximum(x.of(self.dtype)))


@attrs.frozen(cache_hash=True)
class _Routes(_Pool):
    """Adds each cell of dy to the first cell of its window that holds the maximum."""

    def emit(
        self,
        k: Function,
        table: Pointer,
        task: Int,
        _: Pointer,
        x: Pointer,
        dy: Pointer,
        dx: Pointer,
    ) -> None:
        x, dy, dx = x.of(self.dtype), dy.of(self.dtype), dx.of(self.dtype)
        for window in self._windows(k, table, task):
            largest, unspent = window.maximum(x), [(dy + window.y_at).load(window.lanes)]
            with window.cells(unspent) as cell:
                value, nothing = (x + cell).load(window.lanes), largest.filled(0)
                wins = value.equals(largest) | value.is_nan()
                (dx + cell).store((dx + cell).load(window.lanes) + wins.select(unspent[0], nothing))
                unspent[0] = wins.select(nothing, unspent[0])
