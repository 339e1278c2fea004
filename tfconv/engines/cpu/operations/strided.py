"""Running a two-dimensional routine over N-d strided views, which all elementwise work does."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import attrs

from tfconv.engines.cpu.boxes import Box, grid, round_up
from tfconv.engines.cpu.codegen import Function, Int, Pointer, Routine
from tfconv.engines.cpu.codegen.function import dot
from tfconv.engines.cpu.correlation import dense_steps
from tfconv.engines.cpu.job import Stage, Table
from tfconv.engines.cpu.pool import ARRAYS, MOST_ARRAYS

_CELLS_PER_TASK = 1 << 14


class View(NamedTuple):
    """Cells of one of a job's arrays. The offset and the steps are in bytes."""

    array: int
    offset: int
    steps: Sequence[int]

    @classmethod
    def broadcast(cls, array: int, shape: Sequence[int], itemsize: int, rank: int) -> View:
        """A whole array, repeated along its missing axes and those of extent 1."""
        steps = [
            step * (n > 1) for n, step in zip(shape, dense_steps(shape, itemsize), strict=True)
        ]
        return cls(array, 0, [0] * (rank - len(shape)) + steps)

    def cut(self, cells: Sequence[range]) -> View:
        axes = list(zip(cells, self.steps, strict=True))
        offset = self.offset + sum(kept.start * step for kept, step in axes)
        return View(self.array, offset, [kept.step * step * (len(kept) > 1) for kept, step in axes])


def coalesced(shape: Sequence[int], views: Sequence[View]) -> tuple[list[int], list[View]]:
    """The same cells on as few axes as possible, but two at least."""
    extents: list[int] = []
    columns: list[list[int]] = []
    for axis, extent in enumerate(shape):
        steps = [view.steps[axis] for view in views]
        if columns and columns[-1] == [step * extent for step in steps]:
            extents[-1], columns[-1] = extents[-1] * extent, steps
        elif extent != 1:
            extents.append(extent)
            columns.append(steps)
    while len(extents) < 2:
        extents.insert(0, 1)
        columns.insert(0, [0] * len(views))
    return extents, [v._replace(steps=[c[i] for c in columns]) for i, v in enumerate(views)]


def contiguous_box(extents: Sequence[int], order: Sequence[int]) -> list[int]:
    """A box of a good size for a task, which fills the axes in the given order."""
    box, room = [1] * len(extents), _CELLS_PER_TASK
    for axis in order:
        pieces = max(round(extents[axis] / room), 1)
        even = -(-extents[axis] // pieces)
        box[axis] = max(min(round_up(even, 16 if even > 64 else 1), extents[axis]), 1)
        room = max(room // box[axis], 1)
    return box


def stage(
    block: Routine, inner: tuple[int, int], extents: Sequence[int], box: Sequence[int],
    views: Sequence[View], cycles_per_cell: float, slowest: int = 0,
) -> Stage:  # fmt: skip
    """Calls `block(starts, row steps, column steps, rows, columns)` for the axes `inner`."""
    boxes, tasks = grid(extents, box, slowest)
    rank = len(extents)
    by_axis = ([view.steps[axis] for view in views] for axis in range(rank))
    table = Table.of(
        [boxes, len(views)], *zip(*(view[:2] for view in views), strict=True), *by_axis
    )
    routine = _Strided(rank, inner[0] % rank, inner[1] % rank, block)
    return Stage(routine, table, (ARRAYS,), tasks, cycles_per_cell * math.prod(extents))


@attrs.frozen(cache_hash=True)
class _Strided(Routine):
    rank: int
    row_axis: int
    column_axis: int
    block: Routine

    def emit(self, k: Function, table: Pointer, task: Int, _: Pointer, arrays: Pointer) -> None:
        box, views = Box.locate(table[0], self.rank, task), table[1]
        numbers, offsets, *steps = (table + (2 + views * row) for row in range(2 + self.rank))
        inner, starts = (self.row_axis, self.column_axis), k.local(MOST_ARRAYS)
        with k.loops([1 if a in inner else n for a, n in enumerate(box.counts)]) as index:
            corner = [origin + i for origin, i in zip(box.origins, index, strict=True)]
            with k.loop(views) as view:
                starts[view] = (
                    arrays[numbers[view]] + offsets[view] + dot(corner, [s[view] for s in steps])
                )
            k.call(self.block, starts, *(steps[a] for a in inner), *(box.counts[a] for a in inner))
