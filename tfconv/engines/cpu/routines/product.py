"""The register-tile matrix product under the direct and Winograd algorithms.

    c[rows[i].c + j] (+)= the sum over t of a[rows[i].a + terms[t]] * b[t * b_step + j]

Both axes of `a` go through tables of offsets. With pixels as rows and taps as terms this is a
convolution; the other way round it is a filter gradient; and it knows nothing of rank, stride,
dilation or layout.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import attrs
import numpy as np

from tfconv.engines.cpu.codegen import Function, Index, Int, Pointer, Routine, Vec
from tfconv.engines.cpu.codegen.function import Carry
from tfconv.engines.cpu.machine import CACHE_LINE, Machine
from tfconv.engines.cpu.routines.expression import Afterwards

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
    streams: Index = 0  # from `prefetch_streams`; by default the next block of b is prefetched
    finite: Index = 0  # 1 promises that no NaN can arise
    # For a panel with an epilogue: the job's arrays, and the channel of the first column.
    arrays: Index = 0
    channel: Index = 0


def prefetch_streams(k: Function, *regions: tuple[Pointer, Index]) -> Int:
    """One or two runs of (start, cells) for a product to prefetch in turn, as far as it gets."""
    edges = [edge.address() for start, cells in regions for edge in (start, start + cells)]
    return k.table((edges * 2)[:4]).address()


@attrs.frozen(cache_hash=True)
class Panel(Routine):
    """The product for one panel of `columns` columns of b.

    Vectors run along the columns, padded in b, and cells of `a` are broadcast. Few columns would
    leave most lanes idle, so with `dots` they run along the terms instead: each entry of `terms`
    stands for a vector of them, and b holds a vector for each column.
    """

    dtype: np.dtype
    totals: np.dtype
    lanes: int
    columns: int
    height: int
    dots: bool = False
    afterwards: Afterwards | None = None

    @property
    def vectors(self) -> int:
        return self.columns if self.dots else -(-self.columns // self.lanes)

    @property
    def short_height(self) -> int:
        """The tile for the last rows: the least that still hides the latency of an FMA."""
        return min(max(-(-8 // self.vectors), self.height // 2), self.height * 2 // 3) or 1

    def cycles(self, rows: int, terms: int, block: int) -> float:
        per_term = max(self.vectors, 1.3) / 2
        per_block = 2.5 + self.vectors * (4 if self.dots else 0.8)
        wasted = 1.5 if rows % self.height else 0
        return 40 + (rows + wasted) * (terms * per_term + -(-terms // block) * per_block)

    def emit(
        self, k: Function, a: Pointer, rows: Pointer, row_count: Int, terms: Pointer,
        term_count: Int, b: Pointer, b_step: Int, c: Pointer, accumulate: Int, block: Int,
        streams: Int, finite: Int, arrays: Int, channel: Int,
    ) -> None:  # fmt: skip
        a, b, c = a.of(self.dtype), b.of(self.dtype), c.of(self.totals)
        # Short tiles take the rows that tall ones leave, and a tall one's too if that fits.
        short, leftover = self.short_height, row_count % self.height
        fits_two = (leftover > 0) & (leftover + self.height <= 2 * short) & (row_count > short)
        tall_rows = row_count - leftover - fits_two.to_int() * self.height
        tall_rows = (leftover > short).select(row_count, tall_rows)

        # A block of b stays in the level-1 cache while all the rows pass by.
        own = k.local(4)
        ahead = streams.equals(0).select(own, streams.pointer())
        with k.loop(term_count, step=block) as first:
            count = (term_count - first).min(block)
            part = Factors(
                a, rows, row_count, terms + first, count, b + first * b_step, b_step, c,
                accumulate + first, block, finite=finite, channel=channel,
                arrays=(first + count).equals(term_count).to_int() * arrays,  # for the last block
            )  # fmt: skip
            own[0], own[1] = ((part.b + count * b_step * blocks).address() for blocks in (1, 2))
            own[2] = own[3] = own[1]
            with k.loop(tall_rows, step=self.height) as row:
                stream = [ahead[0]]
                self._tile(k, part, row, self.height, stream, arrays.pointer())
                ahead[0] = stream[0]
                with k.when(stream[0] >= ahead[1]):  # at the very end, it treads water
                    ahead[0], ahead[1], ahead[2] = ahead[2], ahead[3], ahead[3]
            with k.loop(row_count, start=tall_rows, step=short) as row:
                self._tile(k, part, row, short, [], arrays.pointer())

    def _tile(
        self, k: Function, part: Factors, row: Int, height: int, stream: list[Int], arrays: Pointer
    ) -> None:
        """One tile of rows. A tile that overhangs repeats the last row."""
        lanes, vectors, size = self.lanes, self.vectors, height * self.vectors
        entries = [part.rows + 2 * (row + i).min(part.row_count - 1) for i in range(height)]
        sources = [part.a + entry[0] for entry in entries]
        for entry in entries:
            for column in range(0, self.columns, CACHE_LINE // self.totals.itemsize):
                (target := part.c + entry[1] + column).prefetch()
                if self.afterwards:
                    self.afterwards.prefetch(arrays, target)
        state: Carry = [*[k.zeros(lanes, self.dtype)] * size, part.b, part.terms, *stream]

        def multiply(unroll: int) -> None:
            *tile, b, terms = state[: size + 2]
            for term in range(unroll):
                weights = [(b + vector * lanes).load(lanes) for vector in range(vectors)]
                offset = terms[term]
                for i, source in enumerate(sources):
                    cell = (Pointer.load if self.dots else Pointer.broadcast)(
                        source + offset, lanes
                    )
                    for slot, weight in enumerate(weights, i * vectors):
                        tile[slot] = cell.fma(weight, tile[slot]).pinned()
                b += part.b_step
            state[: size + 2] = *tile, b, terms + unroll

        remaining = k.int(part.term_count)
        if stream:
            trips, remaining = divmod(remaining, _UNROLL)
            with k.loop(trips, carry=state):
                multiply(_UNROLL)
                # At this pace, four tiles between them fetch as much as a block of b holds.
                for _ in range(0, vectors * lanes * self.dtype.itemsize, CACHE_LINE):
                    state[-1].pointer().prefetch()
                    state[-1] += CACHE_LINE
            stream[0] = state.pop()
        with k.loop(remaining, carry=state):
            multiply(1)
        self._finish(k, part, entries, state[:size])

    def _finish(self, k: Function, part: Factors, entries: list[Pointer], tile: list[Vec]) -> None:
        starts = range(0, self.columns, 1 if self.dots else self.lanes)
        targets = [row + start for row in (part.c + e[1] for e in entries) for start in starts]
        widths = [min(self.lanes, self.columns - start) for start in starts] * len(entries)
        sums = [
            (vector.fold(Vec.__add__) if self.dots else vector.shuffle(range(width))).astype(
                self.totals
            )
            for vector, width in zip(tile, widths, strict=True)
        ]
        # Every load comes before any store, so that a repeated row is added once.
        with k.when(k.int(part.accumulate) > 0, carry=sums):
            sums[:] = [s + target.load(s.lanes) for s, target in zip(sums, targets, strict=True)]
        if self.afterwards:
            arrays = k.int(part.arrays)
            channels = [part.channel + start for start in starts] * len(entries)
            with k.when(arrays > 0, carry=sums):
                sums[:] = map(
                    functools.partial(self.afterwards.apply, arrays.pointer()),
                    sums,
                    targets,
                    channels,
                )
        with k.when(k.int(part.finite).equals(0), carry=sums):
            sums[:] = [total.canonical() for total in sums]
        for total, target in zip(sums, targets, strict=True):
            target.store(total)


class Repeats(NamedTuple):
    """Like products, one after another, with the steps between their operands.

    If the factors have streams, each product aims them at the next one's `a`.
    """

    times: Index = 1
    a_step: Index = 0
    b_step: Index = 0
    c_step: Index = 0


_ONCE = Repeats()


@attrs.frozen(cache_hash=True)
class Product(Routine):
    """The product for all columns: whole panels, then a narrower one for those left over."""

    whole: Panel
    rest: Panel | None

    @property
    def width(self) -> int:
        """The cells in a row of a whole panel of b."""
        return self.whole.vectors * self.whole.lanes

    def followed_by(self, afterwards: Afterwards) -> Product:
        whole, rest = (
            p and attrs.evolve(p, afterwards=afterwards) for p in (self.whole, self.rest)
        )
        assert whole
        return Product(whole, rest)

    def cycles(self, rows: int, terms: int, columns: int, block: int) -> float:
        panels, leftover = divmod(columns, self.whole.columns)
        cycles = panels * self.whole.cycles(rows, terms, block)
        return cycles + (self.rest.cycles(rows, terms, block) if leftover and self.rest else 0)

    def term_cycles(self, rows: int, columns: int) -> float:
        """Tile by tile: its FMAs, its loads, or the latency of one FMA."""

        def of_panel(p: Panel) -> float:
            tall, left = divmod(rows, p.height)
            heights = [p.height] * tall + [
                p.height if left > p.short_height else p.short_height
            ] * bool(left)
            return sum(max(h * p.vectors / 2, (h + p.vectors + 1) / 2, 4) + 0.3 for h in heights)

        rest = of_panel(self.rest) if self.rest else 0
        return columns // self.whole.columns * of_panel(self.whole) + rest

    def call(
        self, k: Function, factors: Factors, columns: Int, b_step: Index,
        c_step: Index | None = None, repeats: Repeats = _ONCE,
    ) -> None:  # fmt: skip
        """The steps are those between panels. By default they lie side by side in c."""
        fields = [f.address() if isinstance(f, Pointer) else f for f in factors]
        c_step = self.whole.columns if c_step is None else c_step
        k.call(self, k.table(fields), k.table(repeats), columns, b_step, c_step)

    def emit(
        self,
        k: Function,
        factors: Pointer,
        repeats: Pointer,
        columns: Int,
        b_step: Int,
        c_step: Int,
    ) -> None:
        first: Any = k.read(Factors, factors)
        again, dtype = k.read(Repeats, repeats), self.whole.dtype
        panels, leftover = divmod(columns, self.whole.columns)
        with k.loop(again.times) as turn:
            a = first.a.pointer(dtype) + turn * again.a_step
            with k.when((again.a_step > 0) & (first.streams > 0)):
                for edge, turns in enumerate((1, 2, 2, 2)):
                    first.streams.pointer()[edge] = (a + again.a_step * turns).address()

            def panel(routine: Panel, index: Int) -> None:
                b = first.b.pointer(dtype) + (turn * again.b_step + index * b_step)
                c = first.c.pointer(routine.totals) + (turn * again.c_step + index * c_step)
                channel = first.channel + index * self.whole.columns
                k.call(routine, *first._replace(a=a, b=b, c=c, channel=channel))

            with k.loop(panels) as index:
                panel(self.whole, index)
            if self.rest:
                with k.when(leftover > 0):
                    panel(self.rest, panels)


@functools.lru_cache(maxsize=256)
def product_for(machine: Machine, dtype: np.dtype, totals: np.dtype, columns: int) -> Product:
    lanes = machine.lanes(dtype, columns)
    # A panel of one vector is bound by its loads, so avoid leaving one over where that is free.
    needed, widest = -(-columns // lanes), machine.registers // 8
    vectors = 3 if needed % widest == 1 and needed % 3 != 1 else widest
    return _product(machine, Panel(dtype, totals, lanes, vectors * lanes, 0), columns)


@functools.lru_cache(maxsize=256)
def dots_for(
    machine: Machine, dtype: np.dtype, totals: np.dtype, columns: int, lanes: int
) -> Product:
    panels = -(-columns // (machine.registers // 8 + 1))
    return _product(
        machine, Panel(dtype, totals, lanes, -(-columns // panels), 0, dots=True), columns
    )


@functools.lru_cache(maxsize=256)
def product_for_rows(machine: Machine, dtype: np.dtype, columns: int, rows: int) -> Product:
    """For so few rows that tiles must fit them. Columns are rounded up to whole vectors."""
    lanes = machine.lanes(dtype, columns)
    columns = -(-columns // lanes) * lanes

    def fitted(vectors: int) -> Product:
        widest = Panel(dtype, dtype, lanes, vectors * lanes, 0)
        tiles = -(-rows // _product(machine, widest, columns).whole.height)
        return _product(machine, widest, columns, -(-rows // tiles))

    usual = machine.registers // 8
    options = map(fitted, range(usual, 2 * usual + 1))
    return min(options, key=lambda product: product.term_cycles(rows, columns))


def _product(machine: Machine, widest: Panel, columns: int, most_rows: int = _MOST_ROWS) -> Product:
    def panel(columns: int) -> Panel:
        vectors = attrs.evolve(widest, columns=columns).vectors
        # Beside the tile, one row of b and one cell of a are live.
        height = min((machine.registers - vectors - 1) // vectors, most_rows)
        return attrs.evolve(widest, columns=columns, height=height)

    width = min(widest.columns, columns)
    return Product(panel(width), panel(columns % width) if columns % width else None)
