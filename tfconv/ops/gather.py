"""Picking cells along an axis by index, and its adjoint."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from tfconv.graph.arrays import as_axis
from tfconv.graph.dtypes import accumulator_dtype
from tfconv.graph.errors import DTypeError, ShapeError
from tfconv.graph.op import Op
from tfconv.graph.spec import Shape, Spec, compatible, is_known
from tfconv.graph.tensor import Node, Tensor, apply
from tfconv.ops.array import as_tensor, shape
from tfconv.ops.folding import moved, sizes_of
from tfconv.ops.shaping import Sizes, as_sizes
from tfconv.ops.sources import TensorLike


def checked_indices(indices: np.ndarray, extent: int, axis: int) -> np.ndarray:
    """The indices as int64 counted from the front. It raises if any is out of range."""
    for index in (int(indices.min()), int(indices.max())) if indices.size else ():
        if not -extent <= index < extent:
            raise ShapeError(
                f"gather: index {index} is out of range for axis {axis}, which has {extent} cells"
            )
    return np.asarray(indices.astype(np.int64) % max(extent, 1))


def _gathered_shape(source: Shape, indices: Spec, axis: int) -> Shape:
    if indices.dtype.kind not in "iu":
        raise DTypeError(
            f"gather: indices must be integers, not {indices.dtype}; "
            "convert them with tc.cast, or select by a mask with tc.where"
        )
    if is_known(indices.values) and (extent := source[axis]) is not None:
        checked_indices(np.array(indices.values, indices.dtype), extent, axis)
    return (*source[:axis], *indices.shape, *source[axis + 1 :])


@attrs.frozen
class Gather(Op):
    """Operands: the tensor, and indices of any rank. Negative ones count from the end."""

    axis: int

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        x, indices = operands
        result = Spec(x.dtype, _gathered_shape(x.shape, indices, self.axis))
        if not is_known(indices.values):
            return (result,)
        chosen = np.array(indices.values, np.int64)
        return (moved([x], result, lambda entries: entries.take(chosen, self.axis)),)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        x, indices = operands
        chosen = checked_indices(indices, x.shape[self.axis], self.axis)
        return (np.asarray(x.take(chosen, self.axis), order="C"),)

    def gradient(self, node: Node, index: int, *upstream: Tensor) -> Tensor:
        x, indices = node.inputs
        return scatter_add(upstream[0], indices, shape(x), self.axis)


@attrs.frozen
class ScatterAdd(Op):
    """Adds updates into zeros. Operands: the updates, the indices and the result's sizes."""

    axis: int

    size_operands = (2,)

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        updates, indices, sizes = *operands[:2], sizes_of(operands[2], "scatter_add: shape")
        expected = _gathered_shape(sizes, indices, self.axis)
        if not compatible(updates.shape, expected):
            raise ShapeError(
                f"scatter_add: updates have shape {list(updates.shape)}, but gathering from "
                f"{list(sizes)} on axis {self.axis} gives {list(expected)}"
            )
        return (Spec(updates.dtype, sizes),)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        updates, indices, sizes = operands[0], operands[1], operands[2].tolist()
        axis = self.axis
        targets = checked_indices(indices, sizes[axis], axis).ravel()
        rows = updates.reshape(*sizes[:axis], targets.size, *sizes[axis + 1 :])
        total = np.zeros(sizes, accumulator_dtype(updates.dtype))
        with np.errstate(all="ignore"):
            np.add.at(total.swapaxes(0, axis), targets, rows.swapaxes(0, axis).astype(total.dtype))
            return (total.astype(updates.dtype, copy=False),)

    def gradient(self, node: Node, index: int, *upstream: Tensor) -> Tensor:
        return gather(upstream[0], node.inputs[1], self.axis)


def gather(
    params: TensorLike, indices: TensorLike, axis: int = 0, name: str | None = None
) -> Tensor:
    """The cells of `params` at `indices` along `axis`, as by `numpy.take`."""
    x = as_tensor(params, "gather: params")
    op = Gather(as_axis(axis, x.ndim, "gather: axis"))
    return apply(op, [x, as_tensor(indices, "gather: indices")], name).output()


def scatter_add(updates: Tensor, indices: Tensor, sizes: Sizes, axis: int) -> Tensor:
    inputs = [updates, indices, as_sizes(sizes, "scatter_add: shape")]
    return apply(ScatterAdd(axis), inputs).output()
