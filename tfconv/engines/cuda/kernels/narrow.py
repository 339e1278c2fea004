"""Sliding windows, for groups too narrow for the tensor cores, as depthwise ones are."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from tfconv.engines.correlation import Phase
from tfconv.engines.cuda.kernels.elementwise import cellwise
from tfconv.engines.cuda.kernels.reductions import share_out
from tfconv.engines.cuda.kernels.strips import Strips
from tfconv.engines.cuda.kernels.windows import Output, partial_filters
from tfconv.engines.cuda.source import DOUBLE, Mask, Source, Value, blocks, fitted, unravel
from tfconv.engines.cuda.work import Work

_LONGEST_SUM = 96  # roundings in float32


class _Sum:
    """Of so many steps with so many products each. A long one adds up each step by itself."""

    def __init__(self, k: Source, lanes: int, dtype: np.dtype, steps: int, products: int) -> None:
        self._is_short = steps * products <= _LONGEST_SUM
        self._dtype = dtype if steps + products - 1 <= _LONGEST_SUM else DOUBLE
        self.total = k.variable(k.full([lanes], 0, self._dtype))

    def add(self, factors: Iterable[tuple[Value | None, Value]]) -> None:
        subtotal = self.total if self._is_short else None
        for a, b in factors:
            if a is not None:
                subtotal = a * b if subtotal is None else a.source.call("tl.fma", a, b, subtotal)
        if subtotal is not None:
            self.total.set(subtotal if self._is_short else self.total + subtotal.to(self._dtype))


def correlate(work: Work, phase: Phase, output: Output) -> None:
    c, (x, w, *_) = phase.correlation, work.operands
    strips = Strips.of(c)
    channels, steps = c.groups * c.outputs, math.prod(strips.pieces) * c.inputs
    count = channels * math.prod(strips.runs)
    with cellwise(work, "sliding_windows", count, strips.lanes) as (k, lanes, index, live):
        # Lanes follow the order of y's memory.
        place = len(c.axes) if c.y_channel_step == 1 else 1
        at = unravel(index, [*strips.runs[:place], channels, *strips.runs[place:]])
        channel, first = at.pop(place), strips.first_position(at)
        sums = [_Sum(k, lanes, c.compute, steps, len(strips.taps)) for _ in range(strips.run)]
        with k.loop(steps) as step:
            *piece, input = unravel(step, [*strips.pieces, c.inputs])
            start = strips.first_tap(piece)
            cell = strips.reader(k, x, first, start, channel // c.outputs * c.inputs + input, live)
            weights = {
                tap: k.load(w, offset + phase.w_offset, live).to(c.compute)
                for tap, offset in strips.weights(channel, start, input).items()
            }
            for n, each in enumerate(sums):
                each.add((cell(n, tap), weight) for tap, weight in weights.items())
        for (offset, exists), each in zip(strips.outputs(first, channel), sums, strict=True):
            output.store(k, offset + phase.y_offset, channel, each.total, live & exists)


def filter_gradient(work: Work, phase: Phase) -> None:
    """A program sums one piece of taps for some channels, over its part of the runs."""
    c, (x, dy) = phase.correlation, work.operands
    strips = Strips.of(c)
    channels, runs = c.groups * c.outputs, math.prod(strips.runs)
    widest = 1 if c.y_channel_step > 1 else 16 if 0 < channels % 32 <= 16 else 32
    width = fitted(channels, 1, widest)
    height = fitted(runs, 1, strips.lanes // width)
    grid, lanes = (blocks(channels, width), *strips.pieces, c.inputs), height * width
    parts, steps = share_out(blocks(runs, height), math.prod(grid) // 3, least=4)
    with (
        partial_filters(work, phase, parts) as target,
        work.kernel("sliding_windows", parts * math.prod(grid)) as k,
    ):
        part, block, *piece, input = k.program(parts, *grid)
        row, column = unravel(k.lanes(0, lanes), [height, width])
        start, channel = strips.first_tap(piece), block * width + column
        sums = {tap: _Sum(k, lanes, c.compute, steps, strips.run) for tap in strips.taps}
        with k.loop(steps) as step:
            run = (part * steps + step) * height + row
            first = strips.first_position(unravel(run, strips.runs))
            live = (run < runs) & (channel < channels)
            cell = strips.reader(k, x, first, start, channel // c.outputs * c.inputs + input, live)
            slopes = [
                (k.load(dy, offset, live & exists).to(c.compute), exists)
                for offset, exists in strips.outputs(first, channel)
            ]
            for tap, each in sums.items():
                each.add(
                    (_only_if(exists, cell(n, tap)), slope)
                    for n, (slope, exists) in enumerate(slopes)
                )
        channel, filter_ = k.lanes(block, width), part * work.results[0].cells + phase.w_offset
        for tap, offset in strips.weights(channel, start, input).items():
            total = k.call("tl.sum", k.call("tl.reshape", sums[tap].total, (height, width)), 0)
            k.store(target, filter_ + offset, total, channel < channels)


def _only_if(exists: Mask, cell: Value | None) -> Value | None:
    """A NaN in x may not count for a position that is not there."""
    return exists.select(cell, 0) if isinstance(exists, Value) and cell is not None else cell
