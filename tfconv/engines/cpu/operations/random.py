"""Uniform random numbers: the same bits as the op's NumPy evaluation."""

from __future__ import annotations

import attrs
import numpy as np

from tfconv.engines.correlation import SINGLE
from tfconv.engines.cpu.codegen import INDEX, Function, Int, Pointer, Routine, Vec
from tfconv.engines.cpu.job import Stage, Table
from tfconv.engines.cpu.pool import ARRAYS
from tfconv.engines.cpu.work import Work
from tfconv.ops.random import INCREMENT, ROUNDS, UNIFORM_BITS

_CELLS_PER_TASK = 8192


def uniform(seed: int, size: int) -> Work:
    table = Table.of([_signed(seed), size])
    tasks = -(-size // _CELLS_PER_TASK)
    return Work("generated", [Stage(_Uniform(), table, (ARRAYS,), tasks, 3 * size)], operands=4)


def _signed(bits: int) -> int:
    return int(np.uint64(bits).view(np.int64))


def _splitmix64(seed: Vec, counters: Vec) -> Vec:
    state = (counters + 1) * _signed(INCREMENT) + seed
    for shift, multiplier in ROUNDS:
        state = (state ^ (state >> shift)) * _signed(multiplier)
    return state


@attrs.frozen(cache_hash=True)
class _Uniform(Routine):
    def emit(self, k: Function, table: Pointer, task: Int, _: Pointer, arrays: Pointer) -> None:
        offset, first, step, result = (arrays[number].pointer() for number in range(1, 5))
        counter = (step[0] + offset[0]).splat(1, INDEX)
        key, start = _splitmix64(table.load(1), counter), task * _CELLS_PER_TASK
        for lanes, cell in k.vectors((table[1] - start).min(_CELLS_PER_TASK), (8, 1)):
            counters = (first[0] + start + cell).splat(lanes, INDEX) + k.vector(range(lanes), INDEX)
            whole = _splitmix64(key.shuffle([0] * lanes), counters) >> 64 - UNIFORM_BITS
            fraction = whole.astype(np.dtype(np.int32)).astype(SINGLE) * 2.0**-UNIFORM_BITS
            (result.of(SINGLE) + (start + cell)).store(fraction)
