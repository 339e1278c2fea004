"""Slices, NumPy's indexing syntax and split."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from tfconv.graph.arrays import as_axis, as_count, as_integer, is_sequence
from tfconv.graph.errors import ArgumentError, ArgumentTypeError, ShapeError
from tfconv.graph.op import Op
from tfconv.graph.spec import Shape, Spec
from tfconv.graph.tensor import Node, Tensor, apply
from tfconv.ops.arithmetic import maximum
from tfconv.ops.array import as_tensor
from tfconv.ops.folding import integers, moved
from tfconv.ops.gather import gather, scatter_add
from tfconv.ops.pad import pad
from tfconv.ops.shaping import (
    Size,
    Sizes,
    as_sizes,
    expand_dims,
    extent,
    extents,
    identity,
    reshape,
)
from tfconv.ops.sources import TensorLike
from tfconv.ops.tables import Range

# Bounds past either end of any axis.
_FAR_END, _FAR_START = 2**63 - 1, -(2**63)


@attrs.frozen
class Slice(Op):
    """Python's slices on some axes. Operands: the tensor, and vectors of starts and of stops."""

    axes: tuple[int, ...]
    steps: tuple[int, ...]

    size_operands = (1, 2)

    def ranges(self, operands: Sequence[Spec]) -> list[range | None]:
        """The cells that are kept on every axis of the tensor, as far as they are known."""
        sizes = operands[0].shape
        kept = [None if size is None else range(size) for size in sizes]
        bounds = self._bounds(operands[1], "starts"), self._bounds(operands[2], "stops")
        for axis, start, stop, step in zip(self.axes, *bounds, self.steps, strict=True):
            whole = kept[axis]
            kept[axis] = None if whole is None or None in (start, stop) else whole[start:stop:step]
        return kept

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        x, kept = operands[0], self.ranges(operands)
        result = Spec(x.dtype, tuple(None if cells is None else len(cells) for cells in kept))
        starts, stops = operands[1].values or (), operands[2].values or ()
        return (moved([x], result, lambda entries: self._take(entries, starts, stops)),)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        x, starts, stops = operands
        return (self._take(x, starts.tolist(), stops.tolist()).copy(),)

    def gradient(self, node: Node, index: int, *upstream: Tensor) -> Tensor:
        x, starts, stops = node.inputs
        (gradient,), pads = upstream, [(0, 0)] * x.ndim
        kept = self.ranges([tensor.spec for tensor in node.inputs])
        for position, (axis, step) in enumerate(zip(self.axes, self.steps, strict=True)):
            cells, size = kept[axis], extent(x, axis)
            if cells and step == 1 and isinstance(size, int):
                pads[axis] = (cells.start, size - cells.stop)
                continue
            indices = Range().of(size)[starts[position] : stops[position] : step]
            sizes = extents(gradient)
            sizes[axis] = size
            gradient = scatter_add(gradient, indices, sizes, axis)
        return pad(gradient, pads) if any(map(any, pads)) else gradient

    def _bounds(self, spec: Spec, name: str) -> Shape:
        bounds = integers(spec, 1, f"slice: {name}")
        if len(bounds) != len(self.axes):
            raise ShapeError(f"slice: {name} {list(bounds)} must match the axes {list(self.axes)}")
        return bounds

    def _take(self, x: np.ndarray, starts: Sequence[int], stops: Sequence[int]) -> np.ndarray:
        slices = dict(zip(self.axes, map(slice, starts, stops, self.steps), strict=True))
        return x[(*(slices.get(axis, slice(None)) for axis in range(x.ndim)), ...)]


def slice_axes(
    x: Tensor,
    starts: Sizes,
    stops: Sizes,
    axes: Sequence[int],
    steps: Sequence[int] | None = None,
    name: str | None = None,
) -> Tensor:
    """`start:stop:step` on each of `axes`. Bounds are clamped as in Python and may be tensors."""
    strides = tuple(as_integer(step, "slice: step") for step in steps or [1] * len(axes))
    if 0 in strides:
        raise ArgumentError("slice: a step cannot be 0")
    op = Slice(tuple(as_axis(axis, x.ndim, "slice: axis") for axis in axes), strides)
    bounds = as_sizes(starts, "slice: starts"), as_sizes(stops, "slice: stops")
    return apply(op, [x, *bounds], name).output()


def index(x: Tensor, key: Any) -> Tensor:
    """NumPy's basic indexing, where ints and the bounds of slices may be 0-d integer tensors."""
    entries = _spelled_out(x, list(key) if isinstance(key, tuple) else [key])
    per_axis = [entry for entry in entries if entry is not None]
    slices = {
        axis: _closed(entry)
        for axis, entry in enumerate(per_axis)
        if isinstance(entry, slice) and entry != slice(None)
    }
    result = x
    if slices:
        starts, stops, steps = zip(*slices.values(), strict=True)
        result = slice_axes(x, starts, stops, list(slices), steps)
    for axis, entry in reversed(list(enumerate(per_axis))):
        if not isinstance(entry, slice):
            result = gather(result, entry, axis)
    kept = [entry for entry in entries if entry is None or isinstance(entry, slice)]
    if added := [axis for axis, entry in enumerate(kept) if entry is None]:
        result = expand_dims(result, added)
    return identity(x) if result is x else result


def _spelled_out(x: Tensor, entries: list[Any]) -> list[Any]:
    """The entries of an index, checked, with a slice for each axis that they leave out."""
    for entry in entries:
        is_integer = isinstance(entry, int | np.integer) and not isinstance(entry, bool)
        is_scalar = is_integer or (isinstance(entry, Tensor) and entry.ndim == 0)
        if not (is_scalar or entry is None or entry is ... or isinstance(entry, slice)):
            raise ArgumentTypeError(
                f"index: tensors take ints, slices, None and ..., not {entry!r}; "
                "use tc.gather for an array of indices, or tc.where for a mask"
            )
    if ... not in entries:
        entries = [*entries, ...]
    missing = x.ndim - sum(entry is not None and entry is not ... for entry in entries)
    if missing < 0 or entries.count(...) > 1:
        raise ShapeError(f"index: {x!r} takes at most {x.ndim} indices and one ellipsis")
    gap = entries.index(...)
    return [*entries[:gap], *[slice(None)] * missing, *entries[gap + 1 :]]


def _closed(bounds: slice) -> tuple[Size, Size, int]:
    step = 1 if bounds.step is None else as_integer(bounds.step, "slice: step")
    first, last = (0, _FAR_END) if step > 0 else (-1, _FAR_START)
    start = first if bounds.start is None else bounds.start
    return start, last if bounds.stop is None else bounds.stop, step


def split(
    value: TensorLike,
    num_or_size_splits: int | Sequence[Size],
    axis: int = 0,
    name: str | None = None,
) -> list[Tensor]:
    """Cuts `value` into that many equal parts, or into parts of those sizes. One may be -1."""
    x = as_tensor(value, "split: value")
    axis = as_axis(axis, x.ndim, "split: axis")
    whole = extent(x, axis)
    sizes = _part_sizes(num_or_size_splits, whole)
    edges: list[Any] = list(itertools.accumulate(sizes, initial=0))
    if isinstance(whole, Tensor) or isinstance(edges[-1], Tensor):
        # Stating the total as the tensor's shape checks it once the extents are known.
        x = reshape(x, [edges[-1] if i == axis else size for i, size in enumerate(extents(x))])
    elif edges[-1] != whole or edges != sorted(edges):
        raise ShapeError(
            f"split: num_or_size_splits {num_or_size_splits} does not divide the {whole} cells "
            f"on axis {axis} of {list(x.spec.shape)}"
        )
    return [
        slice_axes(x, [start], [stop], [axis], name=name and f"{name}_{part}")
        for part, (start, stop) in enumerate(itertools.pairwise(edges))
    ]


def _part_sizes(splits: Any, whole: Size) -> list[Size]:
    what = "split: num_or_size_splits"
    if not is_sequence(splits):
        count = as_count(splits, what)
        return [whole // count] * count
    sizes = [size if isinstance(size, Tensor) else as_integer(size, what) for size in splits]
    if [size for size in sizes if isinstance(size, int) and size < 0] not in ([], [-1]):
        raise ShapeError(f"{what} {sizes} may have one -1 and no other negative")
    if -1 in sizes:
        rest = sizes.index(-1)
        sizes[rest] = whole - sum(sizes[:rest] + sizes[rest + 1 :])
    # Clamped, so that a negative size cannot make up for others that overshoot the total.
    return [maximum(size, 0) if isinstance(size, Tensor) else size for size in sizes]
