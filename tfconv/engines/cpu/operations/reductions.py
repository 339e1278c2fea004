"""Sums, maxima and minima along axes. Sums are kept in float64, in an order fixed by the shape."""

from __future__ import annotations

import abc
import itertools
import math
from collections.abc import Collection, Sequence
from typing import Generic, NamedTuple

import attrs
import numpy as np

from tfconv.engines.cpu.boxes import Box, grid, round_up
from tfconv.engines.cpu.codegen import Function, Int, N, Pointer, Routine, Vec
from tfconv.engines.cpu.correlation import DOUBLE
from tfconv.engines.cpu.job import Arena, Stage, Table
from tfconv.engines.cpu.pool import WORKSPACE, Operand, array
from tfconv.engines.cpu.routines import functions
from tfconv.engines.cpu.work import Work

_COMBINE = {"sum": Vec.__add__, "max": functions.maximum, "min": functions.minimum}
_IDENTITY = {"sum": 0.0, "max": -math.inf, "min": math.inf}
_CELLS_PER_TASK = 1 << 15
_MOST_COLUMNS = 1024  # their totals stay in the level-1 cache
_FEWEST_TASKS = 16
_ROWS_AT_ONCE = 4


def reduce(
    function: str, shape: Sequence[int], axes: Collection[int], dtype: np.dtype, operands: int = 1
) -> Work:
    """Of the first operand. Each run of adjacent axes takes a pass, the last run first."""
    runs = [
        (reduced, math.prod(shape[axis] for axis in run))
        for reduced, run in itertools.groupby(
            (axis for axis, extent in enumerate(shape) if extent > 1), axes.__contains__
        )
    ]
    passes, inner, cells = [], 1, math.prod(shape)
    for reduced, extent in reversed(runs):
        cells //= extent
        if not reduced:
            inner *= extent
        elif (parts := _parts(cells, extent, inner)) > 1:
            passes += [(cells, extent, inner, parts), (cells, parts, inner, 1)]
        else:
            passes.append((cells, extent, inner, 1))

    workspace, stages, source = Arena(), [], (array(0), dtype)
    passes = passes or [(1, 1, inner, 1)]
    for position, (outer, extent, inner, parts) in enumerate(passes, 1):
        target = (array(operands), dtype)
        if position < len(passes):
            target = (WORKSPACE._replace(byte=workspace.take(outer * parts * inner)), DOUBLE)
        stages.append(_pass(function, source, target, outer, extent, inner, parts))
        source = target
    return Work("generated", stages, operands, workspace.size)


def _parts(outer: int, extent: int, inner: int) -> int:
    """Into how many pieces to cut the reduced axis, so that there are tasks to share."""
    others = outer * -(-inner // _MOST_COLUMNS)
    cells = extent * min(inner, _MOST_COLUMNS)
    parts = max(min(_FEWEST_TASKS // others, cells // _CELLS_PER_TASK), cells >> 26, 1)
    return -(-extent // -(-extent // parts))


class _Sizes(NamedTuple, Generic[N]):
    boxes: N
    extent: N
    part: N
    parts: N
    inner: N


def _pass(
    function: str, source: tuple[Operand, np.dtype], target: tuple[Operand, np.dtype],
    outer: int, extent: int, inner: int, parts: int,
) -> Stage:  # fmt: skip
    """[outer, extent, inner] to [outer, parts, inner]."""
    part, columns = -(-extent // parts), min(inner, _MOST_COLUMNS)
    box = (max(_CELLS_PER_TASK // (part * columns), 1), part, columns)
    boxes, tasks = grid((outer, extent, inner), box)
    routine = (_Along if inner == 1 else _Across)(function, source[1], target[1])
    table = Table.of(_Sizes(boxes, extent, part, parts, inner))
    cycles = outer * (extent * inner / 2 + 20)
    return Stage(routine, table, (source[0], target[0]), tasks, cycles, round_up(8 * columns, 64))


@attrs.frozen(cache_hash=True)
class _Reduction(Routine, abc.ABC):
    function: str
    source: np.dtype
    target: np.dtype

    def emit(
        self,
        k: Function,
        table: Pointer,
        task: Int,
        scratch: Pointer,
        source: Pointer,
        target: Pointer,
    ) -> None:
        s = k.read(_Sizes, table)
        (first, start, column), (count, rows, columns) = Box.locate(s.boxes, 3, task)
        with k.loop(first + count, start=first) as outer:
            cells = source.of(self.source) + ((outer * s.extent + start) * s.inner + column)
            result = target.of(self.target) + (
                (outer * s.parts + start // s.part) * s.inner + column
            )
            self._reduce(k, cells, rows, columns, s.inner, scratch.of(DOUBLE), result)

    @abc.abstractmethod
    def _reduce(
        self, k: Function, cells: Pointer, rows: Int, columns: Int, step: Int, totals: Pointer,
        result: Pointer,
    ) -> None: ...  # fmt: skip

    def _identity(self, k: Function, lanes: int) -> Vec:
        return k.vector([_IDENTITY[self.function]] * lanes, DOUBLE)


@attrs.frozen(cache_hash=True)
class _Along(_Reduction):
    """The reduced axis is the contiguous one."""

    def _reduce(
        self, k: Function, cells: Pointer, rows: Int, columns: Int, step: Int, totals: Pointer,
        result: Pointer,
    ) -> None:  # fmt: skip
        combine, total, done = _COMBINE[self.function], [self._identity(k, 1)], k.int(0)
        for lanes in (32, 4, 1):
            end = rows - (rows - done) % lanes
            with k.when(end > done, carry=total):
                wide = [self._identity(k, lanes)]
                with k.loop(end, start=done, step=lanes, carry=wide) as cell:
                    wide[0] = combine(wide[0], (cells + cell).load(lanes).astype(DOUBLE))
                total[0] = combine(total[0], wide[0].fold(combine))
            done = end
        result.store(total[0])


@attrs.frozen(cache_hash=True)
class _Across(_Reduction):
    """Rows are combined, a few at a time, into a row of totals."""

    def _reduce(
        self, k: Function, cells: Pointer, rows: Int, columns: Int, step: Int, totals: Pointer,
        result: Pointer,
    ) -> None:  # fmt: skip
        combine, start = _COMBINE[self.function], k.int(0)
        with k.loop(columns, step=8) as column:
            (totals + column).store(self._identity(k, 8))
        for height in (_ROWS_AT_ONCE, 1):
            stop = rows - (rows - start) % height
            with k.loop(stop, start=start, step=height) as row:
                for lanes, column in k.vectors(columns, (8, 1)):
                    total, first = (totals + column).load(lanes), cells + (row * step + column)
                    for i in range(height):
                        total = combine(total, (first + step * i).load(lanes).astype(DOUBLE))
                    (totals + column).store(total)
            start = stop
        for lanes, column in k.vectors(columns, (8, 1)):
            (result + column).store((totals + column).load(lanes))
