"""Where values enter a graph: constants and placeholders."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import attrs
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tfconv.graph.arrays import as_array, as_dtype, as_integer, conform, is_sequence, native
from tfconv.graph.errors import ArgumentError, ArgumentTypeError, ShapeError
from tfconv.graph.op import Op
from tfconv.graph.snapshot import Snapshot
from tfconv.graph.spec import Shape, Spec
from tfconv.graph.tensor import Tensor, apply

# An array stands wherever a tensor may.
TensorLike = Tensor | ArrayLike


@attrs.frozen
class Constant(Op):
    snapshot: Snapshot

    differentiable = False

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        return (Spec.of(self.snapshot.array),)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        return (self.snapshot.array.copy(),)


@attrs.frozen
class Placeholder(Op):
    dtype: np.dtype
    shape: Shape
    # An argument of a `jit` function follows the dtype rules of the array that it stands for.
    stands_for_array: bool = False

    differentiable = False

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        return (Spec(self.dtype, self.shape),)

    def evaluate(self, *operands: np.ndarray) -> NoReturn:
        raise ArgumentError("a placeholder has no value unless it is fed")


def constant(value: ArrayLike, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
    """A tensor that holds a copy of `value`, converted to `dtype` if that only rounds."""
    array = as_array(value, "constant: value")
    target = native(array.dtype) if dtype is None else as_dtype(dtype, "constant: dtype")
    return snapshot_of(array, target, "constant: value", name)


def snapshot_of(array: np.ndarray, dtype: np.dtype, what: str, name: str | None = None) -> Tensor:
    return apply(Constant(Snapshot(conform(array, dtype, what, copy=True))), name=name).output()


def placeholder(dtype: DTypeLike, shape: Sequence[int | None], name: str | None = None) -> Tensor:
    """A tensor whose value is fed to each run. An extent of None or -1 accepts any size."""
    checked_dtype = as_dtype(dtype, "placeholder: dtype")
    if not is_sequence(shape):
        raise ArgumentTypeError(
            f"placeholder: shape must be a sequence such as [None, 28, 28, 1], not {shape!r}; "
            "extents may be unknown, but not the rank"
        )
    return apply(Placeholder(checked_dtype, tuple(map(_extent, shape))), name=name).output()


def _extent(value: Any) -> int | None:
    extent = -1 if value is None else as_integer(value, "placeholder: shape")
    if extent < -1:
        raise ShapeError(f"placeholder: shape has the extent {extent}; use None for any size")
    return None if extent == -1 else extent
