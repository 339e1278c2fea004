"""The sliding-window tile, for sums with no channels to reuse a load across.

A tile is a few outputs in a line. Taps that lie as far apart as those outputs form a piece, and
read the same cells shifted by one: a tile of 10 and a piece of 5 make 50 products from 14 loads.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from tfconv.engines.correlation import Span
from tfconv.engines.cpu.codegen import Function, Int, Pointer, Vec
from tfconv.engines.cpu.codegen.function import Carry
from tfconv.engines.cpu.summation import BLOCK, summation, widest
from tfconv.engines.forking import cached_property


@attrs.frozen(slots=False)
class Pieces:
    """A filter's taps, cut into pieces along one axis and sorted by length."""

    taps: tuple[int, ...]
    axis: int
    period: int  # between the taps of a piece
    longest: int

    @classmethod
    def along(cls, axes: Sequence[Span], axis: int, spacing: int, longest: int) -> Pieces:
        """For tiles whose outputs are `spacing` positions apart, or 0 to forgo all reuse."""
        span = axes[axis]
        period, remainder = divmod(span.stride * spacing, span.dilation)
        period = span.taps if remainder or not spacing else min(period, span.taps)
        return cls(tuple(a.taps for a in axes), axis, period, longest)

    def _chain(self, taps: int) -> list[int]:
        """The lengths of the nearly equal pieces of a chain of taps."""
        count = -(-taps // self.longest)
        return [taps // count + (piece < taps % count) for piece in range(count)]

    @cached_property
    def counts(self) -> dict[int, int]:
        """How many pieces there are of each length."""
        shorter, longer_chains = divmod(self.taps[self.axis], self.period)
        lines = math.prod(self.taps) // self.taps[self.axis]
        counts: dict[int, int] = {}
        for taps, chains in ((shorter + 1, longer_chains), (shorter, self.period - longer_chains)):
            for length in self._chain(taps) if chains else ():
                counts[length] = counts.get(length, 0) + chains * lines
        return counts

    def members(self) -> Iterator[np.ndarray]:
        """For each length, a row per piece with the flat numbers of its taps."""
        numbers = np.moveaxis(np.arange(math.prod(self.taps)).reshape(self.taps), self.axis, -1)
        pieces: dict[int, list[np.ndarray]] = {length: [] for length in self.counts}
        for first in range(self.period):
            chain = np.arange(first, self.taps[self.axis], self.period)
            for piece in np.split(chain, np.cumsum(self._chain(len(chain)))[:-1]):
                pieces[len(piece)].append(piece)
        for length, alike in pieces.items():
            yield numbers[..., np.array(alike)].reshape(-1, length)


class Tile(NamedTuple):
    """`height` positions by `outputs` channels of vectors, kept flat with the position slowest."""

    dtype: np.dtype
    lanes: int
    height: int
    outputs: int
    lengths: tuple[int, ...]
    # The dtype that blocks of terms are added up in, or None if the sum is a single block.
    totals: np.dtype | None
    served: tuple[range, ...] = ()  # the outputs that each kind of piece adds to, if not all

    def cycles(self, pieces: Pieces, load_cycles: float, registers: int = 1) -> float:
        """For one pass over the pieces. An FMA takes half a cycle, with a latency of four."""
        total = 0.0
        for length, count in pieces.counts.items():
            weights = length * self.outputs
            loads = (self.height + length - 1) * load_cycles + weights / 2
            total += count * (
                max(registers * max(self.height * weights / 2, loads), 3.5 * length) + 1
            )
        return total

    def _products(self, length: int, outputs: range) -> Iterator[tuple[int, int, int]]:
        """(cell, slot in the tile, slot in the piece), in the order that loads each cell once."""
        for cell in range(self.height + length - 1):
            for tap in range(max(cell - self.height + 1, 0), min(cell + 1, length)):
                for output in outputs:
                    yield cell, (cell - tap) * self.outputs + output, tap * self.outputs + output

    def zeros(self, k: Function, dtype: np.dtype | None = None) -> list[Vec]:
        return [k.zeros(self.lanes, dtype or self.dtype)] * (self.height * self.outputs)

    def accumulate(
        self, k: Function, sums: list[Vec], counts: Pointer, cursors: Carry,
        read_piece: Callable[[int, Carry], tuple[Callable[[int], Vec], Callable[[int], Vec]]],
    ) -> None:  # fmt: skip
        """Add all the pieces' products to `sums`.

        `read_piece(length, cursors)` gives the loaders of the next piece's cells and weights, and
        moves the cursors on.
        """

        def add_pieces(kind: int, count: Int, tile: list[Vec]) -> None:
            state, length = [*tile, *cursors], self.lengths[kind]
            outputs = self.served[kind] if self.served else range(self.outputs)
            with k.loop(count, carry=state):
                moved = state[len(tile) :]
                cell, weight = map(functools.cache, read_piece(length, moved))
                for position, slot, tap in self._products(length, outputs):
                    state[slot] = cell(position).fma(weight(tap), state[slot]).pinned()
                state[len(tile) :] = moved
            tile[:], cursors[:] = state[: len(tile)], state[len(tile) :]

        for kind, length in enumerate(self.lengths):
            if self.totals is None:
                add_pieces(kind, counts[kind], sums)
                continue
            state, step = [*sums, *cursors], _SLIDING_BLOCK // length
            with k.loop(counts[kind], step=step, carry=state) as first:
                cursors[:], block = state[len(sums) :], self.zeros(k)
                add_pieces(kind, (counts[kind] - first).min(step), block)
                totals = (t + b.astype(self.totals) for t, b in zip(state, block, strict=False))
                state[:] = *totals, *cursors
            sums[:], cursors[:] = state[: len(sums)], state[len(sums) :]

    def differentiate(self, length: int, cell: Callable[[int], Vec], dy: list[Vec]) -> list[Vec]:
        """The same products summed the other way: a piece's share of the filter gradient."""
        cell = functools.cache(cell)
        sums: dict[int, Vec] = {}
        for position, slot, tap in self._products(length, range(self.outputs)):
            x = cell(position)
            sums[tap] = (x.fma(dy[slot], sums[tap]) if tap in sums else x * dy[slot]).pinned()
        return [sums[tap] for tap in range(length * self.outputs)]


_SLIDING_BLOCK = 112  # pieces leave blocks short, so there are more of them to allow for
_SINGLE_TOTALS_TERMS = 3500
TILES_PER_DRAIN = BLOCK  # how many tiles' gradients are added up before they move to float64


def totals_for_terms(terms: int, dtype: np.dtype) -> np.dtype | None:
    if terms <= summation(terms, dtype).block:
        return None
    return dtype if terms <= _SINGLE_TOTALS_TERMS else widest(dtype)


def tallest(registers: int, length: int, outputs: int) -> int:
    """Beside the tile, a piece's weights and one cell are live."""
    return (registers - 1 - length * outputs) // outputs


def heights(first: int, second: int = 0) -> tuple[int, ...]:
    """Tiles of these heights, tallest first, cover any line exactly."""
    return tuple(dict.fromkeys((first, second or (first + 1) // 3 + (first < 5) or 1, 1)))


def cover(count: int, heights: Sequence[int]) -> Iterator[int]:
    """How many tiles of each height a line takes."""
    for height in heights:
        tiles, count = divmod(count, height)
        yield tiles
