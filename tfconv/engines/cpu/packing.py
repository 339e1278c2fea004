"""Rearranging a filter into the order in which a kernel reads it, and a gradient back out of it."""

from __future__ import annotations

import abc
import functools
import math
from typing import Generic, NamedTuple

import attrs
import numpy as np

from tfconv.engines.correlation import Correlation
from tfconv.engines.cpu.boxes import outer_sum, round_up
from tfconv.engines.cpu.codegen import Function, Int, N, Pointer, Routine
from tfconv.engines.cpu.job import Stage, Table
from tfconv.engines.cpu.pool import Operand
from tfconv.engines.cpu.routines.copy import Clear, Copy


class Filter(NamedTuple):
    """The part of a correlation that describes its filter."""

    dtype: np.dtype
    compute: np.dtype
    taps: tuple[int, ...]
    tap_steps: tuple[int, ...]
    groups: int
    inputs: int
    outputs: int
    group_step: int
    input_step: int
    output_step: int

    @classmethod
    def of(cls, c: Correlation) -> Filter:
        taps = tuple(a.taps for a in c.axes)
        steps = tuple(a.w_step for a in c.axes)
        return cls(
            c.dtypes.w, c.compute, taps, steps, c.groups, c.inputs, c.outputs,
            c.w_group_step, c.w_input_step, c.w_output_step,
        )  # fmt: skip

    def tap_offsets(self) -> np.ndarray:
        return outer_sum(np.arange(n) * s for n, s in zip(self.taps, self.tap_steps, strict=True))


class Repeat(NamedTuple):
    """One dimension of a move. Each field is a number, or an array with one per move."""

    times: int | np.ndarray
    filter_step: int | np.ndarray
    packed_step: int | np.ndarray


class Runs(NamedTuple):
    start: int
    size: int
    times: int
    step: int

    @classmethod
    def last(cls, blocks: int, size: int, groups: int) -> Runs:
        """The last block of each group."""
        return cls((blocks - 1) * size, size, groups, blocks * size)


def moves(filter_offsets: np.ndarray, packed_offsets: np.ndarray, *repeats: Repeat) -> np.ndarray:
    """A row for each pair of offsets: the corners of a three-dimensional block, and its shape."""
    fields = [filter_offsets, packed_offsets, *(field for repeat in repeats for field in repeat)]
    return np.stack(np.broadcast_arrays(*fields), axis=-1).reshape(-1, len(fields))


_ROWS_AT_ONCE = 16
_MOVE_FIELDS = 11
_REVERSED = (1, 0, 2, 4, 3, 5, 7, 6, 8, 10, 9)  # the same move with its two sides exchanged


@attrs.frozen(cache_hash=True)
class Packing(abc.ABC):
    """An order for a filter's cells. Cells of padding are zero."""

    filter: Filter

    @property
    @abc.abstractmethod
    def size(self) -> int: ...

    @property
    def padding(self) -> Runs | None:
        """Runs of cells that hold all the padding."""
        return None

    @abc.abstractmethod
    def moves(self) -> np.ndarray: ...

    def pack(self, source: Operand, packed: Operand) -> list[Stage]:
        copy = Copy(self.filter.dtype, self.filter.compute)
        stages = [_rearrange(self, copy, reverse=False)._replace(operands=(source, packed))]
        if runs := self.padding:
            zeros = _Zeros(Clear(self.filter.compute))
            stages.insert(0, Stage(zeros, Table.of(runs), (packed,), 1, runs.size * runs.times / 4))
        return stages

    def unpack(self, packed: Operand, dtype: np.dtype, target: Operand) -> Stage:
        copy = Copy(dtype, self.filter.dtype)
        return _rearrange(self, copy, reverse=True)._replace(operands=(packed, target))


@attrs.frozen(cache_hash=True)
class Panels(Packing):
    """[group][panel][tap][run of `depth` inputs][column][input in the run]."""

    width: int  # columns in a panel
    depth: int

    @property
    def panels(self) -> int:
        return -(-self.filter.outputs // self.width)

    @property
    def tap_size(self) -> int:
        return round_up(self.filter.inputs, self.depth) * self.width

    @property
    def panel_size(self) -> int:
        return math.prod(self.filter.taps) * self.tap_size

    @property
    def size(self) -> int:
        return self.filter.groups * self.panels * self.panel_size

    @property
    def padding(self) -> Runs | None:
        w = self.filter
        if w.inputs % self.depth:
            return Runs(0, self.size, 1, 0)
        return Runs.last(self.panels, self.panel_size, w.groups) if w.outputs % self.width else None

    def moves(self) -> np.ndarray:
        w, taps = self.filter, self.filter.tap_offsets()
        if w.groups == w.output_step == self.depth == 1 and self.panels > 2:
            return self._moves_by_rows(taps)
        run = w.inputs if self.depth == 1 else self.depth
        panel, tap, first = np.ix_(range(self.panels), range(len(taps)), range(0, w.inputs, run))
        columns = np.minimum(w.outputs - panel * self.width, self.width)
        return moves(
            panel * self.width * w.output_step + taps[tap] + first * w.input_step,
            panel * self.panel_size + tap * self.tap_size + first * self.width,
            Repeat(w.groups, w.group_step, self.panels * self.panel_size),
            Repeat(
                np.minimum(w.inputs - first, run),
                w.input_step,
                self.width if self.depth == 1 else 1,
            ),
            Repeat(columns, w.output_step, self.depth),
        )

    def _moves_by_rows(self, taps: np.ndarray) -> np.ndarray:
        """A few rows at a time go to all the panels, so that the filter passes as a stream."""
        w, (whole, rest) = self.filter, divmod(self.filter.outputs, self.width)
        tap, first, last = np.ix_(
            range(len(taps)), range(0, w.inputs, _ROWS_AT_ONCE), range(1 + bool(rest))
        )
        return moves(
            last * whole * self.width + taps[tap] + first * w.input_step,
            last * whole * self.panel_size + tap * self.tap_size + first * self.width,
            Repeat(np.where(last, 1, whole), self.width, self.panel_size),
            Repeat(np.minimum(w.inputs - first, _ROWS_AT_ONCE), w.input_step, self.width),
            Repeat(np.where(last, rest, self.width), 1, 1),
        )


class _Parameters(NamedTuple, Generic[N]):
    moves: N
    total: N
    per_task: N


@functools.lru_cache(maxsize=256)
def _rearrange(packing: Packing, copy: Copy, *, reverse: bool) -> Stage:
    table = packing.moves()[:, _REVERSED] if reverse else packing.moves()
    cycles = 0.5 * packing.size + 30 * int(table[:, 2].sum())
    per_task = -(-len(table) * 10_000 // int(cycles))
    parameters = Table.of(_Parameters(Table.of_array(table), len(table), per_task))
    return Stage(_Rearrange(copy), parameters, (), -(-len(table) // per_task), cycles)


@attrs.frozen(cache_hash=True)
class _Rearrange(Routine):
    copy: Copy

    def emit(
        self,
        k: Function,
        parameters: Pointer,
        task: Int,
        _: Pointer,
        source: Pointer,
        target: Pointer,
    ) -> None:
        p = k.read(_Parameters, parameters)
        with k.loop(((task + 1) * p.per_task).min(p.total), start=task * p.per_task) as row:
            move = p.moves.pointer() + row * _MOVE_FIELDS
            source_at, target_at, times, source_step, target_step, *block = (
                move[field] for field in range(_MOVE_FIELDS)
            )
            with k.loop(times) as i:
                from_ = source.of(self.copy.source) + (source_at + i * source_step)
                to = target.of(self.copy.target) + (target_at + i * target_step)
                k.call(self.copy, from_, to, *block)


@attrs.frozen(cache_hash=True)
class _Zeros(Routine):
    clear: Clear

    hot = False

    def emit(self, k: Function, table: Pointer, _: Int, __: Pointer, target: Pointer) -> None:
        start, *runs = k.read(Runs, table)
        self.clear.call(k, target.of(self.clear.dtype) + start, *runs)
