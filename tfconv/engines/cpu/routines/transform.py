"""Applying a small constant matrix along each axis of a tile, a vector of channels at a time."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import attrs
import numpy as np

from tfconv.engines.correlation import dense_steps
from tfconv.engines.cpu.codegen import Function, Index, Int, Pointer, Routine, Vec
from tfconv.engines.cpu.codegen.function import dot

Matrix = tuple[tuple[float, ...], ...]


class Place(NamedTuple):
    """Tiles in memory: where their offsets count from, and the step along each axis."""

    start: Pointer
    steps: Sequence[Index]


@attrs.frozen(cache_hash=True)
class Transform(Routine):
    dtype: np.dtype
    lanes: int
    matrices: tuple[Matrix, ...]

    @property
    def source_shape(self) -> list[int]:
        return [len(matrix[0]) for matrix in self.matrices]

    @property
    def target_shape(self) -> list[int]:
        return [len(matrix) for matrix in self.matrices]

    def call(
        self, k: Function, source: Place, target: Place, tiles: Pointer, count: Index, channels: Int
    ) -> None:
        """`tiles` holds pairs of offsets, into the source and into the target."""
        steps = k.table([*source.steps, *target.steps])
        k.call(self, source.start, target.start, steps, tiles, count, channels)

    def emit(
        self, k: Function, source: Pointer, target: Pointer, steps: Pointer, tiles: Pointer,
        count: Int, channels: Int,
    ) -> None:  # fmt: skip
        rank = len(self.matrices)
        source_steps = [steps[axis] for axis in range(rank)]
        target_steps = [steps[rank + axis] for axis in range(rank)]
        with k.loop(count) as tile:
            ends = (
                source.of(self.dtype) + tiles[2 * tile],
                target.of(self.dtype) + tiles[2 * tile + 1],
            )
            with k.loop(channels, step=self.lanes) as channel:
                shape = self.source_shape
                current = Place(ends[0] + channel, source_steps)
                for axis in range(rank):
                    shape[axis] = len(self.matrices[axis])
                    following = Place(ends[1] + channel, target_steps)
                    if axis < rank - 1:
                        between = k.local(math.prod(shape) * self.lanes, self.dtype)
                        following = Place(between, dense_steps(shape, self.lanes))
                    self._pass(k, axis, shape, current, following)
                    current = following

    def _pass(self, k: Function, axis: int, shape: list[int], source: Place, target: Place) -> None:
        program = linear_program(self.matrices[axis])
        others = [other for other, extent in enumerate(shape) if other != axis and extent > 1]
        with k.loops([shape[other] for other in others]) as index:
            from_, to = (
                place.start + dot([place.steps[other] for other in others], index)
                for place in (source, target)
            )

            @functools.cache
            def value(number: int) -> Vec:
                if number < program.inputs:
                    return (from_ + source.steps[axis] * number).load(self.lanes)
                terms = program.sums[number - program.inputs]
                if not terms:
                    return k.zeros(self.lanes, self.dtype)
                (factor, first), *rest = ((factor, value(term)) for factor, term in terms)
                total = first if factor == 1 else first * factor
                for factor, term in rest:
                    if abs(factor) == 1:
                        total = total + term if factor > 0 else total - term
                    else:
                        total = term.fma(factor, total)
                return total

            for row, number in enumerate(program.outputs):
                (to + target.steps[axis] * row).store(value(number))


@attrs.frozen(cache_hash=True)
class RareTransform(Transform):
    hot = False


class LinearProgram(NamedTuple):
    """Values are numbered: the inputs, then the sums, each of (factor, earlier value) terms."""

    inputs: int
    sums: list[list[tuple[float, int]]]
    outputs: list[int]

    @property
    def operations(self) -> int:
        return sum(len(terms) - (terms[0][0] == 1) for terms in self.sums if terms)


@functools.lru_cache(maxsize=1024)
def linear_program(matrix: Matrix) -> LinearProgram:
    """A cheap way to multiply by a matrix, which uses the symmetry of points p and -p.

    Two columns that differ only in signs are applied to the sum and the difference of their inputs.
    Two such rows are the sum and the difference of their even and odd parts.
    """
    rows = [list(row) for row in matrix]
    program = LinearProgram(len(rows[0]), [], [])
    operands = list(range(program.inputs))

    def define(factors: Sequence[float], values: Sequence[int]) -> int:
        terms = [(factor, value) for factor, value in zip(factors, values, strict=True) if factor]
        program.sums.append(sorted(terms, key=lambda term: term[0] != 1))
        return program.inputs + len(program.sums) - 1

    for left in _mirrored(list(zip(*rows, strict=True))):
        pair = operands[left : left + 2]
        operands[left : left + 2] = define((1, 1), pair), define((1, -1), pair)
        for row in rows:
            row[left : left + 2] = _halves(row[left], row[left + 1])

    outputs: dict[int, int] = {}
    for upper in _mirrored(rows):
        halves = zip(*map(_halves, rows[upper], rows[upper + 1]), strict=True)
        pair = [define(half, operands) for half in halves]
        outputs[upper], outputs[upper + 1] = define((1, 1), pair), define((1, -1), pair)
    program.outputs.extend(
        outputs[number] if number in outputs else define(row, operands)
        for number, row in enumerate(rows)
    )
    return program


def _halves(first: float, second: float) -> tuple[float, float]:
    return (first + second) / 2, (first - second) / 2


def _mirrored(lines: Sequence[Sequence[float]]) -> list[int]:
    """The first of each pair of neighbouring lines that are worth treating as a pair."""
    found: list[int] = []
    for number, (first, second) in enumerate(itertools.pairwise(lines)):
        alike = all(abs(a) == abs(b) for a, b in zip(first, second, strict=True))
        if alike and sum(map(bool, first)) > 2 and number - 1 not in found:
            found.append(number)
    return found
