"""How sliding windows cut their work: positions into runs, and the filter into pieces.

A lane takes one channel at a run of neighbouring positions, and a piece at a time. Their windows
overlap, so each cell that it loads serves several products.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tfconv.engines.correlation import Correlation
from tfconv.engines.cuda.kernels.windows import window_cell
from tfconv.engines.cuda.source import Array, Index, Mask, Source, Value, blocks, dot, fitted

_LONGEST_ROW = 32  # of a piece
_WHOLE_PLANE = 9  # Up to so many taps, a piece has all rows.
_REGISTERS = 128  # that a thread may fill with cells

Tap = tuple[int, int]  # a row of a piece, and a place in it


class Strips(NamedTuple):
    c: Correlation
    run: int  # positions along the last axis
    rows: int  # a piece's taps on the axis before the last
    length: int  # and on the last

    @classmethod
    def of(cls, c: Correlation) -> Strips:
        last, rows = c.axes[-1], c.axes[-2].taps if len(c.axes) > 1 else 1
        length = max(n for n in range(1, _LONGEST_ROW + 1) if last.taps % n == 0)
        overlaps = length > 1 and last.dilation == 1 and last.stride < length
        longest_run = 1 if not overlaps else 4 if length < 5 else 8 if length < 16 else 32
        run = blocks(last.positions, blocks(last.positions, longest_run))
        return cls(c, run, rows if rows * length <= _WHOLE_PLANE else 1, length)

    @property
    def runs(self) -> list[int]:
        """How many there are along each axis."""
        return [*self.c.positions[:-1], blocks(self.c.positions[-1], self.run)]

    @property
    def pieces(self) -> list[int]:
        return [axis.taps // size for axis, size in zip(self.c.axes, self._piece, strict=True)]

    @property
    def taps(self) -> list[Tap]:
        return list(itertools.product(range(self.rows), range(self.length)))

    @property
    def lanes(self) -> int:
        """A program's. A thread has several if they fit, and then loads them as one vector."""
        registers = (2 * self.run + self.length + len(self.taps)) * self.c.compute.itemsize // 4
        return 128 * fitted(_REGISTERS // registers // 2 + 1, 1, 4)

    @property
    def _piece(self) -> list[int]:
        return [*[1] * len(self.c.axes), self.rows, self.length][2:]

    def first_position(self, run: Sequence[Value]) -> list[Value]:
        return [*run[:-1], run[-1] * self.run]

    def first_tap(self, piece: Sequence[Value]) -> list[Value]:
        return list(map(operator.mul, piece, self._piece))

    def outputs(self, first: Sequence[Value], channel: Value) -> list[tuple[Index, Mask]]:
        """A run's offsets in y, and which of them it has. Only the last of a row can be short."""
        c, last = self.c, self.c.axes[-1]
        offset = dot([*first, channel], [*(axis.y_step for axis in c.axes), c.y_channel_step])
        certain = last.positions % self.run or self.run
        return [
            (offset + n * last.y_step, n < certain or first[-1] + n < last.positions)
            for n in range(self.run)
        ]

    def weights(self, channel: Value, tap: Sequence[Value], input: Value) -> dict[Tap, Value]:
        """The offsets in the filter of the piece that starts at `tap`."""
        c, steps = self.c, [axis.w_step for axis in self.c.axes]
        offset = channel // c.outputs * c.w_group_step + channel % c.outputs * c.w_output_step
        offset += dot([input, *tap], [c.w_input_step, *steps])
        return {each: offset + dot(each, [0, *steps][-2:]) for each in self.taps}

    def reader(
        self, k: Source, x: Array, first: Sequence[Value], tap: Sequence[Value], channel: Value,
        live: Value,
    ) -> Callable[[int, Tap], Value | None]:  # fmt: skip
        """From a position in the run and a tap to their cell, unless that is always padding."""
        *outer, last = self.c.axes
        k.reaches((last.positions + self.run) * last.stride + last.taps * last.dilation)
        k.reaches(2 * abs(last.before))
        start: Index = -last.before
        if self.runs[-1] * self.pieces[-1] > 1:
            start += first[-1] * last.stride + tap[-1] * last.dilation

        @functools.cache
        def line(row: int) -> tuple[Index, Mask]:
            taps = [*tap[:-2], *(each + row for each in tap[-2:-1])]
            offset, is_inside = window_cell(k, outer, first[:-1], taps)
            return offset + start * last.x_step + channel * self.c.x_channel_step, live & is_inside

        @functools.cache
        def cell(row: int, distance: int) -> Value | None:
            (offset, exists), at = line(row), start + distance
            if isinstance(at, Value):
                exists &= at.is_within(last.extent)
            elif not 0 <= at < last.extent:
                return None
            return k.load(x, offset + distance * last.x_step, exists).to(self.c.compute)

        return lambda n, tap: cell(tap[0], n * last.stride + tap[1] * last.dilation)
