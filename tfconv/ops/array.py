"""Ops on a tensor's shape and dtype, and the rules that bring operands to one dtype."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import DTypeLike

from tfconv.graph.arrays import (
    as_array,
    as_dtype,
    as_integer,
    check_convertible,
    conform,
    is_sequence,
    native,
)
from tfconv.graph.errors import ArgumentTypeError, DTypeError, ShapeError
from tfconv.graph.op import Op
from tfconv.graph.spec import Spec
from tfconv.graph.tensor import Tensor, apply
from tfconv.ops.sources import Placeholder, TensorLike, snapshot_of

Sizes = Tensor | Sequence[int | None] | np.ndarray

_SIZE_DTYPE = np.dtype(np.int64)


@attrs.frozen
class ShapeOf(Op):
    @property
    def kind(self) -> str:
        return "shape"

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        extents = operands[0].shape
        return (Spec(_SIZE_DTYPE, (len(extents),), extents),)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        return (np.array(operands[0].shape, _SIZE_DTYPE),)


@attrs.frozen
class Cast(Op):
    dtype: np.dtype

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        _, extents, values = operands[0]
        if values is None or self.dtype.kind not in "iu":
            return (Spec(self.dtype, extents),)
        wrapped = (v if v is None else int(np.array(v).astype(self.dtype)) for v in values)
        return (Spec(self.dtype, extents, tuple(wrapped)),)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        source = operands[0] if self.dtype.kind in "bc" else operands[0].real
        with np.errstate(all="ignore"):
            return (source.astype(self.dtype, order="C"),)


@attrs.frozen
class Convert(Op):
    """The implicit conversion of an array, put off until `jit` has the values to check."""

    dtype: np.dtype
    what: str

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        check_convertible(operands[0].dtype, self.dtype, self.what)
        return (Spec(self.dtype, operands[0].shape),)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        return (conform(operands[0], self.dtype, self.what, copy=True),)


def shape(input: TensorLike, name: str | None = None) -> Tensor:
    """The extents of `input` as an int64 vector. `input` itself is not computed."""
    return apply(ShapeOf(), [as_tensor(input, "shape: input")], name).output()


def cast(input: TensorLike, dtype: DTypeLike, name: str | None = None) -> Tensor:
    """`input` converted as by `numpy.ndarray.astype`, whatever that loses."""
    op = Cast(as_dtype(dtype, "cast: dtype"))
    return apply(op, [as_tensor(input, "cast: input")], name).output()


def as_tensor(value: TensorLike, what: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    array = as_array(value, what)
    return snapshot_of(array, native(array.dtype), what)


def as_sizes(value: Any, what: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if not is_sequence(value) or any(entry is None for entry in value):
        raise ArgumentTypeError(
            f"{what} must be a sequence of ints or an integer tensor, not {value!r}; "
            "tc.shape(x) gives the sizes of a tensor with unknown extents"
        )
    sizes = [as_integer(entry, what) for entry in value]
    if any(abs(size) >= 2**63 for size in sizes):
        raise ShapeError(f"{what} {sizes} is too large for any array")
    return snapshot_of(np.array(sizes, _SIZE_DTYPE), _SIZE_DTYPE, what)


def of_one_dtype(kind: str, operands: Mapping[str, TensorLike]) -> list[Tensor]:
    """The named operands as tensors of a single dtype.

    Arrays take the dtype of the tensors beside them. With no tensor they promote as in NumPy.
    """
    values = {
        name: value if isinstance(value, Tensor) else as_array(value, f"{kind}: {name}")
        for name, value in operands.items()
    }
    fixed = {name: value.dtype for name, value in values.items() if not _acts_as_array(value)}
    if len(set(fixed.values())) > 1:
        listed = " but ".join(f"{name} is {dtype}" for name, dtype in fixed.items())
        raise DTypeError(f"{kind}: {listed}; give the tensors one dtype with tc.cast")
    dtype = np.result_type(*(fixed.values() or [value.dtype for value in values.values()]))
    return [_converted(value, dtype, f"{kind}: {name}") for name, value in values.items()]


def _acts_as_array(value: Tensor | np.ndarray) -> bool:
    if isinstance(value, Tensor):
        return type(value.op) is Placeholder and value.op.stands_for_array
    return True


def _converted(value: Tensor | np.ndarray, dtype: np.dtype, what: str) -> Tensor:
    if not isinstance(value, Tensor):
        return snapshot_of(value, dtype, what)
    return value if value.dtype == dtype else apply(Convert(dtype, what), [value]).output()
