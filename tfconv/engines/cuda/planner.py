"""Which kernels compute an op. Nothing is timed, and nothing falls back to the CPU."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tfconv.engines import correlation
from tfconv.engines.correlation import Correlation
from tfconv.engines.cuda.kernels import (
    dense,
    elementwise,
    indexing,
    matmul,
    moves,
    narrow,
    pooling,
    recurrent,
    reductions,
)
from tfconv.engines.cuda.kernels.bundles import bundled
from tfconv.engines.cuda.kernels.functions import single_term
from tfconv.engines.cuda.kernels.products import LEAST_SIDE
from tfconv.engines.cuda.kernels.windows import Output
from tfconv.engines.cuda.source import check_dtype
from tfconv.engines.cuda.work import Check, Work
from tfconv.engines.views import rearrangement
from tfconv.graph.errors import ArgumentError
from tfconv.graph.op import Op
from tfconv.graph.spec import Spec
from tfconv.lowering.bound import FusedSum
from tfconv.ops.array import Cast, Convert, Passthrough
from tfconv.ops.broadcasting import BroadcastTo, SumTo
from tfconv.ops.elementwise import Elementwise
from tfconv.ops.fused import Fused
from tfconv.ops.gather import Gather, ScatterAdd
from tfconv.ops.geometry import Convolution, Primitive
from tfconv.ops.matmul import MatMul
from tfconv.ops.one_hot import OneHot
from tfconv.ops.pad import Pad
from tfconv.ops.pooling import PoolOp
from tfconv.ops.random import RandomUniform
from tfconv.ops.recurrence import LstmBackprop, Recurrence
from tfconv.ops.reduction import Reduce
from tfconv.ops.shaping import Concat, Reshape, Transpose
from tfconv.ops.slicing import Slice


def convolution(problem: Convolution, *, is_exact: bool) -> Work:
    geometry, dtype, primitive = problem.geometry, problem.dtype, problem.primitive
    check_dtype(dtype, "a convolution")
    x, w, y = geometry.input_shape, geometry.filter_shape, geometry.output_shape
    shapes = {Primitive.FORWARD: (x, w), Primitive.INPUT_GRADIENT: (y, w)}.get(primitive, (x, y))
    others = problem.epilogue.inputs[1:] if problem.epilogue else ()
    work = Work(
        [*(Spec(dtype, shape) for shape in shapes), *map(Spec, others, problem.epilogue_shapes)],
        [Spec(dtype, problem.result_shape)],
    )
    phases, is_complete = correlation.phases(problem)
    bundles = bundled(phases)
    is_dense = any(_suits_tensor_cores(bundle.correlation) for bundle in bundles)
    if primitive is Primitive.FILTER_GRADIENT:
        if not phases:
            moves.clear(work, work.results[0])
        elif is_dense:
            dense.filter_gradient(work, bundles[0], is_exact)
        else:
            narrow.filter_gradient(work, phases[0])
        return work

    if not is_complete:
        moves.clear(work, work.results[0])
    output = Output(work, problem.epilogue if is_complete else None, geometry.channels_first)
    if is_dense:
        dense.correlate(work, bundles, output, is_exact)
    else:
        for phase in phases:
            narrow.correlate(work, phase, output)
    if problem.epilogue and not is_complete:
        elementwise.evaluate(
            work, problem.epilogue, [*work.results, *work.operands[2:]], work.results
        )
    return work


def _suits_tensor_cores(problem: Correlation) -> bool:
    """Only so much of the smallest tile may go to waste."""
    fills_half = 2 * problem.outputs >= LEAST_SIDE and problem.terms >= LEAST_SIDE
    return problem.inputs >= LEAST_SIDE or fills_half


def operation(op: Op, operands: Sequence[Spec], *, is_exact: bool) -> Work:
    work = Work(operands, results := op.infer(operands))
    for array in work.arrays:
        check_dtype(array.dtype, op.kind)
    match op:
        case _ if not results:
            pass
        case Fused(expression):
            elementwise.evaluate(work, expression, work.operands, work.results)
        case Elementwise() | Cast() | Convert():
            function = op.function if isinstance(op, Elementwise) else "cast"
            expression = single_term(function, [s.dtype for s in operands], results[0].dtype)
            elementwise.evaluate(work, expression, work.operands, work.results)
            if isinstance(op, Convert):
                work.preparations[0] = Check(_converts, op)
            elif function == "power" and results[0].dtype.kind == "i":
                work.preparations[1] = Check(_is_exponent)
        case FusedSum(expression, axes):
            reductions.reduce(work, "sum", axes, work.operands, work.results[0], expression)
        case Reduce(function, axes):
            reductions.reduce(work, function, axes, work.operands, work.results[0])
        case SumTo():
            axes = op.axes(work.operands[0].shape, work.results[0].shape)
            reductions.reduce(work, "sum", axes, work.operands[:1], work.results[0])
        case Passthrough() | Reshape():
            moves.copy(work, work.operands[0], work.results[0])
        case Transpose() | BroadcastTo() | Slice() | Concat() | Pad():
            for each in rearrangement(op, operands, results[0]):
                moves.move(work, each)
        case MatMul():
            matmul.multiply(work, op, is_exact)
        case PoolOp():
            pooling.pool(work, op)
        case Gather(axis):
            indexing.gather(work, axis)
        case ScatterAdd(axis):
            indexing.scatter_add(work, axis)
        case OneHot():
            indexing.one_hot(work, op)
        case RandomUniform(seed):
            elementwise.uniform(work, seed)
        case Recurrence():
            recurrent.forward(work, op, is_exact)
        case LstmBackprop():
            recurrent.backward(work, op, is_exact)
        case _:
            raise ArgumentError(f"the cuda engine has no kernel for {op.kind}")
    return work


def _converts(operand: np.ndarray, op: Convert) -> None:
    op.evaluate(operand)


def _is_exponent(operand: np.ndarray) -> None:
    Elementwise("power").evaluate(np.ones((), operand.dtype), operand)
