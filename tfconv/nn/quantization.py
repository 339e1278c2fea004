"""Weights as one byte each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike

from tfconv.graph.arrays import as_array, conform
from tfconv.graph.errors import ArgumentError, ShapeError
from tfconv.graph.tensor import Tensor
from tfconv.nn.fields import setting
from tfconv.ops.array import cast
from tfconv.ops.gather import gather

LEVELS = 256
BY_RANGE, BY_TABLE = "uint8", "uint8 table"


def _copied(dtype: str) -> Callable[[Any, str], np.ndarray]:
    return lambda value, what: conform(as_array(value, what), np.dtype(dtype), what, copy=True)


@attrs.frozen(eq=False)
class Quantized:
    """uint8 codes, with one of two ways to read them.

    Args:
        codes: laid out like the weights.
        ranges: the (min, max) of each "O" channel. A weight is min + (max - min) * code / 255.
        table: the weight for each of the 256 codes.
    """

    codes: np.ndarray = setting(_copied("uint8"), "Quantized: codes")
    ranges: np.ndarray | None = setting(
        _copied("float32"), "Quantized: ranges", default=None, kw_only=True
    )
    table: np.ndarray | None = setting(
        _copied("float32"), "Quantized: table", default=None, kw_only=True
    )

    def __attrs_post_init__(self) -> None:
        if (self.ranges is None) == (self.table is None):
            raise ArgumentError("Quantized: give either ranges or table")

    @classmethod
    def of(cls, weights: np.ndarray, storage: str) -> Quantized:
        """The nearest of evenly spaced levels. Output channels lie on the last axis."""
        if not np.isfinite(weights).all():
            raise ArgumentError("weights that hold a NaN or an infinity cannot be quantised")
        columns = weights.reshape(-1, weights.shape[-1] if storage == BY_RANGE else 1)
        low = np.float64(columns.min(0))
        high = np.float64(columns.max(0))
        shares = (weights - low) / np.where(high > low, high - low, 1)
        codes = np.rint(shares * (LEVELS - 1)).astype(np.uint8)
        if storage == BY_RANGE:
            return cls(codes, ranges=np.stack([low, high], axis=1))
        return cls(codes, table=np.linspace(low, high, LEVELS).ravel())

    @property
    def storage(self) -> str:
        return BY_RANGE if self.table is None else BY_TABLE

    def transpose(self, axes: Sequence[int]) -> Quantized:
        return attrs.evolve(self, codes=self.codes.transpose(axes))

    def arrays(self) -> dict[str, ArrayLike]:
        """By the names of their variables. Output channels must lie on the last axis by now."""
        name, key = ("ranges", self.ranges) if self.table is None else ("table", self.table)
        expected = (self.codes.shape[-1], 2) if self.table is None else (LEVELS,)
        assert key is not None
        if key.shape != expected:
            raise ShapeError(
                f"Quantized: {name} has shape {list(key.shape)}, but must be {list(expected)}"
            )
        return {"weights": self.codes, name: key}


def dequantized(
    weights: Tensor, ranges: Tensor | None = None, table: Tensor | None = None
) -> Tensor:
    """From the variables that hold `Quantized.arrays`, or from plain weights."""
    if table is not None:
        return gather(table, cast(weights, np.int64))
    if ranges is None:
        return weights
    low, high = ranges[:, 0], ranges[:, 1]
    return low + (high - low) * (cast(weights, np.float32) / (LEVELS - 1))
