"""Gathering along an axis, its adjoint, and masks from class numbers."""

from __future__ import annotations

import math

from tfconv.engines.cuda.kernels import elementwise, moves
from tfconv.engines.cuda.kernels.elementwise import cellwise
from tfconv.engines.cuda.kernels.functions import single_term
from tfconv.engines.cuda.source import HALF, INT64, SINGLE, Index, Mask, Source, Value, unravel
from tfconv.engines.cuda.work import Check, Work
from tfconv.ops.gather import checked_indices
from tfconv.ops.one_hot import OneHot


def gather(work: Work, axis: int) -> None:
    (x, indices), (result,) = work.operands, work.results
    outer, extent, inner = _around(x.shape, axis)
    work.preparations[1] = Check(checked_indices, extent, axis)
    with cellwise(work, "gather", result.cells) as (k, _, index, live):
        before, number, after = unravel(index, [outer, indices.cells, inner])
        row, exists = _row(k, work, number, extent, live)
        k.store(result, index, k.load(x, (before * extent + row) * inner + after, exists), live)


def scatter_add(work: Work, axis: int) -> None:
    """A lane takes one line along the axis, and adds its updates in order: it needs no atomics."""
    (updates, indices, _), (result,) = work.operands, work.results
    outer, extent, inner = _around(result.shape, axis)
    work.preparations[1] = Check(checked_indices, extent, axis)
    totals = work.scratch(SINGLE, *result.shape) if result.dtype == HALF else result
    moves.clear(work, totals)
    with cellwise(work, "scatter_add", outer * inner, most=128) as (k, _, line, live):
        before, after = unravel(line, [outer, inner])
        with k.loop(indices.cells) as number:
            row, exists = _row(k, work, number, extent, True)
            update = k.load(updates, (before * indices.cells + number) * inner + after, live)
            offset, exists = (before * extent + row) * inner + after, exists & live
            k.store(
                totals, offset, k.load(totals, offset, exists) + update.to(totals.dtype), exists
            )
            k.line("tl.debug_barrier()")  # the next load may fall to another thread
    if totals is not result:
        elementwise.evaluate(work, single_term("cast", [SINGLE], HALF), [totals], [result])


def one_hot(work: Work, op: OneHot) -> None:
    (labels, _), (result,) = work.operands, work.results
    outer, classes, inner = _around(result.shape, op.axis)
    work.preparations[0] = Check(op.check, classes)
    with cellwise(work, "one_hot", result.cells) as (k, _, index, live):
        before, number, after = unravel(index, [outer, classes, inner])
        label = k.load(labels, before * inner + after, live)
        k.store(result, index, label.to(INT64).equals(number), live)


def _around(shape: tuple[int, ...], axis: int) -> tuple[int, int, int]:
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def _row(k: Source, work: Work, number: Index, extent: int, live: Mask) -> tuple[Value, Value]:
    """The index counted from the front, and whether it is in range."""
    index = k.load(work.operands[1], number, live).to(INT64)
    row = (index < 0).select(index + extent, index)
    return row, row.is_within(extent) & live
