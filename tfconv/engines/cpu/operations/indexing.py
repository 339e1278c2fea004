"""Gathering along an axis, and its adjoint. Arrays are viewed as [outer, axis, inner]."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple

import attrs
import numpy as np

from tfconv.engines.cpu.boxes import Box, grid
from tfconv.engines.cpu.codegen import Function, Int, N, Pointer, Routine
from tfconv.engines.cpu.job import Stage, Table
from tfconv.engines.cpu.operations import moves, strided
from tfconv.engines.cpu.pool import array
from tfconv.engines.cpu.work import Work
from tfconv.ops.gather import checked_indices


@attrs.frozen
class _Checked:
    """The preparation that makes indices safe for generated code."""

    extent: int
    axis: int

    def __call__(self, indices: np.ndarray, /) -> np.ndarray:
        return np.ascontiguousarray(checked_indices(indices, self.extent, self.axis))


class _Sizes(NamedTuple, Generic[N]):
    boxes: N
    extent: N
    indices: N
    inner: N


def index(shape: Sequence[int], axis: int, indices: int, dtype: np.dtype, *, scatter: bool) -> Work:
    """`shape` is that of the array that is indexed: a gather's source, or a scatter's result."""
    extents = (math.prod(shape[:axis]), indices, math.prod(shape[axis + 1 :]))
    box, operands, setup = strided.contiguous_box(extents, (2, 1, 0)), 2, []
    if scatter:
        # One task makes all the additions to a cell, in order.
        box[1:], operands = (indices, min(extents[2], 1024)), 3
        setup = [moves.zeros(operands, math.prod(shape) * dtype.itemsize)]
    boxes, tasks = grid(extents, box)
    routine = _Index(dtype if scatter else np.dtype(f"i{dtype.itemsize}"), scatter)
    table = Table.of(_Sizes(boxes, shape[axis], indices, extents[2]))
    cycles = extents[0] * indices * (extents[2] / 4 + 3)
    stage = Stage(routine, table, (array(0), array(1), array(operands)), tasks, cycles)
    return Work("generated", [*setup, stage], operands, 0, {1: _Checked(shape[axis], axis)})


@attrs.frozen(cache_hash=True)
class _Index(Routine):
    dtype: np.dtype
    scatter: bool

    def emit(
        self, k: Function, table: Pointer, task: Int, _: Pointer,
        source: Pointer, indices: Pointer, target: Pointer,
    ) -> None:  # fmt: skip
        s = k.read(_Sizes, table)
        (first_outer, first, column), (outers, count, columns) = Box.locate(s.boxes, 3, task)
        with (
            k.loop(first_outer + outers, start=first_outer) as outer,
            k.loop(first + count, start=first) as i,
        ):
            rows = [outer * s.extent + indices[i], outer * s.indices + i]
            from_, to = (
                side.of(self.dtype) + (row * s.inner + column)
                for side, row in zip(
                    (source, target), rows[:: -1 if self.scatter else 1], strict=True
                )
            )
            for lanes, cell in k.vectors(columns, (k.machine.lanes(self.dtype), 1)):
                cells = (from_ + cell).load(lanes)
                (to + cell).store(cells + (to + cell).load(lanes) if self.scatter else cells)
