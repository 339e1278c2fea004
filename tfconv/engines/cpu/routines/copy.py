"""Copying a strided block, which is where every change of layout and dtype happens."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import attrs
import numpy as np

from tfconv.engines.cpu.codegen import Bool, Function, Index, Int, Pointer, Routine, Vec


class _Side(NamedTuple):
    size: Int
    source_step: Int
    target_step: Int


def _select(condition: Bool, first: _Side, second: _Side) -> _Side:
    return _Side(*(condition.select(a, b) for a, b in zip(first, second, strict=True)))


@attrs.frozen(cache_hash=True)
class Copy(Routine):
    """Copies pixels by channels with any steps, by the widest moves that the steps allow.

    A last, partial vector is moved back to overlap the one before, so nothing needs a mask and
    nothing outside the block is touched.
    """

    source: np.dtype
    target: np.dtype

    def one_run(self, k: Function, source: Pointer, target: Pointer, cells: Index) -> None:
        k.call(self, source, target, 1, 0, 0, cells, 1, 1)

    def emit(
        self, k: Function, source: Pointer, target: Pointer,
        pixels: Int, source_pixel: Int, target_pixel: Int,
        channels: Int, source_channel: Int, target_channel: Int,
    ) -> None:  # fmt: skip
        source, target = source.of(self.source), target.of(self.target)
        by_pixel = _Side(pixels, source_pixel, target_pixel)
        by_channel = _Side(channels, source_channel, target_channel)
        channels_inside = target_channel.equals(1) & (channels > 1)
        outer = _select(channels_inside, by_pixel, by_channel)
        inner = _select(channels_inside, by_channel, by_pixel)
        itemsize = min(source.loaded_dtype.itemsize, target.loaded_dtype.itemsize)
        lanes = k.machine.vector_bytes // itemsize

        with k.when(inner.target_step.equals(1) & inner.source_step.equals(1)):
            joined = outer.source_step.equals(inner.size) & outer.target_step.equals(inner.size)
            length = joined.select(outer.size * inner.size, inner.size)
            runs = outer._replace(size=joined.select(k.int(1), outer.size))
            for width in sorted({lanes, min(lanes, 8), min(lanes, 4), 2}, reverse=True):
                with k.when(length >= width):
                    _copy_runs(k, source, target, runs, length, width)
                    k.leave()

        with k.when(inner.target_step.equals(1) & outer.source_step.equals(1)):
            # 8 by 8 is as far as it pays: wider blocks touch more lines than a cache set holds.
            for width in sorted({min(lanes, 8), min(lanes, 4)}, reverse=True):
                with k.when((inner.size >= width) & (outer.size >= width)):
                    _copy_transposed(k, source, target, outer, inner, width)
                    k.leave()

        if self.source.kind == "i":  # only whole arrays are broadcast, and they move as integers
            repeats = inner.target_step.equals(1) & inner.source_step.equals(0)
            with k.when(repeats & (inner.size >= lanes)):
                _copy_runs(k, source, target, outer, inner.size, lanes, repeated=True)
                k.leave()

        longer_inside = channels > pixels
        outer = _select(longer_inside, by_pixel, by_channel)
        inner = _select(longer_inside, by_channel, by_pixel)
        _copy_cells(k, source, target, outer, inner)


def _copy_runs(
    k: Function,
    source: Pointer,
    target: Pointer,
    runs: _Side,
    length: Int,
    width: int,
    *,
    repeated: bool = False,
) -> None:
    last = length - width
    with k.loop(runs.size) as run:
        from_ = source + run * runs.source_step
        to = target + run * runs.target_step

        def move(cell: Int) -> None:
            (to + cell).store(from_.broadcast(width) if repeated else (from_ + cell).load(width))

        with k.loop(last, step=width) as cell:
            move(cell)
        move(last)


def _copy_transposed(
    k: Function, source: Pointer, target: Pointer, outer: _Side, inner: _Side, width: int
) -> None:
    with k.loop(outer.size, step=width) as next_row, k.loop(inner.size, step=width) as next_column:
        row = next_row.min(outer.size - width)
        column = next_column.min(inner.size - width)
        from_ = source + (row + column * inner.source_step)
        to = target + (column + row * outer.target_step)
        block = [(from_ + inner.source_step * i).load(width) for i in range(width)]
        for i, vector in enumerate(transpose(block)):
            (to + outer.target_step * i).store(vector)


def _copy_cells(k: Function, source: Pointer, target: Pointer, outer: _Side, inner: _Side) -> None:
    with k.loop(outer.size) as row:
        ends = [source + row * outer.source_step, target + row * outer.target_step]
        for unroll, trips in zip((4, 1), divmod(inner.size, 4), strict=True):
            with k.loop(trips, carry=ends):
                for _ in range(unroll):
                    ends[1].store(ends[0].load(1))
                    ends[:] = ends[0] + inner.source_step, ends[1] + inner.target_step


def _exchange(first: Vec, second: Vec, width: int) -> tuple[Vec, Vec]:
    """Swap the odd blocks of `width` lanes in the first vector with the even ones in the second."""
    lanes = first.lanes
    low = [lane - width + lanes if lane & width else lane for lane in range(lanes)]
    return first.shuffle(low, second), first.shuffle([lane + width for lane in low], second)


def transpose(rows: list[Vec]) -> list[Vec]:
    """A square block, transposed by exchanging ever smaller sub-blocks."""
    rows, width = list(rows), len(rows) // 2
    while width:
        for row in range(len(rows)):
            if not row & width:
                rows[row], rows[row + width] = _exchange(rows[row], rows[row + width], width)
        width //= 2
    return rows


def reduce_each(rows: list[Vec], combine: Callable[[Vec, Vec], Vec]) -> Vec:
    """One vector whose lane i combines all lanes of row i, for a square block."""
    while len(rows) > 1:
        width = len(rows) // 2
        rows = [combine(*_exchange(rows[row], rows[row + width], width)) for row in range(width)]
    return rows[0]


@attrs.frozen(cache_hash=True)
class Clear(Routine):
    """Writes runs of zeros."""

    dtype: np.dtype

    def call(
        self, k: Function, target: Pointer, size: Index, runs: Index = 1, step: Index = 0
    ) -> None:
        k.call(self, target, size, runs, step)

    def emit(self, k: Function, target: Pointer, size: Int, runs: Int, step: Int) -> None:
        for width in sorted({k.machine.lanes(self.dtype), 4, 2, 1}, reverse=True):
            with k.when(size >= width):
                with k.loop(runs) as run:
                    start = target.of(self.dtype) + run * step
                    zeros = k.zeros(width, self.dtype)
                    with k.loop(size - width, step=width) as cell:
                        (start + cell).store(zeros)
                    (start + (size - width)).store(zeros)
                k.leave()
