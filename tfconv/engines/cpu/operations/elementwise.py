"""A fused expression as one loop."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from tfconv.engines.cpu.codegen import Bool, Function, Int, Pointer, Routine, Vec
from tfconv.engines.cpu.correlation import DOUBLE, SINGLE
from tfconv.engines.cpu.job import Stage
from tfconv.engines.cpu.machine import Machine
from tfconv.engines.cpu.operations import functions, strided
from tfconv.engines.cpu.operations.strided import View
from tfconv.ops.expression import Expression, Term

_BOOL, _BYTE, _HALF = np.dtype(np.bool_), np.dtype(np.int8), np.dtype(np.float16)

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


def cycles_per_cell(expression: Expression) -> float:
    arithmetic = sum(12 if term.function in _SLOW else 0.5 for term in expression.terms)
    return (arithmetic + 2 * (len(expression.inputs) + len(expression.results))) / 8


def stage(
    expression: Expression, shape: Sequence[int], views: Sequence[View], machine: Machine
) -> Stage:
    """`views` are those of the inputs and then of the results, which are dense."""
    extents, views = strided.coalesced(shape, views)
    box = strided.contiguous_box(extents, range(len(extents))[::-1])
    block = Map.of(expression, views, -1, machine)
    return strided.stage(block, (-2, -1), extents, box, views, cycles_per_cell(expression))


@attrs.frozen(cache_hash=True)
class Map(Routine):
    """An expression over rows of cells. A result may overwrite an input that it matches."""

    expression: Expression
    varies: tuple[bool, ...]  # for each input, whether it does along a row
    lanes: int

    @classmethod
    def of(cls, expression: Expression, views: Sequence[View], axis: int, machine: Machine) -> Map:
        dtypes = {*expression.inputs, *(term.dtype for term in expression.terms)}
        varies = tuple(view.steps[axis] != 0 for view in views[: len(expression.inputs)])
        return cls(expression, varies, machine.lanes(DOUBLE if DOUBLE in dtypes else SINGLE))

    def emit(
        self, k: Function, starts: Pointer, row_steps: Pointer, _: Pointer, rows: Int, columns: Int
    ) -> None:
        e, inputs = self.expression, len(self.expression.inputs)
        dtypes = [*e.inputs, *map(e.dtype_of, e.results)]
        # Short expressions are unrolled and get more loops for leftovers; long ones compile slowly.
        is_short = not any(term.function in _SLOW for term in e.terms) and len(e.terms) <= 8
        widths = (
            {2 * self.lanes, self.lanes, min(self.lanes, 4), 1} if is_short else {self.lanes, 1}
        )
        with k.loop(rows) as row:
            lines = [
                (starts[view] + row * row_steps[view]).pointer(_BYTE if dtype == _BOOL else dtype)
                for view, dtype in enumerate(dtypes)
            ]
            done = k.int(0)
            for lanes in sorted(widths, reverse=True):
                end = columns - (columns - done) % lanes
                with k.when(end > done):
                    fixed = {
                        i: lines[i].broadcast(lanes) for i in range(inputs) if not self.varies[i]
                    }
                    with k.loop(end, start=done, step=lanes) as cell:
                        cells = [
                            fixed[i] if i in fixed else (lines[i] + cell).load(lanes)
                            for i in range(inputs)
                        ]
                        for line, value in zip(lines[inputs:], self._evaluate(cells), strict=True):
                            (line + cell).store(_as_number(value, line.dtype))
                done = end

    def _evaluate(self, cells: list[Vec]) -> list[Vec | Bool]:
        values = [_as_truth(cell) if cell.dtype == _BYTE else cell for cell in cells]
        for term in self.expression.terms:
            values.append(_apply(term, [values[argument] for argument in term.arguments]))
        return [values[result] for result in self.expression.results]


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
    return number.rounded_to_half() if term.dtype == _HALF else number


def _as_truth(value: Vec | Bool) -> Bool:
    return value if isinstance(value, Bool) else ~value.equals(0)


def _as_number(value: Vec | Bool, dtype: np.dtype) -> Vec:
    if isinstance(value, Vec):
        return value
    zeros = value.emitter.zeros(value.raw.type.count, dtype)
    return value.select(zeros.filled(1), zeros)
