"""An N-d transform of real cells, in place, under which a correlation is a product.

Along an axis, cells are the coefficients of a polynomial modulo z**n - c. A pass of radix r takes
its remainders modulo each z**(n/r) - (an r-th root of c), until only values are left. They come
out in no useful order, which a product does not mind.

Real cells need no step of their own: modulo z**n + 1, a real polynomial is determined by its
remainder modulo z**(n/2) - i, which is its first half plus i times its second half. So along the
first axis, what wraps around comes back negated. Overlap-save discards that anyway.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple

import attrs
import numpy as np

from tfconv.engines.correlation import DOUBLE
from tfconv.engines.cpu.codegen import Function, Index, Int, N, Pointer, Routine
from tfconv.engines.cpu.fourier.butterflies import LEAF, LEAF_TWIDDLES, Cells, Leaves, Pass
from tfconv.engines.cpu.job import Table

RADICES = (4, 2, 3, 5)  # in the order that they are used
_CHUNK = 1280  # complex cells that stay in the level-1 cache


class _Plan(NamedTuple, Generic[N]):
    half: N  # of the cells
    chunk: N
    passes: N
    pass_count: N


class _Step(NamedTuple, Generic[N]):
    radix: N
    stride: N
    twiddles: N
    period: N


@functools.lru_cache(maxsize=32)
def plan(lengths: tuple[int, ...]) -> Table:
    """The first length is even, and the last, even if it is halved, is a multiple of LEAF."""
    stride = half = math.prod(lengths) // 2
    steps = []
    for axis, length in enumerate(lengths):
        for radix, twiddles in _passes(length, axis == 0, axis == len(lengths) - 1):
            stride //= radix
            steps.append(
                _Step(radix, stride, Table.of_array(twiddles.view(np.int64)), len(twiddles))
            )
    chunk = max(step.radix * step.stride for step in steps if step.radix * step.stride <= _CHUNK)
    return Table.of(_Plan(half, chunk, Table.of(*steps), len(steps)))


def _passes(length: int, is_halved: bool, is_last: bool) -> Iterator[tuple[int, np.ndarray]]:
    """The radices along an axis, each with a row of twiddles for each polynomial."""
    # Each polynomial's c, in whole numbers of this part of a turn.
    circle, angles = 4 * length, np.array([length * is_halved])

    def split(radix: int) -> np.ndarray:
        nonlocal angles
        roots = angles[:, None] // radix
        angles = (roots + np.arange(radix) * (circle // radix)).ravel()
        nearest = (roots * np.arange(1, radix) + circle // 2) % circle - circle // 2
        return np.asarray(np.exp(2j * np.pi / circle * nearest))

    left = length // (2 if is_halved else 1) // (LEAF if is_last else 1)
    for radix in RADICES:
        while left % radix == 0:
            left //= radix
            yield radix, split(radix).view(np.float64)
    if is_last:
        table = np.zeros((len(angles), LEAF_TWIDDLES))
        table[:, :6] = split(4).view(np.float64)
        table[:, 8:] = split(4).view(np.float64).reshape(-1, 4, 6).mT.reshape(-1, 24)
        yield LEAF, table


@attrs.frozen(cache_hash=True)
class Transform(Routine):
    """There and back multiplies by half the number of cells."""

    is_inverse: bool
    passes: tuple[Routine, ...] = attrs.field()

    @passes.default
    def _passes(self) -> tuple[Routine, ...]:
        return (*(Pass(radix, self.is_inverse) for radix in RADICES), Leaves(self.is_inverse))

    def emit(self, k: Function, table: Pointer, plane: Pointer) -> None:
        p = k.read(_Plan, table)
        parts = Cells.of(plane, p.half)[:: -1 if self.is_inverse else 1]
        # Depth first: a large polynomial is split before its first chunk, or joined after its last.
        with k.loop(p.half, step=p.chunk) as chunk, k.loop(p.pass_count) as turn:
            step = k.read(
                _Step, p.passes.pointer(), p.pass_count - 1 - turn if self.is_inverse else turn
            )
            size = k.int(step.radix * step.stride).max(p.chunk)
            edge = chunk + p.chunk if self.is_inverse else chunk
            start = edge - size if self.is_inverse else edge
            with k.when((edge % size).equals(0)):
                for radix, routine in zip((*RADICES, LEAF), self.passes, strict=True):
                    with k.when(k.int(step.radix).equals(radix)):
                        k.call(routine, *parts, start, start + size, *step[1:])


@attrs.frozen(cache_hash=True)
class Multiply(Routine):
    """A plane's product with another's conjugate, scaled for the inverse. It may be in place."""

    def call(self, k: Function, planes: Sequence[Pointer], cells: Int, accumulate: Index) -> None:
        """The planes are the two factors and the result."""
        k.call(self, *planes, cells >> 1, accumulate)

    def emit(
        self, k: Function, a: Pointer, b: Pointer, total: Pointer, half: Int, accumulate: Int
    ) -> None:
        lanes = k.machine.lanes(DOUBLE)
        scale = (count := half.splat(lanes, DOUBLE)).filled(1) / count
        for adds in (False, True):
            with k.when(accumulate > 0 if adds else accumulate.equals(0)):  # noqa: SIM117
                with k.loop(half, step=lanes) as cell:
                    first, second, target = (Cells.of(p, half).at(cell) for p in (a, b, total))
                    product = first.load(lanes) * second.load(lanes).conjugate()
                    target.store(product.scaled(scale, target.load(lanes) if adds else None))
