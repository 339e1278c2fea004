"""Which generated kernel computes an op.

What has none runs as its NumPy evaluation: index arithmetic, empty arrays, rare dtypes, and batched
matrix products, which NumPy hands to its BLAS.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tfconv.engines.cpu.integers.lanes import Pair
from tfconv.engines.cpu.machine import Machine
from tfconv.engines.cpu.operations import (
    conversions,
    elementwise,
    indexing,
    moves,
    pooling,
    random,
    reductions,
)
from tfconv.engines.cpu.pool import MOST_ARRAYS
from tfconv.engines.cpu.work import Work
from tfconv.engines.views import rearrangement, whole
from tfconv.graph.dtypes import is_common_float
from tfconv.graph.op import Op
from tfconv.graph.spec import Spec, known
from tfconv.lowering.bound import FusedSum, Update
from tfconv.ops.array import Cast
from tfconv.ops.broadcasting import BroadcastTo, SumTo
from tfconv.ops.fused import Fused
from tfconv.ops.gather import Gather, ScatterAdd
from tfconv.ops.pad import Pad
from tfconv.ops.pooling import MaxPool, MaxPoolGradient
from tfconv.ops.random import RandomUniform
from tfconv.ops.reduction import Reduce
from tfconv.ops.shaping import Concat, Transpose
from tfconv.ops.slicing import Slice


def plan(
    op: Op, operands: Sequence[Spec], results: Sequence[Spec], machine: Machine
) -> Work | None:
    specs = [*operands, *results]
    if not (operands and results) or len(specs) > MOST_ARRAYS or any(0 in s.shape for s in specs):
        return None
    source, shape, dtype = known(operands[0].shape), known(results[0].shape), results[0].dtype
    is_float = is_common_float(dtype)
    # Overlapping sums in memory would round a half at every step.
    sums_in_place = is_float and dtype.itemsize > 2
    match op:
        case Fused(expression):
            views = [whole(number, spec, len(shape)) for number, spec in enumerate(specs)]
            stage = elementwise.stage(expression, shape, views, machine)
            return Work("generated", [stage], len(operands), interruptible=type(op) is not Update)
        case Cast() if operands[0].dtype.kind in "iu" and (is_float or dtype.kind in "iu"):
            return conversions.convert(math.prod(shape), operands[0].dtype, dtype)
        case Pair():
            return conversions.pair(shape[0], shape[1], operands[0].dtype)
        case FusedSum(expression, axes) if is_float:
            shapes = [known(spec.shape) for spec in operands]
            return reductions.fused_sum(expression, shapes, axes, machine)
        case Reduce(function, axes) if is_float:
            return reductions.reduce(function, source, axes, dtype)
        case SumTo() if is_float:
            return reductions.reduce("sum", source, op.axes(source, shape), dtype, len(operands))
        case MaxPool() if is_float:
            return pooling.max_pool(op.geometry(operands[0]), dtype, machine)
        case MaxPoolGradient() if sums_in_place and operands[0].dtype == dtype:
            return pooling.max_pool_gradient(op.geometry(operands[0]), dtype, machine)
        case Gather(axis) if dtype.itemsize in moves.ITEMSIZES:
            return indexing.index(
                source, axis, math.prod(known(operands[1].shape)), dtype, scatter=False
            )
        case ScatterAdd(axis) if sums_in_place:
            return indexing.index(
                shape, axis, math.prod(known(operands[1].shape)), dtype, scatter=True
            )
        case RandomUniform(seed):
            return random.uniform(seed, math.prod(shape))
        case Transpose() | BroadcastTo() | Slice() | Concat() | Pad() if (
            dtype.itemsize in moves.ITEMSIZES
        ):
            stages = [
                moves.move(extents, dtype.itemsize, *ends)
                for extents, *ends in rearrangement(op, operands, results[0])
            ]
            return Work("generated", stages, len(operands))
    return None
