"""The passes of the transform, on a plane: all its real parts, and then all its imaginary ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import attrs

from tfconv.engines.correlation import DOUBLE
from tfconv.engines.cpu.codegen import Function, Index, Int, Pointer, Routine, Vec
from tfconv.engines.cpu.routines.copy import transpose

LEAF = 16  # cells: four vectors of four, whose two passes stay in registers
LEAF_TWIDDLES = 32  # doubles: three complex numbers, padding, and three complex vectors


@attrs.frozen
class Complex:
    real: Vec
    imag: Vec

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex) -> Complex:
        return Complex(
            (-self.imag).fma(other.imag, self.real * other.real),
            self.imag.fma(other.real, self.real * other.imag),
        )

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def scaled(self, factor: Vec | float, addend: Complex | None) -> Complex:
        if addend is None:
            return Complex(self.real * factor, self.imag * factor)
        return Complex(self.real.fma(factor, addend.real), self.imag.fma(factor, addend.imag))

    def plus_and_minus_i_times(self, other: Complex) -> tuple[Complex, Complex]:
        return (
            Complex(self.real - other.imag, self.imag + other.real),
            Complex(self.real + other.imag, self.imag - other.real),
        )


class Cells(NamedTuple):
    """A place in a plane."""

    real: Pointer
    imag: Pointer

    @classmethod
    def of(cls, plane: Pointer, half: Index) -> Cells:
        return cls(plane.of(DOUBLE), plane.of(DOUBLE) + half)

    def at(self, offset: Index) -> Cells:
        return Cells(self.real + offset, self.imag + offset)

    def load(self, lanes: int) -> Complex:
        return Complex(self.real.load(lanes), self.imag.load(lanes))

    def broadcast(self, lanes: int) -> Complex:
        return Complex(self.real.broadcast(lanes), self.imag.broadcast(lanes))

    def store(self, value: Complex) -> None:
        self.real.store(value.real)
        self.imag.store(value.imag)


def _dft(x: Sequence[Complex]) -> list[Complex]:
    """Output k is the sum of x[j] * exp(2 pi i j k / n), for an n of 2, 4 or any odd number."""
    n = len(x)
    if n == 2:
        return [x[0] + x[1], x[0] - x[1]]
    if n == 4:
        first, third = _dft([x[0] + x[2], x[1] + x[3]])
        second, fourth = (x[0] - x[2]).plus_and_minus_i_times(x[1] - x[3])
        return [first, second, third, fourth]
    # Inputs j and n - j share a cosine and have opposite sines, and so do the outputs.
    pairs = {j: _dft([x[j], x[n - j]]) for j in range(1, n // 2 + 1)}
    y = [sum((total for total, _ in pairs.values()), x[0])] * n
    for k in pairs:
        even, odd = x[0], None
        for j, (total, difference) in pairs.items():
            angle = 2 * math.pi * (j * k % n) / n
            even = total.scaled(math.cos(angle), even)
            odd = difference.scaled(math.sin(angle), odd)
        assert odd
        y[k], y[n - k] = even.plus_and_minus_i_times(odd)
    return y


def _butterfly(
    x: Sequence[Complex], twiddles: Sequence[Complex], is_inverse: bool
) -> list[Complex]:
    """The inverse is given its cells with their two parts exchanged, which conjugates it."""
    first, *others = _dft(x) if is_inverse else x
    turned = [first, *(cell * twiddle for cell, twiddle in zip(others, twiddles, strict=True))]
    return turned if is_inverse else _dft(turned)


def _following(number: Int, period: Int) -> Int:
    return (number + 1).equals(period).select(number * 0, number + 1)


@attrs.frozen(cache_hash=True)
class Pass(Routine):
    """Splits each of some polynomials into `radix` of `stride` cells, or joins them again.

    A polynomial's twiddles are the same for all its cells. They repeat with some period.
    """

    radix: int
    is_inverse: bool

    def emit(
        self, k: Function, real: Pointer, imag: Pointer, start: Int, stop: Int, stride: Int,
        table: Pointer, period: Int,
    ) -> None:  # fmt: skip
        lanes, span = k.machine.lanes(DOUBLE), stride * self.radix
        plane, number = Cells(real.of(DOUBLE), imag.of(DOUBLE)), [start // span % period]
        with k.loop(stop, start=start, step=span, carry=number) as first:
            entry = Cells.of(table, 1).at(number[0] * (2 * self.radix - 2))
            twiddles = [entry.at(2 * j).broadcast(lanes) for j in range(self.radix - 1)]
            parts = [plane.at(first + stride * j) for j in range(self.radix)]
            with k.loop(stride, step=lanes) as cell:
                x = [part.at(cell).load(lanes) for part in parts]
                for part, y in zip(parts, _butterfly(x, twiddles, self.is_inverse), strict=True):
                    part.at(cell).store(y)
            number[0] = _following(number[0], period)


@attrs.frozen(cache_hash=True)
class Leaves(Routine):
    """The last two passes. The second would run within a vector, so the cells are transposed."""

    is_inverse: bool

    def emit(
        self, k: Function, real: Pointer, imag: Pointer, start: Int, stop: Int, _: Int,
        table: Pointer, period: Int,
    ) -> None:  # fmt: skip
        plane, number = Cells(real.of(DOUBLE), imag.of(DOUBLE)), [start // LEAF % period]
        with k.loop(stop, start=start, step=LEAF, carry=number) as first:
            entry = table.of(DOUBLE) + number[0] * LEAF_TWIDDLES
            rows = [plane.at(first).at(4 * row) for row in range(4)]
            x = [row.load(4) for row in rows]
            for turn in range(2):
                if turn:
                    reals = transpose([c.real for c in x])
                    imags = transpose([c.imag for c in x])
                    x = list(map(Complex, reals, imags))
                if turn == self.is_inverse:
                    twiddles = [Cells.of(entry + 2 * j, 1).broadcast(4) for j in range(3)]
                else:
                    twiddles = [Cells.of(entry + 8 * j, 4).load(4) for j in range(1, 4)]
                x = _butterfly(x, twiddles, self.is_inverse)
            for row, value in zip(rows, x, strict=True):
                row.store(value)
            number[0] = _following(number[0], period)
