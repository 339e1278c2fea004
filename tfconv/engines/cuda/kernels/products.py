"""A tile of a matrix product on the tensor cores, at the accuracy of its dtype."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tfconv.engines.cuda.source import (
    DOUBLE,
    HALF,
    INT32,
    SINGLE,
    Index,
    Source,
    Value,
    blocks,
    fitted,
)

LEAST_SIDE = 16  # of a tile, for `tl.dot`
_MULTIPROCESSORS = 128
# The most of a tile's side, of its depth, and of the steps whose rounding a float32 total can bear.
_LIMITS = {HALF: (128, 64, 128), SINGLE: (128, 32, 256), DOUBLE: (64, 16, 2**62)}
_SHORT_HALF = 64, 32, 1
_LOW_SCALE = 64.0  # keeps the low half of a small number from being subnormal
_TF32_BITS, _TF32_HALF_STEP = -1 << 13, 1 << 12
_ROUNDS_SAFELY = 3e38

Factors = tuple[Value, Value]


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    dtype: np.dtype  # of its factors
    run: int  # the most steps that it adds up in float32

    @classmethod
    def choose(
        cls, rows: int, columns: int, depth: int, dtype: np.dtype, is_exact: bool, copies: int = 1
    ) -> Tile:
        """For `copies` products of these sizes. Split products are not exact on whole numbers."""
        dtype = DOUBLE if is_exact and dtype == SINGLE else dtype
        side, most_depth, run = _SHORT_HALF if is_exact and dtype == HALF else _LIMITS[dtype]
        if depth > most_depth * run:
            side = min(side, 64)  # a second total must fit in the registers
        height = fitted(rows, LEAST_SIDE, side)
        width = fitted(columns, LEAST_SIDE, side)
        if width > 64 and columns % width in range(1, 65):
            width = 64
        if copies * blocks(rows, height) * blocks(columns, width) < _MULTIPROCESSORS:
            height, width = min(height, 64), min(width, 64)
        return cls(height, width, fitted(depth, LEAST_SIDE, most_depth), dtype, run)

    @property
    def options(self) -> dict[str, Any]:
        """For `Work.kernel`."""
        is_large = self.dtype == SINGLE and self.rows * self.columns > 64 * 64
        return {"warps": 8 if is_large else 4, "stages": 3}

    def product(self, k: Source, steps: int, factors: Callable[[Value], Factors]) -> Value:
        """The sum of the products of each step's factors."""
        runs = blocks(steps, self.run)
        if runs <= 1:
            return self._run(k, steps, factors)

        def part(first: Index, length: int) -> Value:
            return self._run(k, length, lambda step: factors(step + first)).to(DOUBLE)

        total = k.variable(part(0, steps - (runs - 1) * self.run))
        with k.loop(runs - 1) as run:
            total.set(total + part(steps - (run + 1) * self.run, self.run))
        return total

    def _run(self, k: Source, steps: int, factors: Callable[[Value], Factors]) -> Value:
        dtype = DOUBLE if self.dtype == DOUBLE else SINGLE
        total = k.variable(k.full([self.rows, self.columns], 0, dtype))
        with k.loop(steps) as step:
            a, b = (factor.to(self.dtype) for factor in factors(step))
            if self.dtype == SINGLE:
                # Added outside the tensor cores, whose own sums round toward zero.
                total.set(total + _split_product(k, a, b))
            else:
                total.set(k.call("tl.dot", a, b, total, input_precision="ieee", out_dtype=dtype))
        return total


def _split_product(k: Source, a: Value, b: Value) -> Value:
    """Three TF32 products. That of the two low halves is below float32's rounding."""
    (a_high, a_low), (b_high, b_low) = _halves(k, a), _halves(k, b)
    cross = k.call("tl.dot", a_low, b_high, input_precision="tf32")
    cross = k.call("tl.dot", a_high, b_low, cross, input_precision="tf32")
    # An infinity meets a low half of either sign, or zero. The high halves alone decide then.
    cross = (k.call("tl.abs", cross) < math.inf).select(cross * (1 / _LOW_SCALE), 0)
    return k.call("tl.dot", a_high, b_high, cross, input_precision="tf32")


def _halves(k: Source, x: Value) -> tuple[Value, Value]:
    """The largest finite values are rounded toward zero, or they would become infinities."""
    bits = x.to(INT32, bitcast=True)
    rounded = (k.call("tl.abs", x) < _ROUNDS_SAFELY).select(bits + _TF32_HALF_STEP, bits)
    high = x.equals(x).select((rounded & _TF32_BITS).to(SINGLE, bitcast=True), math.nan)
    return high, (x - high) * _LOW_SCALE
