"""NumPy's broadcasting with unknown extents, as an op and as its adjoint."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import attrs
import numpy as np
from numpy.typing import DTypeLike

from tfconv.graph.arrays import as_dtype
from tfconv.graph.dtypes import accumulator_dtype
from tfconv.graph.errors import ShapeError
from tfconv.graph.op import Op
from tfconv.graph.spec import Shape, Spec, known
from tfconv.graph.tensor import Node, Tensor, apply
from tfconv.ops import array
from tfconv.ops.array import as_tensor
from tfconv.ops.folding import moved, sizes_of
from tfconv.ops.shaping import Sizes, as_sizes
from tfconv.ops.sources import TensorLike


def broadcast_shapes(what: str, shapes: Sequence[Shape]) -> Shape:
    result: list[int | None] = []
    for along in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        fixed = set(along) - {1, None}
        if len(fixed) > 1:
            listed = " and ".join(str(list(shape)) for shape in shapes)
            raise ShapeError(
                f"{what} {listed} do not broadcast; counted from the last axis, extents must be "
                "equal or 1"
            )
        result.append(fixed.pop() if fixed else None if None in along else 1)
    return tuple(reversed(result))


def _check_expands(kind: str, small: Shape, large: Shape) -> None:
    pairs = zip(reversed(small), reversed(large), strict=False)
    if len(small) > len(large) or any(a not in (1, None, b) and b is not None for a, b in pairs):
        raise ShapeError(
            f"{kind}: {list(small)} does not broadcast to {list(large)}; counted from the last "
            "axis, each extent must be the target's or 1"
        )


@attrs.frozen
class BroadcastTo(Op):
    """Operands: the tensor and the result's sizes."""

    size_operands = (1,)

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        x, sizes = operands[0], sizes_of(operands[1], "broadcast_to: shape")
        _check_expands(self.kind, x.shape, sizes)
        result = Spec(x.dtype, sizes)
        return (moved([x], result, lambda entries: np.broadcast_to(entries, known(sizes))),)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        return (np.broadcast_to(operands[0], operands[1].tolist()).copy(),)

    def gradient(self, node: Node, index: int, *upstream: Tensor) -> Tensor:
        return sum_like(upstream[0], node.inputs[0])


@attrs.frozen
class SumTo(Op):
    """Sums over the axes that broadcasting would add. Operands: the tensor and the result's sizes.

    Which axes those are can depend on extents, so it is an op of its own rather than a `Reduce`.
    """

    size_operands = (1,)

    @staticmethod
    def axes(source: Sequence[int], target: Sequence[int]) -> tuple[int, ...]:
        padded = (1,) * (len(source) - len(target)) + tuple(target)
        return tuple(axis for axis, size in enumerate(padded) if size != source[axis])

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        x, sizes = operands[0], sizes_of(operands[1], "sum_to: shape")
        _check_expands(self.kind, sizes, x.shape)
        return (Spec(x.dtype, sizes),)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        x, sizes = operands[0], operands[1].tolist()
        axes = self.axes(x.shape, sizes)
        with np.errstate(all="ignore"):
            total = x.sum(axes, accumulator_dtype(x.dtype)) if axes else x
            return (np.array(total.reshape(sizes), x.dtype, order="C"),)

    def gradient(self, node: Node, index: int, *upstream: Tensor) -> Tensor:
        return broadcast_to(upstream[0], array.shape(node.inputs[0]))


def broadcast_to(input: TensorLike, shape: Sizes, name: str | None = None) -> Tensor:
    """`input` repeated to fill `shape`, as by `numpy.broadcast_to`."""
    inputs = [as_tensor(input, "broadcast_to: input"), as_sizes(shape, "broadcast_to: shape")]
    return apply(BroadcastTo(), inputs, name).output()


def zeros_like(
    input: TensorLike, dtype: DTypeLike | None = None, name: str | None = None
) -> Tensor:
    """Zeros in the shape of `input`, which itself is not computed."""
    return _full_like("zeros_like", 0, input, dtype, name)


def ones_like(input: TensorLike, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
    """Ones in the shape of `input`, which itself is not computed."""
    return _full_like("ones_like", 1, input, dtype, name)


def _full_like(
    kind: str, fill: int, input: TensorLike, dtype: DTypeLike | None, name: str | None
) -> Tensor:
    x = as_tensor(input, f"{kind}: input")
    cell = np.array(fill, x.dtype if dtype is None else as_dtype(dtype, f"{kind}: dtype"))
    return broadcast_to(cell, array.shape(x), name)


def sum_like(gradient: Tensor, operand: Tensor) -> Tensor:
    """Undoes the broadcasting of `operand` in its gradient."""
    return apply(SumTo(), [gradient, array.shape(operand)]).output()


def may_expand(shape: Shape, others: Sequence[Shape]) -> bool:
    """Whether broadcasting against `others` could enlarge an array of `shape`."""
    return any(
        len(other) > len(shape)
        or any(a in (1, None) and b != 1 for a, b in zip(shape[::-1], other[::-1], strict=False))
        for other in others
    )
