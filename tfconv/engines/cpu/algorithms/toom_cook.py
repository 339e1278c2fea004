"""The matrices of Winograd's minimal filtering along one axis, derived from their points.

    y = A (G w * B x)

The transpose of polynomial multiplication by evaluation and interpolation: `G` and the transpose of
`A` evaluate at the points, and `B` is the transpose of the interpolation. Strided and long filters
are cut into shorter, unstrided ones, whose matrices are stacked.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction

import attrs
import numpy as np

from tfconv.engines.forking import cached_property

Matrix = tuple[tuple[float, ...], ...]

_INFINITY = None
# For each number of products, the points that a search over eighths and thirds found to have the
# least gain. Each stands for itself and its negative, so that rows of the transforms share sums.
_POINTS: dict[int, tuple[Sequence[Fraction | None], str]] = {
    3: ([Fraction(0)], "1"),
    4: ([Fraction(0), _INFINITY], "1"),
    5: ([Fraction(0)], "3/4 5/2"),
    6: ([Fraction(0), _INFINITY], "2/3 3/2"),
    7: ([_INFINITY], "1/3 7/8 7/4"),
    8: ([Fraction(0), _INFINITY], "1/2 1 2"),
    9: ([_INFINITY], "1/4 5/8 5/4 2"),
    10: ([Fraction(0), _INFINITY], "3/8 3/4 4/3 5/2"),
}
_MOST_PRODUCTS = 24


@attrs.frozen(slots=False, cache_hash=True)
class Scheme:
    """`tile` outputs of a filter along one axis, in pieces of at most `longest` taps."""

    tile: int
    taps: int
    stride: int
    longest: int

    @cached_property
    def _pieces(self) -> list[range]:
        pieces = []
        for phase in range(min(self.stride, self.taps)):
            taps = range(phase, self.taps, self.stride)
            count = -(-len(taps) // self.longest)
            edges = [len(taps) * piece // count for piece in range(count + 1)]
            pieces += [taps[start:stop] for start, stop in itertools.pairwise(edges)]
        return pieces

    @cached_property
    def products(self) -> int:
        return sum(self.tile + len(piece) - 1 for piece in self._pieces)

    @property
    def cells(self) -> int:
        """How many inputs a tile reads."""
        return (self.tile - 1) * self.stride + self.taps

    @cached_property
    def _matrices(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        a = np.zeros((self.tile, self.products))
        g = np.zeros((self.products, self.taps))
        b, first = np.zeros((self.products, self.cells)), 0
        for piece in self._pieces:
            count = self.tile + len(piece) - 1
            rows = slice(first, first + count)
            cells = piece[0] + self.stride * np.arange(count)
            a[:, rows], g[rows, piece], b[rows, cells] = _minimal(self.tile, len(piece))
            first += count
        return a, g, b

    def matrix(self, name: str) -> Matrix:
        """By its letter, with ".T" to transpose it. "E" takes squared weights to squared errors."""
        a, g, b = self._matrices
        errors = (a * np.abs(b).sum(axis=1)) ** 2
        matrix = {"A": a, "G": g, "B": b, "A.T": a.T, "G.T": g.T, "E": errors}[name]
        return tuple(map(tuple, matrix.tolist()))

    @cached_property
    def dense_gain(self) -> float:
        """How far the guard expects rounding to be magnified, for random weights."""
        squared = np.array(self.matrix("E")) @ (self._matrices[1] ** 2).sum(axis=1)
        return float(np.sqrt(squared.max())) / self.taps

    @cached_property
    def typical_gain(self) -> float:
        """How far rounding is magnified on normal random data, on average."""
        a, g, b = self._matrices
        return float(np.sqrt(np.mean(a**2 * (b**2).sum(axis=1) @ (g**2).mean(axis=1))))


@functools.lru_cache(maxsize=256)
def schemes(taps: int, stride: int) -> tuple[Scheme, ...]:
    """The schemes worth weighing for an axis, beginning with the one that transforms nothing."""
    return tuple(_schemes(taps, stride))


def _schemes(taps: int, stride: int) -> Iterator[Scheme]:
    if taps > _MOST_PRODUCTS or stride > 4:
        return
    yield Scheme(1, taps, stride, 1)
    chain = -(-taps // stride)
    lengths = {-(-chain // pieces) for pieces in range(1, 5)}
    for tile in range(2, 9):
        for longest in lengths - {1}:
            scheme = Scheme(tile, taps, stride, longest)
            if tile + longest - 1 in _POINTS and scheme.products <= _MOST_PRODUCTS:
                yield scheme


@functools.cache
def _minimal(tile: int, taps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A, G and B for `tile` outputs of `taps` taps, in exact arithmetic until the end."""
    if taps == 1:
        return np.eye(tile), np.ones((tile, 1)), np.eye(tile)
    points, divisors, b = _interpolation(tile + taps - 1)
    a = [_powers(point, tile) for point in points]
    g = [
        [power / divisor for power in _powers(point, taps)]
        for point, divisor in zip(points, divisors, strict=True)
    ]
    return np.array(a, float).T, np.array(g, float), b


@functools.cache
def _interpolation(count: int) -> tuple[list[Fraction | None], list[Fraction], np.ndarray]:
    """The points, and Lagrange's basis polynomials as divisors and monic rows.

    The rows are B. The divisors move into G, which is used least.
    """
    singles, pairs = _POINTS[count]
    points = [*singles, *(sign * Fraction(point) for point in pairs.split() for sign in (1, -1))]
    finite = [point for point in points if point is not _INFINITY]
    divisors, rows = [], []
    for point in points:
        basis, divisor = [Fraction(1)], Fraction(1)
        for other in finite:
            if other != point:
                padded = [Fraction(0), *basis, Fraction(0)]
                basis = [low - other * high for low, high in itertools.pairwise(padded)]
                divisor *= 1 if point is _INFINITY else point - other
        divisors.append(divisor)
        rows.append([*basis, *[0] * (count - len(basis))])
    return points, divisors, np.array(rows, float)


def _powers(point: Fraction | None, terms: int) -> list[Fraction]:
    if point is _INFINITY:  # where a polynomial's value is its leading coefficient
        return [Fraction(power == terms - 1) for power in range(terms)]
    return [point**power for power in range(terms)]
