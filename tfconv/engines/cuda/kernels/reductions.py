"""Sums, maxima and minima, in an order that the shape alone decides. None uses an atomic."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tfconv.engines.cuda.kernels import functions
from tfconv.engines.cuda.kernels.elementwise import broadcast_views
from tfconv.engines.cuda.source import (
    DOUBLE,
    INT64,
    SINGLE,
    UINT64,
    Array,
    Source,
    Value,
    blocks,
    dot,
    fitted,
    unravel,
)
from tfconv.engines.cuda.work import Work
from tfconv.engines.views import View, coalesced
from tfconv.ops.expression import Expression
from tfconv.ops.reduction import value_range

# About four for each multiprocessor of a large GPU. A fixed number keeps the bits alike on all.
ENOUGH_PROGRAMS = 512
_TILE_CELLS = 2048
_COMBINE = {"sum": Value.__add__, "max": functions.maximum, "min": functions.minimum}


def share_out(steps: int, programs: int, least: int) -> tuple[int, int]:
    """Into how many parts to cut a loop so that the GPU is full, and the steps in each."""
    each = max(blocks(steps, max(ENOUGH_PROGRAMS // max(programs, 1), 1)), min(least, steps), 1)
    return max(blocks(steps, each), 1), each


def reduce(
    work: Work, function: str, axes: Sequence[int], operands: Sequence[Array], result: Array,
    expression: Expression | None = None,
) -> None:  # fmt: skip
    """Of the one operand, or of an expression in several."""
    shape = np.broadcast_shapes(*(array.shape for array in operands))
    views = broadcast_views(operands, len(shape))
    kept_extents, kept_views = _along([a for a in range(len(shape)) if a not in axes], shape, views)
    term_extents, term_views = _along(axes, shape, views)
    outputs, terms = result.cells, math.prod(term_extents)

    # The tile is long in the direction that runs along memory.
    if any(view.steps[-1] == 1 for view in term_views):
        width = fitted(terms, 1, _TILE_CELLS)
        height = fitted(outputs, 1, _TILE_CELLS // width)
    else:
        height = fitted(outputs, 1, _TILE_CELLS // min(fitted(terms, 1, 32), 32))
        width = fitted(terms, 1, _TILE_CELLS // height)
    parts, steps = share_out(blocks(terms, width), blocks(outputs, height), least=8)
    dtype = _accumulator(function, result.dtype)
    target = result if parts == 1 else work.scratch(dtype, parts, outputs)
    neutral = 0 if function == "sum" else value_range(result.dtype)[function == "min"]

    with work.kernel(function, parts * blocks(outputs, height)) as k:
        k.reaches(max(terms, outputs))
        part, block = k.program(parts, blocks(outputs, height))
        output = k.lanes(block, height)
        starts = [dot(unravel(output.as_rows, kept_extents), v.steps) for v in kept_views]
        total = k.variable(k.full([height, width], neutral + 0, dtype))
        with k.loop(steps) as step:
            term = k.lanes(part * steps + step, width).as_columns
            at = unravel(term, term_extents)
            live = (term < terms) & (output < outputs).as_rows
            values = [
                k.load(array, start + dot(at, view.steps), live)
                for array, start, view in zip(operands, starts, term_views, strict=True)
            ]
            (value,) = functions.evaluate(expression, values) if expression else values
            total.set(live.select(_COMBINE[function](total, value.to(dtype)), total))
        k.store(
            target, part * outputs + output, _folded(k, function, total, dtype), output < outputs
        )
    if parts > 1:
        reduce(work, function, [0], [target], result)


def _along(
    axes: Sequence[int], shape: Sequence[int], views: Sequence[View]
) -> tuple[list[int], list[View]]:
    cut = [view._replace(steps=[view.steps[axis] for axis in axes]) for view in views]
    return coalesced([shape[axis] for axis in axes], cut)


def _accumulator(function: str, dtype: np.dtype) -> np.dtype:
    if dtype.kind != "f":
        return UINT64 if dtype.kind == "u" else INT64
    return DOUBLE if function == "sum" or dtype == DOUBLE else SINGLE


def _folded(k: Source, function: str, tile: Value, dtype: np.dtype) -> Value:
    folded = k.call(f"tl.{function}", tile, 1)
    if function == "sum" or dtype.kind != "f":
        return folded
    # Triton's extremes pass over a NaN.
    poison = k.call("tl.sum", tile.differs(tile).select(tile, 0), 1)
    return poison.differs(poison).select(poison, folded)
