"""Copies between strided views."""

from __future__ import annotations

import math

from tfconv.engines.cuda.kernels.elementwise import cellwise
from tfconv.engines.cuda.source import Array, Index, Mask, Source, Value, blocks, dot, unravel
from tfconv.engines.cuda.work import Work
from tfconv.engines.views import Move, View, coalesced

_TILE = 32


def clear(work: Work, array: Array) -> None:
    with cellwise(work, "clear", array.cells) as (k, width, index, live):
        k.store(array, index, k.full([width], 0, array.dtype), live)


def copy(work: Work, source: Array, target: Array) -> None:
    ends = (View(array.number, 0, [array.dtype.itemsize]) for array in (source, target))
    move(work, Move([source.cells], *ends))


def move(work: Work, what: Move) -> None:
    source, target = (work.arrays[view.array] for view in (what.source, what.target))
    extents, views = coalesced(what.extents, [what.source, what.target])
    itemsize = source.dtype.itemsize
    (read, *read_steps), (written, *written_steps) = (
        [each // itemsize for each in (view.offset, *view.steps)] for view in views
    )

    def transfer(k: Source, at: list[Value], live: Mask) -> None:
        offset: Index = dot(at, written_steps) + written
        k.store(target, offset, k.load(source, dot(at, read_steps) + read, live), live)

    across = read_steps.index(1) if 1 in read_steps[:-1] else -1
    if across < 0 or min(extents[across], extents[-1]) < _TILE // 4:
        with cellwise(work, "copy", math.prod(extents)) as (k, _, index, live):
            transfer(k, unravel(index, extents), live)
        return
    # By square tiles, so that reads and writes both run along memory.
    counts = list(extents)
    counts[across], counts[-1] = blocks(extents[across], _TILE), blocks(extents[-1], _TILE)
    with work.kernel("transpose", math.prod(counts)) as k:
        at = k.program(*counts)
        at[across], at[-1] = k.lanes(at[across], _TILE).as_rows, k.lanes(at[-1], _TILE).as_columns
        transfer(k, at, (at[across] < extents[across]) & (at[-1] < extents[-1]))
