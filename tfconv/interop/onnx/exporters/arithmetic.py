"""Elementwise functions, reductions and matrix products."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

import tfconv as tc
from tfconv.graph.op import Op
from tfconv.graph.spec import Spec, is_known
from tfconv.graph.tensor import Node, Tensor
from tfconv.interop.onnx.arrays import element_type_of
from tfconv.interop.onnx.exporters.emitting import Rule, emit, int64, of_rank
from tfconv.ops.array import SIZE_DTYPE, Cast, Convert, as_type
from tfconv.ops.broadcasting import SumTo
from tfconv.ops.elementwise import Elementwise
from tfconv.ops.matmul import MatMul
from tfconv.ops.reduction import Reduce

_BOOL = np.dtype(bool)
_OP_TYPES = {
    **{name: name.title() for name in ("abs", "add", "ceil", "equal", "erf", "exp", "floor")},
    **{name: name.title() for name in ("less", "log", "relu", "round", "sigmoid", "sign")},
    **{name: name.title() for name in ("sqrt", "tanh", "where")},
    "bitwise_and": "BitwiseAnd",
    "bitwise_or": "BitwiseOr",
    "divide": "Div",
    "invert": "BitwiseNot",
    "less_equal": "LessOrEqual",
    "logical_and": "And",
    "logical_not": "Not",
    "logical_or": "Or",
    "maximum": "Max",
    "minimum": "Min",
    "multiply": "Mul",
    "negative": "Neg",
    "power": "Pow",
    "subtract": "Sub",
}


def _log1p(result: Spec, x: Tensor) -> Tensor:
    # Kahan's correction: x / (u - 1) undoes the rounding in u.
    u = 1 + x
    return tc.where(tc.equal(u, 1), x, tc.log(u) * tc.where(x < 1, x / (u - 1), 1))


def _mod(result: Spec, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.kind != "f":
        return emit("Mod", [a, b], result)
    rest = emit("Mod", [a, b], result, fmod=1)
    return tc.where(tc.sign(rest) * tc.sign(b) < 0, rest + b, rest)


def _floor_divide(result: Spec, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.kind == "f":
        return tc.round((a - a % b) / b)
    # Div truncates, which is one too high wherever it leaves another remainder than Mod does.
    truncated = emit("Div", [a, b], result)
    return truncated - as_type(tc.not_equal(a - truncated * b, a % b), a.dtype)


_COMPOSED: dict[str, Callable[..., Tensor]] = {
    "erfc": lambda result, x: 1 - tc.erf(x),
    "floor_divide": _floor_divide,
    "log1p": _log1p,
    "mod": _mod,
    "not_equal": lambda result, a, b: tc.logical_not(tc.equal(a, b)),
    "relu6": lambda result, x: emit(
        "Clip", [x, *(tc.constant(n, x.dtype) for n in (0, 6))], result
    ),
}


def _elementwise(op: Elementwise, node: Node) -> Tensor:
    inputs, (result,) = node.inputs, node.specs
    if op.function in _COMPOSED:
        return _COMPOSED[op.function](result, *inputs)
    if op.function in ("floor", "ceil", "round") and inputs[0].dtype.kind != "f":
        return as_type(inputs[0], result.dtype)
    if op.function.startswith("logical_"):
        inputs = tuple(as_type(each, _BOOL) for each in inputs)
    return emit(_OP_TYPES[op.function], inputs, result)


def _cast(op: Cast | Convert, node: Node) -> Tensor:
    return emit("Cast", node.inputs, node.specs[0], to=element_type_of(op.dtype))


def _reduce(op: Reduce, node: Node) -> Tensor:
    (x,), (result,) = node.inputs, node.specs
    wide = tc.cast(x, "int32") if x.dtype == _BOOL else x
    reduced = emit(
        f"Reduce{op.function.title()}",
        [wide, int64(op.axes)],
        Spec(wide.dtype, result.shape),
        keepdims=int(op.keepdims),
        noop_with_empty_axes=1,
    )
    return reduced > 0 if x.dtype == _BOOL else reduced


def _sum_to(op: SumTo, node: Node) -> Tensor:
    (x, sizes), (result,) = node.inputs, node.specs
    leading = x.ndim - len(result.shape)
    if is_known(result.shape):
        target = (1,) * leading + result.shape
        axes = int64([axis for axis, size in enumerate(target) if size == 1])
    else:
        summed = tc.equal(tc.concat([int64([1] * leading), int64(sizes)]), 1)
        axes = emit("Compress", [int64(range(x.ndim)), summed], Spec(SIZE_DTYPE, (None,)))
    return tc.reshape(emit("ReduceSum", [x, axes], of_rank(x), noop_with_empty_axes=1), sizes)


def _matmul(op: MatMul, node: Node) -> Tensor:
    operands = [
        tc.transpose(x, [*range(x.ndim - 2), -1, -2]) if transposed else x
        for x, transposed in zip(node.inputs, (op.transpose_a, op.transpose_b), strict=True)
    ]
    return emit("MatMul", operands, node.specs[0])


RULES: dict[type[Op], Rule] = {
    Cast: _cast,
    Convert: _cast,
    Elementwise: _elementwise,
    MatMul: _matmul,
    Reduce: _reduce,
    SumTo: _sum_to,
}
