"""The elementwise functions in plain NumPy, by name."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfconv.graph.dtypes import is_inexact
from tfconv.graph.errors import ArgumentError

# erf is expanded around the nearest point of a grid. Past its end erfc is 0 in float64.
_GRID_DENSITY = 256
_GRID_END = 28
# Term n is about (2 x h)^n / (n + 1)! of the first, and 2 x h <= 28 / 256: under 2e-17 at n = 10.
_TAYLOR_TERMS = 10


@functools.cache
def _on_grid(function: Callable[[float], float]) -> np.ndarray:
    points = range(_GRID_END * _GRID_DENSITY + 1)
    return np.array([function(point / _GRID_DENSITY) for point in points])


def _erf_from_grid(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The grid point nearest |x|, and how much erf rises from there to |x|."""
    magnitude = np.minimum(np.abs(x.astype(np.float64, casting="safe")), _GRID_END)
    point = np.rint(np.nan_to_num(magnitude) * _GRID_DENSITY)
    centre = point / _GRID_DENSITY
    step = magnitude - centre
    # exp(-(c + h)^2) = exp(-c^2) sum t_n, where Hermite's recurrence gives each t_n from the two
    # before it. Integrating over h divides t_n by n + 1.
    previous, term, series = 0.0, 1.0, 1.0
    for n in range(1, _TAYLOR_TERMS):
        previous, term = term, (centre * term + step * previous) * step * (-2 / n)
        series += term / (n + 1)
    return point.astype(np.intp), 2 / math.sqrt(math.pi) * np.exp(-centre * centre) * step * series


def _erf(x: np.ndarray) -> Any:
    point, rise = _erf_from_grid(x)
    return np.copysign(_on_grid(math.erf)[point] + rise, x).astype(x.dtype)


def _erfc(x: np.ndarray) -> Any:
    point, rise = _erf_from_grid(x)
    tail = _on_grid(math.erfc)[point] - rise
    return np.where(x < 0, 2 - tail, tail).astype(x.dtype)


def _sigmoid(x: np.ndarray) -> Any:
    wide = x.astype(np.promote_types(x.dtype, np.float32), copy=False)
    small = np.exp(-np.fabs(wide))
    return (np.where(wide < 0, small, 1) / (1 + small)).astype(x.dtype, copy=False)


def _power(base: np.ndarray, exponent: np.ndarray) -> Any:
    if exponent.dtype.kind == "i" and exponent.size and exponent.min() < 0:
        raise ArgumentError(
            f"power: integers cannot be raised to the power {exponent.min()}; "
            "convert them with tc.cast(x, 'float32')"
        )
    return np.power(base, exponent)


_FROM_NUMPY = (
    *("negative", "abs", "sign", "floor", "ceil", "sqrt", "exp", "log", "log1p", "tanh", "conj"),
    *("add", "subtract", "multiply", "divide", "floor_divide", "mod", "maximum", "minimum"),
    *("less", "less_equal", "equal", "not_equal", "logical_and", "logical_or", "logical_not"),
    *("bitwise_and", "bitwise_or", "invert", "where"),
)

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _FROM_NUMPY},
    "round": lambda x: np.rint(x) if is_inexact(x.dtype) else x.copy(),
    "power": _power,
    "relu": lambda x: np.maximum(x, x.dtype.type(0)),
    "relu6": lambda x: np.minimum(np.maximum(x, x.dtype.type(0)), x.dtype.type(6)),
    "sigmoid": _sigmoid,
    "erf": _erf,
    "erfc": _erfc,
}


def evaluate_function(name: str, arrays: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """A function of `FUNCTIONS`, or "cast", as a fresh C-ordered array of `dtype`."""
    with np.errstate(all="ignore"):
        if name == "cast":
            return np.array(arrays[0] if dtype.kind in "bc" else arrays[0].real, dtype, order="C")
        return np.asarray(FUNCTIONS[name](*arrays), dtype, order="C")
