"""Kernels with one lane for each cell of their results."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfconv.engines.cuda.kernels import functions
from tfconv.engines.cuda.source import (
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
from tfconv.ops import random
from tfconv.ops.expression import Expression


class Cells(NamedTuple):
    k: Source
    width: int  # lanes in a program
    cell: Value
    live: Value


@contextlib.contextmanager
def cellwise(work: Work, name: str, count: int, most: int = 1024) -> Iterator[Cells]:
    width = fitted(count, 128, most)
    with work.kernel(name, blocks(count, width)) as k:
        k.reaches(count)
        (block,) = k.program(blocks(count, width))
        index = k.lanes(block, width)
        yield Cells(k, width, index, index < count)


def broadcast_views(arrays: Sequence[Array], rank: int) -> list[View]:
    """With steps in cells."""
    return [View.broadcast(array.number, array.shape, 1, rank) for array in arrays]


def evaluate(
    work: Work, expression: Expression, operands: Sequence[Array], results: Sequence[Array]
) -> None:
    shape = results[0].shape
    extents, views = coalesced(shape, broadcast_views(operands, len(shape)))
    with cellwise(work, "elementwise", math.prod(shape)) as (k, _, index, live):
        at, inputs = unravel(index, extents), []
        for array, view in zip(operands, views, strict=True):
            if array.cells == 1:
                inputs.append(k.load(array, 0))
            else:
                is_whole = array.cells == results[0].cells
                inputs.append(k.load(array, index if is_whole else dot(at, view.steps), live))
        for array, value in zip(results, functions.evaluate(expression, inputs), strict=True):
            k.store(array, index, value, live)


def uniform(work: Work, seed: int) -> None:
    """The same numbers as `RandomUniform.evaluate`."""
    (result,) = work.results
    with cellwise(work, "random", result.cells) as (k, _, index, live):

        def unsigned(number: int) -> Value:
            return k.full([], number, UINT64)

        def generated(start: Value, counter: Value) -> Value:
            state = (counter.to(UINT64) + 1) * unsigned(random.INCREMENT) + start
            for shift, multiplier in random.ROUNDS:
                state = (state ^ (state >> shift)) * unsigned(multiplier)
            return state

        offset, first, step = (k.load(each, 0).to(UINT64) for each in work.operands[1:])
        key = generated(unsigned(seed), step + offset)
        bits = generated(key, first + index.to(UINT64)) >> 64 - random.UNIFORM_BITS
        k.store(result, index, bits.to(SINGLE) * 2.0**-random.UNIFORM_BITS, live)
