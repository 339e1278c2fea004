"""Convolutions as implicit matrix products: positions by terms, times terms by outputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tfconv.engines.correlation import Correlation
from tfconv.engines.cuda.kernels.bundles import Bundle
from tfconv.engines.cuda.kernels.products import Factors, Tile
from tfconv.engines.cuda.kernels.reductions import share_out
from tfconv.engines.cuda.kernels.windows import Output, partial_filters, window_cell
from tfconv.engines.cuda.source import INT32, Array, Value, below, blocks, strided, unravel
from tfconv.engines.cuda.work import Work
from tfconv.graph.spec import Spec

_PACKING_TILE = 32
_LEAST_PART = 512  # positions, roughly, for one program of a filter gradient


def _terms(c: Correlation, term: Value) -> tuple[list[Value], Value]:
    """Their taps and inputs."""
    *taps, input = unravel(term, [*(axis.taps for axis in c.axes), c.inputs])
    return taps, input


class _Product(NamedTuple):
    """One bundle. Its filter is packed with each output's terms in a row."""

    bundle: Bundle
    tile: Tile

    @classmethod
    def of(cls, bundle: Bundle, is_exact: bool) -> _Product:
        c = bundle.correlation
        tile = Tile.choose(
            math.prod(c.positions), c.outputs, c.terms, c.dtypes.x, is_exact, c.groups
        )
        if c.inputs % tile.depth:  # A step is cheaper if it stays within one tap.
            depth = min(tile.depth, 16 if c.inputs % 32 == 16 else 32)
            tile = tile._replace(depth=depth, run=tile.run * tile.depth // depth)
        return cls(bundle, tile)

    @property
    def pitch(self) -> int:
        return blocks(self.bundle.correlation.terms, self.tile.depth) * self.tile.depth

    @property
    def cells(self) -> int:
        return self.bundle.correlation.groups * self.bundle.correlation.outputs * self.pitch

    def pack(self, packing: Work, start: int) -> None:
        c, (w,), (packed,) = self.bundle.correlation, packing.operands, packing.results
        side = _PACKING_TILE
        grid = c.groups, blocks(c.outputs, side), blocks(self.pitch, side)
        with packing.kernel("pack", math.prod(grid)) as k:
            group, output_block, term_block = k.program(*grid)
            output, term = k.lanes(output_block, side).as_rows, k.lanes(term_block, side).as_columns
            offset, is_own = self.bundle.weight(group, output, *_terms(c, term))
            has_output = output < c.outputs
            weights = k.load(w, offset, has_output & (term < c.terms) & is_own)
            offset = (group * c.outputs + output) * self.pitch + start + term
            k.store(packed, offset, weights, has_output & (term < self.pitch))

    def correlate(self, output: Output, packed: Array, start: int) -> None:
        (bundle, tile), c, x = self, self.bundle.correlation, output.work.operands[0]
        rows, steps = math.prod(c.positions), self.pitch // tile.depth
        grid = blocks(rows, tile.rows), c.groups, blocks(c.outputs, tile.columns)
        with output.work.kernel("implicit_product", math.prod(grid), **tile.options) as k:
            row_block, group, column_block = k.program(*grid)
            row = k.lanes(row_block, tile.rows).as_rows
            column = k.lanes(column_block, tile.columns).as_columns
            positions, channel = unravel(row, c.positions), group * c.outputs + column
            has_row, has_column = row < rows, below(column, c.outputs, tile.columns)

            def factors(step: Value, only: Value | None = None) -> Factors:
                """With `only`, just the cells that this output has weights for."""
                term = k.lanes(step, tile.depth)
                if c.inputs % tile.depth:
                    taps, input = _terms(c, term.as_columns)
                else:  # one tap serves the whole step
                    taps, first = _terms(c._replace(inputs=c.inputs // tile.depth), step)
                    input = k.lanes(first, tile.depth).as_columns
                offset, is_inside = window_cell(k, c.axes, positions, taps, row)
                offset += (group * c.inputs + input) * c.x_channel_step
                live = has_row & is_inside & below(term.as_columns, c.terms, tile.depth)
                if only is not None:
                    live &= bundle.weight(group, only, taps, input)[1]
                weights = channel * self.pitch + start + term.as_rows
                return k.load(x, offset, live), k.load(packed, weights, has_column)

            total = k.variable(tile.product(k, steps, factors))
            if bundle.has_zeros:
                # Those make NaNs of another member's NaN or infinity. Each then goes by itself.
                has_nan = k.call("tl.max", total.differs(total).to(INT32)) > 0
                with k.branch(has_nan), k.loop(len(bundle.members)) as member:
                    own = functools.partial(factors, only=member * bundle.width)
                    is_own = (column // bundle.width).equals(member)
                    total.set(is_own.select(tile.product(k, steps, own), total))
            offset, exists = bundle.result(group, column, positions)
            offset += strided(row, c.positions, [axis.y_step for axis in c.axes])
            output.store(k, offset, channel, total, has_row & has_column & exists)


def correlate(work: Work, bundles: Sequence[Bundle], output: Output, is_exact: bool) -> None:
    w, parts = work.operands[1], [_Product.of(bundle, is_exact) for bundle in bundles]
    packing = Work([w.spec], [Spec(w.dtype, (sum(part.cells for part in parts),))])
    work.preparations[1] = packing
    packed, start = packing.results[0]._replace(number=w.number), 0
    for part in parts:
        part.pack(packing, start)
        part.correlate(output, packed, start)
        start += part.cells


def filter_gradient(work: Work, bundle: Bundle, is_exact: bool) -> None:
    """Terms by positions, times positions by outputs."""
    c, (x, dy), size = bundle.correlation, work.operands, work.results[0].cells
    count = math.prod(c.positions)
    copies = blocks(count, _LEAST_PART) * c.groups
    tile = Tile.choose(c.terms, c.outputs, min(count, _LEAST_PART), c.dtypes.x, is_exact, copies)
    grid = c.groups, blocks(c.terms, tile.rows), blocks(c.outputs, tile.columns)
    parts, steps = share_out(blocks(count, tile.depth), math.prod(grid), least=8)
    with (
        partial_filters(work, bundle.members[0], parts) as target,
        work.kernel("implicit_product", parts * math.prod(grid), **tile.options) as k,
    ):
        part, group, row_block, column_block = k.program(parts, *grid)
        term = k.lanes(row_block, tile.rows).as_rows
        column = k.lanes(column_block, tile.columns).as_columns
        taps, input = _terms(c, term)
        has_term, has_column = term < c.terms, below(column, c.outputs, tile.columns)

        def factors(step: Value) -> Factors:
            position = k.lanes(part * steps + step, tile.depth)
            across, down, exists = position.as_columns, position.as_rows, position < count
            offset, is_inside = window_cell(k, c.axes, unravel(across, c.positions), taps, across)
            offset += (group * c.inputs + input) * c.x_channel_step
            a = k.load(x, offset, has_term & is_inside & exists.as_columns)
            offset = strided(down, c.positions, [axis.y_step for axis in c.axes])
            offset += (group * c.outputs + column) * c.y_channel_step
            return a, k.load(dy, offset, exists.as_rows & has_column)

        total = tile.product(k, steps, factors)
        offset, is_own = bundle.weight(group, column, taps, input)
        k.store(target, offset + part * size, total, has_term & has_column & is_own)
