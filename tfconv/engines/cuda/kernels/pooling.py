"""Max pooling and its two derivatives."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tfconv.engines import correlation
from tfconv.engines.correlation import Correlation
from tfconv.engines.cuda.kernels.elementwise import cellwise
from tfconv.engines.cuda.kernels.windows import window_cell
from tfconv.engines.cuda.source import (
    BOOL,
    DOUBLE,
    INT32,
    INT64,
    SINGLE,
    WIDE_FROM,
    Array,
    Value,
    blocks,
    dot,
    unravel,
)
from tfconv.engines.cuda.work import Work
from tfconv.ops.geometry import window_reach
from tfconv.ops.pooling import MaxPool, MaxPoolGradient, PoolOp
from tfconv.ops.reduction import value_range

_LANES = 512


def pool(work: Work, op: PoolOp) -> None:
    (x, *others), (result,) = work.operands, work.results
    geometry = op.geometry(x.spec)
    c = correlation.unsimplified(geometry, correlation.Dtypes.all(x.dtype))
    is_first = geometry.channels_first
    index_dtype = INT32 if x.cells < WIDE_FROM else INT64
    outputs = math.prod(geometry.output_shape)
    winners = work.scratch(index_dtype, outputs) if isinstance(op, MaxPoolGradient) else None
    with cellwise(work, "max_pool", outputs, _LANES) as (k, width, index, live):
        channel, positions = _split(index, geometry.output_shape, is_first)
        dtype = INT32 if x.dtype == BOOL else x.dtype
        best = k.variable(k.full([width], value_range(x.dtype)[0] + 0, dtype))
        winner = k.variable(k.full([width], -1, index_dtype))  # its offset in x
        with k.loop(c.taps) as tap:
            taps = unravel(tap, [axis.taps for axis in c.axes])
            offset, is_inside = window_cell(k, c.axes, positions, taps)
            cell = offset + channel * c.x_channel_step
            value = k.load(x, cell, exists := live & is_inside).to(dtype)
            wins = exists & ((winner < 0) | (~(value <= best) & best.equals(best)))
            best.set(wins.select(value, best))
            winner.set(wins.select(cell.to(index_dtype), winner))
        if winners:
            k.store(winners, index, winner, live)
        elif isinstance(op, MaxPool):
            k.store(result, index, best, live)
        else:
            k.store(result, index, k.load(others[0], winner, live & (winner >= 0)), live)
    if winners:
        _collect(work, c, winners, is_first)


def _collect(work: Work, c: Correlation, winners: Array, channels_first: bool) -> None:
    """Each cell of dx looks through the windows that span it, for those that it has won."""
    dy, (dx,) = work.operands[1], work.results
    spanning = [
        min(blocks(window_reach(a.taps, a.dilation), a.stride), a.positions) for a in c.axes
    ]
    dtype = DOUBLE if dx.dtype == DOUBLE else SINGLE
    with cellwise(work, "max_pool_gradient", dx.cells, _LANES) as (k, width, index, live):
        k.reaches(max(2 * abs(axis.before) + axis.stride for axis in c.axes))
        channel, cells = _split(index, dx.shape, channels_first)
        latest = [
            k.call("tl.minimum", (cell + axis.before) // axis.stride, axis.positions - 1)
            for cell, axis in zip(cells, c.axes, strict=True)
        ]
        total = k.variable(k.full([width], 0, dtype))
        with k.loop(math.prod(spanning)) as step:
            positions = [last - n for last, n in zip(latest, unravel(step, spanning), strict=True)]
            exists = live
            for position in positions:
                exists &= position >= 0
            offset = dot(positions, [a.y_step for a in c.axes]) + channel * c.y_channel_step
            has_won = k.load(winners, offset, exists, -1).equals(index)
            total.set(total + k.load(dy, offset, has_won).to(dtype))
        k.store(dx, index, total, live)


def _split(index: Value, shape: Sequence[int], channels_first: bool) -> tuple[Value, list[Value]]:
    """A cell's channel, and its other coordinates."""
    at = unravel(index, shape)
    return at.pop(1 if channels_first else -1), at
