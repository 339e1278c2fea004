"""The matrix products that lowering has not made convolutions: batched, integer or empty ones."""

from __future__ import annotations

import math

import attrs

from tfconv.engines.cuda.kernels import moves, reductions
from tfconv.engines.cuda.kernels.elementwise import broadcast_views
from tfconv.engines.cuda.kernels.functions import single_term
from tfconv.engines.cuda.kernels.products import Tile
from tfconv.engines.cuda.source import Array, Value, blocks, dot
from tfconv.engines.cuda.work import Work
from tfconv.engines.views import Move, View, whole
from tfconv.ops.matmul import MatMul


def multiply(work: Work, op: MatMul, is_exact: bool) -> None:
    (a, b), (result,) = work.operands, work.results
    if result.dtype.kind != "f":
        _sum_products(work, op)
        return
    *batch, rows, columns = result.shape
    depth = a.shape[-2 if op.transpose_a else -1]
    a_steps, b_steps = (list(view.steps) for view in broadcast_views([a, b], len(result.shape)))
    for steps, is_transposed in ((a_steps, op.transpose_a), (b_steps, op.transpose_b)):
        steps[-2:] = steps[:-3:-1] if is_transposed else steps[-2:]
    tile = Tile.choose(rows, columns, depth, result.dtype, is_exact, math.prod(batch))
    grid = *batch, blocks(rows, tile.rows), blocks(columns, tile.columns)
    with work.kernel("product", math.prod(grid), **tile.options) as k:
        *matrix, row_block, column_block = k.program(*grid)
        row = k.lanes(row_block, tile.rows).as_rows
        column = k.lanes(column_block, tile.columns).as_columns

        def factors(step: Value) -> tuple[Value, Value]:
            across, down = (term := k.lanes(step, tile.depth)).as_columns, term.as_rows
            return (
                k.load(a, dot([*matrix, row, across], a_steps), (row < rows) & (across < depth)),
                k.load(
                    b, dot([*matrix, down, column], b_steps), (down < depth) & (column < columns)
                ),
            )

        total = tile.product(k, blocks(depth, tile.depth), factors)
        (view,) = broadcast_views([result], len(result.shape))
        offset = dot([*matrix, row, column], view.steps)
        k.store(result, offset, total, (row < rows) & (column < columns))


def _sum_products(work: Work, op: MatMul) -> None:
    """As [rows, depth, 1] times [1, depth, columns], summed over the middle."""
    a, b = map(_upright, [work] * 2, work.operands, attrs.astuple(op))
    (result,) = work.results
    factors = [a._replace(shape=(*a.shape, 1)), b._replace(shape=(*b.shape[:-2], 1, *b.shape[-2:]))]
    product = single_term("multiply", [result.dtype] * 2, result.dtype)
    reductions.reduce(work, "sum", [len(result.shape) - 1], factors, result, product)


def _upright(work: Work, matrix: Array, is_transposed: bool) -> Array:
    if not is_transposed:
        return matrix
    *batch, rows, columns = matrix.shape
    turned, rank = work.scratch(matrix.dtype, *batch, columns, rows), len(matrix.shape)
    *outer, down, across = whole(matrix.number, matrix.spec, rank).steps
    source = View(matrix.number, 0, [*outer, across, down])
    moves.move(work, Move(list(turned.shape), source, whole(turned.number, turned.spec, rank)))
    return turned
