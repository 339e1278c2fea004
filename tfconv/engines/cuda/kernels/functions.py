"""The elementwise functions on tiles, with NumPy's meaning."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import numpy as np

from tfconv.engines.cuda.source import BOOL, HALF, INT32, INT64, SINGLE, Value
from tfconv.ops.expression import Expression, Term

Function = Callable[..., Value]


def single_term(function: str, inputs: Sequence[np.dtype], dtype: np.dtype) -> Expression:
    term = Term(function, tuple(range(len(inputs))), dtype)
    return Expression(tuple(inputs), (term,), (len(inputs),))


def evaluate(expression: Expression, inputs: Sequence[Value]) -> list[Value]:
    values = list(inputs)
    for function, numbers, dtype in expression.terms:
        given = expression.dtype_of(numbers[-1])
        arguments = [values[n] for n in numbers]
        if function == "cast":
            # NumPy wraps what a narrow integer cannot hold, where the device would saturate.
            wraps = given.kind == "f" and dtype.kind in "iu" and dtype.itemsize < 8
            result = arguments[0].to(INT64) if wraps else arguments[0]
        elif function == "where":
            result = arguments[0].select(*arguments[1:])
        elif given.kind == "f":
            wide = [each.to(SINGLE) if given == HALF else each for each in arguments]
            result = _OF_FLOATS[function](*wide)
        else:
            wide = [each.to(INT32) if given == BOOL else each for each in arguments]
            result = _of_integers(function, given, *wide)
        values.append(result.to(dtype))
    return [values[n] for n in expression.results]


def maximum(a: Value, b: Value | float) -> Value:
    return ((a > b) | a.differs(a)).select(a, b)


def minimum(a: Value, b: Value | float) -> Value:
    return ((a < b) | a.differs(a)).select(a, b)


def _library(name: str) -> Function:
    """Triton's own versions are fast approximations."""

    def function(*arguments: Value) -> Value:
        return arguments[0].source.call(f"libdevice.{name}", *arguments)

    return function


exp, tanh, _divide = map(_library, ("exp", "tanh", "div_rn"))


def _abs(x: Value) -> Value:
    return x.source.call("tl.abs", x)


def _sign(x: Value) -> Value:
    return (x > 0).select(1, (x < 0).select(-1, x))


def sigmoid(x: Value) -> Value:
    small = exp(0 - _abs(x))
    return _divide((x < 0).select(small, 1), small + 1)


def _is_short(remainder: Value, divisor: Value) -> Value:
    """Whether a quotient that was rounded toward zero lies above its floor."""
    return remainder.differs(0) & (remainder < 0).differs(divisor < 0)


def _mod(a: Value, b: Value) -> Value:
    remainder = _library("fmod")(a, b)
    return _library("copysign")(_is_short(remainder, b).select(remainder + b, remainder), b)


def _floor_divide(a: Value, b: Value) -> Value:
    remainder = _library("fmod")(a, b)
    whole = _library("rint")(_divide(a - remainder, b))
    return b.equals(0).select(_divide(a, b), _is_short(remainder, b).select(whole - 1, whole))


_OF_ANY: dict[str, Function] = {
    "abs": _abs,
    "sign": _sign,
    "add": Value.__add__,
    "subtract": Value.__sub__,
    "multiply": Value.__mul__,
    "maximum": maximum,
    "minimum": minimum,
    "relu": lambda x: maximum(x, 0),
    "relu6": lambda x: minimum(maximum(x, 0), 6),
    "less": Value.__lt__,
    "less_equal": Value.__le__,
    "equal": Value.equals,
    "not_equal": Value.differs,
    "logical_and": lambda a, b: a.to(BOOL) & b.to(BOOL),
    "logical_or": lambda a, b: a.to(BOOL) | b.to(BOOL),
    "logical_not": lambda x: x.equals(0),
}
_OF_FLOATS: dict[str, Function] = {
    **_OF_ANY,
    **{name: _library(name) for name in ("floor", "ceil", "log", "log1p", "erf", "erfc")},
    "negative": lambda x: x * -1.0,  # Triton's minus leaves the sign of 0
    "round": _library("rint"),
    "sqrt": _library("sqrt_rn"),
    "power": _library("pow"),
    "exp": exp,
    "tanh": tanh,
    "sigmoid": sigmoid,
    "divide": _divide,
    "mod": _mod,
    "floor_divide": _floor_divide,
}
_OF_INTEGERS: dict[str, Function] = {
    **_OF_ANY,
    **dict.fromkeys(("floor", "ceil", "round"), lambda x: x),
    "negative": lambda x: 0 - x,
    "bitwise_and": Value.__and__,
    "bitwise_or": operator.or_,
}


def _of_integers(function: str, dtype: np.dtype, *arguments: Value) -> Value:
    a, b = arguments[0], arguments[-1]
    match function:
        case "invert":
            return a.equals(0) if dtype == BOOL else 0 - a - 1
        case "sign" if dtype.kind == "u":
            return a.differs(0)
        case "mod" | "floor_divide":
            # Dividing by 0, or the lowest value by -1, is undefined on the device.
            is_zero, is_minus_one = b.equals(0), (b < 0) & (b + 1).equals(0)
            divisor = (is_zero | is_minus_one).select(1, b)
            remainder, quotient = a % divisor, a // divisor
            is_short = _is_short(remainder, divisor)
            if function == "mod":
                return is_short.select(remainder + divisor, remainder)
            quotient = is_short.select(quotient - 1, quotient)
            return is_zero.select(0, is_minus_one.select(0 - a, quotient))
        case "power":
            result = (a + b) * 0 + 1
            for bit in range(8 * dtype.itemsize):
                result, a = ((b >> bit) & 1).to(BOOL).select(result * a, result), a * a
            return result
    return _OF_INTEGERS[function](*arguments)
