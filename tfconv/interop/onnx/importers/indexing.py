"""Ops that pick cells, or add some."""

from __future__ import annotations

import math

import tfconv as tc
from tfconv.graph.tensor import Tensor
from tfconv.interop.onnx.importers.call import Call, Converter
from tfconv.interop.onnx.windows import fixed_sides
from tfconv.interop.sizes import at_least_zero, entries, fixed_extent
from tfconv.ops.array import SIZE_DTYPE, as_type
from tfconv.ops.shaping import Size, extent, extents
from tfconv.ops.slicing import slice_axes
from tfconv.ops.tables import Range


def numbered(sizes: list[Size]) -> Tensor:
    """Each cell's position in row-major order."""
    return tc.reshape(Range().of(math.prod(sizes)), sizes)


def _slice(call: Call) -> Tensor:
    x, starts = call[0], entries(call[1], "its starts")
    axes = call.setting("axes", 3) or list(range(len(starts)))
    steps = call.setting("steps", 4) or [1] * len(axes)
    for index, step in enumerate(steps):
        if step < 0:
            # From before the front, ONNX takes the first cell where Python takes none.
            starts[index] = tc.maximum(starts[index], -extent(x, axes[index]))
    return slice_axes(x, starts, call[2], axes, steps)


def _split(call: Call) -> list[Tensor]:
    x, axis = call[0], call.axis()
    sizes = call.get("split") if call.optional(1) is None else entries(call[1], "its sizes")
    if not sizes:
        count = call.outputs
        sizes = [(extent(x, axis) + count - 1) // count] * (count - 1) + [-1]
    return tc.split(x, sizes, axis)


def _pad(call: Call) -> Tensor:
    x, amounts, fill = call[0], entries(call[1], "its pads"), call.optional(2)
    axes = call.setting("axes", 3) or range(x.ndim)
    pairs: list[tuple[Size, Size]] = [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, amounts[: len(axes)], amounts[len(axes) :], strict=True):
        pairs[axis] = (before, after)
    if call.get("mode") == "constant":
        return tc.pad(x, pairs, constant_values=0 if fill is None else tc.reshape(fill, []))
    if fixed_sides(pairs) is None:
        # ONNX crops first, so the cells that go are not among those that are repeated.
        x = tc.pad(x, [(-at_least_zero(-a), -at_least_zero(-b)) for a, b in pairs])
        pairs = [(at_least_zero(a), at_least_zero(b)) for a, b in pairs]
    return tc.pad(x, pairs, call.get("mode"))


def _gather_nd(call: Call) -> Tensor:
    """The indexed axes, and the batch axes before them, are merged into one."""
    x, indices, batch = call[0], call[1], call.get("batch_dims", 0)
    depth = fixed_extent(indices, -1, "indices")
    sizes = extents(x)
    flat = tc.expand_dims(numbered(sizes[:batch]), range(batch, indices.ndim - 1))
    for position, size in enumerate(sizes[batch : batch + depth]):
        index = as_type(indices[..., position], SIZE_DTYPE)
        flat = flat * size + tc.where(index < 0, index + size, index)
    rows = tc.reshape(x, [math.prod(sizes[: batch + depth]), *sizes[batch + depth :]])
    return tc.gather(rows, flat)


def _gather_elements(call: Call) -> Tensor:
    x, indices, axis = call[0], as_type(call[1], SIZE_DTYPE), call.axis()
    flat = tc.gather(Range().of(extent(x, axis)), indices)  # checked, and counted from the front
    others = [other for other in range(x.ndim) if other != axis]
    for other in others:
        positions = Range().of(extent(indices, other))
        flat = flat * extent(x, other) + tc.expand_dims(positions, range(1, x.ndim - other))
    return tc.gather(tc.reshape(tc.transpose(x, [axis, *others]), [-1]), flat)


CONVERTERS: dict[str, Converter] = {
    "Gather": lambda call: tc.gather(call[0], call[1], call.axis()),
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Pad": _pad,
    "Slice": _slice,
    "Split": _split,
}
