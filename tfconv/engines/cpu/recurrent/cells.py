"""The gates of one sample's step, applied to its sums while they are in the level-1 cache."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import numpy as np

from tfconv.engines.cpu.codegen import Function, Int, Pointer, Routine, Vec
from tfconv.engines.cpu.routines import functions
from tfconv.ops.recurrence import GATES

GATE_COUNT = len(GATES)


class ForwardRows(NamedTuple):
    sums: Pointer
    h: Pointer
    c: Pointer
    next_h: Pointer
    next_c: Pointer
    z: Pointer
    y: Pointer
    # What is saved for the gradient.
    gates: Pointer | None = None
    earlier_h: Pointer | None = None
    earlier_c: Pointer | None = None


class BackwardRows(NamedTuple):
    dh: Pointer
    dc: Pointer
    next_dz: Pointer
    next_dc: Pointer
    gates: Pointer
    dz: Pointer
    earlier_c: Pointer
    dy: Pointer


# total + a gate's peephole * value, or just the total if that gate has none.
Peep = Callable[[Vec, int, Vec], Vec]


class _Pitches(NamedTuple):
    gate: Int
    sums: Int
    ahead: Int  # to the next step in a sequence of one gate


@attrs.frozen(cache_hash=True)
class Cell(Routine, abc.ABC):
    dtype: np.dtype
    lanes: int
    peeping: tuple[int, ...]

    @property
    @abc.abstractmethod
    def row_count(self) -> int: ...

    @abc.abstractmethod
    def _step(self, rows: list[Any], peep: Peep, pitches: _Pitches) -> None:
        """For one vector of units."""

    def emit(
        self, k: Function, rows: Pointer, peepholes: Pointer, units: Int,
        gate_pitch: Int, sums_pitch: Int, ahead: Int,
    ) -> None:  # fmt: skip
        starts = [rows[number].pointer(self.dtype) for number in range(self.row_count)]
        pitches = _Pitches(gate_pitch, sums_pitch, ahead)

        def peep(unit: Int, total: Vec, gate: int, value: Vec) -> Vec:
            if gate not in self.peeping:
                return total
            weights = peepholes.of(self.dtype) + (self.peeping.index(gate) * gate_pitch + unit)
            return weights.load(self.lanes).fma(value, total)

        with k.loop(units, step=self.lanes) as following:
            # No row is both read and written, so the last vector can overlap the one before.
            unit = following.min(units - self.lanes)
            self._step([start + unit for start in starts], functools.partial(peep, unit), pitches)

    def _load_ahead(self, row: Pointer, ahead: Int) -> Vec:
        (row + ahead).prefetch()
        return row.load(self.lanes)

    def _store_ahead(self, row: Pointer, ahead: Int, value: Vec) -> None:
        (row + ahead).prefetch()
        row.store(value)


@attrs.frozen(cache_hash=True)
class ForwardCell(Cell):
    saves: bool

    @property
    def row_count(self) -> int:
        return len(ForwardRows._fields) - (0 if self.saves else len(ForwardRows._field_defaults))

    def _gate(self, r: ForwardRows, gate: int, c: Vec, peep: Peep, pitches: _Pitches) -> Vec:
        at, ahead = gate * pitches.gate, pitches.ahead * GATE_COUNT
        total = self._load_ahead(r.z + at, ahead) + (r.sums + gate * pitches.sums).load(self.lanes)
        value = (functions.tanh if gate == 2 else functions.gate)(peep(total, gate, c))
        if r.gates is not None:
            self._store_ahead(r.gates + at, ahead, value)
        return value

    def _step(self, rows: list[Any], peep: Peep, pitches: _Pitches) -> None:
        r = ForwardRows(*rows)
        c = r.c.load(self.lanes)
        i, f, g = (self._gate(r, gate, c, peep, pitches) for gate in range(3))
        r.next_c.store(next_c := f.fma(c, i * g))
        r.next_h.store(h := self._gate(r, 3, next_c, peep, pitches) * functions.tanh(next_c))
        self._store_ahead(r.y, pitches.ahead, h)
        if r.earlier_h is not None and r.earlier_c is not None:
            self._store_ahead(r.earlier_h, pitches.ahead, r.h.load(self.lanes))
            self._store_ahead(r.earlier_c, pitches.ahead, c)


@attrs.frozen(cache_hash=True)
class BackwardCell(Cell):
    @property
    def row_count(self) -> int:
        return len(BackwardRows._fields)

    def _step(self, rows: list[Any], peep: Peep, pitches: _Pitches) -> None:
        r, lanes, ahead = BackwardRows(*rows), self.lanes, pitches.ahead
        i, f, g, o = (
            self._load_ahead(r.gates + gate * pitches.gate, ahead * GATE_COUNT)
            for gate in range(GATE_COUNT)
        )
        c, one = self._load_ahead(r.earlier_c, ahead), i.filled(1)
        dh = r.dh.load(lanes) + self._load_ahead(r.dy, ahead)
        squashed = functions.tanh(f.fma(c, i * g))
        do = dh * squashed * (o * (one - o))
        after = peep((dh * o).fma(one - squashed * squashed, r.dc.load(lanes)), 3, do)
        dz = after * g * (i * (one - i)), after * c * (f * (one - f)), after * i * (one - g * g), do
        dc = after * f
        for gate in range(3):
            dc = peep(dc, gate, dz[gate])
        r.next_dc.store(dc)
        for gate, value in enumerate(dz):
            (r.next_dz + gate * pitches.gate).store(value)
            self._store_ahead(r.dz + gate * pitches.gate, ahead * GATE_COUNT, value)
