"""Sums, maxima and minima over axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from tfconv.graph.arrays import as_axes, as_flag
from tfconv.graph.dtypes import accumulator_dtype
from tfconv.graph.op import Op
from tfconv.graph.spec import Spec, is_known
from tfconv.graph.tensor import Node, Tensor, apply
from tfconv.ops.arithmetic import equal
from tfconv.ops.array import as_tensor, as_type, cast, shape, widened
from tfconv.ops.broadcasting import broadcast_to
from tfconv.ops.shaping import expand_dims, extent
from tfconv.ops.sources import TensorLike

Axes = int | Sequence[int] | None


def value_range(dtype: np.dtype) -> tuple[Any, Any]:
    """The lowest and highest values: what the maximum and minimum of nothing are."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


@attrs.frozen
class Reduce(Op):
    function: str  # sum, max or min
    axes: tuple[int, ...]  # ascending
    keepdims: bool

    @property
    def kind(self) -> str:
        return f"reduce_{self.function}"

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        (x,) = operands
        sizes = tuple(
            1 if axis in self.axes else size
            for axis, size in enumerate(x.shape)
            if self.keepdims or axis not in self.axes
        )
        result = Spec(x.dtype, sizes)
        if is_known(x.values) and result.may_hold_values:
            result = result.holding(self.evaluate(x.entries().astype(x.dtype))[0])
        return (result,)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        (x,) = operands
        lowest, highest = value_range(x.dtype)
        with np.errstate(all="ignore"):
            if self.function == "sum":
                result = x.sum(self.axes, accumulator_dtype(x.dtype), keepdims=True)
            elif self.function == "max":
                result = x.max(self.axes, keepdims=True, initial=lowest)
            else:
                result = x.min(self.axes, keepdims=True, initial=highest)
            result = np.asarray(result, x.dtype, order="C")
        return (result if self.keepdims else result.squeeze(self.axes).copy(),)

    def gradient(self, node: Node, index: int, *upstream: Tensor) -> Tensor:
        x, dy = node.inputs[0], self._with_axes(upstream[0])
        if self.function == "sum":
            return broadcast_to(dy, shape(x))
        # Cells that tie share the gradient equally, as in TensorFlow.
        wide = widened(dy)
        winners = cast(equal(x, self._with_axes(node.output())), wide.dtype)
        return as_type(winners * (wide / reduce_sum(winners, self.axes, keepdims=True)), x.dtype)

    def _with_axes(self, reduced: Tensor) -> Tensor:
        return reduced if self.keepdims else expand_dims(reduced, self.axes)


def _reduce(function: str, x: Tensor, axis: Axes, keepdims: bool, name: str | None) -> Tensor:
    axes = tuple(sorted(as_axes(axis, x.ndim, f"reduce_{function}: axis")))
    op = Reduce(function, axes, as_flag(keepdims, f"reduce_{function}: keepdims"))
    return apply(op, [x], name).output()


def reduce_sum(
    input_tensor: TensorLike, axis: Axes = None, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """The sum over `axis`, by default all. Booleans and integers give 64 bits, as in NumPy."""
    x = as_tensor(input_tensor, "reduce_sum: input_tensor")
    if x.dtype.kind in "biu":
        x = as_type(x, np.dtype(np.uint64 if x.dtype.kind == "u" else np.int64))
    return _reduce("sum", x, axis, keepdims, name)


def reduce_mean(
    input_tensor: TensorLike, axis: Axes = None, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """The mean over `axis`, by default all. Booleans and integers give float64."""
    x = as_tensor(input_tensor, "reduce_mean: input_tensor")
    if x.dtype.kind in "biu":
        x = cast(x, np.float64)
    axes = as_axes(axis, x.ndim, "reduce_mean: axis")
    total = reduce_sum(widened(x), axes, as_flag(keepdims, "reduce_mean: keepdims"))
    count = math.prod(extent(x, index) for index in axes)
    divisor = cast(count, total.dtype) if isinstance(count, Tensor) else count
    return as_type(total / divisor, x.dtype, name)


def reduce_max(
    input_tensor: TensorLike, axis: Axes = None, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """The maximum over `axis`, by default all. A NaN wins; no cells give the lowest value."""
    return _reduce("max", as_tensor(input_tensor, "reduce_max: input_tensor"), axis, keepdims, name)


def reduce_min(
    input_tensor: TensorLike, axis: Axes = None, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """The minimum over `axis`, by default all. A NaN wins; no cells give the highest value."""
    return _reduce("min", as_tensor(input_tensor, "reduce_min: input_tensor"), axis, keepdims, name)
