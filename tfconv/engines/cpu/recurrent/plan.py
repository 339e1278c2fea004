"""Sharing a time loop among the cores.

A task has one direction, some samples and some hidden units. If it has all the units it needs no
other task, and runs many steps at once. Otherwise the tasks meet after every step, which pays where
that lets each core keep its part of the weights in its own cache. No choice here changes a bit.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import attrs
import numpy as np

from tfconv.engines.cpu import convolutions
from tfconv.engines.cpu.boxes import round_up
from tfconv.engines.cpu.job import Arena, Stage, Table, Team
from tfconv.engines.cpu.operations import moves
from tfconv.engines.cpu.packing import Filter, Panels
from tfconv.engines.cpu.patch import skewed
from tfconv.engines.cpu.pool import WORKSPACE, array
from tfconv.engines.cpu.recurrent.cells import BackwardCell, Cell, ForwardCell
from tfconv.engines.cpu.recurrent.loop import (
    LENGTHS,
    PEEPHOLES,
    WEIGHTS,
    C,
    H,
    Loop,
    Parameters,
    unit_edge,
)
from tfconv.engines.cpu.routines.copy import Clear, Copy
from tfconv.engines.cpu.routines.product import product_for_rows
from tfconv.engines.cpu.work import Work
from tfconv.engines.views import View
from tfconv.graph.spec import Spec, known
from tfconv.ops.recurrence import PEEPING, LstmBackprop, Recurrence, checked_lengths

_MOST_ROWS = 64  # in a task, so that their sums stay in the cache
_MEETING_CYCLES = 3000
_GATE_CYCLES = 7  # for each hidden unit
_ROUND_CYCLES = 100_000_000  # Ctrl-C waits for a round to end


class _Split(NamedTuple):
    cycles: float  # of a step, from start to end
    sample_parts: int
    unit_parts: int


@attrs.frozen
class _Lengths:
    """The preparation that makes lengths safe for generated code."""

    steps: int

    def __call__(self, lengths: np.ndarray, /) -> np.ndarray:
        return checked_lengths(lengths, self.steps)


def plan(op: Recurrence | LstmBackprop, operands: Sequence[Spec], team: Team) -> Work | None:
    dtype = operands[0].dtype
    first, second, directions, gates, hidden = known(operands[0].shape)
    if 0 in operands[0].shape:
        return None
    batch, steps = (first, second) if op.batch_first else (second, first)
    split = _split(team, directions, batch, hidden, dtype)
    rows = -(-batch // split.sample_parts)
    is_forward = isinstance(op, Recurrence)
    product = product_for_rows(team.machine, dtype, hidden, rows)
    columns = directions * gates * hidden
    cell = _cell(op, operands, team)
    if is_forward:  # h @ u, with a group for each gate
        weights = Filter(
            dtype, dtype, (1,), (0,), directions * gates, hidden, hidden, hidden, columns, 1
        )
    else:  # dz @ transpose(u)
        terms = gates * hidden
        weights = Filter(dtype, dtype, (1,), (0,), directions, terms, hidden, terms, 1, columns)
    packing = Panels(weights, product.width, 1)

    turns = steps + (not is_forward)
    tasks = directions * split.sample_parts * split.unit_parts
    per_round = 1 if split.unit_parts > 1 else math.ceil(_ROUND_CYCLES / split.cycles)
    sums_pitch = round_up(hidden // split.unit_parts + 2 * product.width, 16)
    carried_pitch, state_pitch = (skewed(round_up(n, 16), dtype) for n in (weights.inputs, hidden))
    scratch, workspace, itemsize = Arena(), Arena(), dtype.itemsize
    parameters = Parameters(
        steps=steps,
        turns=turns,
        turns_per_round=per_round,
        batch=batch,
        hidden=hidden,
        directions=directions,
        reversed=sum(flag << n for n, flag in enumerate(op.reversed)),
        time_pitch=1 if op.batch_first else batch,
        sample_pitch=steps if op.batch_first else 1,
        sample_parts=split.sample_parts,
        unit_parts=split.unit_parts,
        terms=Table.of_array(np.arange(weights.inputs)),
        panels=packing.panels,
        panel_size=packing.panel_size,
        carried_at=workspace.take(2 * directions * batch * carried_pitch, itemsize),
        carried_pitch=carried_pitch,
        cells_at=workspace.take(2 * directions * batch * state_pitch, itemsize),
        cells_pitch=state_pitch,
        sums_at=scratch.take(rows * gates * sums_pitch, itemsize),
        sums_pitch=sums_pitch,
        rows_at=scratch.take(2 * rows),
    )
    loop = Stage(
        Loop(product.whole, product.rest, cell, Clear(dtype), Copy(dtype, dtype)),
        Table.of(parameters), (array(WEIGHTS), WORKSPACE), tasks * -(-turns // per_round),
        split.cycles * turns * min(tasks, team.threads), scratch.size, tasks_per_round=tasks,
    )  # fmt: skip
    # A sample of no steps ends as it starts.
    size = operands[H].nbytes
    passing = [
        moves.move([size], 1, View(state, 0, [1]), View(len(operands) + result, 0, [1]))
        for result, state in enumerate((H, C), 1)
    ]
    preparations = {WEIGHTS: convolutions.packer(packing, team), LENGTHS: _Lengths(steps)}
    name = f"generated, in {directions}x{split.sample_parts}x{split.unit_parts} parts"
    return Work(name, [*passing, loop], len(operands), workspace.size, preparations)


def _cell(op: Recurrence | LstmBackprop, operands: Sequence[Spec], team: Team) -> Cell:
    dtype = operands[0].dtype
    _, peepholes, hidden = known(operands[PEEPHOLES].shape)
    lanes = _cell_lanes(team, hidden, dtype)
    if isinstance(op, Recurrence):
        return ForwardCell(dtype, lanes, PEEPING[peepholes], op.saves)
    return BackwardCell(dtype, lanes, PEEPING[peepholes])


def _cell_lanes(team: Team, hidden: int, dtype: np.dtype) -> int:
    """Two registers at a time, as one would wait for its own long chain of results."""
    return min(2 * team.machine.lanes(dtype), 1 << hidden.bit_length() - 1)


def _split(team: Team, directions: int, batch: int, hidden: int, dtype: np.dtype) -> _Split:
    (machine, threads), options = team, []
    fewest, lanes = -(-batch // _MOST_ROWS), _cell_lanes(team, hidden, dtype)
    for more, unit_parts in itertools.product(range(threads), range(1, threads + 1)):
        sample_parts = min(fewest + more, batch)
        rows = -(-batch // sample_parts)
        tasks = directions * sample_parts * unit_parts
        product = product_for_rows(team.machine, dtype, hidden, rows)
        edges = [unit_edge(hidden, n, unit_parts, product.width) for n in range(unit_parts)]
        sizes = [stop - start for start, stop in itertools.pairwise([*edges, hidden])]
        if unit_parts > 1 and (tasks > threads * fewest or min(sizes) < lanes):
            continue
        units = max(sizes)
        weight_bytes = 4 * hidden * units * dtype.itemsize
        streaming = weight_bytes / (28 if weight_bytes <= machine.l2_bytes else 14)
        sums = max(4 * units * product.term_cycles(rows, hidden), streaming) + streaming / 8
        cycles = -(-tasks // threads) * (sums + rows * units * _GATE_CYCLES + 200)
        meeting = (unit_parts > 1) * (_MEETING_CYCLES + rows * hidden)
        options.append(_Split(cycles + meeting, sample_parts, unit_parts))
    return min(options)
