"""Import rules for TensorFlow's arithmetic, activations, reductions and matrix products."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from tfconv.graph.arrays import as_axes
from tfconv.graph.tensor import Tensor
from tfconv.interop.compositions import elu, product, softplus, softsign, truncating_divide
from tfconv.interop.errors import InvalidModelError
from tfconv.interop.graphdef.export_rules import FUNCTION_OPS
from tfconv.interop.graphdef.operands import Attributes, Rule, fixed_axes
from tfconv.ops import activations, arithmetic, reduction
from tfconv.ops.array import as_type, cast
from tfconv.ops.elementwise import elementwise, where
from tfconv.ops.functions import FUNCTIONS
from tfconv.ops.matmul import matmul
from tfconv.ops.shaping import expand_dims

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _divide_no_nan(x: Tensor, y: Tensor) -> Tensor:
    is_zero = arithmetic.equal(y, 0)
    return where(is_zero, 0, x / where(is_zero, 1, y))


def _select(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Unlike SelectV2, it lines a vector up with the first axis."""
    return where(expand_dims(condition, range(condition.ndim, x.ndim)), x, y)


def _reducing(reduce: Callable[[Tensor, list[int], bool], Tensor]) -> Rule:
    return lambda attributes, x, axes: as_type(
        reduce(x, fixed_axes(axes), attributes.get("keep_dims", False)), x.dtype
    )


def _multiplying(first: str, second: str) -> Rule:
    return lambda attributes, a, b: matmul(
        a, b, attributes.get(first, False), attributes.get(second, False)
    )


def _operand_count(function: Callable[..., Any]) -> int:
    if isinstance(function, np.ufunc):
        return function.nin
    return sum(
        each.default is each.empty for each in inspect.signature(function).parameters.values()
    )


def _taking(count: int, function: Callable[..., Tensor]) -> Rule:
    """One input more would become an option of `function`, or the array that a ufunc overwrites."""

    def rule(attributes: Attributes, *inputs: Tensor) -> Tensor:
        if len(inputs) != count:
            raise InvalidModelError(f"it has {len(inputs)} inputs, but takes {count}")
        return function(*inputs)

    return rule


def _leaky_relu(attributes: Attributes, x: Tensor) -> Tensor:
    return activations.leaky_relu(x, attributes.get("alpha", np.float32(0.2)))


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "Add": lambda x, y: x + y,
    "Div": truncating_divide,
    "DivNoNan": _divide_no_nan,
    "Elu": elu,
    "Greater": lambda x, y: x > y,
    "GreaterEqual": lambda x, y: x >= y,
    "LogSoftmax": activations.log_softmax,
    "Reciprocal": lambda x: 1 / x,
    "Relu6": activations.relu6,
    "Rsqrt": arithmetic.rsqrt,
    "Select": _select,
    "SelectV2": where,
    "Selu": lambda x: elu(x, _SELU_ALPHA) * _SELU_SCALE,
    "Softmax": activations.softmax,
    "Softplus": softplus,
    "Softsign": softsign,
    "Square": arithmetic.square,
    "SquaredDifference": lambda x, y: arithmetic.square(x - y),
}

RULES: dict[str, Rule] = {
    **{
        op: _taking(_operand_count(FUNCTIONS[name]), functools.partial(elementwise, name))
        for name, op in FUNCTION_OPS.items()
        if op not in _FUNCTIONS
    },
    **{op: _taking(_operand_count(function), function) for op, function in _FUNCTIONS.items()},
    "AddN": lambda attributes, *terms: functools.reduce(arithmetic.add, terms),
    "All": _reducing(reduction.reduce_min),
    "Any": _reducing(reduction.reduce_max),
    "BatchMatMul": _multiplying("adj_x", "adj_y"),
    "BatchMatMulV2": _multiplying("adj_x", "adj_y"),
    "BatchMatMulV3": _multiplying("adj_x", "adj_y"),
    "Cast": lambda attributes, x: cast(x, attributes["DstT"]),
    "ClipByValue": _taking(3, arithmetic.clip),
    "LeakyRelu": _leaky_relu,
    "MatMul": _multiplying("transpose_a", "transpose_b"),
    "Max": _reducing(reduction.reduce_max),
    "Mean": _reducing(reduction.reduce_mean),
    "Min": _reducing(reduction.reduce_min),
    "Prod": _reducing(lambda x, axes, keep: product(x, as_axes(axes, x.ndim, "axis"), keep)),
    "Sum": _reducing(reduction.reduce_sum),
}
