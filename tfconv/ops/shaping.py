"""Rearranging whole tensors (reshape, transpose, concat), and sizes that mix ints and tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from tfconv.graph.arrays import as_array, as_axes, as_axis, as_integer, is_sequence
from tfconv.graph.errors import ArgumentError, ArgumentTypeError, ShapeError
from tfconv.graph.op import Op
from tfconv.graph.spec import Spec, is_known
from tfconv.graph.tensor import Node, Tensor, apply
from tfconv.ops import array
from tfconv.ops.array import SIZE_DTYPE, as_tensor, as_type, of_one_dtype
from tfconv.ops.folding import integers, moved
from tfconv.ops.sources import TensorLike, snapshot_of

# An int, or a 0-d integer tensor where it depends on a feed.
Size = int | Tensor
Sizes = Tensor | Sequence[Size | None] | np.ndarray


@attrs.frozen
class Reshape(Op):
    """Operands: the tensor and its new sizes, of which one may be -1."""

    size_operands = (1,)

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        x, sizes = operands[0], integers(operands[1], 1, "reshape: shape")
        given = tuple(size for size in sizes if size != -1)
        if len(given) < len(sizes) - 1 or any(size is not None and size < 0 for size in given):
            raise ShapeError(f"reshape: shape {list(sizes)} may have one -1 and no other negative")
        free = None
        if is_known(x.shape) and is_known(given):
            cells, rest = math.prod(x.shape), math.prod(given)
            free = cells // rest if rest else None
            fits = cells == rest if given == sizes else rest and cells % rest == 0
            if not fits:
                raise ShapeError(
                    f"reshape: tensor {list(x.shape)} has {cells} cells, which do not determine "
                    f"or fill the shape {list(sizes)}"
                )
        result = Spec(x.dtype, tuple(free if size == -1 else size for size in sizes))
        return (moved([x], result, lambda entries: entries),)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        return (operands[0].reshape(operands[1].tolist()).copy(),)

    def gradient(self, node: Node, index: int, *upstream: Tensor) -> Tensor:
        return reshape(upstream[0], array.shape(node.inputs[0]))


@attrs.frozen
class Transpose(Op):
    permutation: tuple[int, ...]

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        (x,) = operands
        result = Spec(x.dtype, tuple(x.shape[axis] for axis in self.permutation))
        return (moved(operands, result, lambda entries: entries.transpose(self.permutation)),)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        return (operands[0].transpose(self.permutation).copy(),)

    def gradient(self, node: Node, index: int, *upstream: Tensor) -> Tensor:
        return transpose(upstream[0], np.argsort(self.permutation).tolist())


@attrs.frozen
class Concat(Op):
    axis: int

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        shapes = [operand.shape for operand in operands]
        if len(set(map(len, shapes))) > 1:
            raise self._mismatch(operands)
        joined: list[int | None] = []
        for axis, along in enumerate(zip(*shapes, strict=True)):
            distinct = set(along) - {None}
            if axis == self.axis:
                joined.append(sum(along) if is_known(along) else None)
            elif len(distinct) > 1:
                raise self._mismatch(operands)
            else:
                joined.append(distinct.pop() if distinct else None)
        result = Spec(operands[0].dtype, tuple(joined))
        return (moved(operands, result, lambda *parts: np.concatenate(parts, self.axis)),)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        return (np.ascontiguousarray(np.concatenate(operands, self.axis)),)

    def gradients(self, node: Node, indices: Sequence[int], *upstream: Tensor) -> list[Tensor]:
        edges = [0, *itertools.accumulate(extent(part, self.axis) for part in node.inputs)]
        others = (slice(None),) * self.axis
        return [upstream[0][*others, edges[index] : edges[index + 1]] for index in indices]

    def _mismatch(self, operands: Sequence[Spec]) -> ShapeError:
        listed = ", ".join(str(list(operand.shape)) for operand in operands)
        return ShapeError(f"concat: values have shapes {listed}; only axis {self.axis} may differ")


def reshape(tensor: TensorLike, shape: Sizes, name: str | None = None) -> Tensor:
    """The same cells in row-major order under a new shape. One size may be -1: whatever fits."""
    inputs = [as_tensor(tensor, "reshape: tensor"), as_sizes(shape, "reshape: shape")]
    return apply(Reshape(), inputs, name).output()


def identity(input: TensorLike, name: str | None = None) -> Tensor:
    """`input` as a tensor of its own, to name or feed."""
    x = as_tensor(input, "identity: input")
    return reshape(x, array.shape(x), name)


def expand_dims(input: TensorLike, axis: int | Sequence[int], name: str | None = None) -> Tensor:
    """Inserts axes of extent 1, at the positions that they have in the result."""
    x = as_tensor(input, "expand_dims: input")
    new: Any = axis if is_sequence(axis) else [axis]
    sizes = extents(x)
    for position in sorted(as_axes(new, x.ndim + len(new), "expand_dims: axis")):
        sizes.insert(position, 1)
    return reshape(x, sizes, name)


def squeeze(
    input: TensorLike, axis: int | Sequence[int] | None = None, name: str | None = None
) -> Tensor:
    """Removes the given axes of extent 1, or all of them."""
    x = as_tensor(input, "squeeze: input")
    if axis is None:
        if not is_known(x.shape):
            raise ShapeError(f"squeeze: input {list(x.shape)} has unknown extents, so give `axis`")
        axis = [index for index, size in enumerate(x.shape) if size == 1]
    axes = as_axes(axis, x.ndim, "squeeze: axis")
    if any(x.spec.shape[index] not in (1, None) for index in axes):
        raise ShapeError(f"squeeze: input {list(x.spec.shape)} must have extent 1 on axis {axis}")
    return reshape(x, [size for index, size in enumerate(extents(x)) if index not in axes], name)


def transpose(a: TensorLike, perm: Sequence[int] | None = None, name: str | None = None) -> Tensor:
    """Axis i of the result is axis `perm[i]` of `a`. By default the axes are reversed."""
    x = as_tensor(a, "transpose: a")
    axes = as_axes(range(x.ndim)[::-1] if perm is None else perm, x.ndim, "transpose: perm")
    if len(axes) != x.ndim:
        raise ShapeError(f"transpose: perm {perm} must list every axis of {list(x.spec.shape)}")
    return apply(Transpose(axes), [x], name).output()


def concat(values: Sequence[TensorLike], axis: int = 0, name: str | None = None) -> Tensor:
    """Joins tensors along an axis that they have."""
    parts = _parts("concat", values)
    return apply(Concat(as_axis(axis, parts[0].ndim, "concat: axis")), parts, name).output()


def stack(values: Sequence[TensorLike], axis: int = 0, name: str | None = None) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    parts = _parts("stack", values)
    position = as_axis(axis, parts[0].ndim + 1, "stack: axis")
    return concat([expand_dims(part, position) for part in parts], position, name)


def _parts(kind: str, values: Sequence[TensorLike]) -> list[Tensor]:
    if not is_sequence(values):
        raise ArgumentTypeError(f"{kind}: values must be a list of tensors, not {values!r}")
    if len(values) == 0:
        raise ArgumentError(f"{kind}: values is empty; it needs at least one tensor")
    return of_one_dtype(kind, {f"values[{index}]": value for index, value in enumerate(values)})


def extent(tensor: Tensor, axis: int) -> Size:
    size = tensor.spec.shape[axis]
    return array.shape(tensor)[axis] if size is None else size


def extents(tensor: Tensor) -> list[Size]:
    return [extent(tensor, axis) for axis in range(tensor.ndim)]


def as_sizes(value: Any, what: str) -> Tensor:
    """An integer vector from a tensor, or from a sequence of ints and 0-d integer tensors."""
    if isinstance(value, Tensor):
        return value
    if hasattr(value, "as_list"):  # TensorFlow's shape
        value = value.as_list()
    elif hasattr(value, "__array__") and type(value) is not np.ndarray:
        value = as_array(value, what)
    if not is_sequence(value) or any(entry is None for entry in value):
        raise ArgumentTypeError(
            f"{what} must be a sequence of ints or an integer tensor, not {value!r}; "
            "tc.shape(x) gives the sizes of a tensor with unknown extents"
        )
    if any(isinstance(entry, Tensor) for entry in value):
        return concat([_as_one_size(entry, what) for entry in value])
    sizes = [as_integer(entry, what) for entry in value]
    if any(not -(2**63) <= size < 2**63 for size in sizes):
        raise ShapeError(f"{what} {sizes} is too large for any array")
    return snapshot_of(np.array(sizes, SIZE_DTYPE), SIZE_DTYPE, what)


def _as_one_size(entry: Size, what: str) -> Tensor:
    if not isinstance(entry, Tensor):
        return as_sizes([entry], what)
    integers(entry.spec, 0, f"{what}: each tensor among them")
    return reshape(as_type(entry, SIZE_DTYPE), [1])
