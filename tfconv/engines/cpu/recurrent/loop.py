"""The generated time loop. In each turn a task does one product, and then its samples' cells.

Turn n is each sample's own nth step, so that all start together and the short ones just stop. What
a turn leaves for the next lies in one of two buffers, by the turn's parity.
"""

from __future__ import annotations

from typing import Generic, NamedTuple

import attrs

from tfconv.engines.cpu.codegen import Bool, Function, Index, Int, N, Pointer, Routine
from tfconv.engines.cpu.recurrent.cells import (
    GATE_COUNT,
    BackwardRows,
    Cell,
    ForwardCell,
    ForwardRows,
)
from tfconv.engines.cpu.routines.copy import Clear, Copy
from tfconv.engines.cpu.routines.product import Factors, Panel

# The operands that both loops have. Going backward, H and C are the final states' gradients.
SEQUENCE, WEIGHTS, H, C, LENGTHS, PEEPHOLES = range(6)
# What follows those, in the order of each op's other operands and then its results.
_FORWARD_ARRAYS, _BACKWARD_ARRAYS = range(6, 12), range(6, 11)
_BLOCK = 256  # terms: the same for any panel, as those follow the split


class Parameters(NamedTuple, Generic[N]):
    steps: N
    turns: N
    turns_per_round: N
    batch: N
    hidden: N
    directions: N
    reversed: N  # a bit for each direction
    time_pitch: N  # in positions
    sample_pitch: N
    sample_parts: N
    unit_parts: N
    terms: N
    panels: N
    panel_size: N
    carried_at: N  # the rows that the next turn multiplies: h, or going backward, dz
    carried_pitch: N
    cells_at: N
    cells_pitch: N
    sums_at: N
    sums_pitch: N
    rows_at: N


def unit_edge(hidden: N, part: N, parts: N, width: int) -> N:
    """The first unit of a part. Parts meet at the nearest edge of a panel."""
    return (hidden * part // parts + width // 2) // width * width


class _Task:
    """In a kernel: one task's direction, samples and hidden units, and where their rows lie."""

    def __init__(
        self, k: Function, table: Pointer, task: Int, scratch: Pointer, workspace: Pointer,
        arrays: Pointer, panel: Panel,
    ) -> None:  # fmt: skip
        p: Parameters[Int] = k.read(Parameters, table)
        self.p = p
        self._dtype, self._workspace, self._arrays = panel.dtype, workspace, arrays
        rest, unit_part = divmod(task, p.unit_parts)
        rest, sample_part = divmod(rest, p.sample_parts)
        self.round, self.direction = divmod(rest, p.directions)
        self.first_sample, self.end_sample = (
            p.batch * (sample_part + edge) // p.sample_parts for edge in (0, 1)
        )
        start, stop = (
            unit_edge(p.hidden, unit_part + edge, p.unit_parts, panel.columns) for edge in (0, 1)
        )
        self.first_unit = start
        self.units = (unit_part + 1 < p.unit_parts).select(stop, p.hidden) - start
        self.is_reversed = (p.reversed & self.direction + 1) > 0
        self.sums = scratch.at_byte(p.sums_at, self._dtype)
        self.rows = scratch.at_byte(p.rows_at)

    def length(self, sample: Int) -> Int:
        return self._arrays[LENGTHS].pointer()[sample]

    def array(self, number: int) -> Pointer:
        return self._arrays[number].pointer(self._dtype)

    def sequence(self, number: int, time: Int, sample: Int, gates: int = 1) -> Pointer:
        position = time * self.p.time_pitch + sample * self.p.sample_pitch
        row = (position * self.p.directions + self.direction) * gates
        return self.array(number) + (row * self.p.hidden + self.first_unit)

    def state(self, number: int, sample: Index) -> Pointer:
        return self.array(number) + (self.direction * self.p.batch + sample) * self.p.hidden

    def carried(self, turn: Int, sample: Index) -> Pointer:
        return self._buffer(self.p.carried_at, self.p.carried_pitch, turn, sample)

    def cells(self, turn: Int, sample: Index) -> Pointer:
        return self._buffer(self.p.cells_at, self.p.cells_pitch, turn, sample)

    def _buffer(self, at: Int, pitch: Int, turn: Int, sample: Index) -> Pointer:
        row = (turn % 2 * self.p.directions + self.direction) * self.p.batch + sample
        return self._workspace.at_byte(at, self._dtype) + row * pitch

    def sums_at(self, sample: Int) -> Int:
        return (sample - self.first_sample) * GATE_COUNT * self.p.sums_pitch


@attrs.frozen(cache_hash=True)
class Loop(Routine):
    whole: Panel
    rest: Panel | None
    cell: Cell
    clear: Clear
    copy: Copy

    def emit(
        self, k: Function, table: Pointer, task: Int, scratch: Pointer,
        packed: Pointer, workspace: Pointer, _: Pointer, arrays: Pointer,
    ) -> None:  # fmt: skip
        t = _Task(k, table, task, scratch, workspace, arrays, self.whole)
        first = t.round * t.p.turns_per_round
        packed = packed.of(self.cell.dtype)
        with k.loop((first + t.p.turns_per_round).min(t.p.turns), start=first) as turn:
            if isinstance(self.cell, ForwardCell):
                self._forward(k, t, turn, packed, self.cell)
            else:
                self._backward(k, t, turn, packed)

    def _multiply(
        self, k: Function, t: _Task, turn: Int, packed: Pointer, a: Pointer, pitch: Int,
        least_length: Int, groups: int,
    ) -> None:  # fmt: skip
        """Fill the sums of the samples that are at least so long, for each group of the weights."""
        p, count, width = t.p, [k.int(0)], self.whole.columns
        with k.loop(t.end_sample, start=t.first_sample, carry=count) as sample:
            t.rows[2 * count[0]], t.rows[2 * count[0] + 1] = sample * pitch, t.sums_at(sample)
            count[0] += (t.length(sample) >= least_length).to_int()
        panels, is_odd = t.units.ceil_div(width), (turn % 2).equals(1)
        with k.when(count[0] > 0), k.loops([groups, panels]) as index:
            # Every other turn goes the other way, and so starts with what is still in the cache.
            group = is_odd.select(groups - 1 - index[0], index[0])
            panel = is_odd.select(panels - 1 - index[1], index[1])
            number = (t.direction * groups + group) * p.panels + t.first_unit // width + panel
            factors = Factors(
                a, t.rows, count[0], p.terms.pointer(), p.hidden * (GATE_COUNT // groups),
                packed + number * p.panel_size, width,
                t.sums + (group * p.sums_pitch + panel * width), accumulate=0, block=_BLOCK,
            )  # fmt: skip
            is_whole = t.units - panel * width > width - self.whole.lanes
            for routine, applies in ((self.whole, is_whole), (self.rest, ~is_whole)):
                if routine:
                    with k.when(applies):
                        k.call(routine, *factors)

    def _forward(
        self, k: Function, t: _Task, turn: Int, packed: Pointer, cell: ForwardCell
    ) -> None:
        y, final_h, final_c, gates, earlier_h, earlier_c = _FORWARD_ARRAYS
        p, is_first = t.p, turn.equals(0)
        h = is_first.select(t.state(H, 0), t.carried(turn, 0))
        pitch = is_first.select(p.hidden, p.carried_pitch)
        self._multiply(k, t, turn, packed, h, pitch, turn + 1, GATE_COUNT)
        written = {y: 1} | ({gates: GATE_COUNT, earlier_h: 1, earlier_c: 1} if cell.saves else {})
        with k.loop(t.end_sample, start=t.first_sample) as sample:
            left = t.length(sample) - 1 - turn
            with k.when(left < 0):
                self._clear(k, t, turn, sample, written)
            with k.when(left >= 0):
                time, is_last = t.is_reversed.select(left, turn), left.equals(0)
                states = (
                    h + sample * pitch,
                    is_first.select(t.state(C, sample), t.cells(turn, sample)),
                    is_last.select(t.state(final_h, sample), t.carried(turn + 1, sample)),
                    is_last.select(t.state(final_c, sample), t.cells(turn + 1, sample)),
                )
                rows = [
                    t.sums + t.sums_at(sample),
                    *(state + t.first_unit for state in states),
                    t.sequence(SEQUENCE, time, sample, GATE_COUNT),
                    *(t.sequence(n, time, sample, count) for n, count in written.items()),
                ]
                self._call_cell(k, t, ForwardRows(*rows), t.is_reversed)

    def _backward(self, k: Function, t: _Task, turn: Int, packed: Pointer) -> None:
        earlier_c, dy, dz, first_dh, first_dc = _BACKWARD_ARRAYS
        p, is_first = t.p, turn.equals(0)
        with k.when(~is_first):
            self._multiply(k, t, turn, packed, t.carried(turn, 0), p.carried_pitch, turn, 1)
        with k.loop(t.end_sample, start=t.first_sample) as sample:
            left = t.length(sample) - 1 - turn
            sums = t.sums + t.sums_at(sample)
            with k.when(left.equals(-1) & ~is_first):
                self.copy.one_run(k, sums, t.state(first_dh, sample) + t.first_unit, t.units)
            with k.when((left < 0) & (turn < p.steps)):
                self._clear(k, t, turn, sample, {dz: GATE_COUNT})
            with k.when(left >= 0):
                time = t.is_reversed.select(turn, left)
                states = (
                    is_first.select(t.state(C, sample), t.cells(turn, sample)),
                    t.carried(turn + 1, sample),
                    left.equals(0).select(t.state(first_dc, sample), t.cells(turn + 1, sample)),
                )
                rows = BackwardRows(
                    is_first.select(t.state(H, sample) + t.first_unit, sums),
                    *(state + t.first_unit for state in states),
                    *(t.sequence(n, time, sample, GATE_COUNT) for n in (SEQUENCE, dz)),
                    *(t.sequence(n, time, sample) for n in (earlier_c, dy)),
                )
                self._call_cell(k, t, rows, ~t.is_reversed)

    def _clear(self, k: Function, t: _Task, time: Int, sample: Int, gates: dict[int, int]) -> None:
        """Past a sample's length, turn n has the step at time n to fill with zeros."""
        for number, count in gates.items():
            self.clear.call(k, t.sequence(number, time, sample, count), t.units, count, t.p.hidden)

    def _call_cell(
        self, k: Function, t: _Task, rows: ForwardRows | BackwardRows, goes_back: Bool
    ) -> None:
        p = t.p
        peepholes = t.array(PEEPHOLES) + (
            t.direction * len(self.cell.peeping) * p.hidden + t.first_unit
        )
        ahead = p.time_pitch * p.directions * p.hidden
        table = k.table([row.address() for row in rows if row is not None])
        pitches = p.hidden, p.sums_pitch, goes_back.select(0 - ahead, ahead)
        k.call(self.cell, table, peepholes, t.units, *pitches)
