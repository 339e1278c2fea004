"""Import rules for TensorFlow's arithmetic, activations, reductions and matrix products."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from tfconv.graph.arrays import as_axes
from tfconv.graph.spec import is_known
from tfconv.graph.tensor import Tensor
from tfconv.interop.errors import UnsupportedError
from tfconv.interop.graphdef.export_rules import FUNCTION_OPS
from tfconv.interop.graphdef.operands import Attributes, Rule, fixed_axes
from tfconv.ops import activations, arithmetic, reduction
from tfconv.ops.arithmetic import exp, log1p, maximum, minimum
from tfconv.ops.array import as_type, cast
from tfconv.ops.broadcasting import ones_like
from tfconv.ops.elementwise import elementwise, where
from tfconv.ops.gather import gather
from tfconv.ops.matmul import matmul
from tfconv.ops.shaping import expand_dims

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _elu(x: Tensor, alpha: float = 1) -> Tensor:
    # The minimum keeps the branch that is not taken, and so the gradient, finite.
    return where(x > 0, x, (exp(minimum(x, 0)) - 1) * alpha)


def _divide_no_nan(x: Tensor, y: Tensor) -> Tensor:
    is_zero = arithmetic.equal(y, 0)
    return where(is_zero, 0, x / where(is_zero, 1, y))


def _divide(x: Tensor, y: Tensor) -> Tensor:
    """Integers round toward zero."""
    return (
        x / y if x.dtype.kind == "f" else abs(x) // abs(y) * arithmetic.sign(x) * arithmetic.sign(y)
    )


def _select(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Unlike SelectV2, it lines a vector up with the first axis."""
    return where(expand_dims(condition, range(condition.ndim, x.ndim)), x, y)


def _product(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    """Graphs use it to count cells, so factor by factor will do."""
    ascending = sorted(as_axes(axes, x.ndim, "Prod: axis"))
    for axis in reversed(ascending):
        if not is_known(counts := x.shape[axis : axis + 1]) or counts[0] > 64:
            raise UnsupportedError("Prod needs axes whose extents are known and at most 64")
        factors = [gather(x, index, axis) for index in range(counts[0])]
        x = functools.reduce(
            arithmetic.multiply, factors or [ones_like(reduction.reduce_max(x, axis))]
        )
    return expand_dims(x, ascending) if keepdims else x


def _reducing(reduce: Callable[[Tensor, list[int], bool], Tensor]) -> Rule:
    return lambda attributes, x, axes: as_type(
        reduce(x, fixed_axes(axes), attributes.get("keep_dims", False)), x.dtype
    )


def _multiplying(first: str, second: str) -> Rule:
    return lambda attributes, a, b: matmul(
        a, b, attributes.get(first, False), attributes.get(second, False)
    )


def _without_attributes(function: Callable[..., Tensor]) -> Rule:
    return lambda attributes, *inputs: function(*inputs)


def _leaky_relu(attributes: Attributes, x: Tensor) -> Tensor:
    return activations.leaky_relu(x, attributes.get("alpha", np.float32(0.2)))


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{op: functools.partial(elementwise, function) for function, op in FUNCTION_OPS.items()},
    "Add": lambda x, y: x + y,
    "AddN": lambda *terms: functools.reduce(arithmetic.add, terms),
    "ClipByValue": arithmetic.clip,
    "Div": _divide,
    "DivNoNan": _divide_no_nan,
    "Elu": _elu,
    "Greater": lambda x, y: x > y,
    "GreaterEqual": lambda x, y: x >= y,
    "LogSoftmax": activations.log_softmax,
    "Reciprocal": lambda x: 1 / x,
    "Relu6": activations.relu6,
    "Rsqrt": arithmetic.rsqrt,
    "Select": _select,
    "SelectV2": where,
    "Selu": lambda x: _elu(x, _SELU_ALPHA) * _SELU_SCALE,
    "Softmax": activations.softmax,
    "Softplus": lambda x: maximum(x, 0) + log1p(exp(minimum(-x, x))),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Square": arithmetic.square,
    "SquaredDifference": lambda x, y: arithmetic.square(x - y),
}

RULES: dict[str, Rule] = {
    **{op: _without_attributes(function) for op, function in _FUNCTIONS.items()},
    "All": _reducing(reduction.reduce_min),
    "Any": _reducing(reduction.reduce_max),
    "BatchMatMul": _multiplying("adj_x", "adj_y"),
    "BatchMatMulV2": _multiplying("adj_x", "adj_y"),
    "BatchMatMulV3": _multiplying("adj_x", "adj_y"),
    "Cast": lambda attributes, x: cast(x, attributes["DstT"]),
    "LeakyRelu": _leaky_relu,
    "MatMul": _multiplying("transpose_a", "transpose_b"),
    "Max": _reducing(reduction.reduce_max),
    "Mean": _reducing(reduction.reduce_mean),
    "Min": _reducing(reduction.reduce_min),
    "Prod": _reducing(_product),
    "Sum": _reducing(reduction.reduce_sum),
}
