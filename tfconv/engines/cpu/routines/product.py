"""The register-tile matrix product under the direct and Winograd algorithms.

    c[rows[i].c + j] (+)= the sum over t of a[rows[i].a + terms[t]] * b[t * b_step + j]

Both axes of `a` go through tables of offsets. With pixels as rows and taps as terms this is a
convolution; the other way round it is a filter gradient; and it knows nothing of rank, stride,
dilation or layout.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import attrs
import numpy as np

from tfconv.engines.cpu.codegen import Function, Index, Int, Pointer, Routine, Vec
from tfconv.engines.cpu.codegen.function import Carry
from tfconv.engines.cpu.machine import CACHE_LINE, Machine

_MOST_ROWS = 10  # each takes one of x86's 15 general registers
_UNROLL = 4


class Factors(NamedTuple):
    """The arguments of a product. `rows` holds pairs of offsets, into `a` and into `c`."""

    a: Pointer
    rows: Pointer
    row_count: Index
    terms: Pointer
    term_count: Index
    b: Pointer
    b_step: Index
    c: Pointer
    accumulate: Index  # 0 overwrites c
    block: Index  # how many terms are summed in registers before they are added to c


@attrs.frozen(cache_hash=True)
class Panel(Routine):
    """The product for one panel of `columns` columns of b, which are padded to whole vectors."""

    dtype: np.dtype
    totals: np.dtype
    lanes: int
    columns: int
    height: int

    @property
    def vectors(self) -> int:
        return -(-self.columns // self.lanes)

    @property
    def short_height(self) -> int:
        """The tile for the last rows: the least that still hides the latency of an FMA."""
        return min(max(-(-8 // self.vectors), self.height // 2), self.height * 2 // 3)

    def cycles(self, rows: int, terms: int) -> float:
        per_term = max(self.vectors, 1.25) / 2
        leftover = rows % self.height
        return (rows + (leftover > 0) * 1.5) * (terms * per_term + self.vectors + 1)

    def emit(
        self, k: Function, a: Pointer, rows: Pointer, row_count: Int, terms: Pointer,
        term_count: Int, b: Pointer, b_step: Int, c: Pointer, accumulate: Int, block: Int,
    ) -> None:  # fmt: skip
        a, b, c = a.of(self.dtype), b.of(self.dtype), c.of(self.totals)
        # Short tiles take the rows that tall ones leave, and a tall one's too if that fits.
        short, leftover = self.short_height, row_count % self.height
        fits_two = (leftover > 0) & (leftover + self.height <= 2 * short) & (row_count > short)
        tall_rows = row_count - leftover - fits_two.to_int() * self.height
        tall_rows = (leftover > short).select(row_count, tall_rows)

        # A block of b stays in the level-1 cache while all the rows pass by.
        with k.loop(term_count, step=block) as first:
            count = (term_count - first).min(block)
            part = Factors(
                a, rows, row_count, terms + first, count, b + first * b_step, b_step, c,
                accumulate + first, block,
            )  # fmt: skip
            ahead = [part.b + count * b_step]
            with k.loop(tall_rows, step=self.height, carry=ahead) as row:
                self._tile(k, part, row, self.height, ahead)
            with k.loop(row_count, start=tall_rows, step=short) as row:
                self._tile(k, part, row, short, None)

    def _tile(
        self, k: Function, part: Factors, row: Int, height: int, ahead: list[Pointer] | None
    ) -> None:
        """One tile of rows. A tile that overhangs repeats the last row."""
        lanes, vectors = self.lanes, self.vectors
        entries = [part.rows + 2 * (row + i).min(part.row_count - 1) for i in range(height)]
        sources = [part.a + entry[0] for entry in entries]
        for entry in entries:
            for column in range(0, self.columns, CACHE_LINE // self.totals.itemsize):
                (part.c + entry[1] + column).prefetch()

        tile = [k.zeros(lanes, self.dtype)] * (height * vectors)
        state: Carry = [*tile, part.b, part.terms, *(ahead or [])]

        def multiply(unroll: int) -> None:
            *tile, b, terms = state[: height * vectors + 2]
            for term in range(unroll):
                weights = [(b + vector * lanes).load(lanes) for vector in range(vectors)]
                offset = terms[term]
                for i, source in enumerate(sources):
                    cell = (source + offset).broadcast(lanes)
                    for slot, weight in enumerate(weights, i * vectors):
                        tile[slot] = cell.fma(weight, tile[slot])
                b += part.b_step
            state[: height * vectors + 2] = *tile, b, terms + unroll

        remaining = k.int(part.term_count)
        if ahead:
            trips, remaining = divmod(remaining, _UNROLL)
            with k.loop(trips, carry=state):
                multiply(_UNROLL)
                # Four tiles between them fetch the next block of b.
                for _ in range(0, vectors * lanes * self.dtype.itemsize, CACHE_LINE):
                    state[-1].prefetch()
                    state[-1] += CACHE_LINE // self.dtype.itemsize
            ahead[0] = state.pop()
        with k.loop(remaining, carry=state):
            multiply(1)
        self._finish(k, part, entries, state[: height * vectors])

    def _finish(self, k: Function, part: Factors, entries: list[Pointer], tile: list[Vec]) -> None:
        starts = range(0, self.columns, self.lanes)
        targets = [row + start for row in (part.c + e[1] for e in entries) for start in starts]
        widths = [min(self.lanes, self.columns - start) for start in starts] * len(entries)
        sums = [
            (vector if width == self.lanes else vector.shuffle(range(width))).astype(self.totals)
            for vector, width in zip(tile, widths, strict=True)
        ]
        # Every load comes before any store, so that a repeated row is added once.
        with k.when(k.int(part.accumulate) > 0, carry=sums):
            sums[:] = [s + target.load(s.lanes) for s, target in zip(sums, targets, strict=True)]
        for total, target in zip(sums, targets, strict=True):
            target.store(total)


class Product(NamedTuple):
    """The product for all columns: whole panels, then a narrower one for those left over."""

    whole: Panel
    rest: Panel | None

    @property
    def width(self) -> int:
        """The columns in a whole panel, with their padding."""
        return self.whole.vectors * self.whole.lanes

    def cycles(self, rows: int, terms: int, columns: int) -> float:
        panels, leftover = divmod(columns, self.whole.columns)
        cycles = panels * (self.whole.cycles(rows, terms) + 30)
        return cycles + (self.rest.cycles(rows, terms) + 30 if leftover and self.rest else 0)

    def call(self, k: Function, factors: Factors, columns: Int, panel_step: Index) -> None:
        def panel(routine: Panel, index: Int) -> None:
            b, c = factors.b + index * panel_step, factors.c + index * self.width
            k.call(routine, *factors._replace(b=b, c=c))

        panels, leftover = divmod(columns, self.whole.columns)
        with k.loop(panels) as index:
            panel(self.whole, index)
        if self.rest:
            with k.when(leftover > 0):
                panel(self.rest, panels)


@functools.lru_cache(maxsize=256)
def product_for(machine: Machine, dtype: np.dtype, totals: np.dtype, columns: int) -> Product:
    lanes = machine.lanes(dtype, columns)

    def panel(columns: int) -> Panel:
        vectors = -(-columns // lanes)
        # Beside the tile, one row of b and one broadcast cell of a are live.
        height = min((machine.registers - vectors - 1) // vectors, _MOST_ROWS)
        return Panel(dtype, totals, lanes, columns, height)

    # A panel of one vector is bound by its loads, so avoid leaving one over where that is free.
    needed, widest = -(-columns // lanes), machine.registers // 8
    vectors = 3 if needed % widest == 1 and needed % 3 != 1 else widest
    width = min(vectors * lanes, columns)
    return Product(panel(width), panel(columns % width) if columns % width else None)
