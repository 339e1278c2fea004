"""Ops on a tensor's shape and dtype, and the rules that bring operands to one dtype."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import DTypeLike

from tfconv.graph.arrays import as_array, as_dtype, check_convertible, conform, native
from tfconv.graph.dtypes import is_floating, is_half
from tfconv.graph.errors import DTypeError, ShapeError
from tfconv.graph.op import Op
from tfconv.graph.spec import Spec, compatible
from tfconv.graph.tensor import Node, Tensor, apply, renamed
from tfconv.ops.folding import computed, sizes_of
from tfconv.ops.functions import evaluate_function
from tfconv.ops.sources import Placeholder, TensorLike, snapshot_of

SIZE_DTYPE = np.dtype(np.int64)


@attrs.frozen
class ShapeOf(Op):
    differentiable = False

    @property
    def kind(self) -> str:
        return "shape"

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        extents = operands[0].shape
        return (Spec(SIZE_DTYPE, (len(extents),), extents),)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        return (np.array(operands[0].shape, SIZE_DTYPE),)


@attrs.frozen
class Cast(Op):
    dtype: np.dtype

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        return (computed(self, operands, Spec(self.dtype, operands[0].shape)),)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        return (evaluate_function("cast", operands, self.dtype),)

    def gradient(self, node: Node, index: int, *upstream: Tensor) -> Tensor:
        return cast(upstream[0], node.inputs[0].dtype)


@attrs.frozen
class Convert(Op):
    """The implicit conversion of an array, put off until `jit` has the values to check."""

    dtype: np.dtype
    what: str

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        check_convertible(operands[0].dtype, self.dtype, self.what)
        return (computed(self, operands, Spec(self.dtype, operands[0].shape)),)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        return (conform(operands[0], self.dtype, self.what, copy=True),)

    def gradient(self, node: Node, index: int, *upstream: Tensor) -> Tensor:
        return cast(upstream[0], node.inputs[0].dtype)


@attrs.frozen
class Passthrough(Op):
    """Its result is its first operand."""

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        return (operands[0],)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        return (operands[0].copy(),)

    def gradient(self, node: Node, index: int, *upstream: Tensor) -> Tensor | None:
        return None if index else upstream[0]


@attrs.frozen
class StopGradient(Passthrough):
    differentiable = False


@attrs.frozen
class SameShape(Passthrough):
    """Insists, once they are known, on the extents in its second operand."""

    what: str
    other: str

    size_operands = (1,)

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        given, expected = operands[0].shape, sizes_of(operands[1], self.what)
        if not compatible(given, expected):
            raise ShapeError(
                f"{self.what} has shape {list(given)}, but must be {list(expected)} to match "
                f"{self.other}"
            )
        return (operands[0],)


def shape(input: TensorLike, name: str | None = None) -> Tensor:
    """The extents of `input` as an int64 vector. `input` itself is not computed."""
    return apply(ShapeOf(), [as_tensor(input, "shape: input")], name).output()


def cast(input: TensorLike, dtype: DTypeLike, name: str | None = None) -> Tensor:
    """`input` converted as by `numpy.ndarray.astype`, whatever that loses."""
    op = Cast(as_dtype(dtype, "cast: dtype"))
    return apply(op, [as_tensor(input, "cast: input")], name).output()


def stop_gradient(input: TensorLike, name: str | None = None) -> Tensor:
    """`input` as a value that `gradients` treats as a constant."""
    return apply(StopGradient(), [as_tensor(input, "stop_gradient: input")], name).output()


def as_tensor(value: TensorLike, what: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    array = as_array(value, what)
    return snapshot_of(array, native(array.dtype), what)


def as_floating(value: TensorLike, what: str) -> Tensor:
    tensor = as_tensor(value, what)
    if not is_floating(tensor.dtype):
        raise DTypeError(
            f"{what} is {tensor.dtype}, but must be floating-point; "
            "convert it with tc.cast(x, 'float32')"
        )
    return tensor


def as_type(tensor: Tensor, dtype: np.dtype, name: str | None = None) -> Tensor:
    """The end of a composition: `tensor` in `dtype`, under the user's name."""
    return renamed(tensor, name) if tensor.dtype == dtype else cast(tensor, dtype, name)


def widened(tensor: Tensor) -> Tensor:
    """Compositions compute half precision in float32, so that they round only once."""
    return cast(tensor, np.float32) if is_half(tensor.dtype) else tensor


def of_one_dtype(
    kind: str, operands: Mapping[str, TensorLike], *, leader: str | None = None
) -> list[Tensor]:
    """The named operands as tensors of a single dtype.

    Arrays take the dtype of the tensors beside them. With no tensor they promote as in NumPy,
    where Python scalars are weak. The `leader` counts as a tensor even if it is an array.
    """
    values = {
        name: value if isinstance(value, Tensor) else as_array(value, f"{kind}: {name}")
        for name, value in operands.items()
    }
    fixed = {
        name: native(value.dtype)
        for name, value in values.items()
        if name == leader or not _acts_as_array(value)
    }
    if len(set(fixed.values())) > 1:
        listed = " but ".join(f"{name} is {dtype}" for name, dtype in fixed.items())
        raise DTypeError(f"{kind}: {listed}; give the tensors one dtype with tc.cast")
    promoted: list[Any] = [
        operand if type(operand) in (bool, int, float, complex) else values[name].dtype
        for name, operand in operands.items()
    ]
    dtype = np.result_type(*(fixed.values() or promoted))
    return [_converted(value, dtype, f"{kind}: {name}") for name, value in values.items()]


def _acts_as_array(value: Tensor | np.ndarray) -> bool:
    if isinstance(value, Tensor):
        return type(value.op) is Placeholder and value.op.stands_for_array
    return True


def _converted(value: Tensor | np.ndarray, dtype: np.dtype, what: str) -> Tensor:
    if not isinstance(value, Tensor):
        return snapshot_of(value, dtype, what)
    return value if value.dtype == dtype else apply(Convert(dtype, what), [value]).output()
