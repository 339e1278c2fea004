"""An LSTM's time loop: one launch for each turn, which is each sample's own nth step.

A program has one direction, some samples and some hidden units. What a turn leaves for the next
lies in one of two buffers, by the turn's parity. `ops/recurrence.py` has the formulas.
"""

from __future__ import annotations

import math

from tfconv.engines.cuda.kernels import moves
from tfconv.engines.cuda.kernels.functions import sigmoid, tanh
from tfconv.engines.cuda.kernels.products import Tile
from tfconv.engines.cuda.source import Array, Index, Source, Value, blocks
from tfconv.engines.cuda.work import Check, Work
from tfconv.engines.views import Move, View
from tfconv.ops.recurrence import (
    GATES,
    PEEPING,
    LstmBackprop,
    Recurrence,
    Recurrent,
    checked_lengths,
)

_LENGTHS, _PEEPHOLES = 4, 5  # among the operands of both ops
_GATES = len(GATES)
_TILE_ROWS, _TILE_COLUMNS = 32, 16  # small, as a turn has little work to spread


class _Loop:
    def __init__(self, work: Work, op: Recurrent, is_exact: bool) -> None:
        self.work, self.op, sequence = work, op, work.operands[0]
        *outer, self.directions, _, self.hidden = sequence.shape
        self.batch, self.steps = outer if op.batch_first else outer[::-1]
        self.dtype, self.state_cells = sequence.dtype, self.directions * self.batch * self.hidden
        rows = min(self.batch, _TILE_ROWS)
        columns = min(self.hidden, _TILE_COLUMNS)
        self.tile = Tile.choose(rows, columns, self.hidden, self.dtype, is_exact)
        self.grid = (
            self.directions,
            blocks(self.batch, self.tile.rows),
            blocks(self.hidden, self.tile.columns),
        )
        work.preparations[_LENGTHS] = Check(checked_lengths, self.steps)

    def carried(self, first: Array, turn: int) -> Array:
        """Two buffers, of which this turn's starts as `first`."""
        buffers = self.work.scratch(self.dtype, 2, self.state_cells)
        moves.move(self.work, Move([self.state_cells], self.view(first), self.view(buffers, turn)))
        return buffers

    def deliver(self, buffers: Array, turn: int, result: Array) -> None:
        moves.move(self.work, Move([self.state_cells], self.view(buffers, turn), self.view(result)))

    def view(self, array: Array, turn: int = 0) -> View:
        itemsize = self.dtype.itemsize
        return View(array.number, turn % 2 * self.state_cells * itemsize, [itemsize])


class _Program:
    """In a kernel: its samples as rows, and its units as columns."""

    def __init__(self, k: Source, loop: _Loop) -> None:
        self.k, self.loop = k, loop
        self.direction, samples, units = k.program(*loop.grid)
        self.sample = k.lanes(samples, loop.tile.rows).as_rows
        self.unit = k.lanes(units, loop.tile.columns).as_columns
        self.has_sample, self.has_unit = self.sample < loop.batch, self.unit < loop.hidden
        self.live = self.has_sample & self.has_unit
        length = k.load(loop.work.operands[_LENGTHS], self.sample, self.has_sample)
        self.length = k.call("tl.minimum", length, loop.steps)

    def state(self, turn: Index = 0) -> Value:
        """Where the samples' rows start in a state, or in this turn's buffer."""
        loop = self.loop
        return (
            self.direction * loop.batch + self.sample
        ) * loop.hidden + turn % 2 * loop.state_cells

    def sequence(self, turn: Index, gates: int = 1) -> Value:
        """Likewise in a sequence. Past a sample's length, turn n has time n to fill with zeros."""
        loop = self.loop
        flags = sum(flag << n for n, flag in enumerate(loop.op.reversed))
        goes_back = ((self.direction + 1) & flags).differs(0) & (self.length > turn)
        time = goes_back.select(self.length - 1 - turn, turn)
        if loop.op.batch_first:
            position = self.sample * loop.steps + time
        else:
            position = time * loop.batch + self.sample
        return (position * loop.directions + self.direction) * (gates * loop.hidden)

    def load(self, array: Array, rows: Value, gate: int = 0) -> Value:
        return self.k.load(array, rows + gate * self.loop.hidden + self.unit, self.live)

    def store(self, array: Array, rows: Value, value: Value, gate: int = 0) -> None:
        self.k.store(array, rows + gate * self.loop.hidden + self.unit, value, self.live)

    def peeping(self, total: Value, gate: int, value: Value) -> Value:
        peepholes = self.loop.work.operands[_PEEPHOLES]
        if gate not in (gates := PEEPING[peepholes.shape[1]]):
            return total
        row = (self.direction * len(gates) + gates.index(gate)) * self.loop.hidden
        return total + self.k.load(peepholes, row + self.unit, self.has_unit) * value

    def product(
        self, array: Array, rows: Value, needed: Value, count: int, column: Value, pitch: int
    ) -> Value:
        """Those rows times the weights whose terms lie `pitch` apart, from `column` on."""
        k, tile, weights = self.k, self.loop.tile, self.loop.work.operands[1]

        def factors(step: Value) -> tuple[Value, Value]:
            across, down = (term := k.lanes(step, tile.depth)).as_columns, term.as_rows
            a = k.load(array, rows + across, needed & (across < count))
            return a, k.load(weights, down * pitch + column, (down < count) & self.has_unit)

        return tile.product(k, blocks(count, tile.depth), factors).to(self.loop.dtype)


def forward(work: Work, op: Recurrence, is_exact: bool) -> None:
    loop, (z, _, first_h, first_c, *_) = _Loop(work, op, is_exact), work.operands
    y, last_h, last_c, *saved = work.results
    hs, cs, hidden = loop.carried(first_h, 0), loop.carried(first_c, 0), loop.hidden
    turns = range(loop.steps)
    with work.kernel("lstm_step", math.prod(loop.grid), turns=turns, **loop.tile.options) as k:
        p, turn = _Program(k, loop), k.turn()
        is_active, before = p.length > turn, p.state(turn)
        h, c, gate_rows = p.load(hs, before), p.load(cs, before), p.sequence(turn, _GATES)
        pitch, sums = loop.directions * _GATES * hidden, []
        for gate in range(_GATES):
            column = (p.direction * _GATES + gate) * hidden + p.unit
            product = p.product(hs, before, is_active, hidden, column, pitch)
            sums.append(p.load(z, gate_rows, gate) + product)
        i, f, g = (
            squash(p.peeping(sums[n], n, c)) for n, squash in enumerate([sigmoid, sigmoid, tanh])
        )
        next_c = f * c + i * g
        o = sigmoid(p.peeping(sums[3], 3, next_c))
        next_h = o * tanh(next_c)
        p.store(hs, after := p.state(turn + 1), is_active.select(next_h, h))
        p.store(cs, after, is_active.select(next_c, c))
        rows = p.sequence(turn)
        for array, value in zip([y, *saved[1:]], [next_h, h, c], strict=False):
            p.store(array, rows, is_active.select(value, 0))
        for gate, value in enumerate([i, f, g, o] if saved else []):
            p.store(saved[0], gate_rows, is_active.select(value, 0), gate)
    loop.deliver(hs, loop.steps, last_h)
    loop.deliver(cs, loop.steps, last_c)


def backward(work: Work, op: LstmBackprop, is_exact: bool) -> None:
    loop = _Loop(work, op, is_exact)
    gates, _, last_dh, last_dc, _, _, cells, dy = work.operands
    dz, first_dh, first_dc = work.results
    dcs = loop.carried(last_dc, loop.steps)
    programs = math.prod(loop.grid)
    terms = _GATES * loop.hidden

    def dh_before(p: _Program, turn: Index) -> Value:
        """What that turn sends back to its h, or else the gradient of the final h."""
        is_active = p.length > turn
        column = (p.unit * loop.directions + p.direction) * terms
        sent = p.product(dz, p.sequence(turn, _GATES), is_active, terms, column, 1)
        return is_active.select(sent, p.load(last_dh, p.state()))

    turns = range(loop.steps)[::-1]
    with work.kernel("lstm_step_back", programs, turns=turns, **loop.tile.options) as k:
        p, turn = _Program(k, loop), k.turn()
        is_active, rows, gate_rows = p.length > turn, p.sequence(turn), p.sequence(turn, _GATES)
        i, f, g, o = (p.load(gates, gate_rows, gate) for gate in range(_GATES))
        c, dc = p.load(cells, rows), p.load(dcs, p.state(turn + 1))
        squashed, total = tanh(f * c + i * g), dh_before(p, turn + 1) + p.load(dy, rows)
        do = total * squashed * (o * (1 - o))
        after = p.peeping(dc + total * o * (1 - squashed * squashed), 3, do)
        slopes = after * g * (i * (1 - i)), after * c * (f * (1 - f)), after * i * (1 - g * g)
        earlier = after * f
        for gate, slope in enumerate(slopes):
            earlier = p.peeping(earlier, gate, slope)
        p.store(dcs, p.state(turn), is_active.select(earlier, dc))
        for gate, slope in enumerate([*slopes, do]):
            p.store(dz, gate_rows, is_active.select(slope, 0), gate)
    with work.kernel("lstm_step_back", programs, **loop.tile.options) as k:
        p = _Program(k, loop)
        p.store(first_dh, p.state(), dh_before(p, 0))
    loop.deliver(dcs, 0, first_dc)
