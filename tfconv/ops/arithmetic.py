"""The builders of broadcasting arithmetic, comparisons and logic."""

from __future__ import annotations

from typing import Protocol

from tfconv.graph.tensor import Tensor
from tfconv.ops.array import as_tensor, of_one_dtype
from tfconv.ops.elementwise import elementwise
from tfconv.ops.shaping import identity
from tfconv.ops.sources import TensorLike


class Unary(Protocol):
    def __call__(self, x: TensorLike, name: str | None = None) -> Tensor: ...


class Binary(Protocol):
    def __call__(self, x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor: ...


def _unary(function: str, doc: str) -> Unary:
    def builder(x: TensorLike, name: str | None = None) -> Tensor:
        return elementwise(function, x, name=name)

    builder.__name__ = builder.__qualname__ = function
    builder.__doc__ = doc
    return builder


def _binary(function: str, doc: str) -> Binary:
    def builder(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
        return elementwise(function, x, y, name=name)

    builder.__name__ = builder.__qualname__ = function
    builder.__doc__ = doc
    return builder


negative = _unary("negative", "-x.")
abs = _unary("abs", "|x|.")
sign = _unary("sign", "-1, 0 or 1.")
floor = _unary("floor", "The largest whole number not above x.")
ceil = _unary("ceil", "The smallest whole number not below x.")
round = _unary("round", "The nearest whole number. Halves go to the even one.")
sqrt = _unary("sqrt", "The square root.")
exp = _unary("exp", "e to the power x.")
log = _unary("log", "The natural logarithm.")
log1p = _unary("log1p", "log(1 + x), accurate for small x.")
erf = _unary("erf", "The error function.")
erfc = _unary("erfc", "1 - erf(x), accurate for large x.")
sigmoid = _unary("sigmoid", "1 / (1 + exp(-x)).")
tanh = _unary("tanh", "The hyperbolic tangent.")
logical_not = _unary("logical_not", "True where x is false or zero.")

add = _binary("add", "x + y.")
subtract = _binary("subtract", "x - y.")
multiply = _binary("multiply", "x * y.")
divide = _binary("divide", "x / y. Integers give float64.")
floor_divide = _binary("floor_divide", "x // y.")
mod = _binary("mod", "x % y, which has the sign of y.")
maximum = _binary("maximum", "The larger operand, or NaN. In a tie x gets the gradient.")
minimum = _binary("minimum", "The smaller operand, or NaN. In a tie x gets the gradient.")
equal = _binary("equal", "Whether the values are equal. `==` on tensors compares identity.")
not_equal = _binary("not_equal", "Whether the values differ.")
less = _binary("less", "x < y.")
less_equal = _binary("less_equal", "x <= y.")
logical_and = _binary("logical_and", "True where both are.")
logical_or = _binary("logical_or", "True where either is.")


def greater(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """x > y."""
    larger, smaller = of_one_dtype("greater", {"x": x, "y": y})
    return less(smaller, larger, name)


def greater_equal(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """x >= y."""
    larger, smaller = of_one_dtype("greater_equal", {"x": x, "y": y})
    return less_equal(smaller, larger, name)


def pow(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """x ** y."""
    if type(y) is int and y == 2:
        return square(x, name)  # Unlike a power, a product can be fused.
    return elementwise("power", x, y, name=name)


def square(x: TensorLike, name: str | None = None) -> Tensor:
    """x * x."""
    tensor = as_tensor(x, "square: x")
    return multiply(tensor, tensor, name)


def conj(x: TensorLike, name: str | None = None) -> Tensor:
    """The complex conjugate."""
    tensor = as_tensor(x, "conj: x")
    return (
        elementwise("conj", tensor, name=name)
        if tensor.dtype.kind == "c"
        else identity(tensor, name)
    )


def rsqrt(x: TensorLike, name: str | None = None) -> Tensor:
    """1 / sqrt(x)."""
    return divide(1, sqrt(x), name)


def clip(
    x: TensorLike,
    min: TensorLike | None = None,
    max: TensorLike | None = None,
    name: str | None = None,
) -> Tensor:
    """`x` limited to the range from `min` to `max`. None leaves that side open."""
    bounds = {key: bound for key, bound in (("min", min), ("max", max)) if bound is not None}
    x, *limits = of_one_dtype("clip", {"x": x, **bounds})
    if max is None:
        return maximum(x, x if min is None else limits[0], name)
    return minimum(x if min is None else maximum(x, limits[0]), limits[-1], name)
