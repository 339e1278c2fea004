"""Convolutions as implicit matrix products: positions by terms, times terms by outputs."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tfconv.engines.correlation import Correlation, Phase, dense_steps
from tfconv.engines.cuda.kernels import moves
from tfconv.engines.cuda.kernels.products import Tile
from tfconv.engines.cuda.kernels.reductions import share_out
from tfconv.engines.cuda.kernels.windows import Output, partial_filters, window_cell
from tfconv.engines.cuda.source import Array, Value, blocks, dot, unravel
from tfconv.engines.cuda.work import Work
from tfconv.engines.views import Move, View
from tfconv.graph.spec import Spec

_ROW_ALIGNMENT = 16  # cells
_LEAST_PART = 512  # positions, roughly, for one program of a filter gradient


def correlate(work: Work, phases: Sequence[Phase], output: Output, is_exact: bool) -> None:
    """The filter is packed with each output's terms in a row, as the tensor cores want them."""
    w, itemsize = work.operands[1], work.operands[1].dtype.itemsize
    sizes = [c.groups * c.outputs * _pitch(c) for c, *_ in phases]
    packing = Work([w.spec], [Spec(w.dtype, (sum(sizes),))])
    work.preparations[1] = packing
    packed = packing.results[0]._replace(number=w.number)
    if any(_pitch(c) > c.terms for c, *_ in phases):
        moves.clear(packing, packing.results[0])
    for number, phase in enumerate(phases):
        c, start = phase.correlation, sum(sizes[:number])
        terms = [*(axis.taps for axis in c.axes), c.inputs]
        read = [c.w_group_step, c.w_output_step, *(a.w_step for a in c.axes), c.w_input_step]
        written = [c.outputs * _pitch(c), _pitch(c), *dense_steps(terms, 1)]
        ends = (
            View(array, offset * itemsize, [step * itemsize for step in steps])
            for array, offset, steps in ((0, phase.w_offset, read), (1, start, written))
        )
        moves.move(packing, Move([c.groups, c.outputs, *terms], *ends))
        _correlate(work, phase, packed, start, output, is_exact)


def _pitch(c: Correlation) -> int:
    return blocks(c.terms, _ROW_ALIGNMENT) * _ROW_ALIGNMENT


def _correlate(
    work: Work, phase: Phase, packed: Array, start: int, output: Output, is_exact: bool
) -> None:
    c, x = phase.correlation, work.operands[0]
    rows, taps = math.prod(c.positions), [axis.taps for axis in c.axes]
    tile = Tile.choose(rows, c.outputs, c.terms, c.dtypes.x, is_exact, c.groups)
    if c.inputs % tile.depth and c.inputs % 32 == 0:
        tile = tile._replace(depth=32)
    grid = blocks(rows, tile.rows), c.groups, blocks(c.outputs, tile.columns)
    with work.kernel("implicit_product", math.prod(grid), **tile.options) as k:
        row_block, group, column_block = k.program(*grid)
        row = k.lanes(row_block, tile.rows).as_rows
        column = k.lanes(column_block, tile.columns).as_columns
        positions = unravel(row, c.positions)
        channel = group * c.outputs + column
        has_row, has_column = row < rows, column < c.outputs

        def factors(step: Value) -> tuple[Value, Value]:
            term = k.lanes(step, tile.depth)
            if c.inputs % tile.depth == 0:  # one tap serves the whole step
                *tap, block = unravel(step, [*taps, c.inputs // tile.depth])
                input = k.lanes(block, tile.depth).as_columns
            else:
                *tap, input = unravel(term.as_columns, [*taps, c.inputs])
            offset, is_inside = window_cell(k, c.axes, positions, tap)
            offset += (group * c.inputs + input) * c.x_channel_step
            a = k.load(x, offset, has_row & is_inside & (term < c.terms).as_columns)
            in_row = (term < _pitch(c)).as_rows & has_column
            return a, k.load(packed, channel * _pitch(c) + start + term.as_rows, in_row)

        total = tile.product(k, blocks(c.terms, tile.depth), factors)
        offset = dot(positions, [a.y_step for a in c.axes]) + phase.y_offset
        output.store(k, offset + channel * c.y_channel_step, channel, total, has_row & has_column)


def filter_gradient(work: Work, phase: Phase, is_exact: bool) -> None:
    """Terms by positions, times positions by outputs."""
    c, (x, dy), size = phase.correlation, work.operands, work.results[0].cells
    count = math.prod(c.positions)
    copies = blocks(count, _LEAST_PART) * c.groups
    tile = Tile.choose(c.terms, c.outputs, min(count, _LEAST_PART), c.dtypes.x, is_exact, copies)
    grid = c.groups, blocks(c.terms, tile.rows), blocks(c.outputs, tile.columns)
    parts, steps = share_out(blocks(count, tile.depth), math.prod(grid), least=8)
    with (
        partial_filters(work, phase, parts) as target,
        work.kernel("implicit_product", parts * math.prod(grid), **tile.options) as k,
    ):
        part, group, row_block, column_block = k.program(parts, *grid)
        term = k.lanes(row_block, tile.rows).as_rows
        column = k.lanes(column_block, tile.columns).as_columns
        *tap, input = unravel(term, [*(axis.taps for axis in c.axes), c.inputs])
        has_term, has_column = term < c.terms, column < c.outputs

        def factors(step: Value) -> tuple[Value, Value]:
            position = k.lanes(part * steps + step, tile.depth)
            exists = (position < count) & (step < steps)
            offset, is_inside = window_cell(
                k, c.axes, unravel(position.as_columns, c.positions), tap
            )
            offset += (group * c.inputs + input) * c.x_channel_step
            a = k.load(x, offset, has_term & is_inside & exists.as_columns)
            offset = dot(unravel(position.as_rows, c.positions), [a.y_step for a in c.axes])
            offset += (group * c.outputs + column) * c.y_channel_step
            return a, k.load(dy, offset, exists.as_rows & has_column)

        total = tile.product(k, steps, factors)
        offset = dot([*tap, input], [*(axis.w_step for axis in c.axes), c.w_input_step])
        offset += part * size + phase.w_offset + group * c.w_group_step + column * c.w_output_step
        k.store(target, offset, total, has_term & has_column)
