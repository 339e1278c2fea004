"""Sums, maxima and minima along axes. Sums are kept in float64, in an order fixed by the shape."""

from __future__ import annotations

import abc
import itertools
import math
from collections.abc import Collection, Sequence
from typing import ClassVar, Generic, NamedTuple

import attrs
import numpy as np

from tfconv.engines.correlation import DOUBLE
from tfconv.engines.cpu.boxes import Box, grid
from tfconv.engines.cpu.codegen import Function, Int, N, Pointer, Routine, Vec
from tfconv.engines.cpu.codegen.function import dot
from tfconv.engines.cpu.job import Arena, Stage, Table
from tfconv.engines.cpu.machine import Machine
from tfconv.engines.cpu.operations.elementwise import Map
from tfconv.engines.cpu.pool import ARRAYS, WORKSPACE, Operand, array
from tfconv.engines.cpu.routines import functions
from tfconv.engines.cpu.work import Work
from tfconv.engines.views import View
from tfconv.ops.expression import Expression

_COMBINE = {"sum": Vec.__add__, "max": functions.maximum, "min": functions.minimum}
_IDENTITY = {"sum": 0.0, "max": -math.inf, "min": math.inf}
_CELLS_PER_TASK = 1 << 15
_MOST_COLUMNS = 1024  # their totals stay in the level-1 cache
_FEWEST_TASKS = 16
_ROWS_AT_ONCE = 4
_COMPUTED_AT_ONCE = _ROWS_AT_ONCE * _MOST_COLUMNS


def reduce(
    function: str, shape: Sequence[int], axes: Collection[int], dtype: np.dtype, operands: int = 1,
    computed: _Computed | None = None,
) -> Work:  # fmt: skip
    """Of the first operand, or of computed cells.

    Each run of adjacent axes takes a pass, the last run first.
    """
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
        stages.append(_pass(function, source, target, outer, extent, inner, parts, computed))
        source, computed = target, None
    return Work("generated", stages, operands, workspace.size)


class _Computed(NamedTuple):
    """An expression, and for each input its steps in bytes over [outer, extent, inner]."""

    expression: Map
    steps: list[list[int]]


def fused_sum(
    expression: Expression, shapes: Sequence[Sequence[int]], axes: Sequence[int], machine: Machine
) -> Work:
    def in_three(shape: Sequence[int]) -> list[int]:
        shape = [*[1] * (rank - len(shape)), *shape]
        edges = 0, axes[0], axes[-1] + 1, rank
        return [math.prod(shape[start:stop]) for start, stop in itertools.pairwise(edges)]

    rank = max(map(len, shapes))
    whole = in_three(np.broadcast_shapes(*shapes))
    views = [
        View.broadcast(number, in_three(shape), dtype.itemsize, 3)
        for number, (shape, dtype) in enumerate(zip(shapes, expression.inputs, strict=True))
    ]
    block = Map.of(expression, views, 1 if whole[2] == 1 else 2, machine)
    computed = _Computed(block, [list(view.steps) for view in views])
    return reduce(
        "sum", whole, [1], expression.dtype_of(*expression.results), len(shapes), computed
    )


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
    outer: int, extent: int, inner: int, parts: int, computed: _Computed | None,
) -> Stage:  # fmt: skip
    """[outer, extent, inner] to [outer, parts, inner]."""
    part, columns = -(-extent // parts), min(inner, _MOST_COLUMNS)
    box = (max(_CELLS_PER_TASK // (part * columns), 1), part, columns)
    boxes, tasks = grid((outer, extent, inner), box)
    block, steps = computed or (None, [])
    routine = (_Along if inner == 1 else _Across)(function, source[1], target[1], block)
    table = Table.of(_Sizes(boxes, extent, part, parts, inner), *steps)
    cycles = outer * (extent * inner / 2 + 20)
    scratch_bytes = 8 * (_MOST_COLUMNS + bool(block) * _COMPUTED_AT_ONCE)
    return Stage(routine, table, (source[0], target[0], ARRAYS), tasks, cycles, scratch_bytes)


@attrs.frozen(cache_hash=True)
class _Reduction(Routine, abc.ABC):
    function: str
    source: np.dtype
    target: np.dtype
    computed: Map | None  # where the cells come from, if not from the source

    lanes: ClassVar[int]  # of the totals

    def emit(
        self, k: Function, table: Pointer, task: Int, scratch: Pointer,
        source: Pointer, target: Pointer, arrays: Pointer,
    ) -> None:  # fmt: skip
        s, totals = k.read(_Sizes, table), scratch.of(DOUBLE)
        (first, start, column), (count, rows, columns) = Box.locate(s.boxes, 3, task)
        first_part = start // s.part
        with k.loop(first + count, start=first) as outer:
            with k.loop(columns, step=self.lanes) as at:
                (totals + at).store(self._identity(k, self.lanes))
            if self.computed:
                cells = (totals + _MOST_COLUMNS).of(self.source)
                height = _rows_at_once(k, columns)
                with k.loop(rows, step=height) as row:
                    sizes = ((rows - row).min(height), columns)
                    corner = (outer, start + row, column)
                    self._compute(k, self.computed, table + len(s), arrays, corner, cells, *sizes)
                    self._combine(k, cells, *sizes, columns, totals)
            else:
                cells = source.of(self.source) + ((outer * s.extent + start) * s.inner + column)
                self._combine(k, cells, rows, columns, s.inner, totals)
            result = target.of(self.target) + ((outer * s.parts + first_part) * s.inner + column)
            for lanes, at in k.vectors(columns, sorted({self.lanes, 1}, reverse=True)):
                (result + at).store((totals + at).load(lanes))

    def _compute(
        self, k: Function, block: Map, steps: Pointer, arrays: Pointer, corner: Sequence[Int],
        cells: Pointer, rows: Int, columns: Int,
    ) -> None:  # fmt: skip
        inputs = range(len(block.expression.inputs))
        starts = [arrays[n] + dot(corner, [steps[3 * n + a] for a in range(3)]) for n in inputs]
        row_steps = [*(steps[3 * n + 1] for n in inputs), columns * self.source.itemsize]
        sizes = (1, rows) if self.lanes == 1 else (rows, columns)
        k.call(block, k.table([*starts, cells.address()]), k.table(row_steps), cells, *sizes)

    @abc.abstractmethod
    def _combine(
        self, k: Function, cells: Pointer, rows: Int, columns: Int, step: Int, totals: Pointer
    ) -> None: ...

    def _identity(self, k: Function, lanes: int) -> Vec:
        return k.vector([_IDENTITY[self.function]] * lanes, DOUBLE)


def _rows_at_once(k: Function, columns: Int) -> Int:
    return k.int(_COMPUTED_AT_ONCE // _ROWS_AT_ONCE) // columns * _ROWS_AT_ONCE


@attrs.frozen(cache_hash=True)
class _Along(_Reduction):
    """The reduced axis is the contiguous one."""

    lanes = 1

    def _combine(
        self, k: Function, cells: Pointer, rows: Int, columns: Int, step: Int, totals: Pointer
    ) -> None:
        combine, total, done = _COMBINE[self.function], [totals.load(1)], k.int(0)
        for lanes in (32, 4, 1):
            end = rows - (rows - done) % lanes
            with k.when(end > done, carry=total):
                wide = [self._identity(k, lanes)]
                with k.loop(end, start=done, step=lanes, carry=wide) as cell:
                    wide[0] = combine(wide[0], (cells + cell).load(lanes).astype(DOUBLE))
                total[0] = combine(total[0], wide[0].fold(combine))
            done = end
        totals.store(total[0])


@attrs.frozen(cache_hash=True)
class _Across(_Reduction):
    """Rows are combined, a few at a time, into a row of totals."""

    lanes = 8

    def _combine(
        self, k: Function, cells: Pointer, rows: Int, columns: Int, step: Int, totals: Pointer
    ) -> None:
        combine, start = _COMBINE[self.function], k.int(0)
        for height in (_ROWS_AT_ONCE, 1):
            stop = rows - (rows - start) % height
            with k.loop(stop, start=start, step=height) as row:
                for lanes, column in k.vectors(columns, (self.lanes, 1)):
                    total = (totals + column).load(lanes)
                    first = cells + (row * step + column)
                    for i in range(height):
                        total = combine(total, (first + step * i).load(lanes).astype(DOUBLE))
                    (totals + column).store(total)
            start = stop
