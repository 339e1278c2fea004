"""Evaluating a fused expression on vectors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from tfconv.engines.correlation import DOUBLE, SINGLE
from tfconv.engines.cpu.codegen import Bool, Index, Pointer, Vec
from tfconv.engines.cpu.routines import functions
from tfconv.graph.dtypes import is_half
from tfconv.ops.expression import Expression, Term

_BOOL, _BYTE = np.dtype(np.bool_), np.dtype(np.int8)

_ON_NUMBERS: dict[str, Callable[..., Vec | Bool]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "abs": operator.abs,
    "sqrt": Vec.sqrt,
    "floor": Vec.floor,
    "ceil": lambda x: -(-x).floor(),
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Vec.equals,
    "not_equal": lambda a, b: ~a.equals(b),
    "relu": lambda x: x.max(x.filled(0)),
    "relu6": lambda x: x.max(x.filled(0)).min(x.filled(6)),
    "maximum": functions.maximum,
    "minimum": functions.minimum,
    "sign": functions.sign,
}
_SLOW = {
    "exp": functions.exp,
    "log": functions.log,
    "log1p": functions.log1p,
    "sigmoid": functions.sigmoid,
    "tanh": functions.tanh,
    "erf": functions.erf,
    "erfc": functions.erfc,
}
_ON_TRUTHS: dict[str, Callable[..., Bool]] = {
    "logical_not": operator.invert,
    "logical_and": operator.and_,
    "logical_or": operator.or_,
}


def stored(dtype: np.dtype) -> np.dtype:
    return _BYTE if dtype == _BOOL else dtype


def operations(expression: Expression) -> int:
    """About how many instructions it takes."""
    return sum(24 if term.function in _SLOW else 1 for term in expression.terms)


def evaluate(expression: Expression, cells: Sequence[Vec]) -> list[Vec]:
    values = [_as_truth(cell) if cell.dtype == _BYTE else cell for cell in cells]
    for term in expression.terms:
        values.append(_apply(term, [values[argument] for argument in term.arguments]))
    return [_as_number(values[result], _BYTE) for result in expression.results]


@attrs.frozen(cache_hash=True)
class Afterwards:
    """An epilogue that a tile applies to its sums before it stores them into a channels-last y.

    Its other inputs are the job's arrays from the third on, and y follows them.
    """

    expression: Expression
    kinds: tuple[str, ...]  # for each of those: "scalar", "channel" or "full"

    def _full(self, arrays: Pointer, number: int, target: Pointer) -> Pointer:
        cell = (target.address() - arrays[2 + len(self.kinds)]) // target.dtype.itemsize
        return self._start(arrays, number) + cell

    def _start(self, arrays: Pointer, number: int) -> Pointer:
        return arrays[2 + number].pointer(stored(self.expression.inputs[1 + number]))

    def prefetch(self, arrays: Pointer, target: Pointer) -> None:
        for number, kind in enumerate(self.kinds):
            if kind == "full":
                self._full(arrays, number, target).prefetch()

    def apply(self, arrays: Pointer, sums: Vec, target: Pointer, channel: Index) -> Vec:
        cells = [sums.astype(target.loaded_dtype)]
        if is_half(target.dtype):
            cells[0] = cells[0].rounded_to(target.dtype)
        for number, kind in enumerate(self.kinds):
            start = (
                self._full(arrays, number, target)
                if kind == "full"
                else self._start(arrays, number)
            )
            start += channel if kind == "channel" else 0
            cells.append(
                start.broadcast(sums.lanes) if kind == "scalar" else start.load(sums.lanes)
            )
        return evaluate(self.expression, cells)[0]


def _apply(term: Term, arguments: list[Vec | Bool]) -> Vec | Bool:
    if term.function in _ON_TRUTHS:
        return _ON_TRUTHS[term.function](*map(_as_truth, arguments))
    compute = DOUBLE if term.dtype == DOUBLE else SINGLE
    result: Any = arguments[0]
    if term.function == "where":
        result = _as_truth(result).select(*arguments[1:])
    elif term.function != "cast":
        numbers = [a if isinstance(a, Vec) else _as_number(a, compute) for a in arguments]
        result = (_ON_NUMBERS | _SLOW)[term.function](*numbers)
    if term.dtype == _BOOL:
        return _as_truth(result)
    # Halves are computed as singles. Rounding each one keeps fusion from changing the result.
    number = _as_number(result, compute).astype(compute)
    return number.rounded_to(term.dtype) if is_half(term.dtype) else number


def _as_truth(value: Vec | Bool) -> Bool:
    return value if isinstance(value, Bool) else ~value.equals(0)


def _as_number(value: Vec | Bool, dtype: np.dtype) -> Vec:
    if isinstance(value, Vec):
        return value
    zeros = value.emitter.zeros(value.raw.type.count, dtype)
    return value.select(zeros.filled(1), zeros)
