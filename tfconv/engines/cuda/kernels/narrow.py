"""Convolutions with too few channels in a group for the tensor cores, as depthwise ones have.

A lane takes one channel at a few neighbouring positions, and a piece of the last axis's taps at a
time. Their windows overlap, so each cell that it loads serves several products.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tfconv.engines.correlation import Correlation, Phase
from tfconv.engines.cuda.kernels.elementwise import cellwise
from tfconv.engines.cuda.kernels.reductions import share_out
from tfconv.engines.cuda.kernels.windows import Output, partial_filters, window_cell
from tfconv.engines.cuda.source import DOUBLE, Array, Source, Value, blocks, dot, fitted, unravel
from tfconv.engines.cuda.work import Work

_MOST_TAPS = 32  # in a piece
_LONGEST_SUM = 96  # roundings in float32
_LANES = 256


class _Strips(NamedTuple):
    """How the last axis is cut."""

    run: int  # positions for a lane
    piece: int  # taps
    positions: list[int]  # of each axis, with runs for the last
    taps: list[int]  # likewise, with pieces

    @classmethod
    def of(cls, c: Correlation) -> _Strips:
        *outer, last = c.axes
        piece = max(n for n in range(1, _MOST_TAPS + 1) if last.taps % n == 0)
        overlaps = piece > 1 and last.dilation == 1 and last.stride < piece
        runs = blocks(last.positions, (4 if piece < 5 else 8) if overlaps else 1)
        return cls(
            blocks(last.positions, runs),
            piece,
            [*(axis.positions for axis in outer), runs],
            [*(axis.taps for axis in outer), last.taps // piece],
        )

    def starts(self, at: Sequence[Value], length: int) -> list[Value]:
        return [*at[:-1], at[-1] * length]

    def reader(
        self, k: Source, c: Correlation, x: Array, first: Sequence[Value], tap: Sequence[Value],
        channel: Value, live: Value,
    ) -> Callable[[int, int], Value]:  # fmt: skip
        """From a position in the run and a tap in the piece to their cell of x."""
        last = c.axes[-1]
        offset, is_inside = window_cell(k, c.axes[:-1], first[:-1], tap[:-1])
        k.reaches((last.positions + self.run) * last.stride + last.taps * last.dilation)
        k.reaches(2 * abs(last.before))
        start = first[-1] * last.stride + tap[-1] * last.dilation - last.before
        offset += start * last.x_step + channel * c.x_channel_step

        @functools.cache
        def cell(distance: int) -> Value:
            exists = live & is_inside & (start + distance).is_within(last.extent)
            return k.load(x, offset + distance * last.x_step, exists).to(c.compute)

        return lambda position, tap: cell(position * last.stride + tap * last.dilation)


def _inner_product(k: Source, firsts: Sequence[Value], seconds: Sequence[Value]) -> Value:
    total = firsts[0] * seconds[0]
    for first, second in zip(firsts[1:], seconds[1:], strict=True):
        total = k.call("tl.fma", first, second, total)
    return total


def correlate(work: Work, phase: Phase, output: Output) -> None:
    c = phase.correlation
    x, w = work.operands[:2]
    strips = _Strips.of(phase.correlation)
    channels, steps = c.groups * c.outputs, math.prod(strips.taps) * c.inputs
    dtype = DOUBLE if steps + strips.piece > _LONGEST_SUM else c.compute
    count, last = channels * math.prod(strips.positions), c.axes[-1]
    with cellwise(work, "sliding_windows", count, _LANES) as (k, width, index, live):
        # Lanes follow the order of y's memory.
        place = len(c.axes) if c.y_channel_step == 1 else 1
        at = unravel(index, [*strips.positions[:place], channels, *strips.positions[place:]])
        channel, first = at.pop(place), strips.starts(at, strips.run)
        group = channel // c.outputs
        filter_ = group * c.w_group_step + channel % c.outputs * c.w_output_step + phase.w_offset
        totals = [k.variable(k.full([width], 0, dtype)) for _ in range(strips.run)]
        with k.loop(steps) as step:
            *piece, input = unravel(step, [*strips.taps, c.inputs])
            tap = strips.starts(piece, strips.piece)
            cell = strips.reader(k, c, x, first, tap, group * c.inputs + input, live)
            offset = filter_ + dot([*tap, input], [*(a.w_step for a in c.axes), c.w_input_step])
            weights = [
                k.load(w, offset + j * last.w_step, live).to(c.compute) for j in range(strips.piece)
            ]
            for n, total in enumerate(totals):
                cells = [cell(n, j) for j in range(strips.piece)]
                total.set(total + _inner_product(k, cells, weights).to(dtype))
        offset = (
            dot(first, [a.y_step for a in c.axes]) + channel * c.y_channel_step + phase.y_offset
        )
        for n, total in enumerate(totals):
            exists = live & (first[-1] + n < last.positions)
            output.store(k, offset + n * last.y_step, channel, total, exists)


def filter_gradient(work: Work, phase: Phase) -> None:
    """A program sums one piece of taps for some channels, over its part of the runs."""
    c = phase.correlation
    x, dy = work.operands
    strips = _Strips.of(phase.correlation)
    channels, runs, last = c.groups * c.outputs, math.prod(strips.positions), c.axes[-1]
    width = fitted(channels, 1, 32 if c.y_channel_step == 1 else 1)
    height = fitted(runs, 1, (_LANES if strips.piece < 8 else _LANES // 2) // width)
    grid = blocks(channels, width), *strips.taps, c.inputs
    parts, steps = share_out(blocks(runs, height), math.prod(grid) // 4, least=4)
    dtype = DOUBLE if steps + strips.run > _LONGEST_SUM else c.compute
    with (
        partial_filters(work, phase, parts) as target,
        work.kernel("sliding_windows", parts * math.prod(grid)) as k,
    ):
        part, block, *piece, input = k.program(parts, *grid)
        tap, channel = strips.starts(piece, strips.piece), k.lanes(block, width)
        totals = [k.variable(k.full([height, width], 0, dtype)) for _ in range(strips.piece)]
        with k.loop(steps) as step:
            run, across = k.lanes(part * steps + step, height).as_rows, channel.as_columns
            first = strips.starts(unravel(run, strips.positions), strips.run)
            live = (run < runs) & (across < channels)
            cell = strips.reader(k, c, x, first, tap, across // c.outputs * c.inputs + input, live)
            offset = dot(first, [a.y_step for a in c.axes]) + across * c.y_channel_step
            exist = [live & (first[-1] + n < last.positions) for n in range(strips.run)]
            slopes = [
                k.load(dy, offset + n * last.y_step, exists).to(c.compute)
                for n, exists in enumerate(exist)
            ]
            for j, total in enumerate(totals):
                cells = [cell(n, j) for n in range(strips.run)]
                for n in range(last.positions % strips.run or strips.run, strips.run):
                    cells[n] = exist[n].select(cells[n], 0)  # or a NaN in x would count
                total.set(total + _inner_product(k, cells, slopes).to(dtype))
        offset = channel // c.outputs * c.w_group_step + channel % c.outputs * c.w_output_step
        offset += dot([*tap, input], [*(a.w_step for a in c.axes), c.w_input_step])
        offset += part * work.results[0].cells + phase.w_offset
        for j, total in enumerate(totals):
            k.store(
                target, offset + j * last.w_step, k.call("tl.sum", total, 0), channel < channels
            )
