"""Cutting an array into a grid of boxes, and finding one of them in a kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tfconv.engines.correlation import dense_steps
from tfconv.engines.cpu.codegen import Function, Index, Int, Pointer
from tfconv.engines.cpu.codegen.function import dot
from tfconv.engines.cpu.job import Table


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def outer_sum(offsets_per_axis: Iterable[Sequence[int] | np.ndarray]) -> np.ndarray:
    """Every sum of one offset from each axis, flat, the last axis varying fastest."""
    total = np.zeros(1, np.int64)
    for offsets in offsets_per_axis:
        total = np.add.outer(total, offsets).ravel()
    return total


def grid(extents: Sequence[int], box: Sequence[int], slowest: int = 0) -> tuple[Table, int]:
    """The table that `Box.locate` reads, and the number of boxes.

    Boxes are numbered in C order, but for the axis `slowest`.
    """
    counts = [-(-extent // size) for extent, size in zip(extents, box, strict=True)]
    others = list(counts)
    others[slowest] = 1
    periods = dense_steps(others, 1)
    periods[slowest] = math.prod(others)
    return Table.of(*zip(extents, box, counts, periods, strict=True)), math.prod(counts)


class Box(NamedTuple):
    """In a kernel, the outputs of one task."""

    origins: list[Int]
    counts: list[Int]

    @classmethod
    def locate(cls, grid: Int, rank: int, index: Int) -> Box:
        box = cls([], [])
        for axis in range(rank):
            extent, size, boxes, period = (grid.pointer()[4 * axis + field] for field in range(4))
            box.origins.append(index // period % boxes * size)
            box.counts.append((extent - box.origins[-1]).min(size))
        return box

    def split(self, rank: int) -> tuple[Box, Box]:
        """The first axes and the rest."""
        origins, counts = self
        return Box(origins[:rank], counts[:rank]), Box(origins[rank:], counts[rank:])


def cells_inside(k: Function, start: Int, step: Int, extent: Int, count: Int) -> tuple[Int, Int]:
    """The range of the i below `count` for which 0 <= start + i * step < extent."""
    edges = [(0 - start).max(0), (extent - start).max(0)]
    with k.when(step > 1, carry=edges):  # dividing is slow
        edges[:] = [edge.ceil_div(step) for edge in edges]
    return edges[0].min(count), edges[1].min(count)


def list_offsets(
    k: Function, table: Pointer, counts: Sequence[Int], *views: tuple[Index, Sequence[Int]]
) -> Pointer:
    """For each cell of a box, append its offset in each (start, steps) view. Returns the end."""
    cursor = [table]
    with k.loops(counts, carry=cursor) as index:
        for position, (start, steps) in enumerate(views):
            cursor[0][position] = start + dot(index, steps)
        cursor[0] += len(views)
    return cursor[0]


def volume(counts: Sequence[Int]) -> Int:
    return functools.reduce(Int.__mul__, counts)
