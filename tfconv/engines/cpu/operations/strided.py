"""Running a two-dimensional routine over N-d strided views, which all elementwise work does."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs

from tfconv.engines.cpu.boxes import Box, grid, round_up
from tfconv.engines.cpu.codegen import Function, Int, Pointer, Routine
from tfconv.engines.cpu.codegen.function import dot
from tfconv.engines.cpu.job import Stage, Table
from tfconv.engines.cpu.pool import ARRAYS, MOST_ARRAYS
from tfconv.engines.views import View

_CELLS_PER_TASK = 1 << 14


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
