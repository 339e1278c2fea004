"""Splitting the sum of a filter gradient into parts, and adding the parts up.

The split never depends on the number of threads, and the parts are added in order, so neither do
the result's bits.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Generic, NamedTuple

import attrs
import numpy as np

from tfconv.engines.correlation import Correlation
from tfconv.engines.cpu.algorithms.base import Algorithm, Stages
from tfconv.engines.cpu.boxes import Box, grid
from tfconv.engines.cpu.codegen import Function, Int, N, Pointer, Routine
from tfconv.engines.cpu.job import Stage, Table
from tfconv.engines.cpu.packing import Packing
from tfconv.engines.cpu.pool import Operand
from tfconv.engines.cpu.summation import widest

_MOST_BYTES = 32 << 20
_SERIAL_CYCLES = 40_000
_TASK_CYCLES = 200_000_000  # at most, as Ctrl-C waits for a task to end
_CELLS_PER_TASK = 8192


class _Split(NamedTuple, Generic[N]):
    parts: N
    boxes: N
    box_grid: N
    chunk_grid: N
    part_size: N


class Split(NamedTuple):
    """Each task takes one chunk of the filter's channels through one part of the boxes."""

    table: Table
    parts: int
    tasks: int
    boxes_per_part: int

    @classmethod
    def of(
        cls,
        algorithm: Algorithm,
        exact: Correlation,
        part_size: int,
        dtype: np.dtype,
        part_cycles: float = 0,
    ) -> Split:
        """`part_cycles` are what each part takes beside being added up."""
        part_bytes = part_size * dtype.itemsize
        rank, machine, cycles = algorithm.rank, algorithm.machine, algorithm.work
        box_grid, boxes = grid(exact.positions, algorithm.box[:rank])
        chunk_grid, chunks = grid(algorithm.extents[rank:], algorithm.box[rank:])
        # As many as keep the cores busy, for as long as adding them up costs 2% at most.
        affordable = 0.02 * cycles / (part_cycles + part_bytes / 6 + 200 * chunks)
        wanted = max(min(4 * machine.cores / chunks, affordable), cycles / chunks / _TASK_CYCLES)
        if cycles > _SERIAL_CYCLES and chunks < 4 * machine.nominal_threads:
            wanted = max(
                wanted, machine.nominal_threads // math.gcd(chunks, machine.nominal_threads)
            )
        allowed = max(min(int(wanted), boxes, _MOST_BYTES // part_bytes), 1)
        parts = 1 << allowed.bit_length() - 1
        table = Table.of(_Split(parts, boxes, box_grid, chunk_grid, part_size))
        return cls(table, parts, parts * chunks, -(-boxes // parts))

    def unpacked(
        self, stage: Stage, packing: Packing, dtype: np.dtype, workspace: Operand, dw: Operand
    ) -> Stages:
        """A stage that leaves packed parts in the workspace, and all that follows it."""
        total = add_parts(self.parts, packing.size, workspace, dtype, workspace, dtype)
        stages = [stage, *[total] * (self.parts > 1), packing.unpack(workspace, dtype, dw)]
        return Stages(stages, self.parts * packing.size * dtype.itemsize)


class Share:
    """In a kernel, one task of a split."""

    def __init__(self, k: Function, table: Int, task: Int, channel_axes: int) -> None:
        self._k = k
        self._split: _Split[Int] = k.read(_Split, table.pointer())
        chunk, self._part = divmod(task, self._split.parts)
        self.channels = Box.locate(self._split.chunk_grid, channel_axes, chunk)

    def part_of(self, parts: Pointer) -> Pointer:
        return parts + self._k.int(self._part * self._split.part_size)

    def _start(self, part: Int) -> Int:
        return self._split.boxes * part // self._split.parts

    def box(self, rank: int, earlier: Int) -> Box:
        return Box.locate(self._split.box_grid, rank, self._start(self._part) + earlier)

    @contextlib.contextmanager
    def boxes(self, rank: int) -> Iterator[tuple[Box, Int]]:
        """Loop over the part's boxes, each with the number of those before it."""
        with self._k.loop(self._start(self._part + 1) - self._start(self._part)) as earlier:
            yield self.box(rank, earlier), earlier


class _Parameters(NamedTuple, Generic[N]):
    size: N
    parts: N


def add_parts(
    parts: int, size: int, source: Operand, source_dtype: np.dtype, target: Operand, dtype: np.dtype
) -> Stage:
    """Sum consecutive arrays of `size` cells, widely. The target may be the first of them."""
    parameters = Table.of(_Parameters(size, parts))
    tasks = -(-size // _CELLS_PER_TASK)
    return Stage(
        _AddParts(source_dtype, dtype), parameters, (source, target), tasks, parts * size / 2
    )


@attrs.frozen(cache_hash=True)
class _AddParts(Routine):
    source: np.dtype
    target: np.dtype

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
        start = task * _CELLS_PER_TASK
        for lanes, offset in k.vectors((p.size - start).min(_CELLS_PER_TASK), (16, 1)):
            total = [k.zeros(lanes, widest(self.source))]
            with k.loop(p.parts, carry=total) as part:
                cells = source.of(self.source) + (part * p.size + start + offset)
                total[0] += cells.load(lanes).astype(total[0].dtype)
            (target.of(self.target) + (start + offset)).store(total[0])
