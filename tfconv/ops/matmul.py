"""Matrix products, with broadcasting over the leading axes."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from tfconv.graph.arrays import as_flag
from tfconv.graph.dtypes import is_half
from tfconv.graph.errors import ShapeError
from tfconv.graph.op import Op
from tfconv.graph.spec import Spec, compatible
from tfconv.graph.tensor import Node, Tensor, apply
from tfconv.ops.array import of_one_dtype
from tfconv.ops.broadcasting import broadcast_shapes, may_expand, sum_like
from tfconv.ops.elementwise import conjugated
from tfconv.ops.shaping import expand_dims, squeeze
from tfconv.ops.sources import TensorLike


@attrs.frozen
class MatMul(Op):
    """Both operands have rank 2 or more."""

    transpose_a: bool = False
    transpose_b: bool = False

    @property
    def kind(self) -> str:
        return "matmul"

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        a, b = (operand.shape for operand in operands)
        rows, depth_a = a[:-3:-1] if self.transpose_a else a[-2:]
        depth_b, columns = b[:-3:-1] if self.transpose_b else b[-2:]
        if not compatible((depth_a,), (depth_b,)):
            raise ShapeError(
                f"matmul: a {list(a)} has {depth_a} columns but b {list(b)} has {depth_b} rows, "
                f"with transpose_a={self.transpose_a} and transpose_b={self.transpose_b}"
            )
        batch = broadcast_shapes("matmul: the leading axes", [a[:-2], b[:-2]])
        return (Spec(operands[0].dtype, (*batch, rows, columns)),)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        dtype = operands[0].dtype
        a, b = (x.astype(np.float32) if is_half(dtype) else x for x in operands)
        with np.errstate(all="ignore"):
            product = (a.mT if self.transpose_a else a) @ (b.mT if self.transpose_b else b)
            return (np.asarray(product, dtype, order="C"),)

    def gradient(self, node: Node, index: int, *upstream: Tensor) -> Tensor:
        (a, b), (dy,) = map(conjugated, node.inputs), upstream
        if index == 0 and self.transpose_a:
            gradient = matmul(b, dy, self.transpose_b, True)
        elif index == 0:
            gradient = matmul(dy, b, False, not self.transpose_b)
        elif self.transpose_b:
            gradient = matmul(dy, a, True, self.transpose_a)
        else:
            gradient = matmul(a, dy, not self.transpose_a, False)
        operand, other = node.inputs[index], node.inputs[1 - index]
        expanded = may_expand(operand.spec.shape[:-2], [other.spec.shape[:-2]])
        return sum_like(gradient, operand) if expanded else gradient


def matmul(
    a: TensorLike,
    b: TensorLike,
    transpose_a: bool = False,
    transpose_b: bool = False,
    name: str | None = None,
) -> Tensor:
    """`a @ b` as in NumPy, after swapping the last two axes of a transposed operand."""
    left, right = of_one_dtype("matmul", {"a": a, "b": b})
    if 0 in (left.ndim, right.ndim):
        raise ShapeError(
            f"matmul: a is {left.spec} and b is {right.spec}, but neither may be a scalar; use *"
        )
    op = MatMul(
        as_flag(transpose_a, "matmul: transpose_a") and left.ndim > 1,
        as_flag(transpose_b, "matmul: transpose_b") and right.ndim > 1,
    )
    added = []
    if left.ndim == 1:
        left = expand_dims(left, 0)
        added.append(-2)
    if right.ndim == 1:
        right = expand_dims(right, 1)
        added.append(-1)
    product = apply(op, [left, right], None if added else name).output()
    return squeeze(product, added, name) if added else product
